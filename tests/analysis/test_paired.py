"""Which of a pair's measurements decide its ratio."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from simulated import Network

from benchsuite.analysis.paired import PAGE_FAULTS, SLOW_STEPS, conclude, from_pairs
from benchsuite.results.result import Pair


def pairs_of(a_ms, b_ms, faults_ms=lambda _: (0, 0), rare_ms=(0, 0), seed=0, count=6, **fields):
    chance, pairs = random.Random(seed), []
    for _ in range(count):
        held = [[ms * chance.gauss(1, 0.005) for _ in range(10)] for ms in (a_ms, b_ms)]
        a, b = ([ms + added for ms in side] for side, added in zip(held, faults_ms(chance), strict=True))
        mean_ms = sum(a) / 10 + rare_ms[0], sum(b) / 10 + rare_ms[1]
        pairs.append(Pair(a_ms=a, b_ms=b, mean_ms=mean_ms, without_faults_ms=tuple(held), **fields))
    return pairs


def test_page_faults_that_come_by_chance_are_in_the_times_and_do_not_hide_a_small_change():
    def by_chance(chance):
        return chance.uniform(0, 3), chance.uniform(0, 3)

    found = [from_pairs(pairs_of(10, 10.6, by_chance, seed=seed), 0.02, 1, sequential=False) for seed in range(100)]
    assert sum(each.finding == "slower" for each in found) >= 90 and min(each.old_ms for each in found) > 10.3
    same = [from_pairs(pairs_of(10, 10, by_chance, seed=seed), 0.02, 1, sequential=False) for seed in range(200)]
    assert sum(each.finding in ("slower", "faster") for each in same) <= 14


def test_page_faults_that_one_side_causes_count():
    found = from_pairs(pairs_of(2, 7, lambda _: (8.5, 25.2)), 0.02, 1)
    assert (found.old_ms, found.new_ms) == pytest.approx((10.5, 32.2), rel=0.01) and PAGE_FAULTS in found.notes


def test_a_model_s_rare_steps_count():
    found = from_pairs(pairs_of(10, 10, rare_ms=(0, 5)), 0.02, 1)
    assert (found.ratio, found.new_ms) == pytest.approx((1.5, 15), rel=0.01) and SLOW_STEPS in found.notes


@given(st.floats(0.1, 100), st.floats(0.1, 100), st.floats(0, 50), st.integers(1, 5), st.sampled_from([None, (4, 9)]))
def test_a_ratio_is_that_of_the_two_times_beside_it(a_ms, b_ms, fault_ms, count, samples):
    pairs = pairs_of(a_ms, b_ms, lambda chance: (chance.uniform(0, fault_ms), fault_ms), count=count, samples=samples)
    found = from_pairs(pairs, 0.02, 1)
    assert found.new_ms / found.old_ms == pytest.approx(found.ratio)


def test_a_change_in_the_layer_that_has_most_of_the_step_is_not_called_spread():
    network = Network.of(0.5, 29, 0.5)
    pairs = [network.pair({"block0.1": 2, "block0.0": 1.5}, sd=0.001) for _ in range(6)]
    found = conclude(network.result(), network.result(), pairs, 0.02, sequential=False)
    assert (found.layers[0].path, found.notes) == ("block0.1", [])
