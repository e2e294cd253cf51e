"""Known times on a CUDA device, real or null, for the tests in tests/gpu."""

import subprocess
import sys
from functools import cache

import pytest
import torch
from commands import ROOT, python_path
from layers import Fn

from benchsuite.profiler.capture.devices import wall_ms

CUDA = torch.device("cuda")
CYCLES = 40_000_000
MB = 2**20


class Spin(torch.autograd.Function):
    """Keeps the device busy for so many spins, while the host goes on at once."""

    @staticmethod
    def forward(context, x, forward_spins, backward_spins):
        context.spins = backward_spins
        torch.cuda._sleep(int(forward_spins * CYCLES))
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        torch.cuda._sleep(int(context.spins * CYCLES))
        return gradient, None, None


def spinner(forward=0, backward=0):
    return Fn(lambda _, x: Spin.apply(x, forward, backward))


def x(*shape):
    return torch.randn(*shape or (2, 4), device=CUDA, requires_grad=True)


@cache
def _spin_ms():
    return min(wall_ms(lambda: torch.cuda._sleep(CYCLES), CUDA) for _ in range(20))


def spins(count):
    """So many spins, in milliseconds."""
    return pytest.approx(count * _spin_ms(), rel=0.1, abs=0.1 * _spin_ms())


def in_a_new_process(code, monkeypatch, **env):
    """For what depends on a process's first trace, or on its devices. The code asserts."""
    for name, value in {"PYTHONPATH": python_path(ROOT, ROOT / "tests"), **env}.items():
        monkeypatch.setenv(name, str(value))
    head = "import benchsuite, torch; from torch import nn; from layers import *; from spins import *\n"
    done = subprocess.run([sys.executable, "-c", head + code], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
