"""Where a series of runs may have changed level. These are candidates: `history` tests each."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from math import log

import numpy as np
from ruptures import KernelCPD

from benchsuite.analysis.blame import MAD_TO_SD, centred, votes_of
from benchsuite.analysis.estimate import Array
from benchsuite.analysis.layers import LayerTimes

# One odd night is no change.
LEAST_RUNS = 2
# In standard deviations squared, times the logarithm of the length. The usual BIC penalty has 2.
PENALTY = 3.0
LEAST_STEP_SD, LEAST_LAYER_SD = 0.003, 0.015
# A layer is searched if its range is this many of its standard deviations, which noise alone seldom reaches.
LEAST_RANGE = 5.0
MOST_LAYERS_SEARCHED = 16
# A run is odd if it lies this many standard deviations from both its neighbours.
ODD = 5.0


def _despiked(signals: Array) -> Array:
    """A running median of three, which drops single outliers and keeps a step sharp."""
    before, after = signals[:-2], signals[2:]
    inner = np.clip(signals[1:-1], np.minimum(before, after), np.maximum(before, after))
    return np.pad(inner, ((1, 1), (0, 0)), mode="edge")


def _noise(signals: Array, least: float) -> Array:
    """From the differences between neighbours, which a change of level hardly touches."""
    return np.asarray(np.maximum(MAD_TO_SD * np.median(np.abs(np.diff(signals, axis=0)), axis=0) / 2**0.5, least))


def _cuts(signal: Array) -> dict[int, float]:
    """The first run of each new level, to the jump in standard deviations. `signal` is in that unit."""
    search = KernelCPD("linear", min_size=LEAST_RUNS).fit(signal - signal.mean())
    ends = [int(end) for end in search.predict(pen=PENALTY * log(len(signal)))]
    levels = [float(part.mean()) for part in np.split(signal, ends[:-1])]
    return {cut: abs(after - before) for cut, before, after in zip(ends, levels, levels[1:], strict=False)}


@dataclass
class Search:
    """`jumps` maps the first run of each new level to its size in standard deviations. `odd` runs are outliers."""

    jumps: dict[int, float] = field(default_factory=dict)
    odd: set[int] = field(default_factory=set)

    def add(self, signal: Array, smooth: Array, first: int = 0) -> None:
        """Both are in standard deviations, and start at the run `first`."""
        self.odd.update((first + np.flatnonzero(np.abs(signal - smooth) > ODD)).tolist())
        for cut, jump in _cuts(smooth).items():
            self.jumps[first + cut] = max(jump, self.jumps.get(first + cut, 0.0))


def in_steps(step_ms: Array) -> Search:
    logs, search = np.log(step_ms)[:, None], Search()
    logs /= _noise(logs, LEAST_STEP_SD)
    search.add(logs[:, 0], _despiked(logs)[:, 0])
    return search


def in_shares(layers: LayerTimes, threshold: float) -> Search:
    """Where most layers get other names, the search starts afresh."""
    search = Search()
    for first, end in pairwise([0, *layers.renamings(), len(layers.ms)]):
        if end - first >= 2 * LEAST_RUNS:
            for signal, smooth in _suspects(layers.rows(slice(first, end)), threshold):
                search.add(signal, smooth, first)
    return search


def _suspects(layers: LayerTimes, threshold: float) -> Iterator[tuple[Array, Array]]:
    """Each layer and kind is searched by itself: among hundreds of steady ones, a joint search would lose it."""
    step_ms = float(np.median(layers.ms.sum(axis=1)))
    logs = centred(layers.logs(step_ms), votes_of(layers.ms.mean(axis=0)))
    smooth = _despiked(logs)
    low, high = smooth.min(axis=0), smooth.max(axis=0)
    large = np.flatnonzero(np.exp(high) - np.exp(low) >= threshold * step_ms / 2)
    noise = _noise(logs[:, large], LEAST_LAYER_SD)
    ranges = (high - low)[large] / noise
    for place in np.argsort(-ranges)[: min(MOST_LAYERS_SEARCHED, np.count_nonzero(ranges >= LEAST_RANGE))]:
        yield logs[:, large[place]] / noise[place], smooth[:, large[place]] / noise[place]
