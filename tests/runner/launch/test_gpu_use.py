"""From NVML's readings to watts and joules. tests/gpu has the same with a thread that reads them."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchsuite.machine.sensors import ENERGY_PERIOD_S, Reading, Readings
from benchsuite.runner.launch import gpu_use


def measured(seconds, joules_at=None, watts=None, bits=0):
    times = [turn * ENERGY_PERIOD_S for turn in range(round(seconds / ENERGY_PERIOD_S))]
    energy = [(time, joules_at(time)) for time in times] if joules_at else []
    others = [Reading(time, watts, 1400, 1200, 60, bits) for time in times[::5]]
    return SimpleNamespace(measured_between_s=(0, seconds), measured_ms=[50]), Readings(others, energy, 400, None)


def from_sensors(processes, batch_size):
    return gpu_use.from_sensors(*zip(*processes, strict=True), batch_size)


@given(st.floats(0.02, 0.1), st.floats(0, 1), st.floats(0.5, 3))
def test_a_counter_that_moves_in_jumps_gives_the_true_power(period_s, phase, seconds):
    """NVML's own watts still remember the idle second before the loop."""
    use = from_sensors([measured(seconds, lambda time: 300 * period_s * int(time / period_s + phase), watts=90)], 5)
    assert use.power_w == pytest.approx(300, rel=0.07)
    assert (use.energy_per_step_j, use.energy_per_sample_j) == pytest.approx((use.power_w / 20, use.power_w / 100))


def test_a_gpu_with_no_counter_has_the_mean_of_its_watts():
    assert from_sensors([measured(1, watts=100), measured(1, watts=200)], 1).power_w == 150


@pytest.mark.parametrize(
    ("process", "cause"),
    [
        (measured(0.1, lambda time: 300 * time, watts=90), "ended too soon"),
        (measured(0.1, watts=90), "ended too soon"),
        (measured(1, lambda _: 7.0, watts=90), "ended too soon"),
        (measured(1), "reports none"),
    ],
)
def test_power_that_was_not_measured_is_null_with_its_cause(process, cause):
    use = from_sensors([process], 1)
    assert (use.power_w, use.energy_per_step_j, cause in use.no_power, use.temperature_c) == (None, None, True, 60)


def test_only_what_holds_a_busy_gpu_back_is_throttling():
    idle, capped, unknown = (measured(1, bits=bits) for bits in (0x1, 0x4, None))
    uses = [from_sensors(processes, 1) for processes in ([idle], [idle, capped], [unknown])]
    found = [(use.throttled_share, use.throttled_by) for use in uses]
    assert found == [(0, []), (0.5, ["its power cap"]), (None, None)]
