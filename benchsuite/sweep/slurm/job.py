"""The code that a Slurm job runs: one entry of a plan."""

import math
import os
import signal
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from threading import Event

from benchsuite.machine import cgroup, host
from benchsuite.machine.commands import answer_of
from benchsuite.results import store
from benchsuite.results.result import SlurmJob
from benchsuite.runner.launch.pool import Pool, Stopped
from benchsuite.settings.values import seconds_in
from benchsuite.sweep.entry import run_entry
from benchsuite.sweep.folder import SweepFolder
from benchsuite.sweep.plan import Plan
from benchsuite.sweep.slurm import client
from benchsuite.sweep.slurm.nodes import cpus_per_core

# When Slurm ends a job, it may signal the worker a moment before this process.
SIGNAL_SPREAD_S = 3
# A run stops this long before the job's time limit, to store its result.
TIME_LIMIT_MARGIN_S = 6


def run_job(path: str, index: int) -> None:
    """A job that Slurm stops stores nothing: only Slurm knows why, and whether it will be requeued."""
    folder = SweepFolder(Path(path))
    if folder.result_path(index).exists():
        return  # Requeued after it had finished.
    stop = Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())  # submitit would ignore it.
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # submitit would treat it as a timeout.

    plan = folder.plan
    spec = plan.entries[index].spec
    machine = host.describe(spec.env, plan.git_commit)
    store.write(folder.start_note_path(index), replace(store.new_result(spec, "crashed"), machine=machine))
    threads = _threads(plan, index, machine.slurm)
    with suppress(Stopped), Pool(stop, Path(plan.assets)) as pool:
        chosen = None if "OMP_NUM_THREADS" in spec.env else threads
        result = run_entry(folder, index, pool, lambda _: None, threads=chosen, ends_by=_ends_by(machine.slurm))
        lost_profile = result.status == "ok" and spec.profile != "none" and not result.profile
        if not ((result.status == "crashed" or lost_profile) and stop.wait(SIGNAL_SPREAD_S)):
            folder.store(index, result)
    if stop.is_set() and not folder.result_path(index).exists():
        raise SystemExit(128 + signal.SIGTERM)


def _threads(plan: Plan, index: int, job: SlurmJob | None) -> int:
    """One for each core. Slurm's CPUs may be hardware threads, and two threads on one core slow each other down."""
    assert plan.slurm is not None
    limits = [host.usable_physical_cores(), max(int(cgroup.usable_cores()), 1), job.cpus if job else None]
    if not (plan.slurm.cpus or "cpus-per-task" in plan.slurm.sbatch):
        limits.append(plan.entries[index].cpus)
    # This is for a cluster that does not bind jobs to their cores.
    if job and job.node and (allocated := os.environ.get("SLURM_CPUS_ON_NODE")):
        with suppress(client.SlurmError, IndexError):
            limits.append(int(allocated) // cpus_per_core(client.show("node", job.node)[0]))
    return min(filter(None, limits), default=1)


def _ends_by(job: SlurmJob | None) -> float:
    """A run stops just before the time limit, so that it can keep its timing and report where it hung."""
    left_s = seconds_in(answer_of("squeue", "-h", "-j", job.job_id, "-o", "%L") or "") if job else None
    return math.inf if left_s is None else time.monotonic() + left_s - TIME_LIMIT_MARGIN_S
