"""The evidence of pairs of interleaved workers, and the rule for when to stop adding pairs."""

from collections.abc import Sequence
from dataclasses import replace
from math import exp, log, prod, sqrt
from statistics import fmean, median

from benchsuite.analysis.blame import Blame, Contrast
from benchsuite.analysis.details import details
from benchsuite.analysis.environment import Benchmark, all_facts, differences
from benchsuite.analysis.estimate import ALPHA, CHANGES, Estimate, Finding, is_large, of_mean
from benchsuite.analysis.evidence import FUSED, OTHER_NAMES, WORTH_NAMING, Evidence, tests_for
from benchsuite.analysis.layers import LayerTimes
from benchsuite.results.comparison import Comparison
from benchsuite.results.result import STATISTICS, Pair, Result, Statistic
from benchsuite.results.spec import hides_layers

# Stopping whenever a 95% interval looks clear would be wrong far more often than 5% of the time. So a comparison may
# stop early only after these numbers of pairs, and each of these looks gets a part of the 5%. The last look gets the
# rest, because the time budget decides when it happens.
LOOKS = (4, 6, 9, 13, 20, 30, 50, 100)
LAST_ALPHA = 0.02
LOOK_ALPHA = (ALPHA - LAST_ALPHA) / len(LOOKS)
LEAST_PAIRS, MOST_PAIRS = 3, 200
# A change is spread over all layers if the typical layer has this share of the step's change.
SPREAD_SHARE = 0.5
# Two ways to measure differ if their ratios are significantly the first of these apart, or the second in any case.
MIN_GAP, LARGE_GAP = 0.02, 0.25
SLOW_STEPS = "The sides also differ in slow steps, whose extra time is in no layer. So the two times are means."
PAGE_FAULTS = (
    "The sides differ in their time in page faults, which come from allocating memory. No layer has that time."
)


def _of_rounds(a_ms: Sequence[float], b_ms: Sequence[float], statistic: Statistic) -> float:
    """The logarithm of B/A. The median is the mean of two: one for the order A B, and one for B A."""
    if statistic == "mean":
        return log(sum(b_ms) / sum(a_ms))
    rounds = [log(b / a) for a, b in zip(a_ms, b_ms, strict=True)]
    return (median(rounds[::2]) + median(rounds[1::2])) / 2


def _per_sample(pair: Pair) -> float:
    return log(pair.samples[0] / pair.samples[1]) if pair.samples else 0.0


def log_ratio(pair: Pair) -> float:
    return _of_rounds(pair.a_ms, pair.b_ms, pair.statistic) + _per_sample(pair)


def _with_slow_steps(pair: Pair) -> float:
    return log(pair.mean_ms[1] / pair.mean_ms[0]) if pair.mean_ms else log_ratio(pair)


def _with_equal_faults(pair: Pair) -> float:
    """The ratio if both sides lost the same time to page faults: the mean of what they did lose."""
    if not pair.without_faults_ms:
        return log_ratio(pair)
    typical = STATISTICS[pair.statistic]
    middle_ms = sqrt(prod(map(typical, pair.without_faults_ms)))
    half = exp(_of_rounds(*pair.without_faults_ms, pair.statistic) / 2)
    faults_ms = max(sqrt(typical(pair.a_ms) * typical(pair.b_ms)) - middle_ms, 0.0)
    return log((middle_ms * half + faults_ms) / (middle_ms / half + faults_ms)) + _per_sample(pair)


def _differ(steady: Sequence[float], whole: Sequence[float]) -> bool:
    """Whether the noisier of two ways to measure the same pairs sees something that the other does not."""
    gap = of_mean([second - first for first, second in zip(steady, whole, strict=True)])
    is_sure = len(steady) >= LEAST_PAIRS and gap.is_beyond(0, ALPHA)
    return is_large(gap.ratio, MIN_GAP if is_sure else LARGE_GAP)


def _log_ratios(pairs: Sequence[Pair]) -> tuple[list[float], str | None]:
    """Each pair's ratio, by the steadiest way that misses nothing. Also returns what the steadier ways missed.

    Page faults depend on the chance layout of each process's heap, and a mean has every stall of the machine. So each
    counts only if it makes the sides differ, pair after pair.
    """
    steady, plain, whole = (list(map(way, pairs)) for way in (_with_equal_faults, log_ratio, _with_slow_steps))
    if len(pairs) < 2:
        return plain, None
    if _differ(plain, whole):
        return whole, SLOW_STEPS
    return (plain, PAGE_FAULTS) if _differ(steady, plain) else (steady, None)


def estimate(pairs: Sequence[Pair]) -> Estimate | None:
    return of_mean(_log_ratios(pairs)[0]) if len(pairs) > 1 else None


def per_sample_note(old: float, new: float) -> str:
    return (
        f"A step has {new:,.4g} samples, and had {old:,.4g}. The ratio is for each sample, so the old time is that of"
        f" {new:,.4g} samples too."
    )


def is_clear(pairs: Sequence[Pair], threshold: float, tests: int = 1) -> bool:
    """Whether the interval is entirely within the threshold, or entirely beyond it."""
    step = estimate(pairs) if len(pairs) in LOOKS else None
    if step is None:
        return False
    return step.is_within(threshold, LOOK_ALPHA) or (
        step.is_beyond(threshold, LOOK_ALPHA) and is_decided(pairs, threshold, tests)
    )


def is_decided(pairs: Sequence[Pair], threshold: float, tests: int) -> bool:
    """Whether this look gives a finding. The interval may still reach inside the threshold."""
    step = estimate(pairs) if len(pairs) in LOOKS else None
    return step is not None and step.finding(threshold, LOOK_ALPHA / tests, LOOK_ALPHA) != "inconclusive"


def is_suspect(pairs: Sequence[Pair], threshold: float) -> bool:
    return is_large(exp(fmean(_log_ratios(pairs)[0])), threshold)


def from_pairs(
    pairs: Sequence[Pair], threshold: float, tests: int, *, sequential: bool = True, old_pairs: Sequence[Pair] = ()
) -> Evidence:
    """Test the step times of pairs. So many `tests` share the chance of a false alarm.

    `sequential` is false if the number of pairs was fixed beforehand. With `old_pairs`, which have the same side A,
    the ratio compares the two sides B.
    """
    step, earlier, notes = estimate(pairs), estimate(old_pairs), []
    if step and earlier:
        step, alpha = step.minus(earlier), LAST_ALPHA
    elif sequential:
        alpha = LOOK_ALPHA if is_decided(pairs, threshold, tests) else LAST_ALPHA
    else:
        alpha = ALPHA
    finding: Finding = "inconclusive"
    if step:
        finding = step.finding(threshold, alpha / tests, same_alpha=alpha)
    else:
        notes.append("There is no interval, because that needs at least two pairs of workers.")
    if earlier:
        notes.append("Both runs were paired with the same baseline. The ratio is the quotient of their two ratios.")
    logs, missed = _log_ratios(pairs)
    if missed:
        notes.append(missed)
    a_ms, b_ms = side_times_ms(pairs)
    if samples := pairs[0].samples:
        notes.append(per_sample_note(*samples))
        a_ms *= samples[1] / samples[0]
    # The ratio comes from each round. The two times are moved a little, so that they have that ratio too.
    ratio, new_ms = step.ratio if step else exp(logs[0]), sqrt(a_ms * b_ms * exp(fmean(logs)))
    return Evidence(
        method="pairs",
        old_ms=new_ms / ratio,
        new_ms=new_ms,
        ratio=ratio,
        estimate=step,
        finding=finding,
        interval_alpha=alpha,
        notes=tuple(notes),
    )


def from_stored_pairs(old: Result, new: Result, threshold: float) -> Evidence | None:
    """Test the pairs that connect two results: one was paired with the other, or both have the same baseline."""
    before, check, old_pairs = old.baseline, new.baseline, list[Pair]()
    if before and before.id == new.id:
        check = replace(before, pairs=[_swapped(pair) for pair in before.pairs])
    elif before and check and before.id == check.id and not before.not_paired:
        if check.pairs or check.not_paired:
            old_pairs = before.pairs
        else:  # The new run has no pairs, because it has the baseline's code.
            check = replace(before, pairs=[_swapped(pair) for pair in before.pairs])
    elif not (check and check.id == old.id):
        return None
    if not check.pairs:
        return None
    found = from_pairs(check.pairs, threshold, tests_for(check.benchmarks), old_pairs=old_pairs)
    # The pairs' layers show the change since the baseline. That is not the change since a run that had one too.
    earlier = estimate(old_pairs)
    if found.finding in CHANGES and not (earlier and is_large(earlier.ratio, threshold)):
        found = _with_changed_layers(found, check.pairs, threshold, fused=hides_layers(new.spec))
    return replace(found, notes=(*check.notes, *found.notes))


def conclude(
    a: Result, b: Result, pairs: Sequence[Pair], threshold: float, *, sequential: bool, among: int = 1
) -> Comparison:
    """Make the comparison of `ab` and `bisect`. `a` and `b` say what the sides ran on."""
    fused = hides_layers(a.spec) or hides_layers(b.spec)
    found = from_pairs(pairs, threshold, among, sequential=sequential)
    if found.finding in CHANGES:
        found = _with_changed_layers(found, pairs, threshold, fused=fused)
    elif found.finding == "inconclusive" and not fused:
        found = _with_clear_layers(found, pairs, threshold)
    of_a, of_b = a.spec.global_batch_size, b.spec.global_batch_size
    if of_a and of_b and of_a != of_b and not pairs[0].samples:
        per_sample = found.ratio * of_a / of_b
        note = f"The ratio compares whole steps. For each sample, B takes {per_sample:.3f} times as long as A."
        found = replace(found, notes=(note, *found.notes))
    return Comparison(
        **Benchmark.shown(a.spec).as_fields,
        **found.as_fields(),
        **details(a, b, found.old_ms, found.change_ms, threshold),
        differences=differences(all_facts(a), all_facts(b)),
        pairs=list(pairs),
    )


def side_times_ms(pairs: Sequence[Pair]) -> tuple[float, float]:
    """The time of a step of A, and of B."""
    if _log_ratios(pairs)[1] == SLOW_STEPS:
        a_ms, b_ms = zip(*(pair.mean_ms for pair in pairs if pair.mean_ms), strict=True)
        return fmean(a_ms), fmean(b_ms)
    typical = STATISTICS[pairs[0].statistic]
    return typical(typical(pair.a_ms) for pair in pairs), typical(typical(pair.b_ms) for pair in pairs)


def _a_ms(pairs: Sequence[Pair]) -> float:
    return side_times_ms(pairs)[0]


def _swapped(pair: Pair) -> Pair:
    layers = pair.layers and replace(pair.layers, self_ms=pair.layers.self_ms[::-1])
    both = {
        name: values[::-1] for name in ("mean_ms", "without_faults_ms", "samples") if (values := getattr(pair, name))
    }
    return replace(pair, a_ms=pair.b_ms, b_ms=pair.a_ms, layers=layers, **both)


def _contrast(pairs: Sequence[Pair]) -> Contrast | None:
    sampled = [LayerTimes.of_samples(pair.layers) for pair in pairs if pair.layers]
    if len(sampled) < 2:
        return None
    rows = LayerTimes.stacked(sampled)
    return Contrast.of(rows.rows(slice(0, None, 2)), rows.rows(slice(1, None, 2)), _a_ms(pairs))


def _with_changed_layers(step: Evidence, pairs: Sequence[Pair], threshold: float, *, fused: bool) -> Evidence:
    """Name the layers that explain the step's change. With `fused`, they are operators."""
    if pairs[0].samples or not (layers := _contrast(pairs)):  # With another batch size, every layer changes.
        return step
    # An operator on only one side is a real change. A layer on only one side may just have been renamed.
    if fused:
        step = step.with_note(FUSED)
    elif not layers.overlap:
        return step.with_note(OTHER_NAMES)
    step = replace(step, blame=layers.paired(ALPHA, WORTH_NAMING * threshold))
    note = _note_on_spread(step.ratio, layers, step.blame, _a_ms(pairs))
    return step.with_note(note) if note else step


def _note_on_spread(ratio: float, layers: Contrast, blame: Blame, step_ms: float) -> str | None:
    """A large layer is the first to show a change that all layers share. It must not look like the cause."""
    share = sum(layer.delta_ms for layer in blame.layers) / ((ratio - 1) * step_ms)
    explained = f" The layers that are named explain {min(max(share, 0), 1):.0%} of the change." if blame.layers else ""
    # The typical layer's ratio is noisy. So the change is not spread if the named layers have far more than their part.
    sides, named = layers.sides(), {layer.path for layer in blame.layers}
    part = sum(ms for path, ms in zip(sides.paths, sides.old_ms, strict=True) if path in named) / sum(sides.old_ms)
    is_one_layer = max(sides.old_ms) > sum(sides.old_ms) / 2  # That layer is then the typical one.
    if log(layers.bulk_ratio) / log(ratio) >= SPREAD_SHARE > share - part and not is_one_layer:
        return f"Spread over all layers: the typical layer changed by {layers.bulk_ratio - 1:+.1%}.{explained}"
    if max(share, ((blame.ratio or 1) - 1) / (ratio - 1)) < SPREAD_SHARE:
        return f"No layer clearly explains most of the change.{explained}"
    return None


def _with_clear_layers(step: Evidence, pairs: Sequence[Pair], threshold: float) -> Evidence:
    """Name the layers that changed, although the step is inconclusive.

    A layer's share of the step is steadier than the step. A model that starts slowly gets only a few pairs.
    """
    layers = None if pairs[0].samples else _contrast(pairs)
    blame = layers.paired(LAST_ALPHA, WORTH_NAMING * threshold) if layers and layers.overlap else Blame()
    if not (blame.layers and blame.ratio and is_large(blame.ratio, threshold)):
        return step
    note = "The step's time is too noisy for a verdict, but these layers clearly changed. More pairs may give one."
    return replace(step, blame=blame).with_note(note)
