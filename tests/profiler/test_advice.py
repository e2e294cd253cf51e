"""Each finding, on a model that has the problem and on one that does not."""

import mmap
import shlex
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from fake_clock import FakeClock, spend
from layers import Fn, eval_step, resnet18, train_step
from reported import real_profile
from torch import nn

import benchsuite
from benchsuite.cli.flags.ab_sides import entries_of, read_flags
from benchsuite.machine.cgroup import usable_cores
from benchsuite.profiler.advice import advise
from benchsuite.profiler.advice.candidates import candidates_for
from benchsuite.profiler.advice.findings import ProfiledRun
from benchsuite.results.modes import TraceTotals
from benchsuite.results.spec import RunSpec
from benchsuite.results.store import new_result
from benchsuite.versions.choosing import Versions


def found(kind, model, *inputs, make_step=eval_step):
    """The layers are timed on the fake clock, and operators have their real times."""
    with FakeClock().installed():
        profile = benchsuite.profile(model, make_step(model, *inputs or [torch.ones(1)]), 1, stacks=True)
    advice = profile.advise()
    assert advice.unchecked == {}
    assert all(0 <= finding.saves_ms <= advice.step_ms and finding.evidence for finding in advice.findings)
    return next((finding for finding in advice.findings if finding.kind == kind), None)


def taking(ms, layer):
    forward = layer.forward
    layer.forward = lambda x: (spend(ms), forward(x))[1]
    return layer


def test_what_only_repeats_the_profile_is_no_finding():
    model = taking(40, nn.Linear(1, 1))
    with FakeClock().installed():
        findings = benchsuite.profile(model, eval_step(model, torch.ones(1)), 1, stacks=True).advise().findings
    assert {finding.kind for finding in findings} <= {"full_precision"}


def test_an_optimizer_that_is_not_fused():
    def with_adam(**options):
        def make_step(model, x):
            optimizer, step = torch.optim.Adam(model.parameters(), **options), train_step(model, x)
            optimizer.register_step_pre_hook(lambda *_: spend(5))
            return lambda: (step(), optimizer.step())

        return make_step

    finding = found("costly_optimizer", taking(14, nn.Linear(1, 1)), make_step=with_adam())
    assert finding.saves_ms == pytest.approx(5, abs=0.01) and finding.how.startswith(
        "torch.optim.Adam(..., fused=True)"
    )
    assert not found("costly_optimizer", taking(14, nn.Linear(1, 1)), make_step=with_adam(fused=True))
    assert not found("costly_optimizer", taking(400, nn.Linear(1, 1)), make_step=with_adam())


@pytest.mark.parametrize(("optimizer_share", "first"), [(0.8, "costly_optimizer"), (0.1, "page_faults")])
def test_page_faults_in_the_optimizer_count_for_fusing_it(optimizer_share, first):
    record = real_profile()
    faults = {"page_faults": 1000, "page_fault_ns": 600 * record.step_ms, "slowdown": 1.0, "has_bf16": False}
    fusable = {"fusable_optimizers": ["Adam"], "optimizer_ms": optimizer_share * record.step_ms}
    assert advise(replace(record, clean_step_ms=record.step_ms, **faults, **fusable), None).findings[0].kind == first


@pytest.mark.parametrize(
    ("is_on_request", "env", "is_offered"),
    [(True, {}, True), (False, {}, False), (True, {"GLIBC_TUNABLES": "x"}, False)],
)
def test_huge_pages_are_tried_only_where_they_must_be_asked_for(is_on_request, env, is_offered, monkeypatch):
    monkeypatch.setattr("benchsuite.profiler.advice.candidates.has_huge_pages_on_request", lambda: is_on_request)
    run = ProfiledRun(real_profile(), new_result(RunSpec(model="resnet18", env=env), "ok"))
    assert ("huge pages" in [candidate.name for candidate in candidates_for(run)]) == is_offered


def test_convolutions_in_the_contiguous_format():
    model, x = taking(10, nn.Conv2d(2, 2, 3)), torch.ones(1, 2, 4, 4)
    assert "channels_last" in found("memory_format", model, x).how
    assert not found("memory_format", model.to(memory_format=torch.channels_last), x)


def test_page_faults_are_counted_and_named_as_a_layer_s_bottleneck():
    def touch(_, x):
        with mmap.mmap(-1, 2**14 * mmap.PAGESIZE) as memory:
            memory[:: mmap.PAGESIZE] = bytes(2**14)
        return x + 1

    model = nn.Sequential(nn.Linear(1, 1), Fn(touch))
    profile = benchsuite.profile(model, eval_step(model, torch.ones(1)), 3)
    _, quiet, faulting = profile.to_dict()["layers"]
    assert faulting["self_page_faults"] == pytest.approx(2**14, rel=0.05) and quiet["self_page_faults"] < 100
    [finding] = (each for each in profile.advise().findings if each.kind == "page_faults")
    assert "were in: 1 16," in finding.evidence[1] and "MALLOC_TRIM_THRESHOLD_" in finding.how


def test_a_compiled_model_is_told_of_its_break_and_not_to_compile():
    def broken(layer, x):
        x = layer.linear(x)
        torch._dynamo.graph_break()
        return x.relu()

    torch._dynamo.utils.graph_break_reasons.clear()  # Other tests have breaks in the same class.
    model = torch.compile(Fn(broken, linear=nn.Linear(8, 8)), backend="eager")
    findings = {
        each.kind: each for each in benchsuite.profile(model, eval_step(model, torch.ones(8)), 1).advise().findings
    }
    assert "test_advice.py" in findings["graph_breaks"].evidence[0] and "unfused_operators" not in findings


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
    assert finding.how == f"torch.set_num_threads({cores})"


def test_an_idle_accelerator_is_judged_by_the_clean_step():
    """The device is simulated; tests/gpu has a real one. Tracing slows the host, which adds idle time."""
    record = replace(resnet18()[1]._record, device="cuda", step_ms=100.0, device_idle_ms=60.0)
    for clean_ms, saving in ((80.0, [40.0]), (45.0, [])):
        findings = benchsuite.Profile(replace(record, clean_step_ms=clean_ms)).advise().findings
        assert [finding.saves_ms for finding in findings if finding.kind == "idle_accelerator"] == saving


def test_it_says_what_it_could_not_check():
    model = nn.Linear(2, 2)
    advice = benchsuite.profile(model, eval_step(model, torch.ones(2)), 1).advise()
    assert "Not checked: layout_conversions, unfused_attention, host_synchronisation. " in str(advice)
    with benchsuite.Profiler(model) as profiler:
        pass
    assert profiler.profile.advise().unchecked.keys() > advice.unchecked.keys()


def advice_on(spec=None, result=None, **fields):
    """On resnet18's profile with other fields. tests/gpu has real devices, and tests/profiler/imported real traces."""
    result = replace(new_result(spec or RunSpec(model="t", kind="trace", device="cuda"), "ok"), **result or {})
    return {each.kind: each for each in advise(replace(resnet18()[1]._record, **fields), result).findings}


def test_an_idle_device_is_given_its_cause_even_without_a_clean_step():
    causes = {"data": 0.0, "synchronization": 70.0, "host": 6.0, "device": 0.0}
    fields = {"device": "cuda", "step_ms": 100.0, "clean_step_ms": None, "device_idle_ms": 76.0}
    finding = advice_on(**fields, idle_ms_by_cause=causes)["idle_accelerator"]
    assert (
        "76% of the step" in finding.evidence[0] and "92% of that is after the host has waited" in finding.evidence[1]
    )
    assert "item()" in finding.remedy and finding.command is None


@pytest.mark.parametrize(("gap_ms", "wants_graphs"), [(0.1, True), (60.0, False)])
def test_cuda_graphs_are_no_remedy_for_one_long_pause(gap_ms, wants_graphs):
    causes = {"data": 0.0, "synchronization": 0.0, "host": 76.0, "device": 0.0}
    fields = {"device": "cuda", "step_ms": 100.0, "clean_step_ms": None, "device_idle_ms": 76.0}
    activity = [SimpleNamespace(owner="outside", idle_ms=76.0, longest_gap_ms=gap_ms)]
    finding = advice_on(**fields, idle_ms_by_cause=causes, device_activity=activity)["idle_accelerator"]
    assert (bool(finding.how), "One gap" in finding.remedy) == (wants_graphs, not wants_graphs)


def test_communication_comes_with_its_overlap():
    totals = TraceTotals(file="t", device_activities=1, busy_ms=1, module_frames=0, unlaunched=0, communication_ms=80)
    fields = {"device": "cuda", "step_ms": 100.0, "clean_step_ms": None, "device_idle_ms": 0.0}
    findings = advice_on(result={"imported": totals}, **fields, communication_ms={"all_reduce": 60.0})
    assert next(iter(findings)) == "exposed_communication"
    assert findings["exposed_communication"].evidence == [
        "all_reduce: 60% of the step",
        "Of the collectives' 80.000 ms, 25% overlaps with computing",
    ]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"test": "train", "precision": "bf16", "fused_optimizer": True, "threads": 3, "env": {"A": "it's $(b)"}},
        {"compile": True, "dynamic_shapes": True, "seed": 4, "device": "cuda:1", "precision": "torch_default"},
    ],
)
def test_a_command_s_side_a_is_the_run_itself_and_side_b_the_candidate(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spec = RunSpec(model="resnet18", batch_size=1, weights="random", data="synthetic", **settings)
    run = ProfiledRun(resnet18()[1]._record, new_result(spec, "ok"))
    candidates = candidates_for(run)
    assert candidates
    for candidate in candidates:
        with Versions(pytest.fail) as versions:
            flags = read_flags(shlex.split(run.ab_command(candidate.flags))[2:])
            [entry] = entries_of(flags, 0.02, versions, pytest.fail)
        assert (entry.ab.a.spec, entry.ab.b.spec) == (spec, candidate.applied_to(spec))
