"""The logarithm of a ratio of times with its uncertainty, and the finding that follows from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import exp, fsum, hypot, log, log1p, sqrt
from statistics import fmean, median, stdev
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtrit

Array = NDArray[np.float64]
Finding = Literal["slower", "faster", "same", "inconclusive"]
CHANGES = ("slower", "faster")

# The upper limit for a command's chance of any false alarm, over all its tests.
ALPHA = 0.05
# The variance of a median divided by that of a mean, for normal noise: 1.35 for three values, and 1.57 for many.
MEDIAN_VARIANCE = 1.5
# The standard deviation of normal noise, divided by its median absolute deviation.
MAD_TO_SD = 1.4826
# The least uncertainty of a ratio, even if all processes agree: clock speeds, temperature and other jobs change.
MIN_SD = 0.005


@lru_cache(maxsize=1024)
def _quantiles(freedom: float, alpha: float) -> tuple[float, float]:
    return stdtrit(freedom, alpha / 2), ndtri(alpha / 2)


def margin(error: Array | float, freedom: float, known_sd: float, alpha: float) -> Array:
    """The half-width of a two-sided interval, from a measured standard error and an assumed one.

    Each gets its own quantile. Satterthwaite's joint quantile is far too small if a few replicates agree by chance.
    """
    student, normal = _quantiles(freedom, alpha)
    return np.asarray(np.hypot(student * error, normal * known_sd))


def is_large(ratio: float, threshold: float) -> bool:
    """Whether the ratio reaches the threshold. This is symmetric, so that swapping the sides swaps the verdict."""
    return max(ratio, 1 / ratio) >= 1 + threshold


def direction_of(ratio: float) -> Finding:
    return "slower" if ratio > 1 else "faster"


def robust_sd(values: Sequence[float]) -> float:
    """Estimate the standard deviation from the median absolute deviation, which a few outliers do not change."""
    middle = median(values)
    return MAD_TO_SD * median(abs(value - middle) for value in values)


@dataclass(frozen=True)
class Estimate:
    log_ratio: float
    error: float
    freedom: float
    known_sd: float = 0.0
    # The part of the change that may have a known other cause. It widens each interval by this much.
    allowance: float = 0.0

    @property
    def sd(self) -> float:
        return hypot(self.error, self.known_sd)

    @property
    def ratio(self) -> float:
        return exp(self.log_ratio)

    def minus(self, other: "Estimate") -> "Estimate":
        freedom, known_sd = min(self.freedom, other.freedom), hypot(self.known_sd, other.known_sd)
        return Estimate(self.log_ratio - other.log_ratio, hypot(self.error, other.error), freedom, known_sd)

    def _margin(self, alpha: float) -> float:
        return float(margin(self.error, self.freedom, self.known_sd, alpha)) + self.allowance

    def interval(self, alpha: float = ALPHA) -> tuple[float, float]:
        half_width = min(self._margin(alpha), 100)  # The limit keeps exp from overflowing.
        return exp(self.log_ratio - half_width), exp(self.log_ratio + half_width)

    def is_within(self, threshold: float, alpha: float) -> bool:
        return abs(self.log_ratio) + self._margin(alpha) < log1p(threshold)

    def is_beyond(self, threshold: float, alpha: float) -> bool:
        return abs(self.log_ratio) - self._margin(alpha) > log1p(threshold)

    def finding(self, threshold: float, alpha: float, same_alpha: float = ALPHA) -> Finding:
        """A change must be significant and reach the threshold. `same` needs the whole interval within it."""
        if self.is_beyond(0, alpha) and is_large(self.ratio, threshold):
            return "slower" if self.log_ratio > 0 else "faster"
        return "same" if self.is_within(threshold, same_alpha) else "inconclusive"


def pooled_variance(*groups: Array) -> tuple[Array, int]:
    """Each column's variance around the mean of each group, and its degrees of freedom."""
    freedom = sum(len(group) - 1 for group in groups)
    squares = sum(np.square(group - group.mean(axis=0)).sum(axis=0) for group in groups)
    return np.asarray(squares) / max(freedom, 1), freedom


def of_levels(
    old_ms: Array, new_ms: Array, *, drift: float, known_sd: float, min_variance: float = 0
) -> Estimate | None:
    """The ratio of two medians of replicates. None if neither side has two.

    Each side is assumed to drift by `drift` times the replicates' variance. More replicates do not reduce this part.
    `known_sd` is any other uncertainty of the ratio. `min_variance` is a lower limit for the replicates' variance.
    """
    old, new = np.log(old_ms), np.log(new_ms)
    variance, freedom = pooled_variance(old, new)
    if freedom == 0:
        return None
    factor = sum((MEDIAN_VARIANCE if len(side) > 2 else 1) / len(side) + drift for side in (old, new))
    log_ratio = float(np.log(np.median(new_ms) / np.median(old_ms)))
    return Estimate(log_ratio, float(np.sqrt(factor * max(float(variance), min_variance))), freedom, known_sd)


def of_mean(log_ratios: Sequence[float], known_sd: float = 0.0) -> Estimate:
    """The mean of at least two independent ratios."""
    return Estimate(fmean(log_ratios), stdev(log_ratios) / sqrt(len(log_ratios)), len(log_ratios) - 1, known_sd)


def against_earlier(earlier: Sequence[float], value: float, known_sd: float) -> Estimate:
    """The ratio of one value to the geometric mean of at least two earlier ones. Their scatter is its noise too."""
    logs = list(map(log, earlier))
    mean = fsum(logs) / len(logs)
    variance = fsum((each - mean) ** 2 for each in logs) / (len(logs) - 1)
    return Estimate(log(value) - mean, sqrt(variance * (1 + 1 / len(logs))), len(logs) - 1, known_sd)
