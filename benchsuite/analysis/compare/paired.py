"""The verdict on pairs of interleaved workers, and the rule for when to stop adding pairs."""

from collections.abc import Sequence
from math import exp, log, sqrt
from statistics import fmean, median, stdev

from benchsuite.analysis.blame import Blame, Contrast
from benchsuite.analysis.compare.metric_changes import metric_changes
from benchsuite.analysis.environment import Benchmark, all_facts, differences
from benchsuite.analysis.estimate import ALPHA, Estimate
from benchsuite.analysis.judgement import FUSED, OTHER_NAMES, WORTH_NAMING
from benchsuite.analysis.layers import LayerTimes
from benchsuite.results.comparison import Comparison, Pair
from benchsuite.results.result import Result

# Stopping whenever a 95% interval looks clear would be wrong far more often than 5% of the time. So a comparison may
# stop early only after these numbers of pairs, and each of these looks gets a part of the 5%. The last look gets the
# rest, because the time budget decides when it happens.
LOOKS = (4, 6, 9, 13, 20, 30, 50, 100)
LAST_ALPHA = 0.02
LOOK_ALPHA = (ALPHA - LAST_ALPHA) / len(LOOKS)
LEAST_PAIRS, MOST_PAIRS = 3, 200


def log_ratio(pair: Pair) -> float:
    """The mean of two medians over the rounds: one for the order A B, and one for B A."""
    rounds = [log(b_ms / a_ms) for a_ms, b_ms in zip(pair.a_ms, pair.b_ms, strict=True)]
    return (median(rounds[::2]) + median(rounds[1::2])) / 2


def estimate(pairs: Sequence[Pair]) -> Estimate | None:
    if len(pairs) < 2:
        return None
    values = list(map(log_ratio, pairs))
    return Estimate(fmean(values), stdev(values) / sqrt(len(values)), len(values) - 1)


def is_clear(pairs: Sequence[Pair], threshold: float) -> bool:
    """Whether the interval is entirely within the threshold, or entirely beyond it."""
    step = estimate(pairs) if len(pairs) in LOOKS else None
    return step is not None and (step.is_within(threshold, LOOK_ALPHA) or step.is_beyond(threshold, LOOK_ALPHA))


def conclude(a: Result, b: Result, pairs: Sequence[Pair], threshold: float, *, sequential: bool) -> Comparison:
    """`a` and `b` say what the sides ran on. `sequential` is false if the number of pairs was fixed beforehand."""
    alpha = (LOOK_ALPHA if is_clear(pairs, threshold) else LAST_ALPHA) if sequential else ALPHA
    step = estimate(pairs)
    finding = step.finding(threshold, alpha, same_alpha=alpha) if step else "inconclusive"
    ratio = step.ratio if step else exp(log_ratio(pairs[0]))
    a_ms = median(median(pair.a_ms) for pair in pairs)

    notes, blame = [], Blame()
    if step is None:
        notes.append("There is no interval, because that needs at least two pairs of workers.")
    if a.spec.batch_size != b.spec.batch_size:
        per_sample = ratio * a.spec.batch_size / b.spec.batch_size
        notes.append(f"The ratio compares whole steps. For each sample, B takes {per_sample:.3f} times as long as A.")
    if finding in ("slower", "faster") and (layers := _contrast(pairs, a_ms)):
        # An operator on only one side is a real change. A layer on only one side may just have been renamed.
        if fused := a.spec.compile or b.spec.compile:
            notes.append(FUSED)
        if fused or layers.overlap:
            blame = layers.paired(ALPHA, WORTH_NAMING * threshold)
        else:
            notes.append(OTHER_NAMES)
    return Comparison(
        **Benchmark.of(a.spec)._asdict(),
        verdict=finding,
        ratio=ratio,
        ci95=step.interval(alpha) if step else None,
        layers=blame.layers,
        kinds=blame.kinds,
        layer_ratio=blame.ratio,
        layer_times=blame.sides,
        old_ms=a_ms,
        new_ms=median(median(pair.b_ms) for pair in pairs),
        differences=differences(all_facts(a), all_facts(b)),
        notes=notes,
        pairs=list(pairs),
        metrics=metric_changes(a, b, a_ms, (ratio - 1) * a_ms if finding in ("slower", "faster") else 0),
    )


def _contrast(pairs: Sequence[Pair], step_ms: float) -> Contrast | None:
    sampled = [LayerTimes.of_samples(pair.layers) for pair in pairs if pair.layers]
    if len(sampled) < 2:
        return None
    rows = LayerTimes.stacked(sampled)
    return Contrast.of(rows.rows(slice(0, None, 2)), rows.rows(slice(1, None, 2)), step_ms)
