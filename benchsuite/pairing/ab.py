"""One comparison of `ab`, on this machine or inside a Slurm job."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from math import exp
from pathlib import Path
from statistics import median

from benchsuite.analysis.environment import Benchmark
from benchsuite.analysis.paired import LEAST_PAIRS, MOST_PAIRS, conclude, is_clear, log_ratio
from benchsuite.errors import BenchsuiteError
from benchsuite.masking import masked
from benchsuite.pairing.ab_plan import AbPlan, PlannedSide
from benchsuite.pairing.baseline import ONE_AT_A_TIME
from benchsuite.results.comparison import Comparison, Difference
from benchsuite.results.masked import masked_comparison
from benchsuite.results.result import STATISTICS, Pair, Result, Timing
from benchsuite.results.warnings import RunWarning, as_fields
from benchsuite.runner.launch import summary
from benchsuite.runner.launch.interleaving import interleaved
from benchsuite.runner.launch.pool import Pool
from benchsuite.runner.launch.side import Side, SideFailed
from benchsuite.versions.choosing import check_imports, check_not_installed

WORKING_TREE = "working tree"


@dataclass(frozen=True)
class Measured:
    """`result` is side B's."""

    comparison: Comparison
    result: Result


def _side(name: str, planned: PlannedSide, log: Path, threads: int | None) -> Side:
    libraries = planned.setup.libraries.added if planned.setup.libraries else []
    for path in [*planned.setup.code.moved.values(), *libraries]:
        if path and not Path(path).exists():
            raise BenchsuiteError(
                f"This node cannot see {path}. Set BENCHSUITE_CACHE to a folder that all nodes share."
            )
    own_threads = planned.spec.threads or (
        None if "OMP_NUM_THREADS" in planned.spec.env or planned.spec.ranks else threads
    )
    spec = replace(planned.spec, threads=own_threads)
    return Side(name=name, spec=spec, log=log, setup=replace(planned.setup, keeps_threads=bool(planned.spec.threads)))


def _is_enough(plan: AbPlan, budget_s: float, pairs: list[Pair], seconds: float) -> bool:
    """Without a number of pairs, stop when the verdict is clear or the next pair would end after the budget."""
    if plan.pairs:
        return len(pairs) >= plan.pairs
    is_late = len(pairs) >= LEAST_PAIRS and seconds * (1 + 1 / len(pairs)) > budget_s
    return is_late or len(pairs) >= MOST_PAIRS or is_clear(pairs, plan.threshold, plan.among)


def _timing(side: Side, pairs: list[Pair]) -> Timing:
    statistic, samples = pairs[0].statistic, side.result.spec.global_batch_size
    process_ms = [STATISTICS[statistic](pair.b_ms) for pair in pairs]
    step_ms = STATISTICS[statistic](process_ms)
    return Timing(
        median_ms=median(median(pair.b_ms) for pair in pairs),
        mean_ms=step_ms if statistic == "mean" else None,
        statistic=statistic,
        ci95_ms=summary.interval(process_ms, step_ms),
        samples_ms=[pair.b_ms for pair in pairs],
        device_median_ms=None,
        samples_per_s=samples and 1000 * samples / step_ms,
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
        if len(pairs) == 1:
            check_imports(plan.a.repository, a.setup, a.imported)
            check_imports(plan.b.repository, b.setup, b.imported)
            for side, planned, other in ((a, plan.a, plan.b), (b, plan.b, plan.a)):
                if other.repository and not planned.repository:  # This side is the working tree.
                    check_not_installed(Path(other.repository), side.imported)
        note(f"Pair {len(pairs)}: B/A = {exp(log_ratio(pairs[-1])):.3f}")

    try:
        with interleaved((a, b), pool) as interleaver:
            interleaver.with_metrics = True
            left_s = ends_by - time.monotonic()  # The wait for the devices does not count.
            with nullcontext() if in_job else interleaver.devices_locked(note):
                pairs = interleaver.measure(partial(_is_enough, plan, left_s), after_each)
    except SideFailed as error:
        if error.side is b and not a.warmups_ms:  # B is only broken if A runs.
            with interleaved([a], pool) as interleaver:
                interleaver.try_out()
        raise
    found = conclude(a.result, b.result, pairs, plan.threshold, sequential=not plan.pairs, among=plan.among)
    differences, notes = list(found.differences), list(found.notes)
    if plan.a.commit != plan.b.commit:
        old, new = plan.a.commit or WORKING_TREE, plan.b.commit or WORKING_TREE
        differences.insert(0, Difference(name="commit", old=old, new=new))
    if interleaver.one_at_a_time:
        notes.append(ONE_AT_A_TIME)
    if a.spec.threads != b.spec.threads and a.built and b.built and a.built.threads == b.built.threads:
        notes.append(f"--threads changed nothing, because both sides use {a.built.threads} thread(s).")
    refusals = [RunWarning("writes", text) for side in (a, b) if (text := side.refused_write())]
    found = replace(
        found,
        **as_fields([*a.warnings, *b.warnings, *interleaver.warnings, *refusals]),
        sides=(plan.a.label, plan.b.label),
        differences=differences,
        notes=notes,
    )
    return Measured(masked_comparison(found), replace(b.result, timing=_timing(b, pairs)))


def unmeasured(plan: AbPlan, error: BenchsuiteError) -> Comparison:
    failed = error.side.name if isinstance(error, SideFailed) else None
    return Comparison(
        **Benchmark.shown(plan.a.spec).as_fields,
        verdict="broken" if failed == "B" else "incomparable",
        sides=(plan.a.label, plan.b.label),
        warnings=[masked(str(error))],
        warning_codes=[error.error.status if isinstance(error, SideFailed) else "failed"],
    )
