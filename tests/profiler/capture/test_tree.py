"""Models whose modules are traced, exported, quantised or built late."""

import io
from itertools import count

import pytest
import torch
from layers import Fn, Sleeper, eval_step, indexed, profiled, slept, timed, train_step
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx
from torch.utils import mkldnn

import benchsuite
from benchsuite.profiler.capture.tree import Tree

pytestmark = pytest.mark.filterwarnings("ignore")  # torch deprecates TorchScript and its own quantisation.
X = torch.ones(4, 32)
FLOPS, PARAMS = 24_576, 3_152


def mlp():
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 16)).eval()


def trace(model, x=X):
    return torch.jit._trace.trace(model, x)


def reloaded(script):
    stored = io.BytesIO()
    torch.jit._serialization.save(script, stored)
    return torch.jit._serialization.load(io.BytesIO(stored.getvalue()))


def params(model):
    return Tree(model).columns()["params"][0]


CONVERSIONS = {
    "traced": (trace, "script"),
    "loaded": (lambda model: reloaded(trace(model)), "script"),
    "fx": (torch.fx.symbolic_trace, None),
    "exported": (lambda model: torch.export.export(model, (X,)).module(), "exported"),
    "unflattened": (lambda model: torch.export.unflatten(torch.export.export(model, (X,))), None),
}


@pytest.mark.parametrize("as_child", [False, True])
@pytest.mark.parametrize("kind", CONVERSIONS)
def test_a_converted_module_has_its_counts_and_is_one_row_if_its_layers_cannot_be_seen(kind, as_child):
    convert, opaque = CONVERSIONS[kind]
    model = nn.Sequential(convert(mlp())) if as_child else convert(mlp())
    step, path = train_step(model, X), "0" * as_child
    profile = profiled(model, step, operators=True, stacks=True, flow=True)
    row, inner = profile[path], profile[f"{path}.2".lstrip(".")]
    assert (row["opaque"], row["calls"], row["params"], row["forward_flops"]) == (opaque, 1, PARAMS, FLOPS)
    assert row["backward_flops"] == 16_384 + 2 * 8_192
    assert (inner["params"], inner["forward_flops"]) == (1_040, None if opaque else 8_192)
    assert timed(model, step)[path]["backward_ms"] > 0


def test_a_frozen_module_says_where_its_parameters_went():
    model = torch.jit._freeze.freeze(trace(mlp()))
    profile = profiled(model, eval_step(model, X))
    assert (profile[""]["opaque"], profile[""]["forward_flops"], profile[""]["params"]) == ("script", FLOPS, 0)
    assert "frozen into constants" in profile["notes"][0]


def test_dynamic_quantisation_keeps_the_parameter_count():
    model = quantization.quantize_dynamic(mlp())
    profile = profiled(model, eval_step(model, X))
    assert [profile[path]["params"] for path in ("", "0", "2")] == [PARAMS, 2_112, 1_040]
    assert params(trace(model)) == params(reloaded(torch.jit._script.script(model))) == PARAMS


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
@pytest.mark.parametrize(
    "layer",
    [
        nn.Linear(3, 5, bias=False),
        nn.LSTM(3, 5, 2, bidirectional=True),
        nn.GRU(3, 5),
        nn.GRUCell(3, 5),
        nn.LSTMCell(3, 5),
    ],
    ids=repr,
)
def test_every_dynamically_quantised_layer_keeps_its_count(layer, dtype):
    model = quantization.quantize_dynamic(nn.Sequential(layer), dtype=dtype)
    assert not list(model.parameters())
    assert params(model) == params(layer)


def test_static_quantisation_and_other_packed_weights_keep_their_counts():
    def layers():
        return [nn.Conv2d(3, 4, 2), nn.PReLU(4), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(36, 2)]

    x, expected = torch.rand(2, 3, 4, 4), params(nn.Sequential(*layers()))
    eager = nn.Sequential(quantization.QuantStub(), *layers(), quantization.DeQuantStub()).eval()
    eager.qconfig = quantization.default_qconfig
    quantization.prepare(eager, inplace=True)(x)
    assert params(quantization.convert(eager)) == expected
    assert params(mkldnn.to_mkldnn(nn.Sequential(*layers()).eval())) == expected

    functional = Fn(lambda m, x: nn.functional.linear(x, m.weight), weight=nn.Parameter(torch.rand(5, 32)))
    prepared = quantize_fx.prepare_fx(
        nn.Sequential(functional).eval(), quantization.get_default_qconfig_mapping(), (X,)
    )
    prepared(X)
    assert params(quantize_fx.convert_fx(prepared)) == 160

    tables = nn.Sequential(nn.Embedding(7, 4), nn.EmbeddingBag(5, 4))
    tables = quantization.quantize_dynamic(tables, {"": quantization.float_qparams_weight_only_qconfig})
    assert (list(tables.parameters()), params(tables)) == ([], 48)


def builds(**makers):
    """A module that sets these attributes in its first forward, and then uses them in turn."""

    def forward(model, x):
        for name, make in makers.items():
            if getattr(model, name, None) is None:
                setattr(model, name, make())
            part = getattr(model, name)
            x = part(x) if isinstance(part, nn.Module) else x @ part
        return x

    return Fn(forward)


def in_own_loop(model, step, steps=2):
    """With no warm-up, so that the model is built inside the block."""
    with benchsuite.Profiler(model) as profiler:
        for _ in range(steps):
            step()
            profiler.step()
    return indexed(profiler.profile)


@pytest.mark.parametrize("measure", [profiled, in_own_loop])
@pytest.mark.parametrize("declared", [False, True])
def test_a_parameter_that_the_first_forward_assigns(measure, declared):
    model = builds(weight=lambda: nn.Parameter(torch.ones(10, 6)))
    if declared:
        model.register_parameter("weight", None)
    assert measure(model, train_step(model, torch.ones(2, 10)))[""]["params"] == 60


@pytest.mark.parametrize("measure", [profiled, in_own_loop])
@pytest.mark.usefixtures("fake_clock")
def test_modules_that_the_first_forward_builds_get_rows(measure):
    late = builds(block=lambda: nn.Sequential(nn.LazyLinear(6), Sleeper(20, 40)))
    model = nn.Sequential(late, Sleeper(60))
    profile = measure(model, train_step(model, torch.ones(2, 10)))
    assert sorted(layer["path"] for layer in profile["layers"]) == sorted(dict(model.named_modules()))
    assert [profile[path]["params"] for path in ("", "0", "0.block.0")] == [66] * 3
    assert (profile["0.block.0"]["type"], profile["0.block.0"]["calls"], profile["notes"]) == ("Linear", 1, [])
    assert slept(profile["0.block.1"]["forward_ms"], 20) and slept(profile["0"]["backward_ms"], 40)
    assert slept(profile["1"]["forward_ms"], 60)


@pytest.mark.usefixtures("fake_clock")
def test_a_module_that_is_built_after_some_steps_took_no_time_in_them():
    late, steps = builds(new=lambda: Sleeper(80)), count()
    model = Fn(lambda m, x: (m.old(x), next(steps) == 3 and m.late(x)), late=late, old=Sleeper(30))
    profile = in_own_loop(model, eval_step(model, X), steps=4)
    assert slept(profile["old"]["self_forward_ms"], 30) and slept(profile["late.new"]["forward_ms"], 20)
    assert slept(profile["late.new"]["forward_sd_ms"], 40) and profile["late.new"]["calls"] == 0.25


@pytest.mark.slow
@pytest.mark.parametrize("first_step", range(1, 12))
def test_a_module_may_be_built_in_any_pass(first_step):
    late, steps = builds(new=lambda: nn.Linear(32, 2)), count()
    model = Fn(lambda m, x: m.old(x).sum() + (next(steps) >= first_step and m.late(x)), late=late, old=nn.Linear(32, 4))
    profile = profiled(model, train_step(model, X), 2, operators=True, stacks=True, flow=True)
    assert (profile["old"]["forward_flops"], profile["old"]["saved_bytes"]) == (1_024, 512)
    assert not any("failed" in note for note in profile["notes"])
    assert "late.new" in profile or first_step > 6


def test_a_module_that_replaces_another_has_its_parameters_and_a_note():
    def forward(model, x):
        if isinstance(model.head, nn.Identity):
            model.head = nn.Linear(32, 2)
        return model.head(x)

    model = Fn(forward, head=nn.Identity())
    profile = in_own_loop(model, eval_step(model, X))
    assert (profile[""]["params"], profile["head"]["params"], profile["head"]["forward_ms"]) == (66, 66, None)
    assert "built or replaced head" in profile["notes"][0]
    model = Fn(forward, head=nn.Identity())
    assert profiled(model, eval_step(model, X))["head"]["forward_flops"] == 512
