"""Runs a baseline's code and packages again, in pairs with those of a new result."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from benchsuite.analysis.environment import are_comparable
from benchsuite.analysis.evidence import tests_for
from benchsuite.analysis.paired import LOOKS, MOST_PAIRS, from_pairs, is_decided, is_suspect
from benchsuite.errors import BenchsuiteError, one_line
from benchsuite.machine import host
from benchsuite.masking import LEFT_OUT
from benchsuite.results.result import BaselineCheck, Pair, Result
from benchsuite.results.spec import RunSpec
from benchsuite.results.store import started
from benchsuite.runner.launch.interleaving import interleaved
from benchsuite.runner.launch.measure import RunContext
from benchsuite.runner.launch.pool import Pool
from benchsuite.runner.launch.side import Side, SideFailed
from benchsuite.versions import keeping
from benchsuite.versions.choosing import shared_imports
from benchsuite.versions.code import NotKept

LEAST_PAIRS = LOOKS[0]
# After this time, only a benchmark whose ratio is beyond the threshold gets more pairs.
SCREENING_S = 25
# Those end after this time, or after this many times the run's own duration if that is more.
MOST_S, MOST_DURATIONS = 180, 6
FLOPS_VARY = 2
ONE_AT_A_TIME = (
    "Two copies of the model do not fit in memory, or the GPU allows only one process. So whole processes took turns,"
    " which is less precise."
)


class Mismatch(BenchsuiteError):
    """The code that ran as the baseline is not the baseline's."""


def is_enough(pairs: list[Pair], seconds: float, check: BaselineCheck, most_s: float = MOST_S) -> bool:
    limit_s = most_s if is_suspect(pairs, check.threshold) else SCREENING_S
    is_over = len(pairs) >= MOST_PAIRS or (len(pairs) >= LEAST_PAIRS and seconds >= limit_s)
    return is_over or is_decided(pairs, check.threshold, tests_for(check.benchmarks))


class _Pairing:
    def __init__(self, old: Result, new: Result, context: RunContext, check: BaselineCheck) -> None:
        self.pairs: list[Pair] = []
        self.notes: list[str] = []
        self._old, self._new, self._context, self._check = old, new, context, check

    def _is_enough(self, pairs: list[Pair], seconds: float) -> bool:
        return is_enough(pairs, seconds, self._check, max(MOST_S, MOST_DURATIONS * (self._new.duration_s or 0)))

    def _check_imports(self, side: Side) -> None:
        """Both sides share the files that are not kept. If one has changed, side A is not the baseline."""
        for file in shared_imports(side.setup, side.imported):
            if file.stat().st_mtime > started(self._old).timestamp():
                raise NotKept(
                    f"{file} has changed since the baseline, and was not kept: it is built, or git ignores it."
                )

    def measure(self, asked: RunSpec, own_file: str | None, pool: Pool, progress: Callable[[str], None]) -> None:
        new, context = self._new, self._context
        old_spec = spec = new.spec
        if spec.kind == "script":  # Each side counts its own samples.
            old_spec = spec = replace(spec, batch_size=asked.batch_size)
        if spec.benchmark and LEFT_OUT not in str(
            self._old.spec.script_args
        ):  # With a label, the arguments may differ.
            old_spec = replace(spec, script_args=self._old.spec.script_args)
        with keeping.restored(self._old, new, own_file) as restored:
            side = partial(Side, log=context.log, device=context.device)
            old_setup = replace(restored, working_folder=context.setup.working_folder)
            a = side(name="A (the baseline)", spec=old_spec, setup=old_setup)
            b = side(name="B", spec=spec, setup=context.setup)

            def keep(pairs: list[Pair]) -> None:
                if len(pairs) == 1:
                    self._check_imports(a)
                    _check_work(self._old, new, a.result)
                self.pairs = pairs.copy()
                self.notes = [ONE_AT_A_TIME] if interleaver.one_at_a_time else []
                progress(f"timed pair {len(pairs)} with the baseline")

            progress("timing pairs with the baseline")
            with interleaved((a, b), pool) as interleaver:
                interleaver.deadline, interleaver.one_at_a_time = context.ends_by, not _fits_twice(new)
                interleaver.per_sample = True
                interleaver.with_metrics = bool(self._old.profile and a.runs_own_code)
                interleaver.measure(self._is_enough, keep)
                self.notes += (warning.text for warning in interleaver.warnings)


def _work_of(result: Result) -> dict[str, int]:
    if result.profile is None:
        return {}
    root = result.profile.layers[0]
    flops = None if root.forward_flops is None else root.forward_flops + (root.backward_flops or 0)
    return {name: count for name, count in (("parameters", root.params), ("FLOPs", flops)) if count is not None}


def _check_work(old: Result, new: Result, again: Result) -> None:
    """A baseline that is run again must have the parameters and the FLOPs that it had."""
    had, has, today = map(_work_of, (old, again, new))
    for name in (name for name in had if has.get(name, had[name]) != had[name]):
        # A model's FLOPs can depend on random numbers. They are then rarely just those of tonight's run.
        if (
            name == "parameters"
            or has[name] == today.get(name)
            or not 1 / FLOPS_VARY < has[name] / max(had[name], 1) < FLOPS_VARY
        ):
            raise Mismatch(
                f"The baseline had {had[name]:,} {name}, but its code has {has[name]:,} now. So it reads something that"
                " was not kept with it, such as a file outside its repository or one that git ignores."
            )


def _fits_twice(result: Result) -> bool:
    """On the host. A GPU that runs out of memory raises an error, which does no harm."""
    peak_bytes = result.memory and result.memory.cpu_peak_bytes
    return 2 * (peak_bytes or 0) < host.free_memory_bytes()


def _short(pair: Pair, *, with_layers: bool) -> Pair:
    """The layers of a pair only explain a change, and would be much of a stored result."""
    if not (pair.layers and with_layers):
        return replace(pair, layers=None)
    self_ms = [[float(f"{ms:.4g}") for ms in row] for row in pair.layers.self_ms]
    return replace(pair, layers=replace(pair.layers, self_ms=self_ms))


def with_check(
    old: Result,
    new: Result,
    asked: RunSpec,
    own_file: str | None,
    context: RunContext,
    pool: Pool,
    progress: Callable[[str], None],
    *,
    threshold: float,
    benchmarks: int,
) -> Result:
    """Add `new.baseline`, with pairs if the code or the packages differ. A failure here never loses the result.

    Until the sweep's end stores the verdict, `verdict` is only what the pairs show. Raises only `Stopped`.
    """
    if not (old.timing and new.timing and are_comparable(old, new)):
        return new
    check = BaselineCheck(id=old.id, verdict="inconclusive", threshold=threshold, benchmarks=benchmarks)
    if keeping.differ(old, new):
        pairing, began, failure = _Pairing(old, new, context, check), time.monotonic(), None
        try:
            pairing.measure(asked, own_file, pool, progress)
        except (BenchsuiteError, OSError) as error:
            check = replace(check, mismatch=str(error) if isinstance(error, Mismatch) else None)
            is_late = isinstance(error, SideFailed) and time.monotonic() > context.ends_by
            failure = "The Slurm job's time limit (--time) was reached." if is_late else one_line(error)
        else:
            with suppress(OSError):
                if context.log.stat().st_size == 0:
                    context.log.unlink()
        check = replace(check, seconds=time.monotonic() - began)
        if len(pairing.pairs) > 1:
            pairs = [_short(pair, with_layers=is_suspect(pairing.pairs, threshold / 2)) for pair in pairing.pairs]
            notes = [*pairing.notes, *([f"The pairs ended early. {failure}"] if failure else [])]
            finding = from_pairs(pairs, threshold, tests_for(benchmarks)).finding
            check = replace(check, verdict=finding, pairs=pairs, notes=notes)
        else:
            check = replace(check, not_paired=failure or "The Slurm job's time limit (--time) left no time.")
    return replace(new, baseline=check)
