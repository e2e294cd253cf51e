"""Traces that lose kernels, or have none. The answer is the right time or a null with its cause, and never a zero."""

import time

import pytest
import torch
from commands import QUICK
from layers import eval_step, indexed
from spins import CUDA, in_a_new_process, spinner, spins, x
from torch import nn

import benchsuite
from benchsuite.compat import torchprof
from benchsuite.profiler.capture import tracer
from benchsuite.profiler.capture.torch_private import kineto

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def untried_gpu(monkeypatch):
    """What one test learns of the GPU's time stamps must not reach the next."""
    monkeypatch.setattr(tracer, "_abilities", {})


@pytest.fixture
def traces(monkeypatch):
    """Grows by the options of each trace that is opened."""
    opened, traced = [], kineto.traced
    monkeypatch.setattr(kineto, "traced", lambda device, **how: (opened.append(how), traced(device, **how))[1])
    return opened


def network():
    return nn.Sequential(spinner(forward=1), nn.Sequential(nn.Linear(4, 4), nn.Tanh()), nn.ReLU()).to(CUDA)


def profile_of(model, steps=3, **options):
    return benchsuite.profile(model, eval_step(model, x()), steps, **options)


def test_a_profile_on_the_cpu_first_spoils_none_on_the_gpu(monkeypatch):
    code = """
on_gpu, on_cpu = nn.Linear(4, 4).cuda(), nn.Linear(4, 4)
profiled(on_cpu, eval_step(on_cpu, torch.ones(4)))
assert profiled(on_gpu, eval_step(on_gpu, x()))[""]["forward_ms"] > 0
"""
    in_a_new_process(code, monkeypatch)


def test_after_the_user_s_own_cpu_trace_there_are_times_or_the_cause(monkeypatch):
    code = """
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
    pass
model = nn.Linear(4, 4).cuda()
profile = benchsuite.profile(model, eval_step(model, x())).to_dict()
time_ms = profile["layers"][0]["forward_ms"]
assert "first trace was for the CPU only" in profile["notes"][0] if time_ms is None else time_ms > 0, profile["notes"]
"""
    in_a_new_process(code, monkeypatch)


def test_clean_steps_come_before_the_first_trace(monkeypatch):
    """Each step after that trace is slower here, as it is with CUPTI attached."""
    code = """
import time
from benchsuite.profiler.capture.torch_private.kineto import has_traced_cuda
model = Fn(lambda _, t: (time.sleep(0.1 * has_traced_cuda()), t + 1)[1])
first, second = (profiled(model, eval_step(model, x()), 3, device=CUDA) for _ in range(2))
assert first["clean_step_ms"] < 50 < second["clean_step_ms"]
assert ["traced before" in " ".join(each["notes"]) for each in (first, second)] == [False, True]
"""
    in_a_new_process(code, monkeypatch)


def test_many_steps_share_a_trace_and_a_long_loop_has_several(traces, monkeypatch):
    model = nn.Linear(4, 4).to(CUDA)

    def loop(steps):
        traces.clear()
        with benchsuite.Profiler(model) as profiler:
            for _ in range(steps):
                eval_step(model, x())()
                profiler.step()
        assert indexed(profiler.profile)["steps"] == steps
        return len(traces)

    monkeypatch.setattr(tracer, "TRACE_S", 1000)
    loop(1)
    assert loop(50) == 1
    monkeypatch.setattr(tracer, "TRACE_S", 0)
    assert loop(5) == 6
    assert not kineto.tracer_is_busy()


def test_a_step_that_raises_ends_the_trace_and_keeps_the_steps_before():
    model = network()
    with pytest.raises(KeyError), benchsuite.Profiler(model) as profiler:
        eval_step(model, x())()
        profiler.step()
        eval_step(model, x())()
        raise KeyError
    profile = indexed(profiler.profile)
    assert (profile["steps"], profile["0"]["forward_ms"], kineto.tracer_is_busy()) == (1, spins(1), False)


def test_where_the_clocks_differ_the_marks_go_into_the_trace(traces, monkeypatch):
    monkeypatch.setattr(tracer.time, "time_ns", lambda read=time.time_ns: read() + 5_000_000)
    profile = indexed(profile_of(network()))
    assert (profile["0"]["forward_ms"], profile["1"]["forward_ms"]) == (spins(1), spins(0))
    assert traces[-1] == {"kernels": True, "operators": True, "memory": False}


@pytest.mark.null_gpu
@pytest.mark.parametrize("skew_us", [-1000, 1000, -25_000, -200_000, 200_000])
def test_wrong_time_stamps_change_no_time(skew_us, monkeypatch):
    monkeypatch.setenv("NULLGPU_SKEW_US", str(skew_us))
    profile = indexed(profile_of(network(), operators=True, stacks=True))
    assert (profile["steps"], profile["lost_kernels"], profile["0"]["forward_ms"]) == (3, 0, spins(1))
    assert sum(row["ms"] for row in profile["0"]["operators"]) == spins(1)
    assert sum(row["idle_ms"] for row in profile["device_activity"]) <= profile["device_idle_ms"]


@pytest.mark.null_gpu
def test_stamps_that_go_wrong_later_cost_steps_once(monkeypatch):
    model = network()
    profile_of(model)
    monkeypatch.setenv("NULLGPU_SKEW_US", "-25000")
    hurt, after = (indexed(profile_of(model, 10, operators=True)) for _ in range(2))
    assert 0 < hurt["steps"] < after["steps"] == 10 and hurt["lost_kernels"] > after["lost_kernels"] == 0
    assert f"leaves out {10 - hurt['steps']} of its 10 steps. The trace lost" in hurt["notes"][0]
    assert (hurt["0"]["forward_ms"], len(hurt["0"]["operators"][0]["samples"])) == (spins(1), hurt["steps"])


@pytest.mark.null_gpu
def test_a_lost_kernel_makes_its_layer_and_their_sums_null(monkeypatch):
    monkeypatch.setenv("NULLGPU_DROP", "tanh")
    made = profile_of(network(), operators=True, stacks=True)
    profile = made.to_dict()
    times = {layer["path"]: layer["forward_ms"] for layer in profile["layers"]}
    assert [path for path, ms in times.items() if ms is None] == ["", "1", "1.1"]
    assert (times["0"], profile["lost_kernels"], profile["device_idle_ms"]) == (spins(1), 3, None)
    assert [note.partition(" kernel(s).")[0] for note in made._warnings] == [
        "Some layers have no kernel times, and so the step has no total. The trace lost 3",
        "Python lines have no kernel times. The trace lost 3",
        "Operators have no kernel times. The trace lost 3",
    ]
    assert {row["total_ms"] for view in ("operator", "line") for row in made.query(view).rows} == {None}
    assert [row["total_ms"] for row in made.query("type", name="Tanh").rows] == [None]
    assert [row["total_ms"] for row in made.query(name="1", step=1).rows] == [None]
    assert made.table() and made.advise().text()


@pytest.mark.null_gpu
def test_torchprof_s_columns_stay_empty_when_kernels_are_lost(monkeypatch):
    monkeypatch.setenv("NULLGPU_DROP", "tanh")
    model = network()
    with pytest.warns(UserWarning, match="lost 1 kernel"), torchprof.Profile(model, use_cuda=True) as prof:
        model(x())
    assert [cell.strip() for cell in str(prof).splitlines()[-1].split("|")][3:5] == ["-", "-"]


@pytest.mark.null_gpu
@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"NULLGPU_DENY": "1"}, "CUPTI refuses to trace the GPU (CUPTI_ERROR_INSUFFICIENT_PRIVILEGES)"),
        ({"NULLGPU_SKEW_US": "-100000000"}, "The trace lost 2 kernel(s)"),
    ],
)
def test_a_run_warns_of_each_pass_that_gave_nothing(shell, env, cause):
    printed = shell("run", "toys.py:fine", "-d", "cuda", *QUICK[:-1], "--profile", **env).stdout
    (result,) = shell.results()
    losses = [warning.partition(f". {cause}")[0] for warning in result["warnings"] if cause in warning]
    assert losses == [
        "No kernel times could be read from cuda:0: layers have host times only",
        "Operators have no kernel times",
        "Comparisons cannot name this run's layers",
        "Comparisons cannot name this run's operators",
    ]
    assert printed.count("No kernel times could be read") == 1
    root = result["profile"]["layers"][0]
    assert (root["forward_ms"], result["gpu"]["busy_share"], root["host_forward_ms"] > 0) == (None, None, True)
    shell("report", "latest", "-o", "page.html")


def test_an_allocator_that_reports_nothing_is_a_warning(shell):
    shell("run", "toys.py:fine", "-d", "cuda", *QUICK[:-1], "--env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1")
    (result,) = shell.results()
    assert any(warning.startswith("Layers have no memory") for warning in result["warnings"])
    assert (result["profile"]["peak_bytes"], result["memory"]["device_peak_bytes"]) == (None, None)


def test_inside_torch_s_profiler_the_note_says_so():
    model = network()
    with torch.profiler.profile(), benchsuite.Profiler(model) as profiler:
        model(x())
    assert "torch.profiler is running" in profiler.profile.to_dict()["notes"][0]
