"""A plain script with several models and loops, for `truth.py`: workloads.py MODEL LOOP [NAME=VALUE ...]

With PLAIN_SECONDS set, it measures itself, prints the answers and ends. It never imports benchsuite.
"""

import copy
import itertools
import json
import os
import runpy
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

MODEL, LOOP, *given = sys.argv[1:]
OPTIONS = {"batch": 16, "depth": 2, "every": 0, "pause_ms": 0, "load_us": 0, "workers": 0, "in_place": 1, "bf16": 0}
OPTIONS |= {"adam": 0, "fp64": 0} | {name: int(value) for name, value in (word.split("=") for word in given)}
BATCH, DEPTH = OPTIONS["batch"], OPTIONS["depth"]
WARMUP_S = 0.7


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(96, 288), nn.Linear(96, 96)

    def forward(self, x):
        query, key, value = self.inner(x).chunk(3, -1)
        return x + self.outer((query @ key.mT / 10).softmax(-1) @ value)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.rnn = nn.Embedding(500, 96), nn.GRU(96, 96, DEPTH)

    def forward(self, x):
        return self.rnn(self.tokens(x))[0]


class Scale(nn.Module):
    def forward(self, x):
        return x.mul_(1.001).add_(0.1) if OPTIONS["in_place"] else x * 1.001 + 0.1


def stack(make):
    return [layer for _ in range(DEPTH) for layer in make()]


def tokens(size):
    return torch.randint(500, (size, 48))


# Each makes a model, and a batch of so many samples.
MODELS = {
    "mlp": (lambda: stack(lambda: [nn.Linear(768, 768), nn.GELU()]), lambda size: torch.randn(size, 768)),
    "cnn": (
        lambda: [nn.Conv2d(3, 24, 3), *stack(lambda: [nn.Conv2d(24, 24, 3), nn.BatchNorm2d(24), nn.ReLU()])],
        lambda size: torch.randn(size, 3, 28, 28),
    ),
    "gpt": (lambda: [nn.Embedding(500, 96), *stack(lambda: [Attention(), nn.LayerNorm(96)])], tokens),
    "gru": (lambda: [Recurrent()], lambda size: tokens(size).T),
    "encoder": (
        lambda: stack(lambda: [nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True)]),
        lambda size: torch.randn(size, 40, 64),
    ),
    "wide": (lambda: [nn.Conv2d(4, 32, 1), *stack(lambda: [Scale()])], lambda size: torch.randn(size, 4, 64, 64)),
}
layers, batch_of = MODELS[MODEL]
model = nn.Sequential(*layers()).to(torch.float64 if OPTIONS["fp64"] else torch.float32)


class Samples:
    def __len__(self):
        return 10**7

    def __getitem__(self, _):
        until = time.thread_time() + OPTIONS["load_us"] / 1e6
        while time.thread_time() < until:
            pass
        return batch_of(1)[0]


def backward(x, forward=model):
    with torch.autocast("cpu", enabled=bool(OPTIONS["bf16"])):
        loss = forward(x.double() if OPTIONS["fp64"] else x).float().square().mean()
    loss.backward()
    return loss


def steps():
    """Yield the number of samples after each step."""
    if LOOP == "eval":
        model.eval()
        while True:
            with torch.no_grad(), torch.autocast("cpu", enabled=bool(OPTIONS["bf16"])):
                model(batch_of(BATCH))
            yield BATCH
    optimizer = (torch.optim.AdamW if OPTIONS["adam"] else torch.optim.SGD)(model.parameters(), lr=1e-5)
    teacher = copy.deepcopy(model) if LOOP == "teacher" else None
    batches = iter(lambda: batch_of(BATCH), None)
    if LOOP == "loader":
        batches = iter(DataLoader(Samples(), BATCH, num_workers=OPTIONS["workers"]))
    elif LOOP == "sampler":
        batches = iter(DataLoader(Samples(), batch_sampler=map(range, itertools.cycle([BATCH // 4, BATCH, 2 * BATCH]))))
    for number, x in enumerate(batches, 1):
        samples = x.shape[MODEL == "gru"]
        optimizer.zero_grad()
        if LOOP == "accumulate":
            backward(batch_of(BATCH))
            samples += BATCH
        elif LOOP == "teacher":
            with torch.no_grad():
                teacher(x)
        if LOOP == "closure":
            optimizer.step(lambda: (backward(x), backward(x))[1])  # noqa: B023
        else:
            backward(x, (lambda x: checkpoint(model, x, use_reentrant=False)) if LOOP == "checkpoint" else model)
            optimizer.step()
        if LOOP == "validate" and number % 12 == 0:
            with torch.no_grad():
                [model(batch_of(2 * BATCH)) for _ in range(4)]
        yield samples


def with_pauses():
    for number, samples in enumerate(steps(), 1):
        if OPTIONS["every"] and number % OPTIONS["every"] == 0:
            time.sleep(OPTIONS["pause_ms"] / 1000)
        yield samples


def run_for(running, seconds):
    started, counts = time.perf_counter(), []
    while time.perf_counter() < started + seconds:
        counts.append(next(running))
    return {"ms": 1000 * (time.perf_counter() - started) / len(counts), "samples": sum(counts) / len(counts)}


def flops_of_a_step(running):
    with runpy.run_path(Path(__file__).parents[1] / "helpers" / "flops.py")["Counter"]() as counter:
        next(running)
    return counter.get_total_flops()


running = with_pauses()
if "PLAIN_SECONDS" not in os.environ:
    for _ in running:
        pass
next(running)
run_for(running, WARMUP_S)
answers = run_for(running, float(os.environ["PLAIN_SECONDS"]))
answers["test"] = "eval" if next(model.parameters()).grad is None else "train"
print(json.dumps(answers | {"flops": min(flops_of_a_step(running) for _ in range(2))}))
