"""Real inductor kernels, traced back to their layers. A custom operator that moves a fake clock gives known times."""

import subprocess
import sys

import pytest
import torch
from commands import ROOT, python_path
from fake_clock import spend
from layers import eval_step, indexed, profiled, slept, timed, train_step
from torch import nn

import benchsuite
from benchsuite.profiler.capture.torch_private import compiler, kernel_labels, table
from benchsuite.profiler.capture.torch_private.suspending import ThreadState

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fake_clock")]
X = torch.ones(4, 8)


@torch.library.custom_op("tests::compiled_nap", mutates_args=())
def nap(x: torch.Tensor, ms: torch.Tensor) -> torch.Tensor:
    spend(ms[0].item())
    return x.clone()


nap.register_fake(lambda x, _: torch.empty_like(x))
nap.register_autograd(
    lambda context, gradient: (nap(gradient, context.saved_tensors[0].flip(0)), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
)


class Nap(nn.Module):
    """Its times are data, so that every instance has the same graph."""

    def __init__(self, forward_ms, backward_ms):
        super().__init__()
        self.register_buffer("ms", torch.tensor([forward_ms, backward_ms]))

    def forward(self, x):
        return nap(x, self.ms)


class Block(nn.Module):
    def __init__(self, forward_ms, backward_ms, breaks):
        super().__init__()
        self.linear, self.relu, self.tanh = nn.Linear(8, 8), nn.ReLU(), nn.Tanh()
        self.nap, self.breaks = Nap(forward_ms, backward_ms), breaks

    def forward(self, x):
        x = self.tanh(self.relu(self.linear(x)))
        if self.breaks:
            torch._dynamo.graph_break()
        return self.nap(x)


class Net(nn.Module):
    def __init__(self, breaks=False, names=("a", "b-2")):
        super().__init__()
        self.blocks = nn.ModuleDict({names[0]: Block(20, 0, breaks), names[1]: Block(0, 40, breaks)})
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        for block in self.blocks.values():
            x = block(x)
        return self.head(x)


def in_place(model):
    model.compile()
    return model


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


def assert_naps(profile):
    first, second = profile["blocks.a.nap"], profile["blocks.b-2.nap"]
    assert slept(first["forward_ms"], 20) and slept(first["backward_ms"], 0)
    assert slept(second["forward_ms"], 0) and slept(second["backward_ms"], 40)


@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("compiled", [torch.compile, in_place])
def test_layers_have_their_eager_paths_times_and_flops(compiled, breaks):
    eager = Net(breaks)
    expected = profiled(eager, train_step(eager, X))
    model = compiled(Net(breaks))
    profile = profiled(model, train_step(model, X), 2, operators=True)
    assert_naps(profile)
    for name in ("path", "type", "calls", "forward_flops", "backward_flops", "output_shapes"):
        assert [layer[name] for layer in profile["layers"]] == [layer[name] for layer in expected["layers"]]
    # Which of the two the trace has at the top depends on torch's version.
    assert {"aten::clone", "tests::compiled_nap"} & {each["name"] for each in profile["blocks.a.nap"]["operators"]}

    paths = [layer["path"] for layer in profile["layers"]]
    groups = {
        paths[each["owner"]]: [paths[at] for at in each["layers"]]
        for each in profile["fused"]
        if each["phase"] == "forward"
    }
    assert groups["blocks.a"][:2] == ["blocks.a.relu", "blocks.a.tanh"]
    relu = profile["blocks.a.relu"]
    assert (relu["fused"], relu["forward_ms"], relu["peak_bytes"]) == (True, None, None)
    found = [
        ([paths[at] for at in each["layers"]], "graph_break" in each["reason"]) for each in profile["graph_breaks"]
    ]
    assert found == [(["blocks.a", "blocks.b-2"], True)] * breaks


def test_a_whole_compiled_step_and_a_loop_that_compiles_in_its_warm_up():
    model = Net()
    loss_of = torch.compile(lambda x: model(x).square().sum())
    with benchsuite.Profiler(model, warmup=1) as profiler:
        for _ in range(3):
            loss_of(X).backward()
            profiler.step()
    assert_naps(profile := indexed(profiler.profile))
    assert (
        profile["loss_ms"] > 0
        and profile["head"]["calls"] is None
        and "Kernels that are fused" in str(profiler.profile)
    )


def test_the_gradient_of_a_tied_weight_stays_with_its_layer():
    model = nn.Sequential(nn.Embedding(64, 8), nn.Linear(8, 64, bias=False))
    model[1].weight = model[0].weight
    compiled = torch.compile(model)
    profile = profiled(compiled, train_step(compiled, torch.arange(4)), operators=True)
    assert sum(each["calls"] for each in profile["1"]["operators"] if each["name"].endswith("mm")) == 3


def test_a_convolutions_backward_is_not_fused_with_the_layers_around_it():
    model = nn.Sequential(*(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU()) for _ in range(2)))
    compiled = torch.compile(model)
    profile = profiled(compiled, train_step(compiled, torch.ones(2, 4, 4, 4)), operators=True)
    for path in ("0.0", "1.0"):
        assert "aten::convolution_backward" in [each["name"] for each in profile[path]["operators"]]


def test_two_models_with_one_graph_keep_their_own_names_in_the_cache():
    for names in (("a", "b"), ("b", "a")):
        torch.compiler.reset()
        model = torch.compile(Net(names=names))
        assert slept(profiled(model, eval_step(model, X))[f"blocks.{names[0]}.nap"]["forward_ms"], 20)


def test_the_code_that_runs_outside_a_profile_is_inductors_own():
    model = torch.compile(Net())
    profiled(model, eval_step(model, X))
    calls = [getattr(module.call, "__func__", module.call) for module in compiler.generated_modules()]
    assert calls and not any("benchsuite" in name for call in calls for name in call.__code__.co_names)


IN_A_NEW_PROCESS = """
import torch, benchsuite
from torch._dynamo.utils import counters
from layers import eval_step, profiled
from test_compiled_graphs import Net, X
model = torch.compile(Net())
profile = profiled(model, eval_step(model, X))
print(profile["blocks.a.nap"]["forward_ms"] >= 20, counters["inductor"]["fxgraph_cache_hit"], profile["notes"])
"""


def test_a_model_that_was_compiled_before_and_one_from_a_warm_cache():
    model = torch.compile(Net())
    step = eval_step(model, X)
    step()
    profile = profiled(model, step)
    assert slept(profile["blocks.a.nap"]["forward_ms"], 20) and "compiled again" in profile["notes"][0]
    command = ["env", f"PYTHONPATH={python_path(ROOT / 'tests', ROOT / 'tests/profiler/capture')}", sys.executable]
    subprocess.run([*command, "-c", IN_A_NEW_PROCESS], check=True)  # Other tests' settings are in this process's key.
    assert subprocess.check_output([*command, "-c", IN_A_NEW_PROCESS], text=True) == "True 1 []\n"


def test_inductor_is_patched_only_while_it_compiles():
    def functions():
        return list(map(table.find, table.KERNEL_LABELS.patches))

    def failing_backend(*_):
        assert not set(functions()) & set(before)
        raise ZeroDivisionError

    before, model = functions(), torch.compile(Net())
    assert slept(profiled(model, eval_step(model, X))["blocks.a.nap"]["forward_ms"], 20)
    assert functions() == before
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        torch.compile(lambda x: x + 1, backend=failing_backend)(X)
    assert functions() == before


def test_a_module_of_another_back_end_beside_inductors_keeps_the_time_of_its_gradients():
    other = nn.Sequential(nn.Linear(8, 8))
    other[0].weight.register_post_accumulate_grad_hook(lambda _: spend(5))
    model = nn.Sequential(torch.compile(other, backend="aot_eager"), torch.compile(Net()))
    kernel_labels.label_from_now_on()
    profile = timed(model, train_step(model, X))
    assert profile["0"]["opaque"] == "compiled" and slept(profile["0"]["self_backward_ms"], 5)
    assert slept(profile["1.blocks.b-2.nap"]["backward_ms"], 40)


def test_a_script_that_resets_the_compiler_keeps_its_labels():
    kernel_labels.label_from_now_on()
    with ThreadState().followed():
        torch.compiler.reset()
        model = torch.compile(Net())
        assert slept(timed(model, eval_step(model, X))["blocks.a.nap"]["forward_ms"], 20)
