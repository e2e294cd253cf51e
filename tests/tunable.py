"""A script whose variables make it faster, and some of them wrong, and a way to tune it with only those."""

import time

from benchsuite.profiler.advice.candidates import Candidate
from benchsuite.results.spec import RunSpec
from benchsuite.runner.launch.measure import RunContext, measure
from benchsuite.runner.launch.pool import Pool
from benchsuite.runner.messages import Setup
from benchsuite.tuning.search import Search
from benchsuite.tuning.trials import Trials

SCRIPT = """
import os, random, time
import torch
from torch import nn
from torch.utils.data import DataLoader

has = lambda name: name in os.environ
WRONG = "OUTPUT GRADIENT RATE ORDER SAMPLE LATER".split()

class Samples:
    def __len__(self):
        return 10**5

    def __getitem__(self, index):
        return torch.randn(16) + random.random() + index % 3, index % 3

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.drop, self.last = nn.Linear(16, 64), nn.Dropout(0.2), nn.Linear(64, 3)

    def forward(self, x):
        slow = not (has("RIGHT") or has("SAME_GAIN") or any(map(has, WRONG)))
        time.sleep(0.004 + 0.004 * slow)
        hidden = self.drop(self.first(x).tanh())
        if has("SAMPLE"):
            hidden = hidden * (torch.arange(len(x)) > 0)[:, None]
        return self.last(hidden.detach() if has("GRADIENT") else hidden) * (1.01 if has("OUTPUT") else 1)

model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05 if has("RATE") else 0.1)
for number, (x, y) in enumerate(DataLoader(Samples(), 32, shuffle=not has("ORDER"))):
    if not (has("LATER") and number > 2):
        optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
"""
WRONG = ("OUTPUT", "GRADIENT", "RATE", "ORDER", "SAMPLE", "LATER")


def variable(name):
    flags, settings = ("--env", f"{name}=1"), {"env": {name: "1"}}
    return Candidate(name=name, flags=flags, settings=settings, how=f"export {name}=1", group=name)


def with_trials(folder, work, script=SCRIPT):
    """`work` gets the trials and the unchanged result."""
    (file := folder / "train.py").write_text(script)
    spec = RunSpec(model="train.py", kind="script", auto_test=True, batch_size=None, precision=None, threads=1)
    setup = Setup(model_file=str(file), working_folder=str(folder))
    context = RunContext(log=folder / "log", trace=folder / "trace", setup=setup)
    with Pool() as pool:
        quick = RunSpec(**vars(spec) | {"processes": 1, "steps": 3, "profile": "none"})
        unchanged = measure(quick, context, pool)
        assert unchanged.error is None
        with Trials(spec, context, pool, folder / "journal", "", time.monotonic()) as trials:
            return work(trials, unchanged)


def tuned(folder, candidates, script=SCRIPT, budget_s=600):
    return with_trials(folder, lambda *found: Search(*found, budget_s, lambda _: None).run(candidates), script)
