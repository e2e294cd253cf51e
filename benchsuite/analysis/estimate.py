"""The logarithm of a ratio of times with its uncertainty, and the verdict that follows from it."""

from dataclasses import dataclass
from math import exp, hypot, log1p
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtrit

Array = NDArray[np.float64]
Finding = Literal["slower", "faster", "same", "inconclusive"]

# The most that one command's chance of a false alarm may be, over all that it tests.
ALPHA = 0.05
# The variance of a median over that of a mean, on normal noise: 1.35 for three values, and 1.57 for many.
MEDIAN_VARIANCE = 1.5


def margin(error: Array | float, freedom: float, known_sd: float, alpha: float) -> Array:
    """How far a two-sided interval reaches, from a measured standard error and an assumed one.

    Each gets its own quantile. Satterthwaite's joint one is far too bold where a few replicates agree by luck.
    """
    return np.asarray(np.hypot(stdtrit(freedom, alpha / 2) * error, ndtri(alpha / 2) * known_sd))


def is_large(ratio: float, threshold: float) -> bool:
    """On the logarithm, so that swapping the sides swaps the verdict."""
    return max(ratio, 1 / ratio) >= 1 + threshold


@dataclass(frozen=True)
class Estimate:
    log_ratio: float
    error: float
    freedom: float
    known_sd: float = 0.0

    @property
    def sd(self) -> float:
        return hypot(self.error, self.known_sd)

    @property
    def ratio(self) -> float:
        return exp(self.log_ratio)

    def _margin(self, alpha: float) -> float:
        return float(margin(self.error, self.freedom, self.known_sd, alpha))

    def interval(self, alpha: float = ALPHA) -> tuple[float, float]:
        reach = min(self._margin(alpha), 100)  # Or exp overflows.
        return exp(self.log_ratio - reach), exp(self.log_ratio + reach)

    def is_within(self, threshold: float, alpha: float) -> bool:
        return abs(self.log_ratio) + self._margin(alpha) < log1p(threshold)

    def is_beyond(self, threshold: float, alpha: float) -> bool:
        return abs(self.log_ratio) - self._margin(alpha) > log1p(threshold)

    def finding(self, threshold: float, alpha: float, same_alpha: float = ALPHA) -> Finding:
        """A change needs significance and size. `same` needs evidence too: no change of that size fits the data."""
        if self.is_beyond(0, alpha) and is_large(self.ratio, threshold):
            return "slower" if self.log_ratio > 0 else "faster"
        return "same" if self.is_within(threshold, same_alpha) else "inconclusive"


def pooled_variance(*groups: Array) -> tuple[Array, int]:
    """Of the rows around their own group's mean, for each column; and its degrees of freedom."""
    freedom = sum(len(group) - 1 for group in groups)
    squares = sum(np.square(group - group.mean(axis=0)).sum(axis=0) for group in groups)
    return np.asarray(squares) / max(freedom, 1), freedom


def of_levels(
    old_ms: Array, new_ms: Array, *, drift: float, known_sd: float, least_variance: float = 0
) -> Estimate | None:
    """The ratio of two medians of replicates. None if neither side has two.

    Each side's level is taken to wander by `drift` times the replicates' variance, which no further replicate removes.
    `known_sd` is any other doubt about the ratio, and `least_variance` other evidence of the replicates' own.
    """
    old, new = np.log(old_ms), np.log(new_ms)
    variance, freedom = pooled_variance(old, new)
    if freedom == 0:
        return None
    factor = sum((MEDIAN_VARIANCE if len(side) > 2 else 1) / len(side) + drift for side in (old, new))
    log_ratio = float(np.log(np.median(new_ms) / np.median(old_ms)))
    return Estimate(log_ratio, float(np.sqrt(factor * max(float(variance), least_variance))), freedom, known_sd)
