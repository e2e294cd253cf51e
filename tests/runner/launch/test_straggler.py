from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from simulated import TEMPLATE, ranks_of, unsplit

from benchsuite.report.text.run import run_text
from benchsuite.results import store
from benchsuite.runner.launch import summary
from benchsuite.runner.launch.ranks import describe_hang
from benchsuite.runner.launch.straggler import _over_others, with_split
from benchsuite.runner.messages import Progress, RankSteps

times = st.floats(0.1, 100)


@given(st.lists(times, min_size=2, max_size=9))
def test_each_value_is_compared_with_the_median_of_the_others(values):
    expected = [value - np.median(np.delete(values, at)) for at, value in enumerate(values)]
    assert list(_over_others(np.array(values))) == approx(expected)


@given(st.lists(st.lists(times, min_size=4, max_size=4), min_size=1, max_size=5))
def test_the_job_takes_as_long_as_its_slowest_rank(each):
    steps = summary.steps_ms(each)
    assert sum(steps) == approx(max(map(sum, each))) and min(steps) > 0


def test_ranks_that_take_turns_to_wait_do_not_lengthen_the_step():
    assert sum(summary.steps_ms([[9, 11, 9, 11], [11, 9, 11, 9]])) == 40


@pytest.mark.parametrize("ranks", [2, 3, 8, 64])
def test_a_delay_is_found_and_noise_is_not(ranks):
    for seed in range(10):
        assert ranks_of(ranks, seed=seed).straggler is None
        found = ranks_of(ranks, {1: ("layer3", 10)}, seed=seed)
        assert (found.straggler, found.delay.layer, found.delay.ms) == (1, "layer3", approx(10, rel=0.25))
        assert found.ranks[0].waiting_ms == approx(10, rel=0.25) and found.ranks[1].waiting_ms == 0
        assert found.ranks[1].communication_ms == approx(5, abs=1)


def test_a_node_that_is_slow_in_all_its_layers_has_its_rank_named_without_a_layer():
    found = ranks_of(8, dict.fromkeys(range(4, 8), ("*", 20)))
    assert found.straggler in range(4, 8) and found.delay.layer is None


@pytest.mark.parametrize(("backend", "straggler"), [("gloo", None), ("nccl", 0)])
def test_half_a_millisecond_is_no_delay_with_gloo(backend, straggler):
    job = [RankSteps([3.5] * 20, [exposed_ms] * 20, {}) for exposed_ms in (1.0, 1.5)]
    assert with_split(replace(unsplit(2), backend=backend), [job] * 3).straggler == straggler


def test_512_ranks_give_a_small_result_and_a_short_table(tmp_path):
    result = replace(TEMPLATE, distributed=ranks_of(512, {300: ("layer1", 10)}))
    store.write(tmp_path / "result.json", result)
    assert store.read(tmp_path / "result.json") == [result] and (tmp_path / "result.json").stat().st_size < 5e6
    assert "rank 300 on node37 holds" in run_text(result) and "… and 495 more" in run_text(result)


def test_a_hang_names_no_rank_if_all_are_equally_far():
    same, behind = Progress(5, False, "a.py:1"), Progress(4, False, "b.py:2")
    assert describe_hang([0, 1], {0: same, 1: same}, "xy").startswith("no rank was behind")
    assert describe_hang([0, 1], {0: same, 1: behind}, "xy").startswith("rank 1 on y was at b.py:2")
    assert describe_hang([1], {1: same}, "xy") == "rank 1 on y was at a.py:1, and the others were done"
