"""Where a series of runs may have changed level. These are candidates: `history` tests each."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from benchsuite.analysis.blame import MAD_TO_SD, speeds, weights_of
from benchsuite.analysis.estimate import Array
from benchsuite.analysis.history.pelt import LEAST_RUNS, Pelt
from benchsuite.analysis.layers import LayerTimes

LEAST_STEP_SD, LEAST_LAYER_SD = 0.003, 0.015
# A layer is searched if its range is this many of its standard deviations, which noise alone seldom reaches.
LEAST_RANGE = 5.0
MOST_LAYERS_SEARCHED = 16
# A run is an outlier if it is this many standard deviations from both its neighbours.
OUTLIER_SD = 5.0
# A series in standard deviations, the same series without outliers, and the run of each value.
Signal = tuple[Array, Array, Sequence[int]]


def _despiked(signals: Array) -> Array:
    """A running median of three, which drops single outliers and keeps a step sharp."""
    before, after = signals[:-2], signals[2:]
    inner = np.clip(signals[1:-1], np.minimum(before, after), np.maximum(before, after))
    return np.pad(inner, ((1, 1), (0, 0)), mode="edge")


def _noise(signals: Array, least: float) -> Array:
    """From the differences between neighbours, which a change of level hardly touches."""
    return np.asarray(np.maximum(MAD_TO_SD * np.median(np.abs(np.diff(signals, axis=0)), axis=0) / 2**0.5, least))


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
    """Without those that are too near an earlier one in the list."""
    kept: list[int] = []
    for point in candidates:
        if all(abs(point - other) >= LEAST_RUNS for other in kept):
            kept.append(point)
    return kept


def of_steps(step_ms: Array) -> Signal:
    logs = np.log(step_ms)[:, None]
    logs /= _noise(logs, LEAST_STEP_SD)
    return logs[:, 0], _despiked(logs)[:, 0], range(len(logs))


def of_shares(layers: LayerTimes, runs: Sequence[int], threshold: float) -> Iterator[Signal]:
    """`runs` has each row's run. The search restarts where most layers were renamed."""
    for first, end in pairwise([0, *layers.renamings(), len(runs)]):
        if end - first >= 2 * LEAST_RUNS:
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
    noise = _noise(logs[:, large], LEAST_LAYER_SD)
    ranges = (high - low)[large] / noise
    for place in np.argsort(-ranges)[: min(MOST_LAYERS_SEARCHED, np.count_nonzero(ranges >= LEAST_RANGE))]:
        yield logs[:, large[place]] / noise[place], smooth[:, large[place]] / noise[place]
