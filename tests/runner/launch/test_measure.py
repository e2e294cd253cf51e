"""Real workers, forked from one server."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
from commands import until

from benchsuite.machine import cgroup
from benchsuite.results.spec import RunSpec
from benchsuite.runner.launch.measure import RunContext, measure
from benchsuite.runner.messages import Setup

QUICK = {"processes": 1, "warmup": 1, "steps": 3, "profile": "none"}


@pytest.fixture
def run(pool, tmp_path):
    toys = tmp_path / "toys.py"
    toys.write_text((Path(__file__).parents[2] / "toys.py").read_text())

    def run(name, **settings):
        setting = RunContext(log=tmp_path / "log", trace=tmp_path / "trace", setup=Setup(model_file=str(toys)))
        return measure(
            RunSpec(model=f"toys.py:{name}", allow_writes=[str(tmp_path)], **QUICK | settings), setting, pool
        )

    return run


def test_known_sleeps_are_timed_and_placed(run):
    result = run("sleeps", test="train", batch_size=5, processes=3, profile="layers")
    timing, (_, _, forward, backward) = result.timing, result.profile.layers
    assert timing.median_ms == pytest.approx(80, abs=0.01)
    assert timing.ci95_ms[0] <= timing.median_ms <= timing.ci95_ms[1]
    assert list(map(len, timing.samples_ms)) == [3, 3, 3]
    assert timing.samples_per_s == pytest.approx(5000 / timing.median_ms)
    assert (forward.forward_ms, forward.backward_ms) == pytest.approx((30, 0), abs=0.01)
    assert (backward.forward_ms, backward.backward_ms) == pytest.approx((0, 50), abs=0.01)
    assert (result.weights, result.data, result.workload_version) == ("custom", "custom", None)


def test_a_gigabyte_held_briefly_shows_in_the_peak(run):
    held, plain = run("holds_a_gigabyte", steps=1, profile="layers"), run("fine")
    assert held.memory.cpu_peak_bytes == pytest.approx(1e9, rel=0.05)
    assert held.profile.layers[0].peak_bytes == pytest.approx(1e9, rel=0.001)
    assert plain.memory.cpu_peak_bytes < 5e7
    assert plain.memory.device_peak_bytes is None


@pytest.mark.parametrize(
    ("name", "status", "cause"),
    [
        ("raises", "failed", "ValueError: no such shape (log: "),
        ("exits", "failed", "SystemExit"),
        ("vanishes", "crashed", "exited with status 0"),
        ("segfaults", "crashed", "SIGSEGV"),
        ("exhausts_memory", "oom", "can't allocate memory"),
        ("returns_no_inputs", "failed", "must return (module, inputs)"),
        ("is_unfinished", "failed", "NotImplementedError"),
        ("fnie", "failed", "Did you mean fine"),
    ],
)
def test_a_failure_is_a_result_with_a_one_line_cause(run, tmp_path, name, status, cause):
    result = run(name)
    assert (result.status, result.timing, result.memory) == (status, None, None)
    assert cause in result.error
    assert "\n" not in result.error
    assert result.machine.packages["torch"]
    assert status in (tmp_path / "log").read_text()
    assert run("fine").status == "ok"


def test_a_module_built_on_import_counts_as_memory(run, tmp_path):
    with (tmp_path / "toys.py").open("a") as toys:
        toys.write("\ntable = nn.Embedding(50_000, 1000)\nready = lambda n: (table, torch.zeros(n, dtype=int))")
    assert run("ready").memory.cpu_peak_bytes == pytest.approx(2e8, rel=0.15)


def test_a_function_that_ignores_the_batch_size_or_precision_is_warned_of(run):
    size, precision = run("ignores_what_it_is_told", batch_size=3).warnings[:2]
    assert ("dimension of 3" in size, "torch.bfloat16" in precision) == (True, True)


def test_a_crashed_worker_s_daemon_does_not_disturb_the_next_run(run, tmp_path):
    assert run("leaves_a_daemon").status == "crashed"
    assert not psutil.pid_exists(int((tmp_path / "daemon").read_text()))


def test_a_hang_times_out_says_where_and_leaves_no_child(run, tmp_path):
    result = run("hangs", timeout_s=3)
    assert result.status == "timeout"
    assert "within 3 s, while timing" in result.error
    assert "in hangs" in (tmp_path / "log").read_text()
    until(lambda: all(child.status() == "zombie" for child in psutil.Process().children()[0].children(True)), 10)


@pytest.mark.parametrize(("kernel_did_it", "status"), [(False, "crashed"), (True, "oom")])
def test_sigkill_is_out_of_memory_only_if_the_kernel_says_so(run, tmp_path, monkeypatch, kernel_did_it, status):
    def kill():
        pid = until(lambda: (tmp_path / "waiting").exists() and (tmp_path / "waiting").read_text())
        if kernel_did_it:
            kills = cgroup.oom_kills()
            monkeypatch.setattr(cgroup, "oom_kills", lambda: kills + 1)
        os.kill(int(pid), signal.SIGKILL)

    threading.Thread(target=kill).start()
    assert run("waits").status == status


def test_a_failing_profile_does_not_lose_the_timing(run):
    result = run("fails_under_the_profiler", profile="layers")
    assert (result.status, result.profile, len(result.timing.samples_ms[0])) == ("ok", None, 3)
    assert any("no profile: AssertionError: allergic" in warning for warning in result.warnings)


def test_threads_and_switches_are_set_and_recorded(run):
    result = run("fine", threads=os.cpu_count() + 1)
    assert result.machine.threads == os.cpu_count() + 1
    assert any("threads share" in warning for warning in result.warnings)
    switches = result.machine.switches
    assert [switches[name] for name in ("matmul_tf32", "cudnn_tf32", "cudnn_benchmark")] == [False, False, True]


def test_a_busy_machine_is_warned_of(run):
    hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(os.cpu_count() // 3 + 1)]
    try:
        assert any("Other processes kept" in warning for warning in run("logs_its_steps").warnings)
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()


def test_a_killed_server_is_a_crash_and_is_replaced(run, tmp_path):
    def kill():
        pid = until(lambda: (tmp_path / "waiting").exists() and (tmp_path / "waiting").read_text())
        psutil.Process(int(pid)).parent().kill()

    threading.Thread(target=kill).start()
    assert run("waits").status == "crashed"
    assert run("fine").status == "ok"


def test_another_environment_reaches_the_imports_and_no_secret_is_recorded(run, monkeypatch):
    monkeypatch.setenv("CUDA_API_TOKEN", "hunter2")
    result = run("fine", env={"OMP_NUM_THREADS": "1"})
    assert (result.machine.threads, result.machine.env["OMP_NUM_THREADS"]) == (1, "1")
    assert "hunter2" not in repr(result)


def test_a_library_that_fails_to_import_is_reported(run, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudnn is missing')")
    result = run("fine", env={"PYTHONPATH": str(tmp_path)})
    assert (result.status, "libcudnn is missing" in result.error) == ("failed", True)
