"""Models and a script for several ranks. FAULT says what goes wrong on rank 1, and SLOW_NODE which node is slow.

PAUSE_MS is the length of a step, and of the delay of a slow rank.
"""

NET = """
import os, pathlib, signal, time
import torch
from torch import nn

RANK, FAULT = int(os.environ.get("RANK", 0)), os.environ.get("FAULT")
PAUSE_S = float(os.environ.get("PAUSE_MS", 50)) / 1000
FAULTS = {
    "raises": lambda: [][0],
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "exits": lambda: os._exit(3),
    "oom": lambda: torch.empty(2**45),
    "hangs": lambda: time.sleep(10**5),
    "stopped": lambda: os.kill(os.getpid(), signal.SIGSTOP),
}

class Pause(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        is_slow = os.environ.get("SLURMD_NODENAME", "") == os.environ.get("SLOW_NODE")
        time.sleep(PAUSE_S * (1 + (RANK == 1 and FAULT == "slow") + 0.2 * is_slow))
        if RANK == 1 and self.calls == 3 and FAULT in FAULTS:
            pathlib.Path("reached").write_text(str(os.getpid()))
            FAULTS[FAULT]()
        return x

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.ReLU()) for _ in range(2)))
        self.pause = Pause()

    def forward(self, x):
        return self.pause(self.blocks(x))

def make(batch_size):
    return Net(), torch.randn(batch_size, 128)

def with_unused(batch_size):
    net = Net()
    net.spare = nn.Linear(2, 2)
    return net, torch.randn(batch_size, 128)

def own_step(batch_size, wrap=lambda net: net):
    net, x = Net(), torch.full((batch_size, 128), 1.0 + RANK)
    called, optimizer = wrap(net), torch.optim.SGD(net.parameters(), lr=1e-6)

    def step():
        optimizer.zero_grad()
        called(x).sum().backward()
        pathlib.Path(f"gradient{RANK}").write_text(str(net.blocks[0][0].weight.grad.sum().item()))
        optimizer.step()

    return net, step

def own_ddp(batch_size):
    return own_step(batch_size, nn.parallel.DistributedDataParallel)
"""

SCRIPT = """
import os, sys, time, torch
import torch.distributed as dist
from net import FAULT, PAUSE_S, Net

dist.init_process_group("gloo")
rank = dist.get_rank()

class Samples:
    def __len__(self):
        return int(sys.argv[1]) * 4 if sys.argv[1:] else 10**6

    def __getitem__(self, _):
        time.sleep(PAUSE_S / 4 * (rank == 1 and FAULT == "loader"))
        return torch.ones(128)

model = torch.nn.parallel.DistributedDataParallel(Net())
optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

def train(after_step=lambda: None):
    for number, x in enumerate(torch.utils.data.DataLoader(Samples(), 4)):
        optimizer.zero_grad()
        loss = model(x).sum()
        loss.backward()
        optimizer.step()
        dist.all_reduce(loss.detach())
        if rank == 0 and number % 3 == 1:
            with torch.no_grad():
                model.module.blocks(x)
        after_step()

try:
    if sys.argv[2:]:
        schedule = torch.profiler.schedule(wait=1, warmup=1, active=6)
        write = torch.profiler.tensorboard_trace_handler(sys.argv[2])
        with torch.profiler.profile(schedule=schedule, on_trace_ready=write, with_stack=True) as profiler:
            train(profiler.step)
        dist.barrier()
        os._exit(0)  # A thread of gloo that frees a tensor while Python shuts down aborts the process.
    else:
        train()
finally:
    dist.destroy_process_group()
"""
TWO = ("--ranks", "2", "--processes", "1", "--warmup", "1", "--steps", "5")


def write_files(shell):
    (shell.folder / "net.py").write_text(NET)
    (shell.folder / "train.py").write_text(SCRIPT)
