"""The verdict on pairs of interleaved workers, and the rule for when to stop adding pairs."""

from collections.abc import Sequence
from dataclasses import replace
from math import exp, log
from statistics import fmean, median

from benchsuite.analysis.blame import Blame, Contrast
from benchsuite.analysis.compare.counters import counter_changes
from benchsuite.analysis.compare.growth import memory_growth
from benchsuite.analysis.compare.metric_changes import metric_changes
from benchsuite.analysis.environment import Benchmark, all_facts, differences
from benchsuite.analysis.estimate import ALPHA, is_large
from benchsuite.analysis.judgement import FUSED, OTHER_NAMES, WORTH_NAMING
from benchsuite.analysis.layers import LayerTimes
from benchsuite.analysis.pairs import estimate, log_ratio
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


def is_clear(pairs: Sequence[Pair], threshold: float, among: int = 1) -> bool:
    """Whether the interval is entirely within the threshold, or entirely beyond it."""
    step = estimate(pairs) if len(pairs) in LOOKS else None
    if step is None:
        return False
    return step.is_within(threshold, LOOK_ALPHA) or (
        step.is_beyond(threshold, LOOK_ALPHA) and is_decided(pairs, threshold, among)
    )


def is_decided(pairs: Sequence[Pair], threshold: float, among: int) -> bool:
    """Whether there is a verdict. The change may still be smaller than the threshold."""
    step = estimate(pairs) if len(pairs) in LOOKS else None
    return step is not None and step.finding(threshold, LOOK_ALPHA / among, LOOK_ALPHA) != "inconclusive"


def is_suspect(pairs: Sequence[Pair], threshold: float) -> bool:
    return is_large(exp(fmean(map(log_ratio, pairs))), threshold)


def judged(
    base: Comparison,
    pairs: Sequence[Pair],
    threshold: float,
    *,
    among: int = 1,
    sequential: bool = True,
    fused: bool = False,
    old_pairs: Sequence[Pair] = (),
) -> Comparison:
    """Adds the verdict to `base`. `among` comparisons share the chance of a false alarm.

    `sequential` is false if the number of pairs was fixed beforehand. With `old_pairs`, which have the same side A,
    the ratio compares the two sides B.
    """
    alpha = (LOOK_ALPHA if is_decided(pairs, threshold, among) else LAST_ALPHA) if sequential else ALPHA
    step, earlier = estimate(pairs), estimate(old_pairs)
    if step and earlier:
        step, alpha = step.minus(earlier), LAST_ALPHA
    finding = step.finding(threshold, alpha / among, same_alpha=alpha) if step else "inconclusive"
    ratio = step.ratio if step else exp(log_ratio(pairs[0]))
    a_ms = median(median(pair.a_ms) for pair in pairs)

    notes, blame = [] if step else ["There is no interval, because that needs at least two pairs of workers."], Blame()
    if earlier:
        notes.append("Both runs were paired with the same baseline. The ratio is the quotient of their two ratios.")
    has_layers = finding in ("slower", "faster") and not (earlier and is_large(earlier.ratio, threshold))
    if has_layers and (layers := _contrast(pairs, a_ms)):
        # An operator on only one side is a real change. A layer on only one side may just have been renamed.
        notes += [FUSED] * fused
        if fused or layers.overlap:
            blame = layers.paired(ALPHA, WORTH_NAMING * threshold)
            notes += filter(None, [_spread(ratio, layers, blame, a_ms)])
        else:
            notes.append(OTHER_NAMES)
    return replace(
        base,
        verdict=finding,
        method="pairs",
        ratio=ratio,
        ci95=step.interval(alpha) if step else None,
        layers=blame.layers,
        kinds=blame.kinds,
        layer_ratio=blame.ratio,
        layer_times=blame.sides,
        old_ms=a_ms * (earlier.ratio if earlier else 1),
        new_ms=median(median(pair.b_ms) for pair in pairs),
        notes=[*base.notes, *notes],
    )


def _spread(ratio: float, layers: Contrast, blame: Blame, step_ms: float) -> str | None:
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


def conclude(
    a: Result, b: Result, pairs: Sequence[Pair], threshold: float, *, sequential: bool, among: int = 1
) -> Comparison:
    """The comparison of `ab`. `a` and `b` say what the sides ran on."""
    base = Comparison(
        **Benchmark.of(a.spec)._asdict(),
        verdict="inconclusive",
        differences=differences(all_facts(a), all_facts(b)),
        pairs=list(pairs),
        counters=counter_changes(a, b),
        memory_growth=memory_growth(a, b, threshold),
    )
    found = judged(
        base, pairs, threshold, among=among, sequential=sequential, fused=hides_layers(a.spec) or hides_layers(b.spec)
    )
    if found.verdict == "inconclusive" and not (hides_layers(a.spec) or hides_layers(b.spec)):
        found = _with_clear_layers(found, pairs, threshold)
    assert found.ratio and found.old_ms
    notes = []
    if (of_a := a.spec.global_batch_size) and (of_b := b.spec.global_batch_size) and of_a != of_b:
        per_sample = found.ratio * of_a / of_b
        notes.append(f"The ratio compares whole steps. For each sample, B takes {per_sample:.3f} times as long as A.")
    change_ms = (found.ratio - 1) * found.old_ms if found.verdict in ("slower", "faster") else 0
    return replace(found, notes=[*notes, *found.notes], metrics=metric_changes(a, b, found.old_ms, change_ms))


def _with_clear_layers(found: Comparison, pairs: Sequence[Pair], threshold: float) -> Comparison:
    """A layer's share of the step is steadier than the step. A model that starts slowly gets only a few pairs."""
    layers = _contrast(pairs, found.old_ms or 0)
    blame = layers.paired(LAST_ALPHA, WORTH_NAMING * threshold) if layers and layers.overlap else Blame()
    if not (blame.layers and blame.ratio and is_large(blame.ratio, threshold)):
        return found
    note = "The step's time is too noisy for a verdict, but these layers clearly changed. More pairs may give one."
    found = replace(found, layers=blame.layers, kinds=blame.kinds, layer_ratio=blame.ratio, layer_times=blame.sides)
    return replace(found, notes=[*found.notes, note])


def _contrast(pairs: Sequence[Pair], step_ms: float) -> Contrast | None:
    sampled = [LayerTimes.of_samples(pair.layers) for pair in pairs if pair.layers]
    if len(sampled) < 2:
        return None
    rows = LayerTimes.stacked(sampled)
    return Contrast.of(rows.rows(slice(0, None, 2)), rows.rows(slice(1, None, 2)), step_ms)
