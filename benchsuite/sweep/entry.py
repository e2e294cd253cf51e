"""Runs one entry of a plan. Both executors use this, so a run is the same locally and on Slurm."""

import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol

from benchsuite.analysis.environment import is_quick
from benchsuite.errors import BenchsuiteError
from benchsuite.machine import host, libraries, nvidia
from benchsuite.results import store
from benchsuite.results.result import Result, Status
from benchsuite.results.store import new_result
from benchsuite.results.warnings import Code
from benchsuite.runner.launch.measure import RunContext, measure
from benchsuite.runner.launch.pool import Pool
from benchsuite.runner.messages import Setup
from benchsuite.sweep import memory
from benchsuite.sweep.folder import SweepFolder
from benchsuite.sweep.plan import Entry, Plan
from benchsuite.versions.code import why_no_commit
from benchsuite.versions.keeping import as_submitted, keep_libraries, keep_model
from benchsuite.zoo.assets import PACKAGE


class Observer(Protocol):
    """Receives a sweep's progress."""

    def started(self, indices: list[int]) -> None: ...

    def activity(self, index: int, text: str) -> None: ...

    def finished(self, index: int, result: Result) -> None: ...

    def note(self, text: str) -> None: ...


def run_entry(
    folder: SweepFolder,
    index: int,
    pool: Pool,
    progress: Callable[[str], None],
    *,
    device: str | None = None,
    threads: int | None = None,
    ends_by: float = math.inf,
) -> Result:
    """`device` replaces `cuda` with one GPU, such as `cuda:1`. `threads` is used if the entry does not set it."""
    plan, started_s = folder.plan, time.monotonic()
    entry = plan.entries[index]
    spec = replace(entry.spec, threads=entry.spec.threads or (None if entry.spec.ranks else threads))
    if known := entry.known_result():
        return known
    # A job runs the snapshot. A local run uses the current code, which may be newer after `resume`.
    commit = plan.git_commit if plan.slurm else host.git_commit(PACKAGE)
    if plan.torch and not spec.interpreter and (found := libraries.version_of("torch")) != plan.torch:
        cause = f"the sweep was planned with torch {plan.torch}, but this run found {found or 'none'}"
        return replace(new_result(spec, "failed", cause), machine=host.describe(spec.env, commit))
    if shortfall := _shortfall(entry):
        return new_result(spec, "unsupported", shortfall)
    if entry.ab:
        return _run_ab(folder, index, pool, progress, threads)
    kept, source = (entry.kept, entry.source) if entry.kept else keep_model(spec.model, entry.model_file)
    setup = Setup(model_file=entry.model_file, working_folder=entry.working_folder)
    with ExitStack() as stack:
        if entry.model_file and plan.slurm:
            setup = replace(setup, model_copy=str(folder.model_copy_path(entry.model_file)))
            try:
                setup = stack.enter_context(as_submitted(kept, spec, setup))
            except BenchsuiteError as error:
                return new_result(spec, "failed", f"its code has changed since the job was submitted. {error}")
        log, trace = folder.log_path(index), folder.trace_path(index)
        context = RunContext(
            log=log,
            trace=trace,
            device=device,
            setup=replace(setup, keeps_threads=bool(entry.spec.threads)),
            git_commit=commit,
            ends_by=ends_by,
        )
        wanted = bool(plan.baseline)
        kept, problems = keep_libraries(
            kept, spec, with_packages=wanted or not is_quick(spec), may_copy=wanted, sweep=plan.id
        )
        result = replace(measure(spec, context, pool, progress), source=source, kept=kept, tags=plan.tags)
        for problem in problems:
            text = f"A later run cannot be paired with these packages, because they were not kept. {problem}"
            result = _with_warning(result, "not_kept", text)
        if entry.model_file and not source and (reason := why_no_commit(Path(entry.model_file))):
            result = _with_warning(result, "no_commit", f"The result has no commit: {reason}")
        if entry.tune_s and result.timing:
            from benchsuite.tuning.search import tune  # It imports numpy and scipy.

            budget_s = min(entry.tune_s, ends_by - started_s)
            tuning = tune(spec, result, context, pool, folder.trials_path(index), started_s, budget_s, progress)
            return replace(result, tuning=tuning)
        return (
            _with_baseline(plan, entry, result, context, pool, progress) if plan.baseline and result.timing else result
        )


def _with_warning(result: Result, code: Code, text: str) -> Result:
    return replace(result, warnings=[*result.warnings, text], warning_codes=[*result.warning_codes, code])


def _with_baseline(
    plan: Plan, entry: Entry, result: Result, context: RunContext, pool: Pool, progress: Callable[[str], None]
) -> Result:
    # These import numpy and scipy, which most commands do not need.
    from benchsuite.pairing.baseline import with_check
    from benchsuite.sweep.baselines import baseline_of

    if (old := baseline_of(plan, entry, result)) is None:
        return result
    benchmarks = sum(each.runs for each in plan.entries)
    return with_check(
        old,
        result,
        entry.spec,
        entry.model_file,
        context,
        pool,
        progress,
        threshold=plan.threshold,
        benchmarks=benchmarks,
    )


def _run_ab(
    folder: SweepFolder, index: int, pool: Pool, progress: Callable[[str], None], threads: int | None
) -> Result:
    """Stores the comparison beside the result. That is side B's, and only tells the sweep that the entry is done."""
    from benchsuite.pairing import ab

    entry, log = folder.plan.entries[index], folder.log_path(index)
    assert entry.ab is not None
    try:
        measured = ab.measure(entry.ab, (log, log), pool, progress, in_job=True, threads=threads)
        comparison, result = measured.comparison, measured.result
    except BenchsuiteError as error:
        comparison, result = ab.unmeasured(entry.ab, error), new_result(entry.spec, "failed", str(error))
    store.export(folder.comparison_path(index), [comparison])
    return result


def _shortfall(entry: Entry) -> str | None:
    spec = entry.spec
    if spec.device_type == "cpu":
        place = "its job" if "SLURM_JOB_ID" in os.environ else "this machine"
        return memory.shortfall(spec, entry.need_gb, host.memory_limit_bytes(), place)
    # Only torch knows which GPU the run will get, so check against the largest.
    sizes = [gpu.memory_bytes for gpu in nvidia.gpus()] if spec.device_type == "cuda" else []
    if not sizes or not all(sizes):
        return None
    return memory.shortfall(spec, entry.need_gb, max(filter(None, sizes)), "the largest GPU here")


def close_unfinished(folder: SweepFolder, status: Status, cause: str) -> None:
    for index in folder.unfinished():
        folder.store_inferred(index, new_result(folder.plan.entries[index].spec, status, cause))


class SweepState(NamedTuple):
    """`states` describes each entry that has no result. `live` is false if the sweep has stopped."""

    states: dict[int, str]
    live: bool
    error: str | None = None


class Executor(ABC):
    """Runs each entry with `entry.run_entry`, and stores the result in the folder."""

    def __init__(self, folder: SweepFolder) -> None:
        self.folder = folder

    @abstractmethod
    def run(self, observer: Observer, redo: set[int], *, wait: bool) -> None:
        """Run the entries that have no result, and those in `redo`. The caller holds the sweep's lock."""

    @abstractmethod
    def state(self, *, locked: bool, busy: bool) -> SweepState:
        """`locked` says that the caller holds the sweep's lock, and `busy` that another process does."""

    @abstractmethod
    def cancel(self) -> None:
        """Stop what runs outside this process. The caller holds the sweep's lock."""
