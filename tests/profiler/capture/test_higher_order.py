"""`torch.cond` and its relatives count as the same control flow in Python, and the step stays as it is."""

import threading

import pytest
import torch
import torch.nn.functional as F
from counted import flops, forward_flops
from layers import Fn, eval_step, profiled, torch_state, train_step
from torch import nn
from torch._higher_order_ops import InvokeQuant, associative_scan, scan
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops.out_dtype import out_dtype

pytestmark = pytest.mark.slow
PRODUCT = 2 * 3 * 16 * 16


def cond(m, x):
    return torch.cond(x.sum() > 0, m.a, m.b, (x,))


def while_loop(m, x):
    return torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, m.a(x).tanh()), (torch.tensor(0), x))[1]


def scanned(m, x):
    def combine(state, row):
        state = m.a(state + row).tanh()
        return state, state.clone()

    return scan(combine, torch.zeros(3, 16), x.expand(4, 3, 16).clone())


def mapped(m, x):
    return map_rows(lambda row: cond(m, row), torch.stack([x, -x]))


def two_layers(function):
    return Fn(function, a=nn.Linear(16, 16), b=nn.Linear(16, 16))


@pytest.mark.parametrize(("function", "products"), [(cond, 1), (while_loop, 3), (scanned, 4), (mapped, 2)])
def test_control_flow_is_counted_and_the_step_is_unchanged(function, products):
    model, x, results = two_layers(function), torch.ones(3, 16, requires_grad=True), []
    train, before = train_step(model, x), torch_state()

    def step():
        x.grad = None
        train()
        results.append([x.grad, *(parameter.grad for parameter in model.parameters())])

    profile = profiled(model, step, stacks=True, flow=True)
    root = profile[""]
    assert (root["forward_flops"], root["backward_flops"]) == (products * PRODUCT, 2 * products * PRODUCT)
    assert (profile["uncounted"], profile["notes"], torch_state()) == ([], [], before)
    assert sum(site["flops"] or 0 for site in profile["sites"]) == 3 * products * PRODUCT + root["recompute_flops"]
    assert results[0][1].any()
    for result in results:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)
    assert flops(model, eval_step(model, x))[0] == products * PRODUCT


@pytest.mark.parametrize("compiled", [False, True])
def test_cond_in_training(compiled):
    model = torch.compile(two_layers(cond), backend="aot_eager") if compiled else two_layers(cond)
    root, *inside = profiled(model, train_step(model, torch.ones(3, 16)))["layers"]
    assert [root[f"{phase}_flops"] for phase in ("forward", "backward", "recompute")] == [1536] * 3
    assert root["opaque"] == ("compiled" if compiled else "partly compiled")
    assert {layer["forward_flops"] for layer in inside} == {None}


def test_counting_a_branch_starts_no_thread(monkeypatch):
    model = two_layers(cond)
    step = train_step(model, torch.ones(3, 16))
    step()
    monkeypatch.setattr("tqdm.tqdm.monitor", None)  # As in a new process.
    threads = set(threading.enumerate())
    assert flops(model, step) == (PRODUCT, PRODUCT)
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize("function", [while_loop, scanned])
def test_what_a_loop_keeps_for_backward_is_unknown(function):
    model = nn.Sequential(nn.Linear(16, 16), two_layers(function))
    profile = profiled(model, train_step(model, torch.ones(3, 16)))
    assert [profile[path]["saved_bytes"] for path in ("", "0", "1")] == [None, 192, None]
    assert [profile[path]["self_saved_bytes"] for path in ("", "0", "1")] == [0, 192, None]


@pytest.mark.parametrize(
    ("make", "products"),
    [
        (lambda: two_layers(lambda m, x: torch.vmap(lambda row: cond(m, row))(x)), 2),
        (lambda: Fn(cond, a=nn.Tanh(), b=nn.Sigmoid()), 0),
    ],
)
def test_layers_in_a_branch_have_nulls_under_vmap_and_without_weights(make, products):
    model = make()
    root, *inside = profiled(model, train_step(model, torch.ones(3, 16, requires_grad=True)))["layers"]
    assert (root["opaque"], root["forward_flops"]) == ("partly compiled", products * PRODUCT)
    assert {layer[name] for layer in inside for name in ("calls", "forward_flops", "forward_ms")} == {None}


def test_only_the_branch_that_ran_counts():
    model = Fn(cond, a=nn.Linear(16, 16), b=nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16)))
    assert [forward_flops(model, sign * torch.ones(3, 16)) for sign in (1, -1)] == [PRODUCT, 2 * PRODUCT]


def test_a_layer_that_also_runs_outside_a_branch_keeps_its_row():
    model = two_layers(lambda m, x: cond(m, m.a(x).abs()))
    profile = profiled(model, eval_step(model, torch.ones(3, 16)))
    assert [profile[path]["forward_flops"] for path in ("", "a", "b")] == [2 * PRODUCT, PRODUCT, None]


def test_the_flow_passes_through_a_loop():
    model = nn.Sequential(two_layers(mapped), nn.ReLU())
    profile = profiled(model, eval_step(model, torch.ones(3, 16)), flow=True)
    assert profile["flow"][-1]["inputs"] == [1]


def test_an_exported_model():
    x = torch.ones(3, 16)
    assert forward_flops(torch.export.export(two_layers(cond), (x,)).module(), x) == PRODUCT


def test_attention_inside_a_branch():
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    x = torch.ones(1, 2, 4, 8, requires_grad=True)
    plain, branching = Fn(lambda _, x: attend(x)), Fn(lambda _, x: torch.cond(x.sum() > 0, attend, attend, (x,)))
    assert flops(branching, train_step(branching, x)) == flops(plain, train_step(plain, x))


def test_an_associative_scan_counts_the_products_that_it_ran():
    matrices = torch.ones(4, 8, 8)
    # Two pairs, the product of the pairs, and the third prefix.
    assert forward_flops(associative_scan, torch.matmul, matrices, 0, combine_mode="generic") == 4 * 2 * 8**3
    assert forward_flops(associative_scan, torch.mul, matrices, 0) == 0


@pytest.mark.parametrize(
    "product",
    [
        lambda a, b: out_dtype(torch.ops.aten.mm.default, torch.int32, a.char(), b.char()),
        lambda a, b: pytest.importorskip("torch._higher_order_ops.flex_gemm").flex_gemm(torch.mm, (a, b), torch.relu),
        lambda a, b: InvokeQuant()(torch.fx.symbolic_trace(lambda a, b: (a @ b,)), a, b),
    ],
)
def test_other_higher_order_operators(product):
    assert forward_flops(product, torch.ones(3, 16), torch.ones(16, 16)) == PRODUCT
