"""The search for levels, against trying every split, and against the ruptures library."""

from itertools import combinations, pairwise
from math import log

import numpy as np
import pytest

from benchsuite.analysis import change_points

# What KernelCPD("linear", min_size=2) of ruptures 1.1.10 found in `stepped`, with the same penalty.
FROM_RUPTURES = {
    7: [4, 7],
    30: [10, 18, 28, 30],
    31: [5, 10, 31],
    90: [59, 88, 90],
    200: [72, 119, 200],
    365: [33, 240, 357, 365],
    1000: [633, 642, 1000],
}


def stepped(seed, length):
    draw = np.random.RandomState(seed)
    values = 1000 + draw.normal(size=length)
    for _ in range(3):
        values[draw.randint(length) :] += draw.normal() * draw.choice([2, 10, 300])
    return values


def ends_of(*series):
    return change_points.batched()(list(series))()


def cost(values, ends):
    return sum(
        len(level) * level.var() + change_points.PENALTY * log(len(values)) for level in np.split(values, ends[:-1])
    )


@pytest.mark.parametrize("length", range(4, 12))
def test_no_other_split_costs_less(length):
    splits = ([*inner, length] for count in range(length) for inner in combinations(range(1, length), count))
    allowed = [
        ends
        for ends in splits
        if all(end - start >= change_points.MIN_LEVEL_RUNS for start, end in pairwise([0, *ends]))
    ]
    for seed in range(10):
        values = stepped(seed, length)
        assert ends_of(values) == [min(allowed, key=lambda ends: cost(values, ends))]


def test_the_same_levels_as_ruptures_finds():
    assert ends_of(*(stepped(length, length) for length in FROM_RUPTURES)) == list(FROM_RUPTURES.values())


def test_series_that_wait_together_do_not_affect_each_other():
    series = [stepped(length, length) for length in range(4, 70)]
    search = change_points.batched()
    waits = [search([values]) for values in series[::2]]
    waits[0]()
    waits += [search([values]) for values in series[1::2]]
    assert [wait() for wait in waits] == [ends_of(values) for values in series[::2] + series[1::2]]


def test_a_constant_series_and_no_series():
    assert (ends_of(np.full(9, 5.0)), ends_of()) == ([[9]], [])
