"""The ratio that pairs of workers measured."""

from collections.abc import Sequence
from math import log
from statistics import median

from benchsuite.analysis.estimate import Estimate, of_mean
from benchsuite.results.result import Pair


def log_ratio(pair: Pair) -> float:
    """The mean of two medians over the rounds: one for the order A B, and one for B A."""
    rounds = [log(b_ms / a_ms) for a_ms, b_ms in zip(pair.a_ms, pair.b_ms, strict=True)]
    return (median(rounds[::2]) + median(rounds[1::2])) / 2


def estimate(pairs: Sequence[Pair]) -> Estimate | None:
    return of_mean([log_ratio(pair) for pair in pairs]) if len(pairs) > 1 else None
