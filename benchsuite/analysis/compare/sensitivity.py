"""Finds the smallest slowdown that `compare` detects between given runs, by adding slowdowns of growing size."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations, permutations
from statistics import median

import numpy as np

from benchsuite.analysis.compare.stored import compare
from benchsuite.analysis.estimate import CHANGES
from benchsuite.results.comparison import THRESHOLD
from benchsuite.results.result import Result

SIZES = (0.025, 0.03, 0.04, 0.05, 0.06, 0.08, 0.1, 0.12, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.75, 1, 1.5, 2, 3)
# A slowdown must be detected in this share of all pairs of runs.
POWER = 0.8


def _with_longer_steps(result: Result, share: float) -> Result:
    timing, factor = result.timing, 1 + share
    assert timing is not None
    samples_ms = [[factor * ms for ms in steps] for steps in timing.samples_ms]
    system_ms = timing.system_ms and factor * timing.system_ms
    timing = replace(timing, median_ms=factor * timing.median_ms, samples_ms=samples_ms, system_ms=system_ms)
    return replace(result, timing=timing)


def in_every_layer(result: Result, share: float) -> Result:
    """The layers' shares stay as they are, so only the step's time can show it."""
    samples = result.layer_samples
    slower = samples and replace(samples, self_ms=[[(1 + share) * ms for ms in row] for row in samples.self_ms])
    return replace(_with_longer_steps(result, share), layer_samples=slower)


def in_one_layer(result: Result, share: float) -> Result:
    """Slows the largest layer, whose own noise hides a change best."""
    samples, timing = result.layer_samples, result.timing
    assert samples is not None and timing is not None
    rows = np.array(samples.self_ms)
    layer = rows.mean(axis=0).argmax()
    rows[:, layer] *= 1 + share * max(timing.median_ms, median(rows.sum(axis=1))) / rows[:, layer].mean()
    return replace(_with_longer_steps(result, share), layer_samples=replace(samples, self_ms=rows.tolist()))


def smallest_found(
    runs: Sequence[Result], slowed: Callable[[Result, float], Result], benchmarks: int = 1
) -> float | None:
    """As a share of the step, in a sweep of so many `benchmarks`. None if not even the largest size is found."""
    pairs = list(permutations(runs, 2))
    for size in SIZES:
        verdicts = [
            compare([(old, slowed(new, size))], THRESHOLD, benchmarks=benchmarks)[0].verdict for old, new in pairs
        ]
        if verdicts.count("slower") >= POWER * len(pairs):
            return size
    return None


def false_alarms(runs: Sequence[Result]) -> int:
    return sum(compare([pair], THRESHOLD)[0].verdict in CHANGES for pair in combinations(runs, 2))
