"""What can be done with a sweep, whichever executor it has: drive it, ask how it stands, cancel it."""

from collections.abc import Sequence
from typing import NamedTuple

from benchsuite.errors import UsageError
from benchsuite.results.store import new_result
from benchsuite.sweep.entry import Observer, close_unfinished
from benchsuite.sweep.folder import Busy, SweepFolder
from benchsuite.sweep.local import run_locally
from benchsuite.sweep.slurm import monitor, requests
from benchsuite.sweep.slurm.client import SlurmError
from benchsuite.sweep.slurm.requests import Request

# `status` holds a sweep for a few seconds while it judges jobs.
LOCK_WAIT_S = 8
CANCEL_WAIT_S = 180


class Standing(NamedTuple):
    """`states` has a phrase for each entry without a result. `live` is false if nothing will give them one."""

    states: dict[int, str]
    live: bool
    trouble: str | None = None


def drive(
    folder: SweepFolder,
    observer: Observer,
    *,
    wait: bool = True,
    redo_failed: bool = False,
    checked: Sequence[Request] | None = None,
) -> None:
    """Start a sweep or resume it: run each entry that has no result. `checked` are a new sweep's Slurm requests."""
    with folder.driven(LOCK_WAIT_S):
        folder.cancel_request.unlink(missing_ok=True)
        redo = _to_redo(folder, failed=redo_failed)
        reported = folder.finished() - redo
        observer.begun(sorted({*folder.unfinished(), *redo}))
        if folder.plan.slurm:
            _submit_missing(folder, observer, redo, checked)
            if wait:
                monitor.watch(folder, observer, reported)
        else:
            for index in redo:
                folder.set_aside(index)
            run_locally(folder, observer)
        if folder.cancel_request.exists():
            _cancel_now(folder)


def _to_redo(folder: SweepFolder, *, failed: bool) -> set[int]:
    """A damaged result is none."""
    redo = set()
    for index in folder.finished():
        try:
            if folder.result(index).failed and failed:
                redo.add(index)
        except UsageError:
            redo.add(index)
    return redo


def _submit_missing(folder: SweepFolder, observer: Observer, redo: set[int], checked: Sequence[Request] | None) -> None:
    """The results in `redo` stand until their new jobs are submitted, in case Slurm refuses those."""
    from benchsuite.sweep.slurm import submit  # submitit is slow to import, and only this needs it.

    plan = folder.plan
    assert plan.slurm is not None
    wanted = sorted({*folder.unfinished(), *redo})
    for index in wanted:
        if cause := plan.entries[index].unsupported:
            folder.store(index, new_result(plan.entries[index].spec, "unsupported", cause))
    if checked is None and wanted:
        jobs = monitor.Monitor(folder)
        jobs.look()
        jobs.wait_while("COMPLETING")  # A job that is being killed looks active, but will store no result.
        going_on = jobs.active().keys() | folder.finished()
        missing = [index for index in wanted if index in redo or index not in going_on]
        checked = requests.requests_for(plan, missing, requests.partition_nodes(plan.slurm))
        submit.check(checked, folder.path)
    if checked:
        arrays = submit.submit(folder, checked)
        job_ids = ", ".join(str(array.job_id) for array in arrays)
        observer.note(f"Submitted {sum(len(array.entries) for array in arrays)} job(s) as Slurm job(s) {job_ids}.")


def standing(folder: SweepFolder) -> Standing:
    """If no one is watching a Slurm sweep, this also gives results to the jobs that have died."""
    if not folder.unfinished():
        return Standing({}, live=False)
    jobs = monitor.Monitor(folder) if folder.plan.slurm else None
    driven = False
    try:
        try:
            with folder.driven():
                if jobs:
                    jobs = monitor.Monitor(folder)  # Again: a resume may have submitted more before the lock was ours.
                    jobs.settle()
        except (Busy, PermissionError) as error:
            driven = isinstance(error, Busy)
            if jobs:
                jobs.look()
    except SlurmError as error:
        return Standing(dict.fromkeys(folder.unfinished(), "unknown"), True, f"Slurm does not answer: {error}")
    states = dict.fromkeys(folder.unfinished(), "to come" if driven else "no result")
    if driven and not jobs:
        states |= {index: "running" for index in states if folder.start_note_path(index).exists()}
    active = {index: job for index, job in jobs.active().items() if index in states} if jobs else {}
    for index, job in active.items():
        reason = f" ({job.reason})" if job.state == "PENDING" and job.reason != "None" else ""
        states[index] = f"{job.state.lower()}{reason}"
    return Standing(states, live=driven or bool(active))


def cancel(folder: SweepFolder) -> None:
    """Whoever drives the sweep, on any host, sees the request and stops. If no one does, this process does it."""
    folder.cancel_request.touch()
    with folder.driven(CANCEL_WAIT_S):
        if folder.cancel_request.exists():
            _cancel_now(folder)


def _cancel_now(folder: SweepFolder) -> None:
    if folder.plan.slurm and folder.unfinished():
        monitor.Monitor(folder).cancel()
    close_unfinished(folder, "cancelled", "the sweep was cancelled")
    folder.cancel_request.unlink(missing_ok=True)
