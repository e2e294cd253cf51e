"""One comparison of `ab`, on this machine or inside a Slurm job."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from math import exp
from pathlib import Path
from statistics import median

from benchsuite.analysis.compare.paired import LEAST_PAIRS, MOST_PAIRS, conclude, is_clear
from benchsuite.analysis.environment import Benchmark
from benchsuite.analysis.pairs import log_ratio
from benchsuite.errors import BenchsuiteError
from benchsuite.masking import masked
from benchsuite.pairing.ab_plan import AbPlan, PlannedSide
from benchsuite.pairing.baseline import ONE_AT_A_TIME
from benchsuite.results.comparison import Comparison, Difference
from benchsuite.results.masked import masked_comparison
from benchsuite.results.result import Pair, Result, Timing
from benchsuite.results.warnings import RunWarning, as_fields
from benchsuite.runner.launch import summary
from benchsuite.runner.launch.interleaving import Interleaver, interleaved
from benchsuite.runner.launch.logs import refused_write
from benchsuite.runner.launch.pool import Pool
from benchsuite.runner.launch.side import Side, SideFailed
from benchsuite.versions.choosing import check_imports

WORKING_TREE = "working tree"


@dataclass(frozen=True)
class Measured:
    """`result` is side B's."""

    comparison: Comparison
    result: Result


def _side(name: str, planned: PlannedSide, log: Path, threads: int | None) -> Side:
    for path in filter(
        None, [*planned.setup.code.moved.values(), *(planned.setup.libraries.added if planned.setup.libraries else ())]
    ):
        if not Path(path).exists():
            raise BenchsuiteError(
                f"This node cannot see {path}. Set BENCHSUITE_CACHE to a folder that all nodes share."
            )
    own_threads = planned.spec.threads or (
        None if "OMP_NUM_THREADS" in planned.spec.env or planned.spec.ranks else threads
    )
    return Side(name=name, spec=replace(planned.spec, threads=own_threads), log=log, setup=planned.setup)


def _pairs(
    interleaver: Interleaver, plan: AbPlan, ends_by: float, after_each: Callable[[list[Pair]], None]
) -> list[Pair]:
    """Without a number of pairs, stop when the verdict is clear or the next pair would end after `ends_by`."""
    pairs: list[Pair] = []
    while len(pairs) < (plan.pairs or MOST_PAIRS):
        began = time.monotonic()
        pairs.append(interleaver.pair())
        after_each(pairs)
        is_late = len(pairs) >= LEAST_PAIRS and 2 * time.monotonic() - began > ends_by
        if not plan.pairs and (is_clear(pairs, plan.threshold, plan.among) or is_late):
            break
    return pairs


def _timing(side: Side, pairs: list[Pair]) -> Timing:
    medians_ms, samples = [median(pair.b_ms) for pair in pairs], side.result.spec.global_batch_size
    return Timing(
        median_ms=median(medians_ms),
        ci95_ms=summary.interval(medians_ms),
        samples_ms=[pair.b_ms for pair in pairs],
        device_median_ms=None,
        samples_per_s=samples and 1000 * samples / median(medians_ms),
        first_step_ms=median(times_ms[0] for times_ms in side.warmups_ms),
        build_ms=median(side.builds_ms),
        warmup_steps=list(map(len, side.warmups_ms)),
    )


def measure(
    plan: AbPlan,
    logs: tuple[Path, Path],
    pool: Pool,
    note: Callable[[str], None],
    *,
    in_job: bool = False,
    threads: int | None = None,
) -> Measured:
    """Raises SideFailed. `threads` is used for a side that does not set it."""
    ends_by = time.monotonic() + plan.budget_s
    a, b = _side("A", plan.a, logs[0], threads), _side("B", plan.b, logs[1], threads)

    def after_each(pairs: list[Pair]) -> None:
        for side, planned in ((a, plan.a), (b, plan.b)) if len(pairs) == 1 else ():
            check_imports(planned.repository, side.setup, side.imported)
        note(f"Pair {len(pairs)}: B/A = {exp(log_ratio(pairs[-1])):.3f}")

    try:
        with interleaved((a, b), pool) as interleaver:
            interleaver.with_metrics, asked = True, time.monotonic()
            with nullcontext() if in_job else interleaver.devices_locked(note):
                pairs = _pairs(interleaver, plan, ends_by + time.monotonic() - asked, after_each)
    except SideFailed as error:
        if error.side is b and not a.warmups_ms:  # B is only broken if A runs.
            with interleaved([a], pool) as interleaver:
                interleaver.try_out()
        raise
    found = conclude(a.result, b.result, pairs, plan.threshold, sequential=not plan.pairs, among=plan.among)
    commits = [Difference(name="commit", old=plan.a.commit or WORKING_TREE, new=plan.b.commit or WORKING_TREE)] * (
        plan.a.commit != plan.b.commit
    )
    refusals = [
        RunWarning("writes", text) for side in (a, b) if side.runs_own_code and (text := refused_write(side.log))
    ]
    found = replace(
        found,
        **as_fields([*a.warnings, *b.warnings, *interleaver.warnings, *refusals]),
        sides=(plan.a.label, plan.b.label),
        differences=[*commits, *found.differences],
        notes=[*found.notes, *[ONE_AT_A_TIME] * interleaver.one_at_a_time],
    )
    return Measured(masked_comparison(found), replace(b.result, timing=_timing(b, pairs)))


def unmeasured(plan: AbPlan, error: BenchsuiteError) -> Comparison:
    failed = error.side.name if isinstance(error, SideFailed) else None
    return Comparison(
        **Benchmark.of(plan.a.spec)._asdict(),
        verdict="broken" if failed == "B" else "incomparable",
        sides=(plan.a.label, plan.b.label),
        warnings=[masked(str(error))],
        warning_codes=[error.status if isinstance(error, SideFailed) else "failed"],
    )
