"""The result of a job that ended without storing one."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from benchsuite.results import store
from benchsuite.results.result import Result, Status
from benchsuite.sweep.folder import SweepFolder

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
# What slurmstepd leaves in a job's log: the only record once the controller forgets, on a site without accounting.
_LOG_SIGNS = {
    r"DUE TO TIME LIMIT": "TIMEOUT",
    r"oom[-_]kill": "OUT_OF_MEMORY",
    r"DUE TO PREEMPTION": "PREEMPTED",
    r"DUE TO NODE FAILURE": "NODE_FAIL",
    r"CANCELLED AT": "CANCELLED",
}
# A job that waits for one of these reasons will wait for ever.
HOPELESS = re.compile(
    r"PartitionConfig|PartitionTimeLimit|BadConstraints|DependencyNeverSatisfied|Invalid(Account|QOS)"
    r"|(Account|QOS)NotAllowed|Max\w*Per(Job|Node)|QOSMin|JobHoldMaxRequeue|launch.failed.requeued.held"
)


def _last_attempt(log: Path) -> list[str] | None:
    """The end of a log, from the job's latest start. None if there is no log."""
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(log.stat().st_size - LOG_TAIL_BYTES, 0))
        return file.read().decode(errors="replace").rpartition("Starting with JobEnvironment")[2].splitlines()
    return None


def ending_of(folder: SweepFolder, job_id: str, state: str | None) -> tuple[Status, str]:
    """`state` is Slurm's final one, or None if it no longer knows the job."""
    lines = _last_attempt(folder.job_log_path(job_id))
    if state in (None, "FAILED"):
        signs = (meaning for sign, meaning in _LOG_SIGNS.items() if re.search(sign, "\n".join(lines or ())))
        state = next(signs, state)
    if state in _ENDINGS:
        return _ENDINGS[state]
    if lines is None:
        if state is None:
            return "cancelled", "left the queue without starting"
        return "crashed", f"ended as {state} and wrote no log; the results folder must be on a disk that nodes share"
    last = next((line.strip() for line in reversed(lines) if line.strip()), "")
    words = f": {last[:300]}" if last and "submitit INFO" not in last else ""
    return "crashed", f"was killed or died ({state or 'no longer known to Slurm'}){words}"


def inferred_result(folder: SweepFolder, index: int, job_id: str, status: Status, what: str) -> Result:
    """With the node's description if the job got as far as starting; never with that of the host that watches."""
    note = folder.start_note_path(index)
    begun = store.read(note)[0] if note.exists() else store.new_result(folder.plan.entries[index].spec, status)
    log = folder.job_log_path(job_id)
    return replace(
        begun, status=status, error=f"Slurm job {job_id} {what}" + (f" (log: {log})" if log.exists() else "")
    )
