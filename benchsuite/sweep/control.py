"""Starts a sweep, runs it, reads its state and cancels it, with any executor."""

import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from benchsuite.errors import UsageError
from benchsuite.results.store import NewerFormat
from benchsuite.sweep import packing
from benchsuite.sweep.entry import Executor, Observer, SweepState, close_unfinished
from benchsuite.sweep.folder import Busy, SweepFolder
from benchsuite.sweep.listener import Listener
from benchsuite.sweep.local import LocalExecutor
from benchsuite.sweep.plan import Plan
from benchsuite.sweep.predictions import with_predicted_requests
from benchsuite.sweep.private import check_secrets_are_known
from benchsuite.sweep.slurm import requests, submit
from benchsuite.sweep.slurm.executor import SlurmExecutor
from benchsuite.sweep.slurm.nodes import partition_nodes
from benchsuite.sweep.slurm.snapshot import with_sources

# `status` holds a sweep's lock for a few seconds while it checks the jobs.
LOCK_WAIT_S = 8
CANCEL_WAIT_S = 180


def prepare(plan: Plan, results_dir: Path, listener: Listener, *, dry_run: bool = False) -> Executor | None:
    """Choose a plan's baselines, check it with Slurm, and make its folder. A dry run stops before the folder."""
    if plan.slurm and (reserved := plan.slurm.sbatch.keys() & requests.RESERVED):
        key = min(reserved)
        raise UsageError(f"--sbatch: benchsuite sets or relies on {key} to follow its jobs, so it cannot be changed.")
    nodes = partition_nodes(plan.slurm) if plan.slurm else []
    listener.planned(plan, nodes)
    if plan.baseline:
        from benchsuite.sweep.baselines import with_baselines  # It imports numpy and scipy.

        plan = with_baselines(plan, results_dir, lambda _: None)
    if not plan.slurm:
        return None if dry_run else LocalExecutor(SweepFolder.create(results_dir, plan))
    if not plan.slurm.mem:
        plan = replace(plan, entries=with_predicted_requests(plan.entries))
    plan = requests.within_memory(plan, nodes)
    wanted = requests.requests_for(plan, range(len(plan.entries)), nodes)
    listener.requested(wanted)
    submit.check(wanted, nodes, results_dir)
    return None if dry_run else SlurmExecutor(SweepFolder.create(results_dir, with_sources(plan)), wanted)


def executor_of(folder: SweepFolder) -> Executor:
    return SlurmExecutor(folder) if folder.plan.slurm else LocalExecutor(folder)


def run(executor: Executor, observer: Observer, *, wait: bool = True, redo_failed: bool = False) -> None:
    """Start a sweep or resume it: run each entry that has no result."""
    folder = executor.folder
    with folder.locked(LOCK_WAIT_S):
        folder.cancel_request.unlink(missing_ok=True)
        redo = _to_redo(folder, failed=redo_failed)
        if redo or folder.unfinished():
            check_secrets_are_known(folder)
        if folder.is_packed:
            if not (redo or folder.unfinished()):
                return
            packing.unpack(folder)
        indices = sorted({*folder.unfinished(), *redo})
        (folder.path / "logs").mkdir(exist_ok=True)  # A copy may lack it, because it is often empty.
        observer.started(indices)
        executor.run(observer, redo, wait=wait)
        _cancel_if_asked(folder)


def _to_redo(folder: SweepFolder, *, failed: bool) -> set[int]:
    """A run whose result is damaged is always run again. A result that may be sound is left alone."""
    redo = set()
    for index in folder.finished():
        try:
            if folder.result(index).failed and failed:
                redo.add(index)
        except NewerFormat:
            continue
        except UsageError:
            path = folder.result_path(index)
            if os.access(path, os.R_OK) or not path.exists():
                redo.add(index)
    return redo


def state_of(folder: SweepFolder) -> SweepState:
    if not folder.unfinished():
        return SweepState({}, live=False)
    executor = executor_of(folder)
    with ExitStack() as held:
        try:
            held.enter_context(folder.locked())
        except (Busy, OSError):  # The sweep may be another user's, or on a read-only disk.
            return executor.state(locked=False, busy=folder.is_locked)
        return executor.state(locked=True, busy=False)


def cancel(folder: SweepFolder) -> None:
    """The process that runs the sweep, on any host, sees the request and stops. If there is none, this one cancels."""
    folder.cancel_request.touch()
    with folder.locked(CANCEL_WAIT_S):
        _cancel_if_asked(folder)


def _cancel_if_asked(folder: SweepFolder) -> None:
    if folder.cancel_request.exists():
        executor_of(folder).cancel()
        close_unfinished(folder, "cancelled", "the sweep was cancelled")
        folder.cancel_request.unlink(missing_ok=True)


def is_running(folder: SweepFolder) -> bool:
    try:
        return state_of(folder).live
    except (UsageError, OSError):
        return False
