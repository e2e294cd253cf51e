"""The result of a job that ended without storing one."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from benchsuite.errors import UsageError
from benchsuite.results import store
from benchsuite.results.result import Result, Status
from benchsuite.sweep.folder import SweepFolder
from benchsuite.sweep.slurm.scripts import NOT_FED, START_LINE

LOG_TAIL_BYTES = 8192
_ENDINGS: dict[str, tuple[Status, str]] = {
    "TIMEOUT": ("timeout", "reached its time limit; raise --time"),
    "DEADLINE": ("timeout", "did not start before the sweep's deadline"),
    "CANCELLED": ("cancelled", "was cancelled"),
    "PREEMPTED": ("cancelled", "was preempted and not requeued"),
    "OUT_OF_MEMORY": ("oom", "exceeded its memory; raise --mem"),
    "NODE_FAIL": ("crashed", "lost its node"),
    "BOOT_FAIL": ("crashed", "lost its node"),
}
# slurmstepd's messages in a job's log. Without accounting, they are the only record after slurmctld purges the job.
_LOG_PATTERNS = {
    r"DUE TO TIME LIMIT": "TIMEOUT",
    r"oom[-_]kill": "OUT_OF_MEMORY",
    r"DUE TO PREEMPTION": "PREEMPTED",
    r"DUE TO NODE FAILURE": "NODE_FAIL",
    r"CANCELLED AT": "CANCELLED",
}
# The first line of a job's script, and of submitit.
_START = re.compile(rf"{START_LINE}|Starting with JobEnvironment")


def _last_attempt(log: Path) -> list[str] | None:
    """The end of a log, from the job's latest start. None if there is no log."""
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(log.stat().st_size - LOG_TAIL_BYTES, 0))
        return _START.split(file.read().decode(errors="replace"))[-1].splitlines()
    return None


def ending_of(folder: SweepFolder, job_id: str, state: str | None) -> tuple[Status, str]:
    """`state` is the job's final state, or None if Slurm no longer knows the job."""
    lines = _last_attempt(folder.job_log_path(job_id))
    if state in (None, "FAILED"):
        logged = (found for pattern, found in _LOG_PATTERNS.items() if re.search(pattern, "\n".join(lines or ())))
        state = next(logged, state)
    if state in _ENDINGS:
        return _ENDINGS[state]
    if lines is None:
        if state is None:
            return "cancelled", "left the queue without starting"
        return "crashed", f"ended as {state} and wrote no log; the results folder must be on a disk that nodes share"
    last = next((line.strip() for line in reversed(lines) if line.strip() and NOT_FED not in line), "")
    detail = f": {last[:300]}" if last and "submitit INFO" not in last else ""
    return "crashed", f"was killed or died ({state or 'no longer known to Slurm'}){detail}"


def inferred_result(folder: SweepFolder, index: int, job_id: str, status: Status, what: str) -> Result:
    """The result describes the job's node if the job started. It never describes the submitting host."""
    result = store.new_result(folder.plan.entries[index].spec, status)
    with suppress(UsageError, OSError, IndexError):
        result = store.read(folder.start_note_path(index))[0]
    log = folder.job_log_path(job_id)
    error = f"Slurm job {job_id} {what}" + (f" (log: {log})" if log.exists() else "")
    return replace(result, status=status, error=error)
