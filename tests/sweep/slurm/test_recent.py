"""Sweeps on a recent Slurm without accounting, whose nodes have SMT and keep memory for the system."""

import json
import os
import shutil
import time

import pytest
from cluster import RECENT, Cluster, why_not, without_torch, wrap
from commands import QUICK, finish, until

from benchsuite.sweep.slurm.monitor import GRACE_S

WHY_NOT = why_not() or (not (RECENT / "ready").exists() and "needs a second Slurm: run tests/recent-slurm") or ""
pytestmark = [pytest.mark.slurm, pytest.mark.skipif(bool(WHY_NOT), reason=WHY_NOT)]

RUN = ("run", "toys.py:fine", "--slurm", *QUICK)
LATIN_1 = os.fsdecode(b"caf\xe9")


@pytest.fixture(scope="module")
def recent(tmp_path_factory):
    prolog = tmp_path_factory.mktemp("prolog") / "prolog"
    prolog.write_text('#!/bin/sh\n[ "$SLURM_JOB_PARTITION" != faulty ]\n')
    prolog.chmod(0o755)
    extra = f"Prolog={prolog}\nPartitionName=faulty Nodes=ALL\nPartitionName=short Nodes=ALL MaxTime=5"
    extra += "\nPartitionName=small Nodes=node1 MaxCPUsPerNode=1"
    cpus = "Sockets=1 CoresPerSocket=2 ThreadsPerCore=2 MemSpecLimit=1024"
    with Cluster(port=16867, extra=extra, memory_mb=8192, cpus=cpus, home=RECENT) as cluster:
        yield cluster


@pytest.fixture
def slurm(recent, shell):
    with recent.used_by(shell):
        yield recent
    for node in set(recent("sinfo", "-h", "-N", "-t", "drain", "-o", "%N").split()):
        recent.resume(node)


def wait_for_line(process, text):
    while text not in (line := process.stdout.readline()):
        assert line, process.stderr.read()


def test_a_run_has_one_thread_for_each_core_and_a_last_job_writes_the_report(shell, command, slurm):
    command(*RUN, "--cpus", "2", "--no-wait")
    until(lambda: not slurm.jobs())
    (result,) = shell.results()
    assert (result["status"], result["machine"]["slurm"]["cpus"], result["machine"]["threads"]) == ("ok", 2, 1)
    assert list(shell.folder.glob("results/*/report.html"))


def test_a_request_counts_cores_and_leaves_out_the_memory_of_the_system(command, slurm):
    printed = command(*RUN, "--threads", "1", "--timeout", "1800", "--dry-run").stdout
    assert "--cpus-per-task=2 --time=35 --mem=7168M" in printed


def test_invalid_account_does_not_cancel_a_job(shell, slurm):
    """Slurm 23.11 and 24.05 show this reason without accounting, until the backfill scheduler starts the job."""
    wrap(shell, "squeue", '$real "$@" | sed s/JobHeldUser/InvalidAccount/')
    sweep = shell.start(*RUN, *without_torch(shell), "--sbatch", "hold")
    wait_for_line(sweep, "1 job(s) pending. Slurm's reason: InvalidAccount")
    time.sleep(GRACE_S + 2)
    slurm("scontrol", "release", *slurm.jobs())
    assert "this run found 1.13.0" in finish(sweep, 1).stderr


def test_one_of_several_partitions_is_enough(shell, slurm):
    busy = slurm("sbatch", "--parsable", "-N", "2", "--exclusive", "-o", os.devnull, "--wrap=sleep 300")
    until(lambda: slurm.jobs()[busy] == "RUNNING")
    sweep = shell.start(*RUN, *without_torch(shell), "--partition", "main,short,small", "--time", "10")
    wait_for_line(sweep, "Submitted 1 job(s)")
    time.sleep(2)
    slurm("scancel", busy)
    finish(sweep, 1)
    assert shell.results()[0]["machine"]["slurm"]["partition"] == "main"


def test_with_every_node_drained_a_sweep_waits_but_an_impossible_one_is_refused(shell, command, slurm):
    slurm("scontrol", "update", "node=node[1-2]", "state=drain", f"reason={LATIN_1} RealMemory=1")
    for impossible in (
        ["--cpus", "99"],
        ["--gpus", "3"],
        ["--mem", "8G"],
        ["--constraint", "no"],
        ["--sbatch", "nodes=3"],
    ):
        assert "Slurm refuses" in command(*RUN, *impossible, expect=1).stderr
    assert not (shell.folder / "results").exists()
    sweep = shell.start(*RUN, *without_torch(shell))
    wait_for_line(sweep, "1 job(s) pending")
    slurm("scontrol", "update", "node=node1", "state=resume")
    finish(sweep, 1)
    assert shell.results()[0]["machine"]["slurm"]["node"] == "node1"


def test_a_job_that_is_requeued_and_held_is_reported_at_once(shell, command, slurm):
    done = command(*RUN, "--partition", "faulty", expect=1)
    assert "can never start. Slurm's reason: launch failed requeued held" in done.stderr
    assert (shell.statuses(), slurm.jobs()) == (["failed"], {})


def test_damaged_results_are_named_and_the_other_jobs_are_followed(shell, slurm):
    sweep = shell.start(*RUN, "--bs", "1,2,3", "-d", "cuda", *without_torch(shell), "--sbatch", "hold")
    wait_for_line(sweep, "Submitted 3 job(s)")
    (folder,) = shell.folder.glob("results/2*")
    for index, content in enumerate(['{"schema_', '{"schema_version": 99}']):
        path = folder / f"000{index}-toys_py_fine-eval-cuda.json"
        path.write_text(content)
        wait_for_line(sweep, f"Skipped: {path}")
    slurm("scontrol", "release", *slurm.jobs())
    assert "2 unreadable, 1 failed" in finish(sweep, 1).stdout


def test_bytes_that_are_not_utf_8_in_paths_flags_and_replies(shell, slurm):
    assert "not UTF-8" in shell(*RUN, "--results-dir", LATIN_1, expect=2).stderr
    for program in ("squeue", "scontrol"):
        wrap(shell, program, f'echo {LATIN_1}; echo {LATIN_1} >&2; exec $real "$@"')
    flags = ["--env", f"WHO={LATIN_1}", "--setup", f"echo {LATIN_1} > who"]
    shell(*RUN, *without_torch(shell), *flags, "--no-wait", WHO=LATIN_1)
    until(lambda: not slurm.jobs())
    (path,) = shell.folder.glob("results/*/*.json")
    assert ((shell.folder / "who").read_bytes(), path.with_name("report.html").exists()) == (b"caf\xe9\n", True)
    assert "this run found 1.13.0" in json.loads(path.read_text())["error"]


def test_a_job_that_reached_slurm_although_sbatch_failed_is_not_submitted_again(shell, command, slurm):
    wrap(shell, "sbatch", '$real "$@"; [[ $* == *--test-only* ]] || { echo Socket timed out >&2; exit 1; }')
    assert "Socket timed out" in command(*RUN, "--sbatch", "hold", expect=1).stderr
    shutil.rmtree(shell.folder / "bin")
    jobs = slurm.jobs()
    assert "Submitted" not in command("resume", "latest", "--no-wait").stdout
    assert (len(jobs), slurm.runs()) == (1, jobs)


def test_a_folder_of_the_first_release_resumes(shell, command, slurm):
    """Its arrays have no cluster and no user, it has no backlog, and its snapshot cannot feed the queue."""
    command(*RUN, "--bs", "1,2", "-d", "cuda", *without_torch(shell), "--sbatch", "hold", "--no-wait")
    (folder,) = shell.folder.glob("results/2*")
    arrays = json.loads((folder / "slurm" / "arrays").read_text())
    old = [{key: array[key] for key in ("name", "entries", "deadline", "job_id")} for array in arrays]
    (folder / "slurm" / "arrays").write_text(json.dumps(old))
    (folder / "slurm" / "backlog").unlink()
    (folder / "code/benchsuite/sweep/slurm/unattended.py").unlink()
    kept = min(slurm.runs())
    slurm("scancel", *slurm.jobs().keys() - {kept})
    assert "Submitted 1 job(s)" in command("resume", "latest", "--no-wait").stdout
    slurm("scontrol", "release", *slurm.runs())
    until(lambda: not slurm.jobs())
    assert (shell.results()[0]["machine"]["slurm"]["job_id"], (folder / "report.html").exists()) == (kept, True)
