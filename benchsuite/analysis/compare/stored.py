"""The verdict on each pair of stored results."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import zip_longest
from math import hypot, log
from statistics import median
from typing import Any

import numpy as np

from benchsuite.analysis.blame import MAD_TO_SD, Contrast
from benchsuite.analysis.compare.growth import memory_growth
from benchsuite.analysis.compare.matching import Match
from benchsuite.analysis.compare.metric_changes import metric_changes
from benchsuite.analysis.environment import Benchmark, all_facts, differences, environment, hardware, settings, workload
from benchsuite.analysis.estimate import ALPHA, Estimate, of_levels
from benchsuite.analysis.judgement import FUSED, NO_OPERATORS, Judgement, explain, judge
from benchsuite.analysis.layers import LayerTimes
from benchsuite.results.comparison import Comparison, Verdict
from benchsuite.results.result import Result, Timing

# The assumed drift between runs, as a share of the variance between the processes of one run.
DRIFT = 0.5
# The least uncertainty of a ratio, even if all processes agree: clock speeds, temperature and other jobs change.
LEAST_SD = 0.005
# With this many benchmarks, the scatter of their ratios also estimates the drift. Scatter above the cap counts as real.
LEAST_FOR_SCATTER, MOST_SCATTER = 8, 0.03
# Each process's steps are split into this many windows, if each window then has enough steps for a median.
WINDOWS, LEAST_WINDOW_STEPS = 4, 5


def compare(matches: Sequence[Match], threshold: float, *, among: int = 1) -> list[Comparison]:
    """The chance of any false alarm is at most ALPHA, over all matches or over `among` benchmarks if that is more."""
    log_ratios = [
        log(new.timing.median_ms / old.timing.median_ms)
        for old, new in matches
        if old and new and old.timing and new.timing and _alike(old, new)
    ]
    scatter = 0.0
    if len(log_ratios) >= LEAST_FOR_SCATTER:
        middle = median(log_ratios)
        scatter = min(MAD_TO_SD * median(abs(value - middle) for value in log_ratios), MOST_SCATTER)
    return [_compared(old, new, threshold, ALPHA / max(len(log_ratios), among), scatter) for old, new in matches]


def _alike(old: Result, new: Result) -> bool:
    return workload(old) == workload(new) and hardware(old) == hardware(new)


def _compared(old: Result | None, new: Result | None, threshold: float, alpha: float, scatter: float) -> Comparison:
    either = new or old
    assert either is not None
    base = Comparison(
        **Benchmark.of(either.spec)._asdict(),
        settings=settings(either.spec),
        verdict="incomparable",
        old_ms=old.timing.median_ms if old and old.timing else None,
        new_ms=new.timing.median_ms if new and new.timing else None,
        old_id=old.id if old else None,
        new_id=new.id if new else None,
    )
    if not (old and new and old.timing and new.timing):
        return _unmeasured(base, old, new)

    other_work, other_hardware = differences(workload(old), workload(new)), differences(hardware(old), hardware(new))
    base = replace(base, differences=[*other_work, *other_hardware, *differences(environment(old), environment(new))])
    if other_work:
        return replace(base, notes=[f"The work differs in {', '.join(fact.name for fact in other_work)}."])
    step = _step(old.timing, new.timing, scatter)
    base = replace(base, ratio=new.timing.median_ms / old.timing.median_ms, ci95=step.interval() if step else None)
    if other_hardware:
        note = "The hardware differs, so the ratio compares two machines."
        return replace(base, notes=[note], metrics=metric_changes(old, new, old.timing.median_ms, 0))
    judgement = (
        Judgement("same", note="Old and new are one result.")
        if old == new
        else _judged(old, new, step, threshold, alpha)
    )
    notes = [judgement.note, None if step else "The step time has no interval, because each run used one process."]
    change_ms = new.timing.median_ms - old.timing.median_ms if judgement.finding in ("slower", "faster") else 0
    return replace(
        base,
        verdict=judgement.finding,
        metrics=metric_changes(old, new, old.timing.median_ms, change_ms),
        layers=judgement.blame.layers,
        kinds=judgement.blame.kinds,
        layer_ratio=judgement.blame.ratio,
        layer_times=judgement.blame.sides,
        memory_growth=memory_growth(old, new, threshold),
        notes=[note for note in notes if note],
        **_warnings(old, new, lambda run: zip_longest(run.warning_codes, run.warnings, fillvalue="unknown")),
    )


def _warnings(
    old: Result | None, new: Result | None, of: Callable[[Result], Iterable[tuple[str, str]]]
) -> dict[str, Any]:
    """`of` gives a run's codes and texts."""
    found = [(side, *warning) for side, run in (("old", old), ("new", new)) if run for warning in of(run)]
    return {
        "warnings": [f"{side.title()}: {text}" for side, _, text in found],
        "warning_codes": [f"{side}:{code}" for side, code, _ in found],
    }


def _unmeasured(base: Comparison, old: Result | None, new: Result | None) -> Comparison:
    failures = _warnings(old, new, lambda run: [] if run.timing else [(run.status, f"{run.status}: {run.error}")])
    base = replace(base, **failures)
    if not (old and new):
        return replace(base, verdict="added" if new else "missing")
    verdict: Verdict = "broken" if old.timing else "fixed" if new.timing else "incomparable"
    if _asked_for(old) != _asked_for(new):
        verdict = "incomparable"
    elif new.status == "cancelled":
        verdict = "missing"
    # A run that failed early recorded fewer facts. A missing fact is not a difference.
    was, now = all_facts(old), all_facts(new)
    changed = [fact for fact in differences(was, now) if fact.old is not None and fact.new is not None]
    return replace(base, verdict=verdict, differences=changed)


def _asked_for(result: Result) -> Benchmark:
    return Benchmark.of(result.spec)._replace(device=result.spec.device_type, compile=False, channels_last=False)


def _window_variance(timing: Timing) -> float:
    """The variance of the log median between windows of steps. Three process medians alone can agree by chance."""
    windows = [
        np.array_split(steps, WINDOWS) for steps in timing.samples_ms if len(steps) >= WINDOWS * LEAST_WINDOW_STEPS
    ]
    medians = [log(median(window.tolist())) for process in windows for window in process]
    return float(np.var(medians, ddof=1)) if medians else 0.0


def _step(old: Timing, new: Timing, scatter: float) -> Estimate | None:
    # System time is mostly page faults. It varies between runs, but is similar in all processes of one run.
    system_change = 0.0
    if old.system_ms is not None and new.system_ms is not None:
        system_change = abs(new.system_ms / new.median_ms - old.system_ms / old.median_ms)
    old_ms, new_ms = (np.array([median(steps) for steps in timing.samples_ms]) for timing in (old, new))
    return of_levels(
        old_ms,
        new_ms,
        drift=DRIFT,
        known_sd=hypot(system_change, max(scatter, LEAST_SD)),
        least_variance=(_window_variance(old) + _window_variance(new)) / 2,
    )


def _judged(old: Result, new: Result, step: Estimate | None, threshold: float, alpha: float) -> Judgement:
    assert old.timing and new.timing
    ratio = new.timing.median_ms / old.timing.median_ms
    if (old.spec.compile or new.spec.compile) and old.operator_samples and new.operator_samples:
        was, now = LayerTimes.of_samples(old.operator_samples), LayerTimes.of_samples(new.operator_samples)
        judgement = judge(ratio, step, Contrast.of(was, now, old.timing.median_ms), threshold, alpha)
        return (
            replace(judgement, note=f"{FUSED} {judgement.note or ''}".strip()) if judgement.blame.ratio else judgement
        )
    if old.spec.compile != new.spec.compile:
        return replace(judge(ratio, step, None, threshold, alpha), note=NO_OPERATORS)
    if old.layer_samples and new.layer_samples:
        was, now = LayerTimes.of_samples(old.layer_samples), LayerTimes.of_samples(new.layer_samples)
        return judge(ratio, step, Contrast.of(was, now, old.timing.median_ms), threshold, alpha)
    judgement = judge(ratio, step, None, threshold, alpha)
    # A profile comes from one process and its heap. That is enough to explain a change, but not to detect one.
    before, after = (result.profile and LayerTimes.of_profile(result.profile) for result in (old, new))
    if step and before and after and judgement.finding in ("slower", "faster"):
        return explain(judgement.finding, step, Contrast.of(before, after, old.timing.median_ms), threshold)
    return judgement
