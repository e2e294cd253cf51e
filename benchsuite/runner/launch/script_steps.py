"""Fits a run into a script that has few steps, and judges whether its steps are uneven."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean, median

from benchsuite.profiler.passes import steps_needed
from benchsuite.results.modes import slow_steps
from benchsuite.results.result import Timing
from benchsuite.results.spec import RunSpec
from benchsuite.results.warnings import RunWarning
from benchsuite.runner.messages import RunError, Timed

# A worker observes the script's first steps. One more is kept for a step that is not usual.
OBSERVED_STEPS = 4
MIN_SCRIPT_STEPS = 2
# The causes of slow steps are looked for if they add this share to the time of every process.
SLOW_SHARE = 0.02
# Warn if the mean is this far from the median.
UNEVEN = 0.10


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

    def added_share(times_ms: list[float]) -> float:
        usual_ms = median(times_ms)
        return sum(times_ms[at] - usual_ms for at in slow_steps(times_ms)) / sum(times_ms)

    return min(added_share(process.measured_ms) for process in processes) >= SLOW_SHARE


def warnings(timing: Timing) -> Iterator[RunWarning]:
    shares = [fmean(times_ms) / median(times_ms) - 1 for times_ms in timing.samples_ms]
    if timing.mean_ms and (min(shares) > UNEVEN or max(shares) < -UNEVEN):
        text = f"The steps are uneven: their mean is {timing.mean_ms / timing.median_ms:.2f} times their median."
        yield RunWarning("uneven_steps", f"{text} The mean decides how long the script takes.")
