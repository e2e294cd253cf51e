"""The passes that find each operator's Python line, and the flow of data."""

import time

import pytest
import torch
from layers import Fn, by_name, dawdle, eval_step, resnet18, slept, torch_state, train_step
from torch import nn
from torch.utils.checkpoint import checkpoint

import benchsuite


def lines(model, step, **options):
    table = benchsuite.profile(model, step, 1, stacks=True).query("line", **options)
    return {row["code"]: row for row in table.rows}


def flow(model, *inputs, **options):
    table = benchsuite.profile(model, eval_step(model, *inputs), 1, flow=True).query("flow", **options)
    return {row["name"]: row["inputs"] for row in table.rows}


class Lines(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(8, 8))

    def forward(self, x):
        x = x @ self.weight
        x = dawdle(x, 20, 60)
        return dawdle(x, 40, 0)


@pytest.mark.reads_the_clock
def test_a_line_has_its_operators_time_and_that_of_their_gradients():
    model = Lines()
    rows = lines(model, train_step(model, torch.ones(4, 8)))
    product, first, second = (
        rows[code] for code in ("x = x @ self.weight", "x = dawdle(x, 20, 60)", "return dawdle(x, 40, 0)")
    )
    assert slept(first["forward_ms"], 20) and slept(first["backward_ms"], 60)
    assert slept(second["forward_ms"], 40) and slept(second["backward_ms"], 0)
    assert (product["flops"], product["peak_bytes"]) == (2 * (2 * 4 * 8 * 8), 8 * 8 * 4)
    assert (
        product["name"]
        == f"tests/profiler/passes/test_stacks.py:{Lines.forward.__code__.co_firstlineno + 1}:Lines.forward"
    )


def test_the_gradient_of_a_change_in_place_to_a_view_goes_to_its_own_line():
    def forward(_, x):
        x = x * 2
        x[0].sin_()
        return x.cos()

    model = Fn(forward)
    rows = lines(model, train_step(model, torch.ones(2, 2, requires_grad=True)), columns="code,operators")
    assert "aten::cos" in rows["x[0].sin_()"]["operators"]
    assert "aten::copy_" not in rows["return x.cos()"]["operators"]


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_is_on_its_line_and_not_in_its_flops(reentrant):
    model = Fn(lambda m, x: checkpoint(m.inner, x, use_reentrant=reentrant), inner=Lines())
    rows = lines(model, train_step(model, torch.ones(4, 8, requires_grad=True)))
    assert rows["x = x @ self.weight"]["flops"] == 3 * (2 * 4 * 8 * 8)
    assert rows["x = dawdle(x, 20, 60)"]["backward_ms"] >= 60 + 20 * reentrant


def test_the_stack_runs_from_the_step_to_the_layer_without_torch_s_plumbing():
    rows = resnet18()[1].query("stack", within="fc", columns="code").rows
    assert [(row["name"].rpartition(":")[2], row["depth"]) for row in rows if "backward" not in row["code"]][-3:] == [
        ("ResNet.forward", 1),
        ("ResNet._forward_impl", 2),
        ("Linear.forward", 3),
    ]


def test_both_passes_name_and_count_operators_alike():
    data = resnet18()[1].to_dict()
    for name in ("aten::conv2d", "aten::batch_norm", "aten::linear", "aten::threshold_backward"):
        traced = sum(row["calls"] for layer in data["layers"] for row in layer["operators"] if row["name"] == name)
        assert sum(site["calls"] for site in data["sites"] if site["name"] == name) == traced > 0


def test_a_compiled_layer_has_lines_and_flops_but_no_time_there():
    model = nn.Sequential(torch.compile(nn.Linear(8, 8), backend="eager"), nn.Linear(8, 8))
    profile = benchsuite.profile(model, eval_step(model, torch.ones(1, 8)), 1, stacks=True)
    (compiled,), (plain,) = (profile.query("line", within=path).rows for path in "01")
    assert (compiled["flops"], compiled["total_ms"], plain["total_ms"] > 0) == (128, None, True)
    assert "their time is left out" in str(profile.query("stack"))


def test_a_fused_layer_stays_fused_under_inference_mode():
    model = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval()
    step = torch.inference_mode()(eval_step(model, torch.ones(1, 4, 16)))
    assert "aten::_transformer_encoder_layer_fwd" in by_name(
        benchsuite.profile(model, step, 1, stacks=True).query("operator")
    )


@pytest.mark.parametrize(("further", "steps"), [("stacks", 3), ("flow", 1), ("call_graph", 1)])
def test_a_pass_takes_its_own_steps_and_leaves_nothing_behind_if_one_raises(further, steps):
    model, before, calls = nn.Linear(2, 2), torch_state(), []

    def step():
        calls.append(model(torch.ones(2 if len(calls) != failing else 3)))

    failing = None
    benchsuite.profile(model, step, 2, **{further: True})
    assert len(calls) == 8 + steps
    failing = len(calls) + 8
    with pytest.raises(RuntimeError, match=r"shapes|size"):
        benchsuite.profile(model, step, 2, **{further: True})
    assert torch_state() == before


def test_a_residual_block_s_flow():
    rows = by_name(resnet18()[1].query("flow"))
    assert rows["conv1"]["inputs"] == ["(input)"]
    assert rows["layer2.0.downsample.0"]["inputs"] == rows["layer2.0.conv1"]["inputs"] == ["layer1.1.relu"]
    assert rows["layer2.0"]["inputs"] == ["layer2.0.bn2", "layer2.0.downsample.1"]
    blocks = by_name(resnet18()[1].query("flow", depth=1))
    assert (blocks["layer3"]["inputs"], "layer3.0" in blocks) == (["layer2"], False)
    assert blocks["layer3"]["total_ms"] == pytest.approx(by_name(resnet18()[1].query())["layer3"]["total_ms"])


def test_flow_follows_the_data_and_not_the_order_of_calls():
    def forward(m, x):
        a, b = m.a(x), m.b(x)
        m.writes(a[0])
        return m.c(m.flat(b)), m.d(a), m.blank(b)

    linears = {name: nn.Linear(2, 2) for name in "abd"}
    others = {"writes": nn.ReLU(inplace=True), "flat": nn.Flatten(0), "c": nn.Linear(4, 1)}
    model = Fn(forward, **linears, **others, blank=Fn(lambda _, x: torch.zeros_like(x)))
    assert flow(model, torch.ones(2, 2)) == {
        **{"a": ["(input)"], "b": ["(input)"], "(model)": ["a"], "writes": ["(model)"]},
        **{"flat": ["b"], "c": ["flat"], "d": ["writes"], "blank": []},
    }


@torch.library.custom_op("tests::takes_only_tensors", mutates_args=())
def takes_only_tensors(x: torch.Tensor) -> torch.Tensor:
    time.sleep(0.02)
    return x.clone()


@pytest.mark.parametrize("stacks", [False, True])
@pytest.mark.parametrize(
    "call", [takes_only_tensors, torch.ops.tests.takes_only_tensors], ids=["function", "torch.ops"]
)
def test_a_custom_operator_that_skips_the_cpp_dispatcher_has_its_time(call, stacks):
    model = Fn(lambda _, x: call(x))
    before = torch.ops.tests.takes_only_tensors.default._op
    profile = benchsuite.profile(model, eval_step(model, torch.ones(1)), 1, operators=True, stacks=stacks)
    (row,) = profile.query("operator").rows
    assert row["name"] == "tests::takes_only_tensors"
    assert row["total_ms"] >= 19.5
    if stacks:
        assert profile.query("line").rows[0]["total_ms"] >= 19.5
    assert type(torch.ops.tests.takes_only_tensors.default._op) is type(before)
