"""Splits series into levels, with the least squared error plus a penalty for each level.

This is optimal partitioning, the search that PELT speeds up by pruning. Here the speed comes from searching many
series at once.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from benchsuite.analysis.estimate import Array

# A new level needs this many runs, so one outlier is not a change.
LEAST_RUNS = 2
# In standard deviations squared, times the logarithm of the length. The usual BIC penalty has 2.
PENALTY = 3.0

# Takes signals in standard deviations, and returns a function that gives the end index of each level.
Pelt = Callable[[list[Array]], Callable[[], list[list[int]]]]


def _ends(series: list[Array]) -> Iterator[list[int]]:
    """Shorter series are padded at the end. That is harmless, because each step looks only at earlier values."""
    longest = max(map(len, series))
    sums = np.zeros((len(series), longest + 1))
    for row, values in zip(sums, series, strict=True):
        row[1 : len(values) + 1] = np.cumsum(values - values.mean())
    penalties = PENALTY * np.log([len(values) for values in series])
    # For the first `end` values: the cost of their best split, and where its last level starts.
    costs, starts = np.full(sums.shape, np.inf), np.zeros(sums.shape, dtype=int)
    costs[:, 0] = 0
    rows = np.arange(len(series))
    for end in range(LEAST_RUNS, longest + 1):
        choices = end - LEAST_RUNS + 1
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
