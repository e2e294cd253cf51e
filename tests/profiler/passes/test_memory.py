from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layers import Fn, eval_step, profiled, train_step
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchsuite.profiler.scopes import Scope
from benchsuite.profiler.trace.events import Allocation, Mark, Trace
from benchsuite.profiler.trace.memory import CURVE_PARTS, memory_columns, memory_curve

MB = 1_000_000


def scratch(size):
    def forward(_, x):
        torch.empty(size, dtype=torch.uint8)
        return x

    return Fn(forward)


def test_scratch_space_shows_in_the_peak_and_not_in_the_net():
    model = nn.Sequential(nn.ReLU(), scratch(50 * MB), scratch(20 * MB))
    profile = profiled(model, eval_step(model, torch.ones(MB // 4)))
    values = {
        path: [profile[path][f"{name}_bytes"] for name in ("allocated", "net", "peak")] for path in ("", "0", "1")
    }
    assert values == {"": [71 * MB, MB, 51 * MB], "0": [MB, MB, MB], "1": [50 * MB, 0, 50 * MB]}
    assert (profile[""]["self_peak_bytes"], profile["peak_bytes"]) == (0, 51 * MB)


def test_a_peak_is_of_one_call_but_a_module_list_spans_its_children():
    model = Fn(lambda m, x: [block(x) for block in (*m.blocks, *m.blocks)], blocks=nn.ModuleList([nn.ReLU()]))
    profile = profiled(model, eval_step(model, torch.ones(MB // 4)))
    assert [profile[path]["peak_bytes"] for path in ("blocks.0", "blocks", "")] == [MB, 2 * MB, 2 * MB]


def test_saved_tensors_count_once_and_without_the_weights():
    model = nn.Sequential(nn.Linear(100, 200), nn.ReLU(), nn.Linear(200, 50))
    profile = profiled(model, train_step(model, torch.ones(10, 100)))
    assert [profile[path]["saved_bytes"] for path in ("0", "1", "2", "")] == [4000, 8000, 0, 12000]
    assert profile["0"]["backward_allocated_bytes"] == 4 * (200 * 100 + 200)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_still_saves_memory_under_the_profiler(reentrant):
    block = nn.Sequential(nn.Tanh(), nn.Tanh(), nn.Tanh())
    x = torch.ones(MB // 4, requires_grad=True)
    model = Fn(lambda m, x: checkpoint(m.block, x, use_reentrant=reentrant), block=block)
    assert profiled(block, train_step(block, x))[""]["saved_bytes"] == 3 * MB
    assert profiled(model, train_step(model, x))[""]["saved_bytes"] == MB


def test_the_analysis_reads_each_event_a_fixed_number_of_times():
    reads = [0]

    class Counted(Allocation):
        def __getattribute__(self, name):
            reads[0] += 1
            return super().__getattribute__(name)

    def reads_for(events):
        reads[0] = 0
        marks = [Mark(time, time // 10 % 2) for time in range(0, events + 10, 10)]
        trace = Trace(marks=marks, allocations=[Counted(time, 8) for time in range(events)])
        columns = memory_columns(trace, [Scope(0, "forward", (0,)), Scope(1, "forward", (0, 1))], 2, {0, 1})
        assert columns["peak_bytes"] == [8 * events, 80]
        return reads[0]

    assert reads_for(100_000) <= 10.1 * reads_for(10_000)


def test_a_batch_sliced_from_the_dataset_saves_only_itself():
    model = nn.Linear(10, 10)
    assert profiled(model, train_step(model, torch.ones(100_000, 10)[:8]))[""]["saved_bytes"] == 320


def test_the_curve_rises_to_the_peak_in_the_layer_that_caused_it():
    model = nn.Sequential(nn.ReLU(), scratch(50 * MB), scratch(20 * MB))
    curve = profiled(model, eval_step(model, torch.ones(MB // 4)))["memory_curve"]
    top = curve["held_bytes"].index(max(curve["held_bytes"]))
    assert (curve["held_bytes"][top], curve["owners"][top], curve["phases"][top]) == (51 * MB, 2, "forward")
    assert (curve["at"][0], curve["at"][-1], curve["held_bytes"][0], curve["held_bytes"][-1]) == (0, 1, 0, 0)


@given(st.lists(st.integers(-1000, 1000), max_size=50), st.integers(1, 200))
def test_a_long_curve_is_thinned_without_losing_its_extremes_or_its_end(sizes, repeats):
    sizes = sizes * repeats
    trace = Trace([Mark(0, 0), Mark(len(sizes) + 1, 0)], allocations=[Allocation(*each) for each in enumerate(sizes)])
    curve, levels = memory_curve(trace, [Scope(0, "forward", (0,))]), [0, *accumulate(sizes)]
    assert len(curve.at) <= 3 * CURVE_PARTS + 2 and curve.at == sorted(curve.at)
    found = min(curve.held_bytes), max(curve.held_bytes), curve.held_bytes[-1]
    assert found == (0, max(levels) - min(levels), levels[-1] - min(levels))


def test_each_piece_of_a_batch_is_saved_once():
    model, x = nn.Linear(64, 2), torch.ones(80, 64)[:8]
    profile = profiled(model, lambda: [model(part).sum().backward() for part in (*x.chunk(4), x[:2])])
    assert profile[""]["saved_bytes"] == x.nbytes
