"""Follows a sweep's jobs, and gives a result to each one that ends without storing its own."""

import time
from collections import Counter
from collections.abc import Collection
from contextlib import suppress

from benchsuite.results.result import Status
from benchsuite.sweep.entry import Observer
from benchsuite.sweep.folder import SweepFolder
from benchsuite.sweep.slurm import client, ledger
from benchsuite.sweep.slurm.client import Job, SlurmError
from benchsuite.sweep.slurm.endings import HOPELESS, ending_of, inferred_result

# A job must look finished for this long: a requeued one passes through a final state, and NFS shows files late.
GRACE_S = 3
COMPLETED_GRACE_S = 60
# Rounds come further apart as the sweep goes on, to spare the controller.
FIRST_POLL_S, LAST_POLL_S = 1, 30
FOLDER_POLL_S = 0.5
WIND_DOWN_S = 60


class Monitor:
    """Any process may `look`. Only the one that drives the sweep may `judge`."""

    def __init__(self, folder: SweepFolder) -> None:
        self._folder = folder
        self._arrays = ledger.read(folder)
        self._places = ledger.places(self._arrays)
        self._over_since: dict[int, float] = {}
        self.jobs: dict[int, Job] = {}

    @property
    def deadline(self) -> float:
        return max((array.deadline for array in self._arrays), default=0.0)

    @property
    def has_doubts(self) -> bool:
        return bool(self._over_since)

    def active(self) -> dict[int, Job]:
        return {index: job for index, job in self.jobs.items() if not job.is_over}

    def look(self) -> None:
        """One squeue call. If it raises SlurmError, nothing was learnt."""
        queue = client.queue([array.name for array in self._arrays])
        keys = {index: (array.name, place) for index, (array, place) in self._places.items()}
        self.jobs = {index: queue[key] for index, key in keys.items() if key in queue}

    def judge(self) -> None:
        now = time.time()
        over, late, hopeless = [], [], []
        over_since, self._over_since = self._over_since, {}
        for index in self._folder.unfinished():
            if index not in self._places:
                continue
            array, job = self._places[index][0], self.jobs.get(index)
            if job and not job.is_over:
                if now > array.deadline:
                    late.append(index)
                elif job.state == "PENDING" and HOPELESS.search(job.reason):
                    hopeless.append(index)
            elif array.job_id:  # Without it, the submission was cut short, and the entry is left to be resumed.
                since = over_since.get(index, now)
                if now - since >= (COMPLETED_GRACE_S if job and job.state == "COMPLETED" else GRACE_S):
                    over.append(index)
                else:
                    self._over_since[index] = since
        self._explain(over)
        self._give_up(hopeless, "failed", "can never start")
        self._give_up(late, "timeout", "was not done by the sweep's deadline")

    def _job_id(self, index: int) -> str:
        array, place = self._places[index]
        return self.jobs[index].job_id if index in self.jobs else array.job_id_at(place)

    def _close(self, index: int, status: Status, what: str) -> None:
        self._folder.store_inferred(index, inferred_result(self._folder, index, self._job_id(index), status, what))

    def _explain(self, indices: Collection[int]) -> None:
        forgotten = {str(self._places[index][0].job_id) for index in indices if index not in self.jobs}
        accounted = client.accounted_states(forgotten) if forgotten else {}
        for index in indices:
            job_id = self._job_id(index)
            state = self.jobs[index].state if index in self.jobs else accounted.get(job_id)
            self._close(index, *ending_of(self._folder, job_id, state if state in client.FINAL_STATES else None))

    def _give_up(self, indices: Collection[int], status: Status, what: str) -> None:
        client.cancel_jobs([self.jobs[index].job_id for index in indices])
        for index in indices:
            job = self.jobs[index]
            self._close(index, status, f"{what}. Slurm's reason: {job.reason}" if job.state == "PENDING" else what)

    def settle(self) -> None:
        """Look and judge, twice if a job seems to have died."""
        self.look()
        self.judge()
        if self.has_doubts:
            time.sleep(GRACE_S)
            self.look()
            self.judge()

    def cancel(self) -> None:
        """Jobs that had ended before keep their own cause."""
        self.settle()
        running = self.active()
        client.cancel_named(array.name for array in self._arrays)
        for index in running.keys() & set(self._folder.unfinished()):
            self._close(index, "cancelled", "was cancelled with its sweep")
        self.wind_down()

    def wait_while(self, *states: str) -> None:
        """Wait, for a minute at most, until no job is in any of these states."""
        give_up_at = time.monotonic() + WIND_DOWN_S
        while any(job.state in states for job in self.jobs.values()) and time.monotonic() < give_up_at:
            time.sleep(FIRST_POLL_S)
            self.look()

    def wind_down(self) -> None:
        """Let the last jobs leave their nodes."""
        with suppress(SlurmError):
            self.wait_while("RUNNING", "COMPLETING")


def watch(folder: SweepFolder, observer: Observer, reported: set[int]) -> None:
    """Until every entry that was submitted has its result, or someone asks to cancel."""
    monitor = Monitor(folder)
    started = next_round = time.monotonic()
    said = ""
    while not folder.cancel_request.exists():
        ended = False
        if time.monotonic() >= next_round or not folder.unfinished():
            try:
                monitor.look()
                monitor.judge()
                news = _summary(monitor.active().values())
                ended = not monitor.has_doubts and monitor.active().keys() <= folder.finished()
            except SlurmError as error:
                if time.time() > monitor.deadline:
                    raise SlurmError(f"The deadline has passed, and Slurm does not answer: {error}") from None
                news = f"Slurm does not answer ({error}). Asking again."
                ended = not folder.unfinished()
            if news and news != said and not ended:
                observer.note(said := news)
            pause_s = min(max((time.monotonic() - started) / 20, FIRST_POLL_S), LAST_POLL_S)
            next_round = time.monotonic() + (FIRST_POLL_S if monitor.has_doubts else pause_s)
        for index in sorted(folder.finished() - reported):
            reported.add(index)
            observer.finished(index, folder.result(index))
        if ended:
            monitor.wind_down()
            return
        time.sleep(FOLDER_POLL_S)


def _summary(jobs: Collection[Job]) -> str:
    """Only what a user may have to act on: the ordinary comings and goings of the queue would drown it."""
    ordinary = ("None", "Resources", "Priority", "JobArrayTaskLimit", "Dependency", "BeginTime")
    reasons = Counter(job.reason for job in jobs if job.state == "PENDING" and job.reason not in ordinary)
    return "; ".join(f"{count} job(s) wait. Slurm's reason: {reason}" for reason, count in reasons.most_common())
