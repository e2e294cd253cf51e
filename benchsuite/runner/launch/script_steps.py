"""Fits a run into a script that has few steps, and judges whether its steps are uneven."""

from collections.abc import Sequence
from dataclasses import replace

from benchsuite.profiler.passes import steps_needed
from benchsuite.results.modes import SLOW_BY_MS, SLOW_FACTOR, added_by_slow_steps
from benchsuite.results.result import Timing
from benchsuite.results.spec import RunSpec
from benchsuite.results.warnings import RunWarning
from benchsuite.runner.messages import RunError, Timed

# A worker observes the script's first steps. One more is kept for a step that is not usual.
OBSERVED_STEPS = 4
MIN_SCRIPT_STEPS = 2
# The causes of slow steps are looked for if they add this share to the time of every process.
SLOW_SHARE = 0.02
# The profiler's own work can make a usual step this many times as long.
PROFILER_MARGIN = 1.2


def fitted(spec: RunSpec, available: int, early: int, max_profiled: int) -> RunSpec:
    """Fixed numbers of steps with which a process needs at most `available`. Raises RunError if there are none."""
    warmup = available // 10 if spec.warmup is None else spec.warmup
    # Apart from the `fixed` steps, each profiled step takes `passes` more.
    fixed, passes = OBSERVED_STEPS, 0
    if spec.profile != "none":
        optional = [*spec.passes, "operators"] if spec.profile == "operators" else spec.passes
        fixed += early + steps_needed(0, optional, retries=1)
        passes = steps_needed(1, optional) - steps_needed(0, optional) + 2  # The layers' samples, and the probes.
    passes += bool(spec.ranks)
    left = available - warmup - fixed
    steps = max(left // (1 + passes), left - passes * max_profiled)
    if steps < (spec.steps or MIN_SCRIPT_STEPS) or spec.stress_s:
        wanted = spec.steps or MIN_SCRIPT_STEPS
        needed = fixed + (spec.warmup or 1) + wanted + passes * max(min(wanted, max_profiled), MIN_SCRIPT_STEPS)
        need = "--stress needs more" if spec.stress_s else f"this run needs about {max(needed, available + 1):,}"
        fewer = " --no-profile needs fewer." * bool(passes)
        cause = f"{spec.model} ended after {available:,} step(s), and {need}. Give it more steps or epochs.{fewer}"
        raise RunError("failed", cause)
    return replace(spec, warmup=warmup, steps=spec.steps or steps)


def has_slow_steps(processes: Sequence[Timed]) -> bool:
    """In every process. A busy machine rarely slows them all."""
    return min(added_by_slow_steps(each.measured_ms) / sum(each.measured_ms) for each in processes) >= SLOW_SHARE


def slow_step_ms(timing: Timing) -> float:
    """From which time a profiled step counts as slow."""
    return PROFILER_MARGIN * max(SLOW_FACTOR * timing.median_ms, timing.median_ms + SLOW_BY_MS)


def uneven_warning(timing: Timing) -> RunWarning:
    text = f"The steps are uneven: their mean is {timing.step_ms / timing.median_ms:.2f} times their median."
    return RunWarning("uneven_steps", f"{text} The time of a step is their mean.")
