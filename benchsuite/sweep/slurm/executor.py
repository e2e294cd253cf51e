"""Runs a plan as Slurm jobs."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from benchsuite.errors import UsageError
from benchsuite.results.store import new_id
from benchsuite.sweep.entry import Executor, Observer, SweepState
from benchsuite.sweep.folder import SweepFolder
from benchsuite.sweep.slurm import requests, scripts, submit, unattended
from benchsuite.sweep.slurm.backlog import Backlog
from benchsuite.sweep.slurm.client import SlurmError
from benchsuite.sweep.slurm.monitor import POLL_S, Monitor, describe_pending
from benchsuite.sweep.slurm.nodes import partition_nodes
from benchsuite.sweep.slurm.snapshot import take_snapshot

# The polling interval grows to this during the sweep, to reduce the load on slurmctld.
LAST_POLL_S = 30
FOLDER_POLL_S = 0.5


class SlurmExecutor(Executor):
    """`checked` holds a new sweep's requests, which have already passed `submit.check`."""

    def __init__(self, folder: SweepFolder, checked: Sequence[requests.Request] | None = None) -> None:
        super().__init__(folder)
        self._checked = checked

    def run(self, observer: Observer, redo: set[int], *, wait: bool) -> None:
        """Without `wait`, this returns as soon as the sweep can go on by itself."""
        reported = self.folder.finished() - redo
        monitor = self._start(observer, redo, wait=wait)
        if not wait and not _goes_on_alone(monitor):
            observer.note("The submission limit leaves no room for a job that submits the rest. Waiting for room.")
        if wait or not _goes_on_alone(monitor):
            self._watch(monitor, observer, reported, wait=wait)

    def _start(self, observer: Observer, redo: set[int], *, wait: bool) -> Monitor:
        """The results in `redo` are kept until their requests are checked, because Slurm may refuse them."""
        folder, plan, checked = self.folder, self.folder.plan, self._checked
        assert plan.slurm is not None
        wanted = sorted({*folder.unfinished(), *redo})
        for index in wanted:
            if result := plan.entries[index].known_result():
                folder.store(index, result)
        wanted = [index for index in wanted if plan.entries[index].runs]
        monitor = Monitor(folder)
        if not wanted:
            return monitor
        if checked is not None:
            every = checked
        else:
            monitor.look()
            monitor.wait_while("COMPLETING")  # A job that is being killed looks active, but will store no result.
            active_or_done = monitor.active().keys() | folder.finished()
            missing = [index for index in wanted if index in redo or index not in active_or_done]
            nodes = partition_nodes(plan.slurm)
            every, checked = (requests.requests_for(plan, indices, nodes) for indices in (wanted, missing))
            submit.check(checked, nodes, folder.path)
            unattended.cancel_last_job(monitor)

        take_snapshot(folder)
        folder.slurm.mkdir(0o700 if folder.private_plan.exists() else 0o777, exist_ok=True)
        scripts.write(folder, unattended=not wait)
        todo = Backlog(
            id=new_id(),
            user=os.getuid(),
            requests=list(checked),
            deadline=time.time() + plan.slurm.deadline_s,
            last_job=[] if wait else requests.last_job_options(every),
        )
        monitor.begin(todo)
        for index in (index for request in checked for index in request.entries):
            folder.set_aside(index)
        try:
            monitor.look()
            arrays = submit.feed(monitor) if wait else unattended.feed(monitor)
        except SlurmError:
            monitor.begin(replace(todo, last_job=[]))  # No job may go on feeding after the user was shown an error.
            with suppress(SlurmError):
                unattended.cancel_last_job(monitor)
            raise
        if arrays:
            job_ids = ", ".join(str(array.job_id) for array in arrays)
            observer.note(f"Submitted {sum(len(array.entries) for array in arrays)} job(s) as Slurm job(s) {job_ids}.")
        if waiting := monitor.waiting():
            observer.note(f"{len(waiting)} more job(s) will be submitted as others end: {todo.refusal}")
        return monitor

    def _watch(self, monitor: Monitor, observer: Observer, reported: set[int], *, wait: bool) -> None:
        """Feed the queue until every entry has a result, or the sweep is cancelled."""
        folder = self.folder
        started = next_poll = time.monotonic()
        last_note, refusal = "", monitor.backlog and monitor.backlog.refusal
        while not folder.cancel_request.exists():
            ended = False
            if time.monotonic() >= next_poll or not folder.unfinished():
                try:
                    monitor.look()
                    monitor.judge()
                    submit.feed(monitor) if wait else unattended.feed(monitor)
                    notes = describe_pending(monitor.active().values())
                    if monitor.backlog and monitor.waiting() and monitor.backlog.refusal != refusal:
                        notes.append(f"Slurm takes no more jobs for now: {monitor.backlog.refusal}")
                    ended = not (monitor.in_doubt or monitor.unfinished_jobs() or monitor.waiting())
                except SlurmError as error:
                    ended = not folder.unfinished()
                    if time.time() > monitor.deadline and not ended:
                        raise SlurmError(f"The deadline has passed, and Slurm does not answer: {error}") from None
                    notes = [f"Slurm does not answer ({error}). Retrying."]
                if notes and "; ".join(notes) != last_note and not ended:
                    observer.note(last_note := "; ".join(notes))
                pause_s = min(max((time.monotonic() - started) / 20, POLL_S), LAST_POLL_S)
                next_poll = time.monotonic() + (POLL_S if monitor.in_doubt else pause_s)
            self._report_new_results(observer, reported)
            if not wait and _goes_on_alone(monitor):
                return
            if ended:
                monitor.wait_for_exit()
                return
            time.sleep(FOLDER_POLL_S)

    def _report_new_results(self, observer: Observer, reported: set[int]) -> None:
        for index in sorted(self.folder.finished() - reported):
            reported.add(index)
            try:
                result = self.folder.result(index)
            except (UsageError, OSError) as error:
                observer.note(f"Skipped: {error}")
            else:
                observer.finished(index, result)

    def state(self, *, locked: bool, busy: bool) -> SweepState:
        """With the lock, this also gives a result to each job that has died."""
        monitor = Monitor(self.folder)
        try:
            monitor.update() if locked else monitor.look()
        except SlurmError as error:
            unknown = dict.fromkeys(self.folder.unfinished(), "unknown")
            return SweepState(unknown, True, f"Slurm does not answer: {error}")
        active, waiting = monitor.unfinished_jobs(), monitor.waiting()
        live = busy or bool(active) or bool(waiting and (monitor.has_last_job or monitor.active()))
        states = {
            index: "not queued" if busy or (live and index in waiting) else "no result"
            for index in self.folder.unfinished()
        }
        for index in active.keys() & states.keys():
            job = active[index]
            states[index] = job.state.lower() + (f" ({job.reason})" if job.is_pending and job.reason != "None" else "")
        return SweepState(states, live)

    def cancel(self) -> None:
        if self.folder.unfinished():
            Monitor(self.folder).cancel()


def _goes_on_alone(monitor: Monitor) -> bool:
    """A job can only submit another one if the limit has room for both. Jobs of an earlier backlog may not try."""
    if not monitor.backlog or not monitor.waiting():
        return True
    own = {index for array in monitor.arrays if array.backlog == monitor.backlog.id for index in array.entries}
    return bool(monitor.last_job and monitor.counted()) or len(own & monitor.counted()) > 1
