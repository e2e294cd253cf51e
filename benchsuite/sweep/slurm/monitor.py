"""Follows a sweep's jobs, and gives a result to each one that ends without storing its own."""

import math
import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from benchsuite.errors import UsageError
from benchsuite.results import store
from benchsuite.results.result import Result, Status
from benchsuite.sweep.folder import SweepFolder
from benchsuite.sweep.slurm import backlog, client
from benchsuite.sweep.slurm.backlog import Array
from benchsuite.sweep.slurm.client import Job, SlurmError
from benchsuite.sweep.slurm.nodes import clusters_of
from benchsuite.sweep.slurm.scripts import NOT_FED, START_LINE

# NFS may show the result of a job that has completed this much later.
COMPLETED_GRACE_S = 60
POLL_S = 1
JOB_EXIT_WAIT_S = 60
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
# What Slurm shows must last this long: a requeued job passes through a final state, and NFS shows files late.
GRACE_S = 3
LIMIT_PATIENCE_S = 15 * 60
# Slurm has stopped trying to start the job.
_GIVEN_UP = re.compile(r"DependencyNeverSatisfied|JobHoldMaxRequeue|requeued.held")
# The job alone breaks a limit, so the end of other jobs cannot help.
_BREAKS_A_LIMIT = re.compile(r"PartitionTimeLimit|(QOS|Assoc)Max\w*Per(Job|Node)(Limit)?|QOSMin\w+")
_ORDINARY = ("None", "Resources", "Priority", "JobArrayTaskLimit", "Dependency", "BeginTime")


class Monitor:
    """Any process may call `look`. Only the process that holds the sweep's lock may change the sweep."""

    def __init__(self, folder: SweepFolder) -> None:
        self.folder = folder
        self.arrays = backlog.read_arrays(folder)
        self.backlog = backlog.read(folder)
        self.jobs: dict[int, Job] = {}
        # The last job of an unattended sweep, if it is pending, and whether one is pending or running.
        self.last_job: Job | None = None
        self.has_last_job = False
        # Whether `judge` saw something that it will believe if it is still so in a moment.
        self.in_doubt = False
        self._owns_backlog = False
        self._queue: list[Job] = []
        self._tasks: dict[int, tuple[Array, int]] = {}
        self._unsubmitted: set[int] = set()
        self._seen_since: dict[tuple[int, str], float] = {}

    @property
    def deadline(self) -> float:
        return max((each.deadline for each in (*self.arrays, self.backlog) if each), default=0.0)

    def active(self) -> dict[int, Job]:
        return {index: job for index, job in self.jobs.items() if not job.is_over}

    def counted(self) -> set[int]:
        """The entries whose jobs count for a submission limit. A job stops counting before it leaves its node."""
        return {index for index, job in self.active().items() if job.state != "COMPLETING"}

    def unfinished_jobs(self) -> dict[int, Job]:
        """The active jobs that have not stored their result yet."""
        finished = self.folder.finished()
        return {index: job for index, job in self.active().items() if index not in finished}

    def unfinished_arrays(self) -> list[Array]:
        names = {self._tasks[index][0].name for index in self.unfinished_jobs()}
        return [array for array in self.arrays if array.name in names]

    def waiting(self) -> set[int]:
        """The entries of the backlog that Slurm has not taken yet."""
        return self._unsubmitted - self.folder.finished()

    def begin(self, todo: backlog.Backlog) -> None:
        backlog.write(self.folder, todo)
        self.backlog, self._owns_backlog = todo, True

    def add(self, array: Array) -> None:
        self.arrays.append(array)
        backlog.write_arrays(self.folder, self.arrays)

    def look(self) -> None:
        """Call squeue once for each cluster. If it raises SlurmError, `jobs` is unchanged."""
        self._queue = self._read_queue()
        by_name, queue = {job.name: job for job in self._queue}, {(job.name, job.task): job for job in self._queue}
        # A submission without an id was refused or interrupted. It may have reached Slurm all the same.
        for array in self.arrays:
            if not array.job_id and (job := by_name.get(array.name)):
                array.job_id, array.cluster = job.array_id, job.cluster
        self.arrays = [array for array in self.arrays if array.job_id]
        if todo := self.backlog:
            taken = {index for array in self.arrays if array.backlog == todo.id for index in array.entries}
            self._unsubmitted = {index for request in todo.requests for index in request.entries} - taken
        # The array and task id of each entry's latest submission.
        tasks = {entry: (array, task) for array in self.arrays for task, entry in enumerate(array.entries)}
        self._tasks = {index: tasks[index] for index in tasks.keys() - self._unsubmitted}
        keys = {index: (array.name, task) for index, (array, task) in self._tasks.items()}
        self.jobs = {index: queue[key] for index, key in keys.items() if key in queue}
        last = [job for job in self._queue if job.name == backlog.last_job_name(self.folder) and not job.is_over]
        self.last_job, self.has_last_job = next((job for job in last if job.is_pending), None), bool(last)

    def _read_queue(self) -> list[Job]:
        assert self.folder.plan.slurm is not None
        names: dict[tuple[str, int], set[str]] = defaultdict(set)
        for array in self.arrays:
            clusters = clusters_of(self.folder.plan.slurm) if array.cluster is None else array.cluster
            user = os.getuid() if array.user is None else array.user
            for cluster in client.each_cluster(clusters):
                names[cluster or client.local_cluster(), user].add(array.name)
        if self.backlog and self.backlog.last_job:
            for cluster in client.each_cluster(self.backlog.last_job[0].get("clusters", "")):
                names[cluster or client.local_cluster(), self.backlog.user].add(backlog.last_job_name(self.folder))
        return [job for (cluster, user), wanted in names.items() for job in client.queue(wanted, cluster, user)]

    def judge(self) -> None:
        """Store a result for each job that has ended without one, can never start, or has missed the deadline."""
        now = time.time()
        over, late, blocked = [], [], []
        seen_since, self._seen_since, self.in_doubt = self._seen_since, {}, False

        def has_lasted(index: int, what: str, seconds: float) -> bool:
            since = self._seen_since[index, what] = seen_since.get((index, what), now)
            self.in_doubt |= now - since < seconds <= COMPLETED_GRACE_S
            return now - since >= seconds

        for index in sorted(self._tasks.keys() - self.folder.finished()):
            job = self.jobs.get(index)
            if not job or job.is_over:
                if has_lasted(index, "over", COMPLETED_GRACE_S if job and job.state == "COMPLETED" else GRACE_S):
                    over.append(index)
            elif now > self._tasks[index][0].deadline:
                late.append(index)
            elif has_lasted(index, job.reason, patience_s(job)):
                blocked.append(index)
        self._close_ended(over)
        self._cancel_and_close(blocked, "failed", "can never start")
        self._cancel_and_close(late, "timeout", "was not done by the sweep's deadline")
        # What an interrupted command did not submit is left for `resume`.
        if self.backlog and now > self.backlog.deadline and (self.backlog.last_job or self._owns_backlog):
            cause = (
                f"Slurm did not take the job by the sweep's deadline: {self.backlog.refusal or 'none was submitted'}"
            )
            for index in self.waiting():
                self.folder.store_inferred(
                    index, store.new_result(self.folder.plan.entries[index].spec, "timeout", cause)
                )

    def _job_id(self, index: int) -> str:
        array, task = self._tasks[index]
        return self.jobs[index].job_id if index in self.jobs else array.job_id_at(task)

    def _close(self, index: int, status: Status, what: str) -> None:
        self.folder.store_inferred(index, _inferred_result(self.folder, index, self._job_id(index), status, what))

    def _close_ended(self, indices: Collection[int]) -> None:
        purged = defaultdict(set)
        for array in (self._tasks[index][0] for index in indices if index not in self.jobs):
            purged[array.cluster].add(str(array.job_id))
        accounted = {cluster: client.accounted_states(ids, cluster or "") for cluster, ids in purged.items()}
        for index in indices:
            job_id, cluster = self._job_id(index), self._tasks[index][0].cluster
            state = self.jobs[index].state if index in self.jobs else accounted[cluster].get(job_id)
            self._close(index, *_ending_of(self.folder, job_id, state if state in client.FINAL_STATES else None))

    def _cancel_and_close(self, indices: Collection[int], status: Status, what: str) -> None:
        client.cancel_jobs(self.jobs[index] for index in indices)
        for index in indices:
            job = self.jobs[index]
            self._close(index, status, f"{what}. Slurm's reason: {job.reason}" if job.is_pending else what)

    def update(self) -> None:
        """Call `look` and `judge`. If a job seems to have died, call them again after the grace period."""
        self.look()
        self.judge()
        if self.in_doubt:
            time.sleep(GRACE_S)
            self.look()
            self.judge()

    def cancel(self) -> None:
        """Cancel the active jobs. Jobs that have already ended keep their own status."""
        self.update()
        backlog.remove(self.folder)
        unfinished = self.unfinished_jobs()
        # An array is cancelled as a whole, or its pending tasks would start as the running ones end.
        whole = {(job.cluster, job.array_id): job for job in self._queue if not job.is_over}
        client.cancel_jobs(job._replace(job_id=job.array_id) for job in whole.values())
        for index in unfinished:
            self._close(index, "cancelled", "was cancelled with its sweep")
        self.wait_for_exit()

    def wait_while(self, *states: str) -> None:
        """Wait, for a minute at most, until no job is in any of these states."""
        give_up_at = time.monotonic() + JOB_EXIT_WAIT_S
        while any(job.state in states for job in self.jobs.values()) and time.monotonic() < give_up_at:
            time.sleep(POLL_S)
            self.look()

    def wait_for_exit(self) -> None:
        """Wait until the last jobs have left their nodes."""
        with suppress(SlurmError):
            self.wait_while("RUNNING", "COMPLETING")


def _last_attempt(log: Path) -> list[str] | None:
    """The end of a log, from the job's latest start. None if there is no log."""
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(log.stat().st_size - LOG_TAIL_BYTES, 0))
        return _START.split(file.read().decode(errors="replace"))[-1].splitlines()
    return None


def _ending_of(folder: SweepFolder, job_id: str, state: str | None) -> tuple[Status, str]:
    """Say why a job stored no result. `state` is its final state, or None if Slurm no longer knows the job."""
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


def _inferred_result(folder: SweepFolder, index: int, job_id: str, status: Status, what: str) -> Result:
    """The result describes the job's node if the job started. It never describes the submitting host."""
    result = store.new_result(folder.plan.entries[index].spec, status)
    with suppress(UsageError, OSError, IndexError):
        result = store.read(folder.start_note_path(index))[0]
    log = folder.job_log_path(job_id)
    error = f"Slurm job {job_id} {what}" + (f" (log: {log})" if log.exists() else "")
    return replace(result, status=status, error=error)


def patience_s(job: Job) -> float:
    """How long the job must keep its reason before that proves that it cannot start.

    Most reasons describe only the scheduler's latest try, and prove nothing. For example, Slurm 23.11 and 24.05 without
    accounting give InvalidAccount to jobs that start later. Such jobs wait until the sweep's deadline.
    """
    if job.is_pending and _GIVEN_UP.search(job.reason):
        return GRACE_S
    if job.is_pending and _BREAKS_A_LIMIT.fullmatch(job.reason) and not job.has_choice:
        return LIMIT_PATIENCE_S
    return math.inf


def describe_pending(jobs: Iterable[Job]) -> list[str]:
    """Only the reasons that may need the user's action."""
    reasons = Counter(job.reason for job in jobs if job.is_pending and job.reason not in _ORDINARY)
    return [f"{count} job(s) pending. Slurm's reason: {reason}" for reason, count in reasons.most_common()]
