import json
import pstats
import time
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layers import Fn, eval_step, resnet18, slept

import benchsuite
from benchsuite.profiler.query.call_tree import CallGraph
from benchsuite.profiler.trace.cprofile import functions_of, under_cprofile


def entries(callees):
    for entry in callees:
        yield entry
        yield from entries(entry["callees"])


def shared(ms):
    time.sleep(ms / 1000)


def recursive(depth):
    return recursive(depth - 1) if depth else shared(20)


def forward(_module, _x):
    recursive(3)
    shared(40)


@pytest.mark.reads_the_clock
def test_recursion_counts_once_and_a_shared_callee_is_split_by_caller():
    model = Fn(forward)
    graph = benchsuite.profile(model, eval_step(model, torch.ones(1)), 1, call_graph=True).call_graph()
    blocks = {block["function"]: block for block in json.loads(graph.to_json())["blocks"]}
    assert (blocks["recursive"]["calls"], blocks["recursive"]["primitive_calls"]) == (4, 1)
    assert slept(blocks["recursive"]["total_ms"], 20) and slept(blocks["shared"]["total_ms"], 60)
    short, long = sorted(
        e["total_ms"] for e in entries(blocks.values()) if e["reference"] and e["function"] == "shared"
    )
    assert slept(short, 20) and slept(long, 40)
    assert "└─ shared +++" in str(graph) and "set_grad_enabled" not in str(graph)


def test_pstats_reads_the_prof_file(tmp_path):
    graph = resnet18()[1].call_graph()
    graph.write(tmp_path / "a.prof")
    stats = pstats.Stats(str(tmp_path / "a.prof"))
    assert stats.get_stats_profile().func_profiles["_conv_forward"].ncalls == "20"
    assert 1000 * stats.total_tt == pytest.approx(graph.to_dict()["step_ms"])
    assert functions_of(stats) == resnet18()[1]._record.call_graph


@given(st.lists(st.lists(st.integers(0, 5), max_size=3), min_size=6, max_size=6))
def test_any_graph_opens_each_function_once(callees):
    """Cycles and all."""
    space = {}
    for number, called in enumerate(callees):
        exec(f"def f{number}(n):\n if n: {'; '.join(f'f{c}(n - 1)' for c in called) or 'pass'}", space)
    functions = functions_of(under_cprofile(partial(space["f0"], 4))[0])
    opened = [entry for entry in entries(CallGraph(functions).to_dict()["blocks"]) if not entry["reference"]]
    assert sorted(entry["function"] for entry in opened) == sorted(function.name for function in functions)
    made = sum(callee["calls"] for entry in opened for callee in entry["callees"])
    assert 1 + made == sum(entry["calls"] for entry in opened)
