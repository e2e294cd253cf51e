"""Where a series of runs may have changed level. These are candidates: `history` tests each."""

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


def _despiked(signals: Array) -> Array:
    """A running median of three, which drops single outliers and keeps a step sharp."""
    padded = np.pad(signals, ((1, 1), (0, 0)), mode="reflect")
    before, after = padded[:-2], padded[2:]
    return np.asarray(np.clip(signals, np.minimum(before, after), np.maximum(before, after)))


def _noise(signals: Array, least: float) -> Array:
    """From the differences between neighbours, which a change of level hardly touches."""
    return np.asarray(np.maximum(MAD_TO_SD * np.median(np.abs(np.diff(signals, axis=0)), axis=0) / 2**0.5, least))


def _cuts(signal: Array) -> dict[int, float]:
    """The first run of each new level, to the jump in standard deviations. `signal` is in that unit."""
    search = KernelCPD("linear", min_size=LEAST_RUNS).fit(signal - signal.mean())
    ends = [int(end) for end in search.predict(pen=PENALTY * log(len(signal)))]
    levels = [float(part.mean()) for part in np.split(signal, ends[:-1])]
    return {cut: abs(after - before) for cut, before, after in zip(ends, levels, levels[1:], strict=False)}


def in_steps(step_ms: Array) -> dict[int, float]:
    logs = np.log(step_ms)[:, None]
    return _cuts((_despiked(logs) / _noise(logs, LEAST_STEP_SD))[:, 0])


def in_shares(layers: LayerTimes, threshold: float) -> dict[int, float]:
    """Each layer and kind is searched by itself: among hundreds of steady ones, a joint search would lose it."""
    step_ms = float(np.median(layers.ms.sum(axis=1)))
    logs = layers.logs(step_ms)
    logs = centred(logs, votes_of(np.exp(logs[:, : len(layers.paths)].mean(axis=0))))
    smooth = _despiked(logs)
    low, high = smooth.min(axis=0), smooth.max(axis=0)
    large = np.flatnonzero(np.exp(high) - np.exp(low) >= threshold * step_ms / 2)
    noise = _noise(logs[:, large], LEAST_LAYER_SD)
    ranges = (high - low)[large] / noise
    found: dict[int, float] = {}
    for place in np.argsort(-ranges)[: min(MOST_LAYERS_SEARCHED, np.count_nonzero(ranges >= LEAST_RANGE))]:
        for cut, jump in _cuts(smooth[:, large[place]] / noise[place]).items():
            found[cut] = max(jump, found.get(cut, 0.0))
    return found
