"""Keeps a sweep going after --no-wait, with no process on the submitting host.

Each job feeds the queue when it ends. A last job depends on all the others. If they were killed before they could feed
the queue, it does that and submits a new last job. Otherwise it writes the report. If the submission limit leaves no
room for a last job, the job that stores the last result writes the report.
"""

import sys
import time
from contextlib import suppress
from pathlib import Path

from benchsuite.errors import BenchsuiteError
from benchsuite.sweep.folder import SweepFolder
from benchsuite.sweep.slurm import backlog, client, scripts, submit
from benchsuite.sweep.slurm.backlog import Array
from benchsuite.sweep.slurm.client import Job, SlurmError
from benchsuite.sweep.slurm.monitor import Monitor

# A last job with no job to wait for starts after this time.
IDLE_MINUTES = 5
# It must still be able to start when the jobs before it have missed the deadline.
EXTRA_DEADLINE_S = 24 * 3600
LOCK_WAIT_S = 5
RETRY_S, LAST_JOB_TRIES = 5, 30


def feed(monitor: Monitor) -> list[Array]:
    """Like `submit.feed`, but this keeps a last job in the queue, unless that would take the runs' only place."""
    if not monitor.waiting() and not monitor.unfinished_jobs():
        return []
    if not monitor.last_job:
        _submit_last_job(monitor)
    new = submit.feed(monitor)
    if monitor.last_job and monitor.waiting():
        monitor.look()  # The last job may have got the place of a job that ended since the previous look.
    if monitor.last_job and monitor.waiting() and not monitor.counted():
        cancel_last_job(monitor)
        new += submit.feed(monitor)
        _submit_last_job(monitor)
    active = monitor.active().values()
    if (last := monitor.last_job) and (active or not monitor.waiting()):
        # If all jobs are on other clusters, it starts now and submits a new last job there.
        with suppress(SlurmError):  # If the site forbids the change, it still starts after IDLE_MINUTES.
            client.start_after(last, {job.array_id for job in active if job.cluster == last.cluster})
    return new


def cancel_last_job(monitor: Monitor) -> None:
    if monitor.last_job:
        client.cancel_jobs([monitor.last_job])
        monitor.last_job = None


def _submit_last_job(monitor: Monitor) -> None:
    folder, todo = monitor.folder, monitor.backlog
    assert todo is not None
    for requested in todo.last_job:
        options = submit.deadline_option(todo.deadline + EXTRA_DEADLINE_S, requested) | requested
        options |= {"job-name": backlog.last_job_name(folder), "begin": f"now+{IDLE_MINUTES}minutes"}
        # It runs no setup lines, so it needs the environment in which this Python works.
        options |= {"export": "ALL", "output": str(folder.slurm / "report.log"), "open-mode": "append"}
        if cluster := next((job.cluster for job in monitor.active().values()), None):
            options["clusters"] = cluster
        with suppress(SlurmError):
            job_id, cluster = client.submit(options, scripts.last_job_path(folder))
            monitor.last_job = Job(job_id, options["job-name"], 0, "PENDING", "BeginTime", cluster)
            return


def _step(folder: SweepFolder, *, is_last: bool) -> bool:
    """Return whether this job may end: the sweep is complete, or another job will continue it."""
    with folder.locked(LOCK_WAIT_S):
        monitor = Monitor(folder)
        if not (monitor.backlog and monitor.backlog.last_job) or folder.cancel_request.exists():
            return True
        monitor.look()
        if is_last:
            monitor.judge()
            while monitor.in_doubt and not folder.cancel_request.exists():
                monitor.update()
        feed(monitor)
        return bool(monitor.last_job or monitor.unfinished_jobs() or not monitor.waiting())


def _report_is_due(folder: SweepFolder) -> bool:
    if folder.unfinished():
        return False
    monitor = Monitor(folder)
    with suppress(SlurmError):
        monitor.look()
    return not monitor.last_job


def main(path: str, *, is_last: bool) -> int:
    folder = SweepFolder(Path(path))
    for tries_left in reversed(range(LAST_JOB_TRIES if is_last else 1)):
        try:
            if not folder.unfinished() or _step(folder, is_last=is_last):
                break
        except (BenchsuiteError, OSError) as error:
            sys.stderr.write(f"{scripts.NOT_FED}: {error}\n")
        time.sleep(RETRY_S if tries_left else 0)
    return scripts.REPORT_IS_DUE if _report_is_due(folder) else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], is_last=sys.argv[2:] == ["last"]))
