"""A network for each value of SEED, perhaps with a planted hog or leak. See trials.py."""

import os
import random

import numpy as np
import torch
from torch import nn

HOGS = ("scratch", "saved", "buffer", "parameter")
LEAKS = ("output", "copy", "array", "bytes")
kept = []


class Residual(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        return x + self.layers(x)


def network(seed):
    """Returns it with the shape of one sample. The variable WIDER multiplies its width."""
    choose = random.Random(seed).choice
    kind, width, depth = choose(("mlp", "convolution", "attention")), choose((64, 96, 128, 192)), choose(range(4, 10))
    ratio, length = choose((2, 3, 4)), choose((64, 100, 128))
    width *= int(os.environ.get("WIDER", "1"))

    def block():
        if kind == "attention":
            return nn.TransformerEncoderLayer(width, 4, ratio * width, dropout=0, batch_first=True)
        if kind == "mlp":
            return Residual(
                nn.LayerNorm(width), nn.Linear(width, ratio * width), nn.GELU(), nn.Linear(ratio * width, width)
            )
        return Residual(
            nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(4, width), nn.SiLU(), nn.Conv2d(width, width, 1)
        )

    torch.manual_seed(seed)
    return nn.Sequential(*(block() for _ in range(depth))), (width, 12, 12) if kind == "convolution" else (
        length,
        width,
    )


class Hog(nn.Module):
    def __init__(self, kind, floats):
        super().__init__()
        self.kind, self.floats = kind, floats
        self.register_buffer("table", torch.ones(floats if kind == "buffer" else 1))
        self.weight = nn.Parameter(torch.ones(floats if kind == "parameter" else 1), requires_grad=kind != "parameter")

    def forward(self, x):
        if self.kind == "scratch":
            return x * torch.ones(self.floats, device=x.device).mean()
        if self.kind == "saved":
            return x * torch.dot(self.weight.expand(self.floats), torch.zeros(self.floats, device=x.device)).cos()
        return x


class Leak(nn.Module):
    def __init__(self, kind, floats):
        super().__init__()
        self.kind, self.floats = kind, floats

    def forward(self, x):
        if self.kind == "output":
            x = x.tanh()  # output
            kept.append(x.detach())
        elif self.kind == "copy":
            kept.append({"seen": torch.ones(self.floats)})  # copy
        elif self.kind == "array":
            kept.append(np.empty(self.floats, np.float32))  # array
        else:
            kept.append(bytes(4 * self.floats))  # bytes
        return x


def make(size):
    """PLANT is `KIND POSITION FLOATS`."""
    model, shape = network(int(os.environ["SEED"]))
    if plant := os.environ.get("PLANT"):
        kind, position, floats = plant.split()
        model.insert(int(position), (Hog if kind in HOGS else Leak)(kind, int(floats)))
    return model, torch.randn(size, *shape)
