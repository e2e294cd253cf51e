"""The change of the step time between runs that were made at different times."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import hypot, log
from statistics import median
from typing import Literal, NamedTuple

import numpy as np

from benchsuite.analysis.compare.probe_fit import fitted
from benchsuite.analysis.environment import Facts, environment
from benchsuite.analysis.estimate import ALPHA, Estimate, Finding, against_earlier, is_large, of_levels
from benchsuite.results.result import Probes, Result, Timing

# The assumed drift between runs, as a share of the variance between the processes of one run.
DRIFT = 0.5
# The least uncertainty of a ratio, even if all processes agree: clock speeds, temperature and other jobs change.
LEAST_SD = 0.005
# Each process's steps are split into this many windows, if each window then has enough steps for a median.
WINDOWS, LEAST_WINDOW_STEPS = 4, 5
# With this many earlier runs, their scatter replaces that of the processes.
LEAST_EARLIER = 5
# How well a probe is assumed to follow the step: in addition to what earlier runs show, and without them.
PROBE_SD, LONE_PROBE_SD = 0.01, 0.03
# A significant change of a probe is reported from this size.
NOTABLE_PROBE = 0.05
# Probes run on torch, so these facts change their times too.
_OF_PROBES = ("torch", "torch commit", "threads", "python")


class Earlier(NamedTuple):
    """One of the runs that show how much a benchmark varies."""

    median_ms: float
    probes: Probes | None
    facts: Facts


@dataclass(frozen=True)
class Step:
    method: Literal["runs", "history", "probes"]
    old_ms: float
    ratio: float
    estimate: Estimate | None
    finding: Finding
    notes: tuple[str, ...] = ()


def _window_variance(timing: Timing) -> float:
    """The variance of the log median between windows of steps. Three process medians alone can agree by chance."""
    windows = [
        np.array_split(steps, WINDOWS) for steps in timing.samples_ms if len(steps) >= WINDOWS * LEAST_WINDOW_STEPS
    ]
    medians = [log(median(window.tolist())) for process in windows for window in process]
    return float(np.var(medians, ddof=1)) if medians else 0.0


def of_runs(old: Timing, new: Timing, scatter: float) -> Estimate | None:
    # System time is mostly page faults. It varies between runs, but is similar in all processes of one run.
    system_change = 0.0
    if old.system_ms is not None and new.system_ms is not None:
        system_change = abs(new.system_ms / new.median_ms - old.system_ms / old.median_ms)
    old_ms, new_ms = (np.array([median(steps) for steps in timing.samples_ms]) for timing in (old, new))
    return of_levels(
        old_ms,
        new_ms,
        drift=DRIFT,
        known_sd=hypot(system_change, max(scatter, LEAST_SD)),
        least_variance=(_window_variance(old) + _window_variance(new)) / 2,
    )


def _probe_estimate(earlier: Sequence[Probes], new: Probes, name: str, *, of_step: bool) -> Estimate | None:
    """The change of a probe's time, or with `of_step` of the step's time divided by it."""

    def values(probes: Probes) -> list[float]:
        times = zip(probes.step_ms, probes.probe_ms[name], strict=True)
        return [step_ms / probe_ms if of_step else probe_ms for step_ms, probe_ms in times]

    if len(earlier) >= LEAST_EARLIER:
        return against_earlier([median(values(probes)) for probes in earlier], median(values(new)), PROBE_SD)
    return of_levels(np.array(values(earlier[0])), np.array(values(new)), drift=DRIFT, known_sd=LONE_PROBE_SD)


def _with_same_probes(earlier: Sequence[Earlier], new: Probes) -> list[Probes]:
    return [run.probes for run in earlier if run.probes and run.probes.probe_ms.keys() == new.probe_ms.keys()]


def _probe_estimates(earlier: Sequence[Earlier], new: Probes, *, of_step: bool) -> dict[str, Estimate]:
    probes = _with_same_probes(earlier, new)
    found = {name: _probe_estimate(probes, new, name, of_step=of_step) for name in new.probe_ms} if probes else {}
    return {name: estimate for name, estimate in found.items() if estimate}


def step_change(
    old: Result, new: Result, earlier: Sequence[Earlier], scatter: float, threshold: float, alpha: float
) -> Step:
    """`scatter` is that of the sweep's ratios. If there are probes, they get half of `alpha`."""
    assert old.timing and new.timing
    new_ms, facts = new.timing.median_ms, environment(new)
    earlier = earlier or [Earlier(old.timing.median_ms, old.probes, environment(old))]
    alike = [run for run in earlier if all(run.facts.get(name) == facts.get(name) for name in _OF_PROBES)]
    corrected = _probe_estimates(alike, new.probes, of_step=True) if new.probes else {}
    alpha /= 2 if corrected else 1
    if len(earlier) >= LEAST_EARLIER:
        usual = against_earlier([run.median_ms for run in earlier], new_ms, LEAST_SD)
        step = Step("history", new_ms / usual.ratio, usual.ratio, usual, usual.finding(threshold, alpha))
    else:
        estimate = of_runs(old.timing, new.timing, scatter)
        finding = estimate.finding(threshold, alpha) if estimate else "inconclusive"
        step = Step("runs", old.timing.median_ms, new_ms / old.timing.median_ms, estimate, finding)
    if not new.probes:
        return step
    probes = _probe_estimates(earlier, new.probes, of_step=False)
    changed = [
        f"{name} {probe.ratio - 1:+.0%}"
        for name, probe in probes.items()
        if probe.is_beyond(0, ALPHA / len(probes)) and is_large(probe.ratio, NOTABLE_PROBE)
    ]
    if changed:
        step = replace(step, notes=(f"The machine or torch changed speed, as the probes show: {', '.join(changed)}.",))
    if step.finding != "inconclusive" or not corrected:
        return step
    if len(known := _with_same_probes(alike, new.probes)) >= LEAST_EARLIER:
        best = fitted(known, new.probes, PROBE_SD)
    else:
        best = min(corrected.values(), key=lambda estimate: estimate.sd)
    # The data choose how much each probe counts, so `alpha` is divided among them.
    finding = best.finding(threshold, alpha / len(corrected))
    # A step is not slower only because a probe got faster.
    if finding != ("slower" if step.ratio > 1 else "faster") or not is_large(step.ratio, threshold):
        return step
    note = f"The ratio is corrected for the machine's speed, by the probes. As measured, it is {step.ratio:.3f}."
    return Step("probes", step.old_ms, best.ratio, best, finding, (note, *step.notes))
