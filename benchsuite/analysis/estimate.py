"""The logarithm of a ratio of times with its uncertainty, and the verdict that follows from it."""

from dataclasses import dataclass
from math import exp, log1p
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

Array = NDArray[np.float64]
Finding = Literal["slower", "faster", "same", "inconclusive"]

# The most that one command's chance of a false alarm may be, over all that it tests.
ALPHA = 0.05
# The variance of a median over that of a mean, on normal noise: 1.35 for three values, and 1.57 for many.
MEDIAN_VARIANCE = 1.5


def critical(freedom: Array | float, alpha: float) -> Array:
    """How many standard errors a two-sided interval reaches."""
    return -np.asarray(stdtrit(freedom, alpha / 2))


def is_large(ratio: float, threshold: float) -> bool:
    """On the logarithm, so that swapping the sides swaps the verdict."""
    return max(ratio, 1 / ratio) >= 1 + threshold


@dataclass(frozen=True)
class Estimate:
    log_ratio: float
    error: float
    freedom: float

    @property
    def ratio(self) -> float:
        return exp(self.log_ratio)

    def _margin(self, alpha: float) -> float:
        return float(critical(self.freedom, alpha)) * self.error

    def interval(self, alpha: float = ALPHA) -> tuple[float, float]:
        margin = min(self._margin(alpha), 100)
        return exp(self.log_ratio - margin), exp(self.log_ratio + margin)

    def is_within(self, threshold: float, alpha: float) -> bool:
        return abs(self.log_ratio) + self._margin(alpha) < log1p(threshold)

    def is_beyond(self, threshold: float, alpha: float) -> bool:
        return abs(self.log_ratio) - self._margin(alpha) > log1p(threshold)

    def finding(self, threshold: float, alpha: float) -> Finding:
        """A change needs significance and size. `same` needs evidence too: no change of that size fits the data."""
        if self.is_beyond(0, alpha) and is_large(self.ratio, threshold):
            return "slower" if self.log_ratio > 0 else "faster"
        return "same" if self.is_within(threshold, ALPHA) else "inconclusive"


def pooled_variance(*groups: Array) -> tuple[Array, int]:
    """Of the rows around their own group's mean, for each column; and its degrees of freedom."""
    freedom = sum(len(group) - 1 for group in groups)
    squares = sum(np.square(group - group.mean(axis=0)).sum(axis=0) for group in groups)
    return np.asarray(squares) / max(freedom, 1), freedom


def with_known_part(measured: Array, freedom: float, known: Array | float) -> tuple[Array, Array]:
    """The standard error from a measured variance and an assumed one, and Satterthwaite's degrees of freedom."""
    total = measured + known
    return np.sqrt(total), freedom * np.square(total / np.maximum(measured, 1e-4 * total))


def of_levels(old_ms: Array, new_ms: Array, *, drift: float, known_sd: float) -> Estimate | None:
    """The ratio of two medians of replicates. None if neither side has two.

    Each side's level is taken to wander by `drift` times the replicates' variance, which no further replicate removes.
    `known_sd` is any other doubt about the ratio.
    """
    old, new = np.log(old_ms), np.log(new_ms)
    variance, freedom = pooled_variance(old, new)
    if freedom == 0:
        return None
    factor = sum((MEDIAN_VARIANCE if len(side) > 2 else 1) / len(side) + drift for side in (old, new))
    error, effective = with_known_part(factor * variance, freedom, known_sd**2)
    return Estimate(float(np.log(np.median(new_ms) / np.median(old_ms))), float(error), float(effective))
