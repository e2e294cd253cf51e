"""The verdict on each pair of stored results."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from math import log, sqrt
from statistics import median
from typing import Any

from benchsuite.analysis.blame import MAD_TO_SD, Contrast
from benchsuite.analysis.compare import paired, single
from benchsuite.analysis.compare.bisect_commands import bisect_commands
from benchsuite.analysis.compare.counters import counter_changes
from benchsuite.analysis.compare.growth import memory_growth
from benchsuite.analysis.compare.matching import Match
from benchsuite.analysis.compare.metric_changes import metric_changes
from benchsuite.analysis.compare.unpaired import Earlier, Step, of_runs, step_change
from benchsuite.analysis.environment import (
    Benchmark,
    all_facts,
    beyond_code,
    differences,
    environment,
    hardware,
    is_unseen,
    settings,
    workload,
)
from benchsuite.analysis.estimate import ALPHA, is_large
from benchsuite.analysis.judgement import FUSED, NO_OPERATORS, Judgement, explain, judge
from benchsuite.analysis.layers import LayerTimes, has_hidden_layers
from benchsuite.results.comparison import Comparison
from benchsuite.results.result import LayerSamples, Pair, Result, Timing, Verdict
from benchsuite.results.spec import hides_layers

# With this many benchmarks, the scatter of their ratios also estimates the drift. Scatter above the cap counts as real.
LEAST_FOR_SCATTER, MOST_SCATTER = 8, 0.03


@dataclass(frozen=True)
class Past:
    """What a benchmark's history adds to a comparison. `open_ratio` is that of a slowdown which is still open.

    `was_slow` says that the last run took longer than `earlier`, whatever its pairs showed.
    """

    earlier: Sequence[Earlier] = ()
    open_ratio: float | None = None
    was_slow: bool = False


def compare(
    matches: Sequence[Match], threshold: float, *, among: int = 1, pasts: Mapping[str, Past] | None = None
) -> list[Comparison]:
    """The chance of any false alarm is at most ALPHA, over all matches or over `among` benchmarks if that is more.

    `pasts` are found by the id of the new result.
    """
    log_ratios = [
        log(new.timing.median_ms / old.timing.median_ms)
        for old, new in matches
        if old and new and old.timing and new.timing and alike(old, new)
    ]
    scatter = 0.0
    if len(log_ratios) >= LEAST_FOR_SCATTER:
        middle = median(log_ratios)
        scatter = min(MAD_TO_SD * median(abs(value - middle) for value in log_ratios), MOST_SCATTER)
    comparisons = []
    for old, new in matches:
        past = (pasts or {}).get(new.id if new else "", Past())
        found = _compared(old, new, past, threshold, ALPHA / max(len(log_ratios), among), scatter)
        comparisons.append(
            replace(found, bisect=bisect_commands(old, new)) if old and new and found.alarming else found
        )
    return comparisons


def alike(old: Result, new: Result) -> bool:
    return workload(old) == workload(new) and hardware(old) == hardware(new)


def _compared(
    old: Result | None, new: Result | None, past: Past, threshold: float, alpha: float, scatter: float
) -> Comparison:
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
    if other_hardware or old == new:
        estimate = of_runs(old.timing, new.timing, scatter)
        base = replace(
            base, ratio=new.timing.median_ms / old.timing.median_ms, ci95=estimate.interval() if estimate else None
        )
        base = replace(
            base, metrics=metric_changes(old, new, old.timing.median_ms, 0), counters=counter_changes(old, new)
        )
        if other_hardware:
            return replace(base, notes=["The hardware differs, so the ratio compares two machines."])
        return replace(base, verdict="same", notes=["Old and new are one result."])
    if new.spec.kind in ("trace", "profile"):
        base = replace(base, ratio=new.timing.median_ms / old.timing.median_ms)
        return _with_judgement(base, single.judged(old, new, threshold))
    step = step_change(old, new, past.earlier, scatter, threshold, alpha / 2)
    found = _with_pairs(base, old, new, step, past, threshold, alpha) or _unpaired(
        base, old, new, step, threshold, alpha
    )
    assert found.ratio and found.old_ms
    change_ms = (found.ratio - 1) * found.old_ms
    is_still_slow = past.open_ratio and found.ratio >= sqrt(past.open_ratio) and is_large(found.ratio, threshold)
    if found.verdict == "inconclusive" and is_still_slow:
        note = "This run alone is inconclusive, but it is nearer to the earlier slowdown than to the baseline."
        found = replace(found, verdict="slower", notes=[note, *found.notes])
    found = replace(
        found, notes=[*found.notes, *_note_on_means(old.timing, new.timing, threshold)] if new.script else found.notes
    )
    change_ms *= found.verdict in ("slower", "faster")
    return replace(
        found,
        metrics=metric_changes(old, new, old.timing.median_ms, change_ms),
        counters=counter_changes(old, new),
        memory_growth=memory_growth(old, new, threshold),
        **_warnings(old, new, lambda run: zip_longest(run.warning_codes, run.warnings, fillvalue="unknown")),
    )


def _note_on_means(old: Timing, new: Timing, threshold: float) -> list[str]:
    """A median does not see work that comes in few steps."""
    if not (old.mean_ms and new.mean_ms):
        return []
    ratio = new.mean_ms / old.mean_ms
    text = f"The verdict is about the usual step. With the slow steps, the mean changed by {ratio - 1:+.1%}."
    return [text] * is_large(ratio * old.median_ms / new.median_ms, max(threshold, single.BETWEEN_PROCESSES))


def _with_judgement(base: Comparison, judgement: Judgement) -> Comparison:
    blame = judgement.blame
    base = replace(base, layers=blame.layers, kinds=blame.kinds, layer_ratio=blame.ratio, layer_times=blame.sides)
    return replace(base, verdict=judgement.finding, notes=[*filter(None, [judgement.note]), *base.notes])


def _unpaired(base: Comparison, old: Result, new: Result, step: Step, threshold: float, alpha: float) -> Comparison:
    notes = list(step.notes)
    if not step.estimate:
        notes.append("The step time has no interval, because each run used one process.")
    if new.baseline and new.baseline.id == old.id and new.baseline.not_paired:
        notes.append(f"It was not measured in pairs, so a small change may be missed. {new.baseline.not_paired}")
    base = replace(base, method=step.method, old_ms=step.old_ms, ratio=step.ratio, notes=notes)
    base = replace(base, ci95=step.estimate.interval() if step.estimate else None)
    return _with_judgement(base, _judged(old, new, step, threshold, alpha))


def _swapped(pair: Pair) -> Pair:
    layers = pair.layers and replace(pair.layers, self_ms=pair.layers.self_ms[::-1])
    return Pair(a_ms=pair.b_ms, b_ms=pair.a_ms, layers=layers)


def _from_pairs(base: Comparison, old: Result, new: Result, threshold: float) -> Comparison | None:
    """One run was paired with the other, or both have one baseline. A run with its baseline's code has no pairs."""
    before, check, old_pairs = old.baseline, new.baseline, list[Pair]()
    if before and before.id == new.id:
        check = replace(before, pairs=list(map(_swapped, before.pairs)))
    elif before and check and before.id == check.id and not before.not_paired:
        if check.pairs or check.not_paired:
            old_pairs = before.pairs
        else:
            check = replace(before, pairs=list(map(_swapped, before.pairs)))
    elif not (check and check.id == old.id):
        return None
    if not check.pairs:
        return None
    among = among_for(check.benchmarks)
    base = replace(base, notes=check.notes)
    return paired.judged(base, check.pairs, threshold, among=among, fused=hides_layers(new.spec), old_pairs=old_pairs)


def among_for(benchmarks: int) -> int:
    """Pairs get half of a benchmark's chance of a false alarm. The layers' shares get the other half."""
    return 2 * benchmarks


def _with_pairs(
    base: Comparison, old: Result, new: Result, step: Step, past: Past, threshold: float, alpha: float
) -> Comparison | None:
    found = _from_pairs(base, old, new, threshold)
    if found is None or found.verdict in ("slower", "faster"):
        return found
    unpaired = _unpaired(base, old, new, step, threshold, alpha)
    if step.finding == "slower":
        note = "The baseline's code is as slow now. So the cause is the machine, a setting, or a file that is not kept."
        if beyond_code(old, new) or past.was_slow:
            return replace(unpaired, notes=[note, *unpaired.notes])
        return replace(found, notes=[*found.notes, f"The run took {step.ratio:.2f} times as long as usual. {note}"])
    # One layer's share can show a change that is too small for these pairs.
    if found.verdict == "inconclusive" and found.ci95 and unpaired.by_layers and unpaired.layer_ratio:
        low, high = found.ci95
        if low < unpaired.layer_ratio < high and (unpaired.layer_ratio > 1) == (low * high > 1):
            return replace(
                unpaired, method="pairs", ratio=found.ratio, ci95=found.ci95, old_ms=found.old_ms, new_ms=found.new_ms
            )
    return found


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
    if _asked_for(old) != _asked_for(new) and not (is_unseen(old.spec) or is_unseen(new.spec)):
        verdict = "incomparable"
    elif new.status == "cancelled":
        verdict = "missing"
    # A run that failed early recorded fewer facts. A missing fact is not a difference.
    was, now = all_facts(old), all_facts(new)
    changed = [fact for fact in differences(was, now) if fact.old is not None and fact.new is not None]
    return replace(base, verdict=verdict, differences=changed)


def _asked_for(result: Result) -> Benchmark:
    return Benchmark.of(result.spec)._replace(device=result.spec.device_type, compile=False, channels_last=False)


def _judged(old: Result, new: Result, step: Step, threshold: float, alpha: float) -> Judgement:
    assert old.timing and new.timing
    old_ms, loaded = old.timing.median_ms, "load" in (*old.warning_codes, *new.warning_codes)

    def by(was: LayerSamples | None, now: LayerSamples | None) -> Judgement:
        layers = Contrast.of(LayerTimes.of_samples(was), LayerTimes.of_samples(now), old_ms) if was and now else None
        return judge(step.ratio, step.estimate, layers, threshold, alpha, finding=step.finding, loaded=loaded)

    is_hidden = has_hidden_layers(old) or has_hidden_layers(new)
    if is_hidden and old.operator_samples and new.operator_samples:
        judgement = by(old.operator_samples, new.operator_samples)
        return (
            replace(judgement, note=f"{FUSED} {judgement.note or ''}".strip()) if judgement.blame.ratio else judgement
        )
    if has_hidden_layers(old) != has_hidden_layers(new):
        return Judgement(step.finding, note=NO_OPERATORS)
    if old.layer_samples and new.layer_samples:
        return by(old.layer_samples, new.layer_samples)
    # A profile comes from one process and its heap. That is enough to explain a change, but not to detect one.
    before, after = (result.profile and LayerTimes.of_profile(result.profile) for result in (old, new))
    if step.estimate and before and after and step.finding in ("slower", "faster"):
        return explain(step.finding, step.estimate, Contrast.of(before, after, old_ms), threshold)
    return Judgement(step.finding)
