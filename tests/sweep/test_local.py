import os
import pty
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from itertools import pairwise

import pytest
from commands import QUICK, ROOT, WRITES, finish
from hypothesis import given
from hypothesis import strategies as st
from reported import make_plan

from benchsuite.results.spec import RunSpec
from benchsuite.results.store import new_result
from benchsuite.runner.messages import DeviceIdentity
from benchsuite.sweep import local
from benchsuite.sweep.folder import SweepFolder
from benchsuite.sweep.local import stages
from benchsuite.sweep.plan import Axes

THREE = ("run", "toys.py:fine", "toys.py:waits", "toys.py:plain", *QUICK, *WRITES)


def test_every_kind_of_failure_gets_its_result_and_the_sweep_goes_on(shell):
    names = [f"toys.py:{name}" for name in ("segfaults", "hangs", "exhausts_memory", "raises", "fine")]
    printed = shell("run", *names, *QUICK, "--timeout", "4", "--json", "all.json", expect=1).stdout
    assert shell.statuses() == ["crashed", "timeout", "oom", "failed", "ok"]
    assert "1 crashed, 1 timeout, 1 oom, 1 failed, 1 ok" in printed
    assert "\x1b" not in printed

    before = shell.results()
    shell("resume", "latest", expect=1)
    assert shell.results() == before
    with (shell.folder / "toys.py").open("a") as toys:
        toys.write("\nsegfaults = hangs = exhausts_memory = raises = fine\n")
    assert "[5/5]" in shell("resume", "latest", "--failed").stdout
    assert (shell.statuses(), shell.results()[4]) == (["ok"] * 5, before[4])
    assert len(list(shell.folder.rglob("*.attempt"))) == 4


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_an_interrupted_sweep_leaves_no_process_and_is_resumed(shell, number, status):
    sweep = shell.start(*THREE)
    shell.reached("waiting")
    assert "1 ok, 1 running, 1 pending\nIt is still running" in shell("status", "latest").stdout
    os.killpg(sweep.pid, number)
    stderr = finish(sweep, status).stderr
    assert number == signal.SIGKILL or "benchsuite resume" in stderr
    shell.assert_nothing_left()
    (first,) = shell.results()
    assert "2 no result" in shell("status", "latest", expect=1).stdout
    (shell.folder / "go").touch()
    shell("resume", "latest")
    assert (shell.statuses(), shell.results()[0]) == (["ok"] * 3, first)


def test_a_damaged_result_is_redone_and_a_stray_file_is_ignored(shell):
    shell("run", "toys.py:fine", *QUICK)
    (result,) = shell.folder.glob("results/*/*.json")
    result.write_text("")
    assert result.name in shell("status", "latest", expect=1).stderr
    (result.parent / "2026-12-25.json").touch()
    (shell.folder / "link.json").symlink_to(shell.folder / "target.json")
    assert "1 ok" in shell("resume", "latest", "--json", "link.json").stdout
    assert shell("show", "target.json").stdout == shell("show", result).stdout


def test_sigterm_during_the_imports_leaves_no_process(shell):
    sweep = shell.start(*THREE)
    assert sweep.stdout.readline().startswith("Sweep: ")
    sweep.terminate()
    finish(sweep, 130)
    assert shell.results() == []


def test_cancel_from_another_shell(shell):
    sweep = shell.start(*THREE)
    shell.reached("waiting")
    assert "still running" in shell("resume", "latest", expect=1).stderr
    assert "Cancelled 2 run(s)" in shell("cancel", "latest").stdout
    assert "1 ok, 2 cancelled" in finish(sweep, 1).stdout.replace("2 cancelled, 1 ok", "1 ok, 2 cancelled")
    assert shell.statuses() == ["ok", "cancelled", "cancelled"]
    assert "already ended" in shell("cancel", "latest").stdout


def test_a_full_disk_shows_the_times_and_can_be_resumed(shell, small_disk):
    disk = small_disk(256)
    sweep = shell.start(*THREE, "--results-dir", disk)
    shell.reached("waiting")
    with suppress(OSError):
        (disk / "ballast").write_bytes(bytes(10**6))
    (shell.folder / "go").touch()
    done = finish(sweep, 1)
    assert "No space left" in done.stderr
    assert re.search(r"toys.py:waits .* ok: [\d.]+ ms", done.stdout)
    assert len(list(disk.glob("*/*.json"))) == 1
    (disk / "ballast").unlink()
    assert "3 ok" in shell("resume", "latest", "--results-dir", disk).stdout


def test_two_sweeps_use_the_cpu_one_at_a_time_and_share_a_results_folder(shell):
    sweeps = [shell.start("run", "toys.py:logs_its_steps", "--bs", "1,2", *QUICK, *WRITES) for _ in range(2)]
    assert "Waiting for another" in "".join(finish(sweep).stderr for sweep in sweeps)
    steps = sorted(tuple(map(float, line.split())) for line in (shell.folder / "steps").read_text().splitlines())
    assert len(steps) == 12
    assert all(earlier[1] <= later[0] for earlier, later in pairwise(steps))
    assert len({result["id"] for result in shell.results()}) == 4


def test_a_terminal_gets_a_live_bar(shell):
    ours, theirs = pty.openpty()
    env = {**os.environ, **shell.env, "TERM": "xterm"}
    command = [sys.executable, ROOT / "run.py", "toys.py:fine", "--bs", "1,2", *QUICK]
    with subprocess.Popen(command, cwd=shell.folder, env=env, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        screen = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                screen += chunk
    assert process.returncode == 0
    assert b"1/2" in screen
    assert screen.rfind(b"\x1b[?25h") > screen.rfind(b"\x1b[?25l") > 0  # The cursor is shown again.


GPUS = [DeviceIdentity(name, f"GPU-{number}") for number, name in enumerate(["H100", "T4", "H100"])]


@given(st.lists(st.sampled_from(["cpu", "cuda", "cuda:0", "cuda:1", "cuda:7", "mps"]), max_size=12), st.integers(0, 3))
def test_each_entry_gets_one_queue_that_suits_it(devices, gpu_count):
    taken = {}
    for queues in stages(dict(enumerate(devices)), GPUS[:gpu_count], "cpu"):
        assert len(queues) == 1 or all(key.startswith("GPU-") for queue in queues for key in queue.keys)
        for queue in reversed(queues):
            for index in queue:
                assert taken.setdefault(index, queue.device) == queue.device
    for index, device in enumerate(devices):
        assert taken[index] in (("cuda:0", "cuda:2") if device == "cuda" and gpu_count else (device,))


def test_gpus_work_side_by_side(tmp_path, monkeypatch):
    """With pretend GPUs: each run waits until another is under way."""
    folder = SweepFolder.create(
        tmp_path, make_plan(Axes(models=["resnet18"], devices=["cuda"], batch_sizes=[1, 2]), RunSpec(model=""))
    )
    both, used = threading.Barrier(2, timeout=20), []

    def run_entry(folder, index, pool, progress, device):
        both.wait()
        used.append(device)
        return new_result(folder.plan.entries[index].spec, "unsupported")

    class SilentObserver:
        def __getattr__(self, _):
            return lambda *_: None

    monkeypatch.setattr(local.Pool, "list_gpus", lambda *_: GPUS)
    monkeypatch.setattr(local, "run_entry", run_entry)
    local.LocalExecutor(folder).run(SilentObserver(), set(), wait=True)
    assert (sorted(used), folder.unfinished()) == (["cuda:0", "cuda:0", "cuda:2", "cuda:2"], [])
