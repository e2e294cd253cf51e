"""Runs a model for a long time, to show whether it slows down or its memory grows."""

from collections.abc import Callable, Iterator
from statistics import median
from time import monotonic

from benchsuite import lockstep
from benchsuite.results.modes import Stress, StressPeriod
from benchsuite.results.units import scaled
from benchsuite.results.warnings import RunWarning
from benchsuite.runner.worker import resident

PERIODS = 10
# Keeping every step's time would itself look like a leak.
MOST_KEPT = 1000
SLOWDOWN_LIMIT = 0.10
LEAST_GROWTH_BYTES, LEAST_GROWTH_SHARE = 16 * 2**20, 0.02


def run(timed_step: Callable[[], float], seconds: float, device_bytes: Callable[[], int | None]) -> Stress:
    started = monotonic()
    periods: list[StressPeriod] = []
    for number in range(1, PERIODS + 1):
        steps, stride, kept = 0, 1, []
        while lockstep.on_all(monotonic() < started + seconds * number / PERIODS) or not (steps or periods):
            step_ms = timed_step()
            if steps % stride == 0:
                kept.append(step_ms)
            if len(kept) > MOST_KEPT:
                stride, kept = 2 * stride, kept[::2]
            steps += 1
        if steps:
            memory = {"resident_bytes": resident.size_bytes(), "device_bytes": device_bytes()}
            periods.append(StressPeriod(steps=steps, median_ms=median(kept), **memory))
    return Stress(seconds=monotonic() - started, stretches=periods)


def warnings(stress: Stress) -> Iterator[RunWarning]:
    """Warn only if every period of the last third is above all of the first third, so that one spike is ignored."""
    third = len(stress.stretches) // 3
    if not third:
        return
    early, late = stress.stretches[:third], stress.stretches[-third:]
    slowdown = min(one.median_ms for one in late) / max(one.median_ms for one in early) - 1
    if slowdown > SLOWDOWN_LIMIT:
        yield RunWarning("stress", f"Under stress the steps slowed by at least {slowdown:.0%}.")
    for field, name in (("resident_bytes", "resident"), ("device_bytes", "device")):
        before = max(getattr(one, field) or 0 for one in early)
        growth = min(getattr(one, field) or 0 for one in late) - before
        if growth > max(LEAST_GROWTH_BYTES, LEAST_GROWTH_SHARE * before):
            yield RunWarning("stress", f"Under stress the {name} memory grew by at least {scaled(growth, 'B')}.")
