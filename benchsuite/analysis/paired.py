"""The evidence of pairs of interleaved workers, and the rule for when to stop adding pairs."""

from collections.abc import Sequence
from dataclasses import replace
from math import exp, log
from statistics import fmean, median

from benchsuite.analysis.blame import Blame, Contrast
from benchsuite.analysis.details import details
from benchsuite.analysis.environment import Benchmark, all_facts, differences
from benchsuite.analysis.estimate import ALPHA, CHANGES, Estimate, Finding, is_large, of_mean
from benchsuite.analysis.evidence import FUSED, OTHER_NAMES, WORTH_NAMING, Evidence, tests_for
from benchsuite.analysis.layers import LayerTimes
from benchsuite.results.comparison import Comparison
from benchsuite.results.result import Pair, Result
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


def log_ratio(pair: Pair) -> float:
    """The mean of two medians over the rounds: one for the order A B, and one for B A."""
    rounds = [log(b_ms / a_ms) for a_ms, b_ms in zip(pair.a_ms, pair.b_ms, strict=True)]
    return (median(rounds[::2]) + median(rounds[1::2])) / 2


def estimate(pairs: Sequence[Pair]) -> Estimate | None:
    return of_mean([log_ratio(pair) for pair in pairs]) if len(pairs) > 1 else None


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
    return is_large(exp(fmean(map(log_ratio, pairs))), threshold)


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
    return Evidence(
        method="pairs",
        old_ms=_a_ms(pairs) * (earlier.ratio if earlier else 1),
        new_ms=median(median(pair.b_ms) for pair in pairs),
        ratio=step.ratio if step else exp(log_ratio(pairs[0])),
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
    if (of_a := a.spec.global_batch_size) and (of_b := b.spec.global_batch_size) and of_a != of_b:
        per_sample = found.ratio * of_a / of_b
        note = f"The ratio compares whole steps. For each sample, B takes {per_sample:.3f} times as long as A."
        found = replace(found, notes=(note, *found.notes))
    return Comparison(
        **Benchmark.of(a.spec)._asdict(),
        **found.as_fields(),
        **details(a, b, found.old_ms, found.change_ms, threshold),
        differences=differences(all_facts(a), all_facts(b)),
        pairs=list(pairs),
    )


def _a_ms(pairs: Sequence[Pair]) -> float:
    return median(median(pair.a_ms) for pair in pairs)


def _swapped(pair: Pair) -> Pair:
    layers = pair.layers and replace(pair.layers, self_ms=pair.layers.self_ms[::-1])
    return Pair(a_ms=pair.b_ms, b_ms=pair.a_ms, layers=layers)


def _contrast(pairs: Sequence[Pair]) -> Contrast | None:
    sampled = [LayerTimes.of_samples(pair.layers) for pair in pairs if pair.layers]
    if len(sampled) < 2:
        return None
    rows = LayerTimes.stacked(sampled)
    return Contrast.of(rows.rows(slice(0, None, 2)), rows.rows(slice(1, None, 2)), _a_ms(pairs))


def _with_changed_layers(step: Evidence, pairs: Sequence[Pair], threshold: float, *, fused: bool) -> Evidence:
    """Name the layers that explain the step's change. With `fused`, they are operators."""
    if not (layers := _contrast(pairs)):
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
    is_one_layer = len(named) == 1 and part > 0.9
    if log(layers.bulk_ratio) / log(ratio) >= SPREAD_SHARE > share - part and not is_one_layer:
        return f"Spread over all layers: the typical layer changed by {layers.bulk_ratio - 1:+.1%}.{explained}"
    if max(share, ((blame.ratio or 1) - 1) / (ratio - 1)) < SPREAD_SHARE:
        return f"No layer clearly explains most of the change.{explained}"
    return None


def _with_clear_layers(step: Evidence, pairs: Sequence[Pair], threshold: float) -> Evidence:
    """Name the layers that changed, although the step is inconclusive.

    A layer's share of the step is steadier than the step. A model that starts slowly gets only a few pairs.
    """
    layers = _contrast(pairs)
    blame = layers.paired(LAST_ALPHA, WORTH_NAMING * threshold) if layers and layers.overlap else Blame()
    if not (blame.layers and blame.ratio and is_large(blame.ratio, threshold)):
        return step
    note = "The step's time is too noisy for a verdict, but these layers clearly changed. More pairs may give one."
    return replace(step, blame=blame).with_note(note)
