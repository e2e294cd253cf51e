"""Follows a sweep's jobs, and gives a result to each one that ends without storing its own."""

import time
from collections import Counter
from collections.abc import Collection
from contextlib import suppress

from benchsuite.results.result import Status
from benchsuite.sweep.entry import Observer
from benchsuite.sweep.folder import SweepFolder
from benchsuite.sweep.slurm import client, job_arrays
from benchsuite.sweep.slurm.client import Job, SlurmError
from benchsuite.sweep.slurm.endings import NEVER_STARTS, ending_of, inferred_result

# A job must look finished for this long: a requeued one passes through a final state, and NFS shows files late.
GRACE_S = 3
COMPLETED_GRACE_S = 60
# The polling interval grows during the sweep, to reduce the load on slurmctld.
FIRST_POLL_S, LAST_POLL_S = 1, 30
FOLDER_POLL_S = 0.5
JOB_EXIT_WAIT_S = 60


class Monitor:
    """Any process may call `look`. Only the process that holds the sweep's lock may call `judge`."""

    def __init__(self, folder: SweepFolder) -> None:
        self._folder = folder
        self._arrays = job_arrays.read(folder)
        self._tasks = job_arrays.tasks(self._arrays)
        self._over_since: dict[int, float] = {}
        self.jobs: dict[int, Job] = {}

    @property
    def deadline(self) -> float:
        return max((array.deadline for array in self._arrays), default=0.0)

    @property
    def in_grace_period(self) -> bool:
        return bool(self._over_since)

    def active(self) -> dict[int, Job]:
        return {index: job for index, job in self.jobs.items() if not job.is_over}

    def look(self) -> None:
        """Call squeue once. If it raises SlurmError, `jobs` is unchanged."""
        queue = client.queue([array.name for array in self._arrays])
        keys = {index: (array.name, task) for index, (array, task) in self._tasks.items()}
        self.jobs = {index: queue[key] for index, key in keys.items() if key in queue}

    def judge(self) -> None:
        """Store a result for each job that has ended without one, can never start, or has missed the deadline."""
        now = time.time()
        over, late, blocked = [], [], []
        over_since, self._over_since = self._over_since, {}
        for index in self._folder.unfinished():
            if index not in self._tasks:
                continue
            array, job = self._tasks[index][0], self.jobs.get(index)
            if job and not job.is_over:
                if now > array.deadline:
                    late.append(index)
                elif job.state == "PENDING" and NEVER_STARTS.search(job.reason):
                    blocked.append(index)
            elif array.job_id:  # Without an id, the submission was interrupted, and `resume` submits it again.
                since = over_since.get(index, now)
                if now - since >= (COMPLETED_GRACE_S if job and job.state == "COMPLETED" else GRACE_S):
                    over.append(index)
                else:
                    self._over_since[index] = since
        self._close_ended(over)
        self._cancel_and_close(blocked, "failed", "can never start")
        self._cancel_and_close(late, "timeout", "was not done by the sweep's deadline")

    def _job_id(self, index: int) -> str:
        array, task = self._tasks[index]
        return self.jobs[index].job_id if index in self.jobs else array.job_id_at(task)

    def _close(self, index: int, status: Status, what: str) -> None:
        self._folder.store_inferred(index, inferred_result(self._folder, index, self._job_id(index), status, what))

    def _close_ended(self, indices: Collection[int]) -> None:
        purged = {str(self._tasks[index][0].job_id) for index in indices if index not in self.jobs}
        accounted = client.accounted_states(purged) if purged else {}
        for index in indices:
            job_id = self._job_id(index)
            state = self.jobs[index].state if index in self.jobs else accounted.get(job_id)
            self._close(index, *ending_of(self._folder, job_id, state if state in client.FINAL_STATES else None))

    def _cancel_and_close(self, indices: Collection[int], status: Status, what: str) -> None:
        client.cancel_jobs([self.jobs[index].job_id for index in indices])
        for index in indices:
            job = self.jobs[index]
            self._close(index, status, f"{what}. Slurm's reason: {job.reason}" if job.state == "PENDING" else what)

    def update(self) -> None:
        """Call `look` and `judge`. If a job seems to have died, call them again after the grace period."""
        self.look()
        self.judge()
        if self.in_grace_period:
            time.sleep(GRACE_S)
            self.look()
            self.judge()

    def cancel(self) -> None:
        """Cancel the active jobs. Jobs that have already ended keep their own status."""
        self.update()
        running = self.active()
        client.cancel_named(array.name for array in self._arrays)
        for index in running.keys() & set(self._folder.unfinished()):
            self._close(index, "cancelled", "was cancelled with its sweep")
        self.wait_for_exit()

    def wait_while(self, *states: str) -> None:
        """Wait, for a minute at most, until no job is in any of these states."""
        give_up_at = time.monotonic() + JOB_EXIT_WAIT_S
        while any(job.state in states for job in self.jobs.values()) and time.monotonic() < give_up_at:
            time.sleep(FIRST_POLL_S)
            self.look()

    def wait_for_exit(self) -> None:
        """Wait until the last jobs have left their nodes."""
        with suppress(SlurmError):
            self.wait_while("RUNNING", "COMPLETING")


def watch(folder: SweepFolder, observer: Observer, reported: set[int]) -> None:
    """Wait until every submitted entry has a result, or the sweep is cancelled."""
    monitor = Monitor(folder)
    started = next_poll = time.monotonic()
    last_note = ""
    while not folder.cancel_request.exists():
        ended = False
        if time.monotonic() >= next_poll or not folder.unfinished():
            try:
                monitor.look()
                monitor.judge()
                note = _summary(monitor.active().values())
                ended = not monitor.in_grace_period and monitor.active().keys() <= folder.finished()
            except SlurmError as error:
                if time.time() > monitor.deadline:
                    raise SlurmError(f"The deadline has passed, and Slurm does not answer: {error}") from None
                note = f"Slurm does not answer ({error}). Retrying."
                ended = not folder.unfinished()
            if note and note != last_note and not ended:
                observer.note(last_note := note)
            pause_s = min(max((time.monotonic() - started) / 20, FIRST_POLL_S), LAST_POLL_S)
            next_poll = time.monotonic() + (FIRST_POLL_S if monitor.in_grace_period else pause_s)
        for index in sorted(folder.finished() - reported):
            reported.add(index)
            observer.finished(index, folder.result(index))
        if ended:
            monitor.wait_for_exit()
            return
        time.sleep(FOLDER_POLL_S)


def _summary(jobs: Collection[Job]) -> str:
    """Only the pending reasons that may need the user's action. The usual ones are left out."""
    ordinary = ("None", "Resources", "Priority", "JobArrayTaskLimit", "Dependency", "BeginTime")
    reasons = Counter(job.reason for job in jobs if job.state == "PENDING" and job.reason not in ordinary)
    return "; ".join(f"{count} job(s) pending. Slurm's reason: {reason}" for reason, count in reasons.most_common())
