import json
import time

import pytest
import torch
from fake_clock import spend
from layers import Fn, eval_step, indexed, profiled, resnet18
from stopwatch import Stopwatch
from torch import nn

import benchsuite
from benchsuite.profiler.passes.roofline import add_roofline
from benchsuite.profiler.scopes import Scope
from benchsuite.profiler.trace.work import Work
from benchsuite.results.profile import Layer, Limits, ProfileRecord


@pytest.fixture
def resnet():
    return resnet18()[1]


@torch.library.custom_op("tests::slow_outer", mutates_args=())
def slow_outer(x: torch.Tensor) -> torch.Tensor:
    return torch.ops.tests.slow_inner(x)


@torch.library.custom_op("tests::slow_inner", mutates_args=())
def slow_inner(x: torch.Tensor) -> torch.Tensor:
    time.sleep(0.03)
    return x + 1


def test_an_operator_that_calls_operators_counts_once():
    watch = Stopwatch()
    model = nn.Sequential(Fn(lambda _, x: watch(torch.ops.tests.slow_outer, x)))
    (operator,) = profiled(model, eval_step(model, torch.ones(1)), steps=2, operators=True)["0"]["operators"]
    assert (operator["name"], operator["calls"]) == ("tests::slow_outer", 1)
    assert watch.allows(operator["ms"], 30)


def test_operators_lie_under_their_layers(resnet):
    profile = indexed(resnet)
    found = {(operator["name"], operator["phase"]) for operator in profile["layer1.0.conv1"]["operators"]}
    assert {("aten::conv2d", "forward"), ("aten::convolution_backward", "backward")} <= found
    assert [operator["name"] for operator in profile["layer1.0"]["operators"]] == ["aten::add_"]
    assert "aten::sum" in [operator["name"] for operator in profile["outside_operators"]["loss"]]


def test_the_trace_nests_operators_in_layers(resnet, tmp_path):
    resnet.write_trace(tmp_path / "trace.json")
    spans = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    stack, chains = [], set()
    for span in sorted(spans, key=lambda span: (span["ts"], -span["dur"])):
        while stack and stack[-1]["ts"] + stack[-1]["dur"] <= span["ts"] + 1e-4:
            stack.pop()
        assert not stack or span["ts"] + span["dur"] <= stack[-1]["ts"] + stack[-1]["dur"] + 1e-3
        stack.append(span)
        chains.add(tuple(span["name"] for span in stack))
    for operator in ("aten::conv2d", "aten::convolution_backward"):
        assert ("step 2", "ResNet", "layer1", "layer1.0", "layer1.0.conv1", operator) in chains


def test_the_table_folds_to_a_screen_and_its_top_rows_add_up(resnet):
    tree = resnet.table(batch_size=2).split("\n\n")[1].splitlines()[2:]
    assert len(tree) <= 32
    assert any("more" in line for line in tree)
    shares = [float(word[:-1]) for line in tree if line[0] in "├└(" for word in line.split() if word.endswith("%")]
    assert sum(shares[:-1]) == pytest.approx(shares[-1], abs=1)
    whole = resnet.table(rows=None)
    assert whole.count("(BatchNorm2d)  ") >= 20
    assert "· aten::conv2d" in whole


def test_a_layer_s_name_cannot_steer_the_terminal():
    model = nn.Sequential()
    model.add_module("a\x1b[2J\nb", nn.ReLU())
    assert r"a\x1b[2J\nb (ReLU)" in str(benchsuite.profile(model, eval_step(model, torch.ones(1)), 1))


def test_bounds_and_headroom_from_known_limits():
    work = [Work(), Work(4 * 10**6, 10**3, 1, 10**7), Work(0, 10**5, 1, 10**7), Work(10, 10, 500, 10**7)]
    work.append(Work(10**6, 10, 1, operator_ns=10**6))
    layers = [
        Layer(path=str(i), type="", params=0, self_params=0, forward_ms=10, self_forward_ms=10)
        for i in range(len(work))
    ]
    for layer, its_work in zip(layers, work, strict=True):
        layer.forward_flops, layer.moved_bytes = its_work.flops, its_work.moved_bytes
    layers[0].forward_ms, layers[0].self_forward_ms = 40, 0
    scopes = [Scope(index, "forward", (0, index) if index else (0,)) for index in range(len(work))]
    record = ProfileRecord(device="cpu", steps=1, step_ms=40, layers=layers)
    add_roofline(record, scopes, work, Limits(dtype="float32", flops_per_s=1e9, bytes_per_s=1e8, operator_ms=0.01))
    assert [layer.bound for layer in layers] == ["overhead", "compute", "memory", "overhead", "overhead"]
    assert [layer.headroom_ms for layer in layers] == pytest.approx([34, 6, 9, 10, 9], abs=0.001)
    assert (layers[1].flops_per_s, layers[2].bytes_per_s) == (4e8, 1e7)


def test_real_layers_get_the_bound_of_their_kind(fake_clock):
    model = Fn(
        lambda m, wide, long: (m.product(wide), m.copy(long), m.idle(wide)),
        product=nn.Linear(256, 256),
        copy=nn.ReLU(),
        idle=Fn(lambda _, x: spend(200)),
    )
    profile = benchsuite.profile(model, eval_step(model, torch.ones(256, 256), torch.ones(2**18)), steps=1)
    assert [layer["bound"] for layer in profile.to_dict()["layers"][1:]] == ["compute", "memory", "overhead"]
    assert str(profile).partition("Largest possible savings")[2].splitlines()[3].startswith("idle")


def test_a_long_name_keeps_the_path_that_tells_layers_apart():
    layers = {f"the_encoder_of_the_text_{number}_self_attention": nn.AdaptiveAvgPool2d(1) for number in (1, 2)}
    model = Fn(lambda m, x: [layer(x) for layer in m.children()], **layers)
    text = str(benchsuite.profile(model, eval_step(model, torch.ones(1, 4, 512, 512)), steps=2))
    assert all(name in text for name in layers)
