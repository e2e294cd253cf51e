import inspect
from collections import deque

import numpy as np
import pytest
import torch

from benchsuite.profiler.memory.growth import find_growth

pytestmark = pytest.mark.slow


def line_of(function):
    return f"{__file__}:{inspect.getsourcelines(function)[1] + 1}"


@pytest.mark.parametrize("make", [torch.ones, np.ones], ids=["tensor", "array"])
def test_a_leak_has_its_bytes_and_its_line(make):
    kept = []

    def step():
        kept.append(make(2**14, dtype=torch.float32) if make is torch.ones else np.empty(2**14, np.float32))
        torch.ones(2**20).sum()

    growth = find_growth(step, 0.05)
    assert growth.where == line_of(step) and growth.bytes_per_step == pytest.approx(2**16, rel=0.01)


def test_a_full_queue_is_no_leak():
    kept = deque((torch.ones(2**14) for _ in range(100)), maxlen=100)
    assert find_growth(lambda: kept.append(torch.ones(2**14)), 0.05) is None
