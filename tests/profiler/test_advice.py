"""Each finding, on a model that has the problem and on one that does not."""

import shlex
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from fake_clock import FakeClock, spend
from layers import Fn, Sleeper, dawdle, eval_step, resnet18, train_step
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import benchsuite
from benchsuite.cli.flags.ab_sides import entries_of, read_flags
from benchsuite.machine.cgroup import usable_cores
from benchsuite.profiler.advice import AbCommands
from benchsuite.results.spec import RunSpec
from benchsuite.versions.choosing import Versions


def found(kind, model, *inputs, make_step=eval_step, operator_ms=None):
    """The layers are timed on the fake clock. Operators have their real times, or else `operator_ms` each."""
    with FakeClock().installed():
        profile = benchsuite.profile(model, make_step(model, *inputs or [torch.ones(1)]), 1, stacks=True)
    if operator_ms:
        for site in profile._record.sites:
            site.ms = operator_ms
    advice = profile.advise()
    assert advice.unchecked == {}
    assert all(0 <= finding.saves_ms <= advice.step_ms and finding.evidence for finding in advice.findings)
    return next((finding for finding in advice.findings if finding.kind == kind), None)


def taking(ms, layer):
    forward = layer.forward
    layer.forward = lambda x: (spend(ms), forward(x))[1]
    return layer


class SlowOperators(TorchDispatchMode):
    """Each matrix product and pooling takes 12 ms inside its operator."""

    def __torch_dispatch__(self, operator, types, arguments, keywords=None):
        if "addmm" in operator.name() or "pool" in operator.name():
            spend(12)
        return operator(*arguments, **keywords or {})


def product():
    """At the fake machine's limit, it would take 10.7 ms."""
    return nn.Linear(1024, 1024), torch.ones(512, 1024)


def test_costly_layers():
    finding = found("costly_layers", nn.Sequential(Sleeper(1), Sleeper(40), Sleeper(1)))
    assert [line.split()[0] for line in finding.evidence] == ["1"]
    assert finding.saves_ms == pytest.approx(40, abs=0.01)
    assert not found("costly_layers", nn.Sequential(*(Sleeper(2) for _ in range(30))))


def _operator(number):
    @torch.library.custom_op(f"tests::even{number}", mutates_args=())
    def even(x: torch.Tensor) -> torch.Tensor:
        spend(2)
        return x.clone()

    return f"x = torch.ops.tests.even{number}(x)"


EVEN = compile("\n".join(map(_operator, range(30))), "even.py", "exec")


@pytest.mark.parametrize(("kind", "text"), [("costly_operators", "tests::dawdle"), ("costly_lines", "dawdle(x, 40")])
def test_costly_operators_and_lines(kind, text):
    finding = found(kind, taking(40, Fn(lambda _, x: dawdle(x, 40, 0))), operator_ms=40)
    assert text in finding.evidence[0]
    assert finding.saves_ms == pytest.approx(40, abs=0.01)
    assert not found(kind, Fn(lambda _, x: exec(EVEN, {"torch": torch, "x": x})), operator_ms=2)


def test_a_compiled_layer_s_lines_are_not_ranked():
    model = nn.Sequential(nn.ReLU(), torch.compile(nn.Linear(8, 8), backend="eager"))
    advice = benchsuite.profile(model, eval_step(model, torch.ones(8)), 1, stacks=True).advise()
    assert "compiled" in advice.unchecked["costly_lines"]
    assert not any(finding.command.endswith("--b=--compile") for finding in advice.findings)


class SlowAdam(torch.optim.Adam):
    def step(self):
        spend(5)


def test_a_costly_optimizer():
    def with_adam(model, x):
        optimizer, step = SlowAdam(model.parameters()), train_step(model, x)
        return lambda: (step(), optimizer.step())

    finding = found("costly_optimizer", taking(14, nn.Linear(1, 1)), make_step=with_adam)
    assert finding.saves_ms == pytest.approx(5, abs=0.01)
    assert not found("costly_optimizer", taking(16, nn.Linear(1, 1)), make_step=with_adam)


def test_python_overhead():
    finding = found("python_overhead", nn.Sequential(*(taking(0.01, nn.Linear(1, 1)) for _ in range(20))))
    assert "Linear" in finding.evidence[1] and finding.command.endswith("--b=--compile")
    with SlowOperators():
        assert not found("python_overhead", *product())


def test_far_from_the_limit():
    with SlowOperators():
        finding = found("far_from_limit", nn.MaxPool2d(5, stride=1), torch.randn(1, 4, 256, 256))
        assert not found("far_from_limit", *product())
    assert finding.evidence[0].startswith("1 × MaxPool2d") and finding.command.endswith("--b=--channels-last")


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.permute(0, 2, 3, 1).contiguous(),
        lambda x: x.to(memory_format=torch.channels_last),
        lambda x: x.transpose(1, 2).reshape(-1),
        lambda x: F.layer_norm(x.transpose(1, 3), [64]),  # It makes its input contiguous by itself.
    ],
)
def test_layout_conversions(change):
    finding = found("layout_conversions", Fn(lambda _, x: change(x).relu()), torch.ones(2, 64, 64, 64))
    assert "lambda x: " in finding.evidence[0]


def test_a_layout_copy_that_is_a_small_part_of_the_step_is_not_reported():
    model = taking(10**7, Fn(lambda _, x: x.permute(0, 2, 3, 1).contiguous()))
    assert not found("layout_conversions", model, torch.ones(2, 8, 8, 8))


def test_copies_that_keep_the_layout_are_none():
    model = Fn(lambda _, x: x.contiguous().clone().double().reshape(-1))
    assert not found("layout_conversions", model, torch.ones(2, 64, 64, 64))


def by_hand(_, x):
    scores = x @ x.transpose(-1, -2) / 8
    return scores.softmax(dim=-1) @ x


def test_attention_that_misses_the_fused_kernel():
    x = torch.ones(1, 2, 64, 16, requires_grad=True)
    finding = found("unfused_attention", Fn(by_hand), x, make_step=train_step)
    assert sorted(line.rpartition(": ")[2][:6] for line in finding.evidence) == ["return", "scores"]
    dropping = Fn(lambda _, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1))
    assert "fell back" in found("unfused_attention", dropping, x).remedy
    assert not found("unfused_attention", Fn(lambda _, x: F.scaled_dot_product_attention(x, x, x)), x)
    assert not found("unfused_attention", Fn(lambda _, x: ((x @ x.mT @ x).softmax(dim=-1), x.mT @ x)), x)


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: x if x.any() else -x,
        lambda x: x[x > 0],
        lambda x: x.repeat(2).index_put_([x.repeat(2) > 0], x.repeat(2)),
    ],
)
def test_host_synchronisation(wait):
    finding = found("host_synchronisation", Fn(lambda _, x: wait(x)))
    assert finding.evidence[0].startswith("1 call(s)") and "test_advice.py" in finding.evidence[1]


def test_what_would_not_wait_on_an_accelerator_is_no_synchronisation():
    model = Fn(lambda m, x: m.linear(x[torch.tensor([0])] * F.one_hot(x.long(), 2)[0, 1]), linear=nn.Linear(1, 1))
    optimizer = torch.optim.Adam(model.parameters())
    assert not found("host_synchronisation", model, make_step=lambda *a: lambda: (train_step(*a)(), optimizer.step()))


def test_gradients_recorded_in_eval():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU()).eval(), torch.ones(100, 8)
    assert found("gradients_in_eval", model, x, make_step=lambda *_: lambda: model(x)).saves_bytes == 2 * 100 * 8 * 4
    assert not found("gradients_in_eval", model, x)
    assert not found("gradients_in_eval", model, x, make_step=train_step)


def test_more_threads_than_cores(monkeypatch):
    before, cores = torch.get_num_threads(), max(int(usable_cores()), 1)
    try:
        torch.set_num_threads(cores + 1)
        finding = found("too_many_threads", nn.ReLU())
        torch.set_num_threads(1)
        assert not found("too_many_threads", nn.ReLU())
    finally:
        torch.set_num_threads(before)
    assert finding.command.endswith(f"--threads={cores + 1} --b='--threads {cores}'")


def test_an_idle_accelerator_is_judged_by_the_clean_step():
    """The device is simulated; tests/gpu has a real one. Tracing slows the host, which adds idle time."""
    record = replace(resnet18()[1]._record, device="cuda", step_ms=100.0, device_idle_ms=60.0)
    for clean_ms, saving in ((80.0, [40.0]), (45.0, [])):
        findings = benchsuite.Profile(replace(record, clean_step_ms=clean_ms)).advise().findings
        assert [finding.saves_ms for finding in findings if finding.kind == "idle_accelerator"] == saving


def test_it_says_what_it_could_not_check():
    model = nn.Linear(2, 2)
    advice = benchsuite.profile(model, eval_step(model, torch.ones(2)), 1).advise()
    assert "Not checked: costly_lines, layout_conversions, unfused_attention, host_synchronisation. " in str(advice)
    with benchsuite.Profiler(model) as profiler:
        pass
    assert profiler.profile.advise().unchecked.keys() > advice.unchecked.keys()


@pytest.mark.parametrize("command_of", [AbCommands.compiled, AbCommands.graphed, AbCommands.other_layout])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"test": "train", "precision": "bf16", "channels_last": True, "threads": 3, "env": {"A": "it's $(b)"}},
        {"compile": True, "dynamic_shapes": True, "seed": 4, "device": "cuda:1"},
    ],
)
def test_a_command_s_side_a_is_the_run_itself(command_of, settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spec = RunSpec(model="resnet18", batch_size=1, weights="random", data="synthetic", **settings)
    with Versions(pytest.fail) as versions:
        [entry] = entries_of(read_flags(shlex.split(command_of(AbCommands(spec)))[2:]), 0.02, versions, pytest.fail)
    assert entry.ab.a.spec == spec != entry.ab.b.spec
