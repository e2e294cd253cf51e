import random
from collections import namedtuple
from itertools import chain, repeat
from statistics import median

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchsuite.results.profile import ProfileRecord
from benchsuite.results.spec import RunSpec
from benchsuite.runner import loop
from benchsuite.runner.launch import summary
from benchsuite.runner.messages import Labels, Timed

Samples = namedtuple("Samples", "warmup_ms measured_ms")


def run(times, **settings):
    step, spec = iter(times).__next__, RunSpec(model="m", **settings)
    return Samples(loop.warm_up(step, spec), loop.measure(step, spec))


def noisy(ms, spread, seed=0):
    generator = random.Random(seed)
    return (ms * generator.lognormvariate(0, spread) for _ in repeat(None))


def process(times):
    return Timed(
        labels=Labels(test="eval", device="cpu", batch_size=1, precision="fp32"),
        warmup_ms=[99.0],
        measured_ms=times,
        measured_between_s=(0, 1),
        metrics={"median_ms": median(times), "build_ms": 1.0},
        unit="images",
        units_per_sample=1,
        samples_per_step=8,
        cpu_s=1,
        cpu_baseline_bytes=None,
        compiler=None,
        warnings=[],
    )


def test_warm_up_lasts_until_the_times_settle():
    samples = run(10 + 50 * 0.9**step for step in range(10_000))
    assert median(samples.measured_ms) == pytest.approx(10, rel=0.005)
    assert sum(samples.warmup_ms) < 2500


def test_a_slow_first_step_does_not_use_up_the_warm_up():
    assert set(run(chain([60_000, 80, 40, 20], repeat(10))).measured_ms) == {10}


def test_steady_steps_stop_early_and_noisy_ones_spend_the_budget():
    assert sum(run(noisy(10, 0.005), budget_s=2.5).measured_ms) < 700
    assert 2500 <= sum(run(noisy(10, 0.3), budget_s=2.5).measured_ms) < 3000


def test_without_a_budget_a_process_is_short_but_sees_ten_steps_of_own_code():
    assert 400 <= sum(run(noisy(10, 0.3)).measured_ms) < 500
    assert len(run(repeat(200)).measured_ms) == 3
    assert len(run(repeat(200), location="/net.py").measured_ms) == 10
    assert len(run(repeat(1000), location="/net.py").measured_ms) == 3


def test_a_later_process_is_warm_once_it_is_as_fast_as_an_earlier_one():
    def steps(times, warm_ms):
        return len(loop.warm_up(chain(times, repeat(200)).__next__, RunSpec(model="m"), warm_ms))

    assert (steps([900], None), steps([900], 200), steps([900, 400, 300], 200), steps([900], 100)) == (4, 2, 4, 4)


def test_slow_steps_get_only_the_time_that_they_added():
    timing = summary.timing([process([40] * 19 + [140])], "mean", is_script=True)
    profile = ProfileRecord(device="cpu", steps=2, step_ms=20, step_sd_ms=None, layers=[], outside_ms=0)
    found = summary.with_step_of(timing, profile, has_slow_steps=True)
    assert (found.slow_steps_ms, found.step_ms, found.clean_step_ms) == (5, 25, 45)


def test_very_slow_and_very_fast_steps_are_bounded():
    assert list(map(len, run(repeat(60_000)))) == [2, 3]
    assert all(len(phase) < 1.2 * loop.MOST_STEPS for phase in run(repeat(0.001)))


@given(st.integers(0, 20), st.integers(1, 20))
def test_given_counts_are_exact(warmup, steps):
    assert run(range(100), warmup=warmup, steps=steps) == (list(range(warmup)), list(range(warmup, warmup + steps)))


@pytest.mark.parametrize("processes", [2, 3, 8])
def test_the_interval_contains_the_true_median_95_times_in_100(processes):
    medians = noisy(100, 0.1, seed=processes)
    runs = [[next(medians) for _ in range(processes)] for _ in range(4000)]
    intervals = [summary.interval(run, median(run)) for run in runs]
    assert sum(low <= 100 <= high for low, high in intervals) / 4000 == pytest.approx(0.95, abs=0.012)


@given(st.lists(st.floats(1e-3, 1e6), min_size=2, max_size=30))
def test_the_interval_contains_the_reported_median(medians):
    low, high = summary.interval(medians, median(medians))
    assert 0 <= low <= median(medians) <= high


def test_each_process_has_one_vote_however_many_steps_it_made():
    timing = summary.timing([process([10.0] * 100), process([20.0] * 3), process([40.0] * 3)], "median")
    assert (timing.median_ms, timing.samples_per_s, timing.first_step_ms) == (20, 400, 99)
    assert timing.device_median_ms is None
    assert summary.timing([process([1.0, 2.0])], "median").ci95_ms is None


def test_warnings_for_drift_and_disagreement_and_none_for_steady_times():
    falling, steady = process([20.0 - step for step in range(9)]), process([16.0] * 9)
    cases = [steady, steady], [falling, steady], [falling, falling], [steady, process([20.0] * 9)]
    found = [dict(summary.warnings(processes)) for processes in cases]
    assert list(map(list, found)) == [[], [], ["drift"], ["spread"]]
    assert "25% apart" in found[3]["spread"]
