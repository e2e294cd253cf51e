"""Runs a plan as Slurm jobs."""

from collections.abc import Sequence

from benchsuite.results.store import new_result
from benchsuite.sweep.entry import Observer
from benchsuite.sweep.executor import Executor, SweepState
from benchsuite.sweep.folder import SweepFolder
from benchsuite.sweep.slurm import monitor, requests
from benchsuite.sweep.slurm.client import SlurmError


class SlurmExecutor(Executor):
    """`checked` holds a new sweep's requests, which Slurm has already accepted in a test."""

    def __init__(self, folder: SweepFolder, checked: Sequence[requests.Request] | None = None) -> None:
        super().__init__(folder)
        self._checked = checked

    def run(self, observer: Observer, redo: set[int], *, wait: bool) -> None:
        reported = self.folder.finished() - redo
        self._submit_missing(observer, redo)
        if wait:
            monitor.watch(self.folder, observer, reported)

    def _submit_missing(self, observer: Observer, redo: set[int]) -> None:
        """The results in `redo` are kept until their new jobs are submitted, because Slurm may refuse the jobs."""
        from benchsuite.sweep.slurm import submit  # submitit is slow to import, and only this needs it.

        folder, plan, checked = self.folder, self.folder.plan, self._checked
        assert plan.slurm is not None
        wanted = sorted({*folder.unfinished(), *redo})
        for index in wanted:
            if cause := plan.entries[index].unsupported:
                folder.store(index, new_result(plan.entries[index].spec, "unsupported", cause))
        if checked is None and wanted:
            jobs = monitor.Monitor(folder)
            jobs.look()
            jobs.wait_while("COMPLETING")  # A job that is being killed looks active, but will store no result.
            active_or_done = jobs.active().keys() | folder.finished()
            missing = [index for index in wanted if index in redo or index not in active_or_done]
            checked = requests.requests_for(plan, missing, requests.partition_nodes(plan.slurm))
            submit.check(checked, folder.path)
        if checked:
            arrays = submit.submit(folder, checked)
            job_ids = ", ".join(str(array.job_id) for array in arrays)
            observer.note(f"Submitted {sum(len(array.entries) for array in arrays)} job(s) as Slurm job(s) {job_ids}.")

    def state(self, *, locked: bool, busy: bool) -> SweepState:
        """With the lock, this also gives a result to each job that has died."""
        jobs = monitor.Monitor(self.folder)
        try:
            jobs.update() if locked else jobs.look()
        except SlurmError as error:
            unknown = dict.fromkeys(self.folder.unfinished(), "unknown")
            return SweepState(unknown, True, f"Slurm does not answer: {error}")
        states = dict.fromkeys(self.folder.unfinished(), "not queued" if busy else "no result")
        active = {index: job for index, job in jobs.active().items() if index in states}
        for index, job in active.items():
            reason = f" ({job.reason})" if job.state == "PENDING" and job.reason != "None" else ""
            states[index] = f"{job.state.lower()}{reason}"
        return SweepState(states, live=busy or bool(active))

    def cancel(self) -> None:
        if self.folder.unfinished():
            monitor.Monitor(self.folder).cancel()
