"""Where a series of runs may have changed level. These are candidates: `changes` tests each."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from benchsuite.analysis.blame import speeds, weights_of
from benchsuite.analysis.estimate import MAD_TO_SD, Array
from benchsuite.analysis.layers import LayerTimes

# A new level needs this many runs, so one outlier is not a change.
MIN_LEVEL_RUNS = 2
# In standard deviations squared, times the logarithm of the length. The usual BIC penalty has 2.
PENALTY = 3.0
MIN_STEP_SD, MIN_LAYER_SD = 0.003, 0.015
# A layer is searched if its range is this many of its standard deviations, which noise alone seldom reaches.
MIN_RANGE = 5.0
MAX_LAYERS_SEARCHED = 16
# A run is an outlier if it is this many standard deviations from both its neighbours.
OUTLIER_SD = 5.0
# A series in standard deviations, the same series without outliers, and the run of each value.
Signal = tuple[Array, Array, Sequence[int]]
# Takes signals in standard deviations, and returns a function that gives the end index of each level.
Pelt = Callable[[list[Array]], Callable[[], list[list[int]]]]


def _ends(series: list[Array]) -> Iterator[list[int]]:
    """Split each series into levels, with the least squared error plus a penalty for each level. Yield their ends.

    This is optimal partitioning, the search that PELT speeds up by pruning. Here the speed comes from searching many
    series at once. Shorter ones are padded at the end. That is harmless, because each step looks only at earlier
    values.
    """
    longest = max(map(len, series))
    sums = np.zeros((len(series), longest + 1))
    for row, values in zip(sums, series, strict=True):
        row[1 : len(values) + 1] = np.cumsum(values - values.mean())
    penalties = PENALTY * np.log([len(values) for values in series])
    # For the first `end` values: the cost of their best split, and where its last level starts.
    costs, starts = np.full(sums.shape, np.inf), np.zeros(sums.shape, dtype=int)
    costs[:, 0] = 0
    rows = np.arange(len(series))
    for end in range(MIN_LEVEL_RUNS, longest + 1):
        choices = end - MIN_LEVEL_RUNS + 1
        # A level's squared error is sum(x²) - sum(x)² / length. The first term adds the same to every split.
        totals = sums[:, end, None] - sums[:, :choices]
        totals *= totals
        totals *= -1 / (end - np.arange(choices))
        totals += costs[:, :choices]
        starts[:, end] = totals.argmin(axis=1)
        costs[:, end] = totals[rows, starts[:, end]] + penalties
    for start_of, values in zip(starts, series, strict=True):
        ends = [len(values)]
        while start := int(start_of[ends[-1]]):
            ends.append(start)
        yield ends[::-1]


def batched() -> Pelt:
    """Series wait until the first answer is needed. Then all those of a similar length are searched together."""
    waiting: dict[int, list[tuple[Array, list[int]]]] = defaultdict(list)

    def search(series: list[Array]) -> Callable[[], list[list[int]]]:
        answers: list[list[int]] = [[] for _ in series]
        for values, answer in zip(series, answers, strict=True):
            waiting[len(values).bit_length()].append((values, answer))

        def wait() -> list[list[int]]:
            while not all(answers):
                _, batch = waiting.popitem()
                for (_, answer), ends in zip(batch, _ends([values for values, _ in batch]), strict=True):
                    answer.extend(ends)
            return answers

        return wait

    return search


def _despiked(signals: Array) -> Array:
    """A running median of three, which drops single outliers and keeps a step sharp."""
    before, after = signals[:-2], signals[2:]
    inner = np.clip(signals[1:-1], np.minimum(before, after), np.maximum(before, after))
    return np.pad(inner, ((1, 1), (0, 0)), mode="edge")


def _noise(signals: Array, min_sd: float) -> Array:
    """From the differences between neighbours, which a change of level hardly touches."""
    return np.asarray(np.maximum(MAD_TO_SD * np.median(np.abs(np.diff(signals, axis=0)), axis=0) / 2**0.5, min_sd))


class Search:
    """Queues the signals for the search. `outliers` holds the runs that are outliers in each signal."""

    def __init__(self, signals: Iterable[Signal], pelt: Pelt) -> None:
        self._signals = list(signals)
        self._ends = pelt([smooth for _, smooth, _ in self._signals])
        self.outliers = [
            {runs[at] for at in np.flatnonzero(abs(raw - smooth) > OUTLIER_SD).tolist()}
            for raw, smooth, runs in self._signals
        ]

    def candidates(self) -> list[int]:
        """The first run of each new level, largest jump first."""
        jumps = []
        for (_, smooth, runs), ends in zip(self._signals, self._ends(), strict=True):
            levels = pairwise(float(part.mean()) for part in np.split(smooth, ends[:-1]))
            jumps += [(abs(after - before), runs[end]) for end, (before, after) in zip(ends, levels, strict=False)]
        return list(dict.fromkeys(point for _, point in sorted(jumps, reverse=True)))


def spaced(candidates: Iterable[int]) -> list[int]:
    """Drop the candidates that are too near an earlier one in the list."""
    kept: list[int] = []
    for point in candidates:
        if all(abs(point - other) >= MIN_LEVEL_RUNS for other in kept):
            kept.append(point)
    return kept


def of_steps(step_ms: Array) -> Signal:
    logs = np.log(step_ms)[:, None]
    logs /= _noise(logs, MIN_STEP_SD)
    return logs[:, 0], _despiked(logs)[:, 0], range(len(logs))


def of_shares(layers: LayerTimes, runs: Sequence[int], threshold: float) -> Iterator[Signal]:
    """`runs` has each row's run. The search restarts where most layers were renamed."""
    for first, end in pairwise([0, *layers.renamings(), len(runs)]):
        if end - first >= 2 * MIN_LEVEL_RUNS:
            for raw, smooth in _layer_signals(layers.rows(slice(first, end)), threshold):
                yield raw, smooth, runs[first:end]


def _layer_signals(layers: LayerTimes, threshold: float) -> Iterator[tuple[Array, Array]]:
    """Each layer and kind is searched by itself: a joint search would miss it among hundreds of steady ones."""
    step_ms = float(np.median(layers.ms.sum(axis=1)))
    logs, weights = layers.logs(step_ms), weights_of(layers.ms.mean(axis=0))
    logs -= speeds(logs, weights)[:, None]
    smooth = _despiked(logs)
    low, high = smooth.min(axis=0), smooth.max(axis=0)
    large = np.flatnonzero(np.exp(high) - np.exp(low) >= threshold * step_ms / 2)
    noise = _noise(logs[:, large], MIN_LAYER_SD)
    ranges = (high - low)[large] / noise
    for place in np.argsort(-ranges)[: min(MAX_LAYERS_SEARCHED, np.count_nonzero(ranges >= MIN_RANGE))]:
        yield logs[:, large[place]] / noise[place], smooth[:, large[place]] / noise[place]
