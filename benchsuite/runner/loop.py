"""The timing loops. They decide when warm-up is over and when there are enough steps. They do not import torch."""

from collections.abc import Callable, Sequence
from math import floor, sqrt
from statistics import median
from time import monotonic

from benchsuite import lockstep
from benchsuite.results.modes import StressPeriod
from benchsuite.results.spec import RunSpec

# Warm-up ends when the last third of its steps is less than this much faster than the third before it.
SETTLED_WITHIN = 0.02
# It also ends when they are at most this much slower than the steps of an earlier process.
NEAR_WARM = 0.05
LEAST_WARMUP_STEPS = 2
LEAST_WARMUP_MS = 300.0
# With --budget, measuring ends when the 95% interval of this process's median is within this share of it.
INTERVAL_WITHIN = 0.01
LEAST_STEPS = 3
LEAST_STEPS_FOR_INTERVAL = 10
# On an accelerator, the energy counter needs several updates.
LEAST_CPU_MS, LEAST_ACCELERATOR_MS = 400.0, 500.0
MOST_STEPS = 2000
STEPS_FOR_P99 = 100
# Under stress, keeping every step's time would itself look like a leak.
MAX_KEPT_TIMES = 1000


def measure(timed_step: Callable[[], float], spec: RunSpec) -> list[float]:
    """`timed_step` does one step and returns its milliseconds."""
    return _repeat(timed_step, spec.steps, lambda times: _is_enough(times, spec) and _has_p99(times, spec))


def steps_for_ranks(warmup_ms: Sequence[float], spec: RunSpec, least: int = LEAST_STEPS) -> int | None:
    """Ranks agree on the number before they measure, so that nothing but the model makes them wait for each other."""
    if not spec.ranks:
        return spec.steps
    step_us = lockstep.mean(round(1000 * median(warmup_ms[len(warmup_ms) // 2 :] or [0])))
    return spec.steps or min(max(round(1e6 * spec.longest_s / step_us) if step_us else 0, least), MOST_STEPS)


def _has_p99(times: list[float], spec: RunSpec) -> bool:
    """With --max-latency, a run that could be within it needs enough steps for its p99."""
    limit_ms = spec.max_latency_ms
    return limit_ms is None or len(times) * spec.least_processes >= STEPS_FOR_P99 or median(times) > limit_ms


def warm_up(timed_step: Callable[[], float], spec: RunSpec, warm_ms: float | None = None) -> list[float]:
    """`warm_ms` is the step of a process that was warm."""
    budget_ms = 1000 * spec.longest_s
    return _repeat(timed_step, spec.warmup, lambda times: lockstep.on_all(_is_warm(times, budget_ms, warm_ms)))


def _repeat(timed_step: Callable[[], float], count: int | None, done: Callable[[list[float]], bool]) -> list[float]:
    if count is not None:
        return [timed_step() for _ in range(count)]
    times: list[float] = []
    while not done(times):
        # The check takes time and evicts caches, so it runs only after every 10% more steps.
        for _ in range(1 + len(times) // 10):
            times.append(timed_step())
    return times


def _is_warm(times: list[float], budget_ms: float, warm_ms: float | None) -> bool:
    if len(times) < LEAST_WARMUP_STEPS:
        return False
    later = times[1:]  # The first step, which may compile for minutes, does not use up the budget.
    if sum(later) >= budget_ms:
        return True
    third = len(later) // 3
    if warm_ms and sum(times) >= LEAST_WARMUP_MS and median(later[-max(third, 1) :]) <= (1 + NEAR_WARM) * warm_ms:
        return True
    if third == 0 or (sum(later) < LEAST_WARMUP_MS and len(times) < MOST_STEPS):
        return False
    return median(later[-third:]) >= (1 - SETTLED_WITHIN) * median(later[-2 * third : -third])


def _is_enough(times: list[float], spec: RunSpec) -> bool:
    if len(times) < LEAST_STEPS:
        return False
    if sum(times) >= 1000 * spec.longest_s or len(times) >= MOST_STEPS:
        return True
    # The steps of the zoo's models are all alike. The user's own code may have a slow one now and then.
    is_few = len(times) < LEAST_STEPS_FOR_INTERVAL and bool(spec.budget_s or spec.location)
    if is_few or sum(times) < (LEAST_CPU_MS if spec.device == "cpu" else LEAST_ACCELERATOR_MS):
        return False
    if not spec.budget_s:  # Processes differ by more than steps do, so a longer one would add little.
        return True
    # These order statistics give a 95% interval of the median, for any distribution.
    ordered = sorted(times)
    rank = max(floor(len(times) / 2 - 0.98 * sqrt(len(times))), 1) - 1
    return ordered[-1 - rank] - ordered[rank] <= 2 * INTERVAL_WITHIN * median(ordered)


def stress(
    timed_step: Callable[[], float], seconds: float, memory: Callable[[], dict[str, int | None]]
) -> StressPeriod:
    """One period of a stress test, which shows whether the steps slow down or the memory grows."""
    ends_s, steps, stride, kept = monotonic() + seconds, 0, 1, []
    while not steps or lockstep.on_all(monotonic() < ends_s):
        step_ms = timed_step()
        if steps % stride == 0:
            kept.append(step_ms)
        if len(kept) > MAX_KEPT_TIMES:
            stride, kept = 2 * stride, kept[::2]
        steps += 1
    return StressPeriod(steps=steps, median_ms=median(kept), **memory())


def drift(times: Sequence[float]) -> float | None:
    """How much slower the last third of the steps was than the first, as a share. None if there are too few."""
    third = len(times) // 3
    return median(times[-third:]) / median(times[:third]) - 1 if third >= 2 else None
