"""No one entry, file name or byte ends a sweep, or hides the other results."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from threading import Event

import pytest
from commands import QUICK, ROOT, WRITES, finish, python_path
from hypothesis import given
from hypothesis import strategies as st
from reported import save_sweep, two_nights
from simulated import Network, failed

from benchsuite.cli.output.progress import Display
from benchsuite.errors import BenchsuiteError
from benchsuite.results import store
from benchsuite.results.spec import RunSpec
from benchsuite.runner.launch import locks, logs
from benchsuite.sweep.folder import SweepFolder

LATIN_1 = os.fsdecode(b"caf\xe9")


def test_bytes_that_are_not_utf8_reach_the_model_and_end_nothing(shell):
    (shell.folder / LATIN_1).mkdir()
    (shell.folder / LATIN_1 / "net.py").write_text(
        "import os, torch\n"
        "def make(batch_size):\n"
        "    assert os.environb[b'WORD'] == b'caf\\xe9'\n"
        "    (net := torch.nn.Sequential()).add_module(os.environ['WORD'], torch.nn.ReLU())\n"
        "    return net, torch.ones(4)\n"
        "def fails(batch_size):\n"
        "    raise ValueError(os.environ['WORD'])\n"
    )
    models, where = (f"{LATIN_1}/net.py:{name}" for name in ("fails", "make")), f"{LATIN_1}/results"
    flags = "--env", f"WORD={LATIN_1}", "--processes", "1", "--steps", "2", "--results-dir", where
    printed = shell("run", *models, *flags, "--baseline", "latest", "--json", "out.json", expect=1)
    assert "1 failed, 1 ok" in printed.stdout
    assert "There is no report" not in printed.stderr
    broken, measured = json.loads((shell.folder / "out.json").read_text())
    assert "ValueError: caf\\udce9" in broken["error"]
    assert (measured["spec"]["env"], measured["profile"]["layers"][1]["path"]) == ({"WORD": "caf\\udce9"}, "caf\\udce9")
    assert "1 failed, 1 ok" in shell("resume", "latest", "--failed", "--results-dir", where, expect=1).stdout


def test_every_command_reads_a_folder_with_such_a_name(cli, tmp_path):
    night = two_nights(tmp_path / LATIN_1)
    (night.parent / f"{LATIN_1}.json").write_text("{")
    for form in ("html", "md", "csv", "torchbench"):
        cli("report", night.parent if form != "torchbench" else night.with_name("1-a"), "--format", form, "-o", "out")
        (tmp_path / "out").unlink()
    cli("compare", night.with_name("1-a"), night.parent, "--markdown", "out", "--json", "out.json", expect=3)
    assert "caf\\udce9.json" in cli("history", "--results-dir", night.parent)
    assert "Report: " in cli("status", night, expect=1)
    assert "Pruned 2 of 2" in cli("prune", night.parent, "--older-than", "0d")


@given(st.text(st.characters(exclude_categories=())))
def test_any_text_is_kept_by_a_plan_and_can_be_stored_in_a_result(tmp_path_factory, text):
    text = os.fsdecode(text.encode(errors="surrogatepass"))
    result = replace(Network().result(), spec=RunSpec(model=text, env={"A": text}), warnings=[text])
    folder = SweepFolder(save_sweep(tmp_path_factory.mktemp("results"), "1-a", [result]))
    assert folder.plan.entries[0].spec == result.spec
    assert folder.result(0).warnings == [text.encode(errors="backslashreplace").decode()]


def test_an_entry_that_cannot_even_start_fails_alone(shell):
    """The kernel refuses a variable of 200 kB."""
    fine = RunSpec(model="toys.py:fine", processes=1, warmup=1, steps=2, profile="none")
    folder = save_sweep(shell.folder / "results", "1-a", [replace(fine, env={"A": "a" * 200_000}), fine])
    plan = json.loads((folder / "plan.sweep").read_text())
    plan["entries"][1]["model_file"] = str(shell.folder / "toys.py")
    (folder / "plan.sweep").write_text(json.dumps(plan))
    (folder / "logs").rmdir()  # As in a copy by git.
    assert "Argument list too long" in shell("resume", "latest", expect=1).stdout
    assert shell.statuses() == ["failed", "ok"]


def test_a_result_that_cannot_be_shown_ends_nothing(tmp_path, capsys):
    result = Network().result()
    display = Display(SweepFolder(save_sweep(tmp_path, "1-a", [result])), brief=True, layers=True)
    display.finished(0, replace(result, timing=replace(result.timing, median_ms="fast")))
    assert "is stored, but cannot be shown" in capsys.readouterr().err


@pytest.mark.parametrize("damage", [b"", b'{"schema_version": 1, "id"', b"[]", b"\xff\xfe", b"null"])
def test_a_damaged_result_is_named_and_skipped(cli, tmp_path, damage):
    folder = SweepFolder(two_nights(tmp_path / "results"))
    folder.result_path(1).write_bytes(damage)
    status = cli("status", "latest", expect=1)
    assert ("1 ok, 1 unreadable, 1 oom" in status, folder.report.exists()) == (True, True)
    for printed in (status, shown := cli("show", "latest")):
        assert f"Skipped: {folder.result_path(1)}" in printed
    assert "steady" in shown


@pytest.mark.parametrize("newer", [{"schema_version": 2}, {"status": "paused", "benchsuite_version": "99.0.0"}])
def test_resume_leaves_a_newer_releases_result_alone(cli, tmp_path, newer):
    path = SweepFolder(two_nights(tmp_path / "results")).result_path(1)
    path.write_text(content := json.dumps(json.loads(path.read_text()) | newer))
    assert "newer benchsuite" in cli("resume", "latest", expect=1)
    assert path.read_text() == content


@pytest.mark.parametrize("part", ["spec.batch_size", "memory.cpu_peak_bytes", "profile.steps"])
def test_an_impossible_value_costs_only_its_own_result(cli, tmp_path, part):
    path = SweepFolder(two_nights(tmp_path / "results")).result_path(0)
    stored, (record, field) = json.loads(path.read_text()), part.split(".")
    stored[record][field] = 10**400
    path.write_text(json.dumps(stored))
    assert "slow" in cli("show", "latest")
    cli("history")
    cli("report", "latest")


def test_a_renamed_copy_is_not_the_latest(tmp_path):
    sweep = save_sweep(tmp_path, store.new_id(), [RunSpec(model="net")])
    plan = json.loads((sweep / "plan.sweep").read_text()) | {"created_at": "2020-01-01T00:00:00Z"}
    (shutil.copytree(sweep, tmp_path / "golden-v1") / "plan.sweep").write_text(json.dumps(plan))
    assert SweepFolder.find("latest", tmp_path).path == sweep


def test_a_sweep_that_was_stopped_is_named_and_the_suggested_command_works(shell):
    sweep = shell.start("run", "toys.py:waits", *QUICK, *WRITES)
    shell.reached("waiting")
    sweep.send_signal(signal.SIGSTOP)
    assert f"kill -CONT {sweep.pid}" in shell("status", "latest").stdout
    cancel = shell.start("cancel", "latest")
    assert f"kill -9 {sweep.pid}" in cancel.stderr.readline()
    sweep.kill()
    (shell.folder / "go").touch()
    assert "1 ok" in shell(*shlex.split(finish(cancel).stdout.split("`")[1])[-3:]).stdout


def test_status_on_a_read_only_disk(cli, small_disk, monkeypatch):
    disk = small_disk(2048)
    two_nights(disk / "results")
    save_sweep(disk / "results", "3-c", [Network().result(), RunSpec(model="net")])
    subprocess.run(["mount", "-o", "remount,ro", disk], check=True)
    monkeypatch.chdir(disk)
    monkeypatch.setenv("XDG_DATA_HOME", str(disk.parent / "data"))
    assert "1 ok, 1 no result\nIt has stopped" in cli("status", "latest", expect=1)
    assert "3 ok" in cli("status", "1-a")
    assert "3 sweep(s)" in cli("status")
    assert "6 results" in cli("history")


def test_cancel_latest_names_an_earlier_sweep_that_runs(cli, tmp_path):
    earlier = SweepFolder(save_sweep(tmp_path / "results", "0-z", [failed(Network().result()), RunSpec(model="net")]))
    two_nights(tmp_path / "results")
    with earlier.locked():
        assert f"cancel {earlier.path}` cancels it" in cli("cancel", "latest", expect=1)
        listed = [line.split()[:5] for line in cli("status").splitlines()[2:4]]
    assert listed == [["0-z", "running", "1", "of", "2"], ["1-a", "ended", "3", "of", "3"]]
    assert cli("cancel", "latest") == "The sweep has already ended.\n"


@contextmanager
def holder_of(key):
    script = f"""
import sys, threading
from benchsuite.runner.launch.locks import device_lock
with device_lock({key!r}, "cpu", threading.Event(), print, work="net eval"):
    print(flush=True)
    sys.stdin.read()
"""
    env = os.environ | {"PYTHONPATH": python_path(ROOT), "TMPDIR": tempfile.gettempdir()}
    with subprocess.Popen(
        [sys.executable, "-c", script], env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as one:
        try:
            one.stdout.readline()
            yield one
        finally:
            one.kill()


@pytest.mark.parametrize(("limit", "stopped"), [("STOPPED_WAIT_S", True), ("UNKNOWN_WAIT_S", False)])
def test_the_wait_for_a_device_names_the_holder_and_has_a_limit(monkeypatch, limit, stopped):
    monkeypatch.setattr(locks, limit, 0.3)
    notes = []
    with holder_of(limit) as holder:
        if stopped:
            holder.send_signal(signal.SIGSTOP)
        with pytest.raises(BenchsuiteError, match=rf"in 0.3 s. It is process {holder.pid} on .*\(net eval\)") as raised:
            locks.device_lock(limit, "cpu", Event(), notes.append).__enter__()
    assert f"process {holder.pid}" in notes[0]
    assert (f"kill -CONT {holder.pid}" in str(raised.value)) == stopped
    with locks.device_lock(limit, "cpu", Event(), pytest.fail):
        pass


def test_a_model_that_prints_200_mb_leaves_a_small_log_with_its_start_and_end(shell, small_disk):
    (shell.folder / "loud.py").write_text(
        "import os, time\n"
        "def make(batch_size):\n"
        "    print('the first line', flush=True)\n"
        "    for _ in range(200):\n"
        "        os.write(1, b'noise noise noise\\n' * 55_556)\n"
        "        time.sleep(0.02)\n"
        "    raise ValueError('the last line')\n"
    )
    disk = small_disk(100_000)
    sweep = shell.start("run", "loud.py:make", *QUICK, "--results-dir", disk)
    assert "the last line" in finish(sweep, 1).stderr
    (log,) = disk.glob("*/logs/*.log")
    content = log.read_bytes()
    assert len(content) <= 2**20 + 1000
    assert (content.startswith(b"the first line"), content.count(logs.CUT), b"\0" in content) == (True, 1, False)
    assert b"raise ValueError('the last line')" in content[-2000:]
