"""Scripts as people write them. Sleeps give their parts known times."""

HEAD = """
import os, sys, time
import torch
from torch import nn
from torch.utils.data import DataLoader

class Nap(nn.Module):
    def __init__(self, ms):
        super().__init__()
        self.ms = ms

    def forward(self, x):
        time.sleep(self.ms / 1000)
        return x

class Net(nn.Module):
    def __init__(self, ms=0):
        super().__init__()
        self.first, self.nap, self.last = nn.Linear(8, 16), Nap(ms), nn.Linear(16, 2)

    def forward(self, x):
        return self.last(self.nap(self.first(x)).relu())

class Samples:
    def __init__(self, ms=0, count=10**6):
        self.ms, self.count = ms, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(self.ms / 1000)
        return torch.ones(8), 1

x, y = torch.ones(4, 8), torch.ones(4, dtype=torch.long)
criterion = nn.CrossEntropyLoss()
"""
# For a batch of 4.
FORWARD_FLOPS = 2 * 4 * (8 * 16 + 16 * 2)
BACKWARD_FLOPS = 2 * 4 * (8 * 16 + 2 * 16 * 2)


def training(before="", each="", *, ms=0, steps="10**9", batches=None, after=""):
    """`before` comes before the loop, `each` at the start of each step, and `after` at its end. Each is one line."""
    return f"""{HEAD}
model = Net({ms})
{before}
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
for number, (x, y) in zip(range({steps}), {batches or "iter(lambda: (x, y), None)"}):
    {each}
    optimizer.zero_grad()
    criterion(model(x), y).backward()
    optimizer.step()
    {after}
"""
