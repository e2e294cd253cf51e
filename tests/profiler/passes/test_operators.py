import re
from collections import Counter

import pytest
import torch
from layers import by_name, train_step
from torch import nn
from torch._inductor.codecache import PyCodeCache
from torch._inductor.utils import run_and_get_code

import benchsuite


@pytest.mark.slow
def test_the_operator_view_of_a_compiled_model_has_every_kernel():
    torch._dynamo.reset()
    model = torch.compile(nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8), nn.Tanh()))
    step = train_step(model, torch.ones(4, 8))
    _, sources = run_and_get_code(step)
    launched = Counter(re.findall(r"^\s+(cpp_\w+)\(", "\n".join(sources), re.MULTILINE))
    assert len(sources) == 2 and len(launched) > 1

    profile = benchsuite.profile(model, step, 2, operators=True)
    rows = by_name(profile.query("operator"))
    kernels = {name.removeprefix("inductor::"): row for name, row in rows.items() if name.startswith("inductor::cpp")}
    assert {name: row["calls"] for name, row in kernels.items()} == launched
    assert all(row["total_ms"] > 0 for row in kernels.values())
    assert sum(row["share"] for row in rows.values()) == pytest.approx(1)


@pytest.mark.slow
def test_kernels_that_a_cpp_wrapper_hides_are_noted():
    torch._dynamo.reset()
    model = torch.compile(nn.Tanh(), options={"cpp_wrapper": True})
    try:
        notes = benchsuite.profile(model, lambda: model(torch.ones(4)), 1, operators=True).query("operator").notes
    finally:
        PyCodeCache.cache_clear()
    assert any("cpp_wrapper" in note for note in notes)
