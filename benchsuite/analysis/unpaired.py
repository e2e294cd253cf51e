"""The evidence of runs that were made at different times: two runs, a history of runs, and the probes."""

from collections.abc import Sequence
from dataclasses import replace
from math import hypot, log, log1p, sqrt
from statistics import median
from typing import NamedTuple

import numpy as np

from benchsuite.analysis.blame import Contrast
from benchsuite.analysis.environment import Facts, environment
from benchsuite.analysis.estimate import (
    ALPHA,
    CHANGES,
    MIN_SD,
    Array,
    Estimate,
    Finding,
    against_earlier,
    direction_of,
    is_large,
    of_levels,
)
from benchsuite.analysis.evidence import FUSED, OTHER_NAMES, WORTH_NAMING, Evidence, explained, with_layers
from benchsuite.analysis.layers import LayerTimes, has_hidden_layers
from benchsuite.results.modes import slow_steps
from benchsuite.results.result import STATISTICS, LayerSamples, Probes, Result, Timing

# The assumed drift between runs, as a share of the variance between the processes of one run.
DRIFT = 0.5
# Each process's steps are split into this many windows, if each window then has enough steps for a median.
WINDOWS, MIN_WINDOW_STEPS = 4, 5
# With this many earlier runs, their scatter replaces that of the processes.
MIN_EARLIER_RUNS = 5
# How well a probe is assumed to follow the step: in addition to what earlier runs show, and without them.
PROBE_SD, LONE_PROBE_SD = 0.01, 0.03
# A significant change of a probe is reported from this size.
NOTABLE_PROBE = 0.05
# Two processes that run the same code can differ by this share.
BETWEEN_PROCESSES = 0.15
# A shared machine can be this much slower for a while, even if no probe and no check shows it.
MAX_MACHINE_DRIFT = 0.30
# Probes run on torch, so these facts change their times too.
_OF_PROBES = ("torch", "torch commit", "threads", "python")

NO_OPERATORS = (
    "This compiled code has no layers. To compare operators and kernels instead, run the eager side with --profile."
)
UNTESTED = f"Each side is one process, so only changes of over {BETWEEN_PROCESSES:.0%} are reported."
BY_OPERATORS = "The sides have no layers in common, so operators and kernels are compared instead."


class StepTimes(NamedTuple):
    """The time of a run's step, and that in each process. The index does not have the last two fields."""

    step_ms: float
    process_ms: Sequence[float]
    # The variance of the log step time between windows of steps. Three processes alone can agree by chance.
    window_variance: float = 0.0
    system_share: float | None = None

    @classmethod
    def of(cls, timing: Timing) -> "StepTimes":
        long_enough = [steps for steps in timing.samples_ms if len(steps) >= WINDOWS * MIN_WINDOW_STEPS]
        windows = (window.tolist() for steps in long_enough for window in np.array_split(steps, WINDOWS))
        logs = [log(STATISTICS[timing.statistic](window)) for window in windows]
        return cls(
            timing.step_ms,
            timing.process_ms,
            float(np.var(logs, ddof=1)) if logs else 0.0,
            None if timing.system_ms is None else timing.system_ms / timing.step_ms,
        )


class EarlierRun(NamedTuple):
    """One of the runs that show how much a benchmark varies."""

    step_ms: float
    probes: Probes | None
    facts: Facts


class History(NamedTuple):
    """What a benchmark's earlier runs add to a comparison."""

    # The runs at the baseline's level.
    usual: Sequence[EarlierRun] = ()
    # The ratio of a slowdown that is still open.
    open_ratio: float | None = None
    # Whether the last run took longer than `usual`, whatever its pairs showed.
    was_slow: bool = False
    # Whether the times of `usual` are means.
    uses_mean: bool = False


def is_still_slow(ratio: float, open_ratio: float | None, threshold: float) -> bool:
    """Whether a ratio reaches the threshold, and is nearer to an open slowdown than to the baseline."""
    return open_ratio is not None and ratio >= sqrt(open_ratio) and is_large(ratio, threshold)


def of_runs(old: StepTimes, new: StepTimes, scatter: float) -> Estimate | None:
    """Estimate the ratio of two runs from their processes. `scatter` is that of the sweep's ratios."""
    # System time is mostly page faults. It varies between runs, but is similar in all processes of one run.
    system_change = 0.0
    if old.system_share is not None and new.system_share is not None:
        system_change = abs(new.system_share - old.system_share)
    return of_levels(
        np.array(old.process_ms),
        np.array(new.process_ms),
        drift=DRIFT,
        known_sd=hypot(system_change, max(scatter, MIN_SD)),
        min_variance=(old.window_variance + new.window_variance) / 2,
    )


def from_step_times(
    old: StepTimes, new: StepTimes, usual_ms: Sequence[float], threshold: float, alpha: float, scatter: float = 0.0
) -> Evidence:
    """Test the new run against the benchmark's usual times if there are enough, and otherwise against the old run."""
    has_history = len(usual_ms) >= MIN_EARLIER_RUNS
    estimate: Estimate | None
    if has_history:
        estimate = against_earlier(usual_ms, new.step_ms, MIN_SD)
        old_ms, ratio = new.step_ms / estimate.ratio, estimate.ratio
    else:
        estimate = of_runs(old, new, scatter)
        old_ms, ratio = old.step_ms, new.step_ms / old.step_ms
    return Evidence(
        method="history" if has_history else "runs",
        old_ms=old_ms,
        new_ms=new.step_ms,
        ratio=ratio,
        estimate=estimate,
        finding=estimate.finding(threshold, alpha) if estimate else "inconclusive",
    )


def from_steps_and_probes(
    old: Result, new: Result, earlier: Sequence[EarlierRun], threshold: float, alpha: float, scatter: float
) -> Evidence:
    """Test the step time. If that is inconclusive, correct it for the machine's speed and test it again."""
    assert old.timing and new.timing
    facts, probes = environment(new), new.probes
    earlier = earlier or [EarlierRun(old.timing.step_ms, old.probes, environment(old))]
    same_torch = [run for run in earlier if all(run.facts.get(name) == facts.get(name) for name in _OF_PROBES)]
    probes = probes and _shared(probes, earlier)
    # The probes were timed beside the usual step.
    corrected = _by_probe(same_torch, probes, of_step=True) if probes and new.timing.statistic == "median" else {}
    if corrected:
        alpha /= 2  # The second test gets the other half.
    usual_ms = [run.step_ms for run in earlier]
    step = from_step_times(StepTimes.of(old.timing), StepTimes.of(new.timing), usual_ms, threshold, alpha, scatter)
    if not probes:
        return step
    if step.method == "runs" and step.estimate and (moved := _moved_with(step.ratio, same_torch, probes)):
        return _allowing_for(moved, step, threshold, alpha)
    if changed := _changed_probes(earlier, probes):
        step = step.with_note(f"The machine or torch changed speed, as the probes show: {', '.join(changed)}.")
    if step.finding != "inconclusive" or not corrected:
        return step
    if len(known := _probes_of(same_torch)) >= MIN_EARLIER_RUNS:
        best = fitted(known, probes, PROBE_SD)
    else:
        best = min(corrected.values(), key=lambda estimate: estimate.sd)
    # The data choose how much each probe counts, so `alpha` is divided among them.
    finding = best.finding(threshold, alpha / len(corrected))
    # A step is not slower only because a probe got faster.
    if finding != direction_of(step.ratio) or not is_large(step.ratio, threshold):
        return step
    note = f"The ratio is corrected for the machine's speed, by the probes. As measured, it is {step.ratio:.3f}."
    return replace(step, method="probes", ratio=best.ratio, estimate=best, finding=finding, notes=(note, *step.notes))


def may_be_the_machine(old: Result, new: Result, earlier: Sequence[EarlierRun], step: Evidence) -> bool:
    """Whether a slower machine could explain most of a slowdown."""
    if step.blame.ratio and step.blame.ratio > sqrt(step.ratio):  # Some layers are slower than the others.
        return False
    if old.profile and new.profile and old.profile.layers[0].forward_flops != new.profile.layers[0].forward_flops:
        return False
    if {"load", "throttling", "shared_node"} & {*new.warning_codes}:
        return True
    earlier = earlier or [EarlierRun(step.old_ms, old.probes, {})]
    probes = new.probes and _shared(new.probes, earlier)
    if probes and (rest := _beyond_known_speeds(earlier, probes)):
        return not (rest.is_beyond(0, ALPHA / 10) and rest.ratio > sqrt(step.ratio))
    if step.ratio < 1 + MAX_MACHINE_DRIFT:
        return True
    changes = _by_probe(earlier, probes, of_step=False) if probes else {}
    return any(probe.ratio > step.ratio**0.25 for probe in changes.values())


def _beyond_known_speeds(earlier: Sequence[EarlierRun], new: Probes) -> Estimate | None:
    """The change that the machine's speed does not explain. None if the earlier runs do not show so slow a machine."""
    known = _probes_of(earlier)
    if len(known) < MIN_EARLIER_RUNS or any(
        median(times) > (1 + NOTABLE_PROBE) * max(max(probes.probe_ms[name]) for probes in known)
        for name, times in new.probe_ms.items()
    ):
        return None
    return fitted(known, new, PROBE_SD)


def _probes_of(earlier: Sequence[EarlierRun]) -> list[Probes]:
    return [run.probes for run in earlier if run.probes]


def _shared(new: Probes, earlier: Sequence[EarlierRun]) -> Probes:
    """Only the probes that the earlier runs have too."""
    known = _probes_of(earlier)
    names = (name for name in new.probe_ms if all(name in probes.probe_ms for probes in known))
    return replace(new, probe_ms={name: new.probe_ms[name] for name in names})


def _moved_with(ratio: float, earlier: Sequence[EarlierRun], new: Probes) -> dict[str, float]:
    """The ratio of each probe that changed notably, in the same direction as the step."""
    return {
        name: probe.ratio
        for name, probe in _by_probe(earlier, new, of_step=False).items()
        if is_large(probe.ratio, NOTABLE_PROBE) and direction_of(probe.ratio) == direction_of(ratio)
    }


def _allowing_for(probes: dict[str, float], step: Evidence, threshold: float, alpha: float) -> Evidence:
    """Two runs do not show how much the step follows a probe. It may follow any of them fully, up to a limit."""
    assert step.estimate
    allowance = min(max(abs(log(ratio)) for ratio in probes.values()), log1p(MAX_MACHINE_DRIFT))
    estimate = replace(step.estimate, allowance=allowance)
    found = replace(step, estimate=estimate, finding=estimate.finding(threshold, alpha))
    changes = ", ".join(f"{name} {ratio - 1:+.0%}" for name, ratio in probes.items())
    return found.with_note(f"The machine changed speed, as the probes show: {changes}. The interval allows for that.")


def _by_probe(earlier: Sequence[EarlierRun], new: Probes, *, of_step: bool) -> dict[str, Estimate]:
    """Estimate the change of each probe's time, or with `of_step` the change of the step's time divided by it."""

    def values(probes: Probes, name: str) -> Array:
        probe_ms = np.array(probes.probe_ms[name])
        return probes.step_ms / probe_ms if of_step else probe_ms

    known, estimates = _probes_of(earlier), {}
    for name in new.probe_ms:
        before, now = [values(probes, name) for probes in known], values(new, name)
        if len(before) >= MIN_EARLIER_RUNS:
            estimates[name] = against_earlier([median(each) for each in before], median(now), PROBE_SD)
        elif before and (estimate := of_levels(before[0], now, drift=DRIFT, known_sd=LONE_PROBE_SD)):
            estimates[name] = estimate
    return estimates


def _changed_probes(earlier: Sequence[EarlierRun], new: Probes) -> list[str]:
    probes = _by_probe(earlier, new, of_step=False)
    return [
        f"{name} {probe.ratio - 1:+.0%}"
        for name, probe in probes.items()
        if probe.is_beyond(0, ALPHA / len(probes)) and is_large(probe.ratio, NOTABLE_PROBE)
    ]


def fitted(earlier: Sequence[Probes], new: Probes, known_sd: float) -> Estimate:
    """Estimate how much longer the new step took than its probes predict, from a fit to the earlier runs.

    The error is how well each earlier run is predicted without it. The fit's own residuals would be too small.
    """
    now, *runs = (_logs(probes, sorted(new.probe_ms)) for probes in (new, *earlier))
    misses = [_excess(run, [*runs[:at], *runs[at + 1 :]]) for at, run in enumerate(runs)]
    return Estimate(_excess(now, runs), sqrt(np.mean(np.square(misses))), len(runs) - 1, known_sd)


def _logs(probes: Probes, names: list[str]) -> Array:
    """A row for each process: the step, and then each probe."""
    return np.log([probes.step_ms, *(probes.probe_ms[name] for name in names)]).T


def _excess(run: Array, others: Sequence[Array]) -> float:
    """How much longer the run's step took than a fit to the other runs predicts, as a logarithm."""
    from scipy.optimize import nnls  # This import is slow, and most comparisons do not need it.

    rows = np.concatenate(others)
    rows -= rows.mean(axis=0)
    # A slower probe cannot predict a faster step, so no weight is negative.
    weights = np.array([1, *-nnls(rows[:, 1:], rows[:, 0])[0]])
    return float(np.median(run @ weights) - np.mean([np.median(other @ weights) for other in others]))


def with_layers_of(old: Result, new: Result, step: Evidence, threshold: float, alpha: float) -> Evidence:
    """Add the best layer times that both runs have. The note on the layers comes before the notes on the step."""
    assert old.timing is not None
    old_ms, loaded = old.timing.step_ms, "load" in (*old.warning_codes, *new.warning_codes)
    found = replace(step, notes=())

    def with_samples(before: LayerSamples, after: LayerSamples) -> Evidence:
        layers = Contrast.of(LayerTimes.of_samples(before), LayerTimes.of_samples(after), old_ms)
        return with_layers(found, layers, threshold, alpha, loaded=loaded)

    if (has_hidden_layers(old) or has_hidden_layers(new)) and old.operator_samples and new.operator_samples:
        found = with_samples(old.operator_samples, new.operator_samples)
        if found.blame.ratio:
            found = replace(found, notes=(" ".join([FUSED, *found.notes]),))
    elif has_hidden_layers(old) != has_hidden_layers(new):
        found = found.with_note(NO_OPERATORS)
    elif old.layer_samples and new.layer_samples:
        found = with_samples(old.layer_samples, new.layer_samples)
    elif step.finding in CHANGES:
        # A profile comes from one process and its heap. That is enough to explain a change, but not to detect one.
        before, after = (result.profile and LayerTimes.of_profile(result.profile) for result in (old, new))
        if before and after:
            found = explained(found, Contrast.of(before, after, old_ms), threshold)
    return replace(found, notes=(*found.notes, *step.notes))


def _have_slow_steps(*timings: Timing) -> bool:
    """Slow steps that repeat are outside the quartiles, and are still no noise."""
    return any(len(slow_steps(timing.samples_ms[0])) > 2 for timing in timings)


def from_single_processes(old: Result, new: Result, threshold: float) -> Evidence:
    """Compare two imported traces, or two saved profiles. Each comes from one process, so there is no interval."""
    assert old.timing and new.timing
    old_ms, new_ms = old.timing.step_ms, new.timing.step_ms
    old_low, old_high = np.percentile(old.timing.samples_ms[0], [25, 75])
    new_low, new_high = np.percentile(new.timing.samples_ms[0], [25, 75])
    ratio = new_ms / old_ms
    finding: Finding = "inconclusive"
    if is_large(ratio, max(threshold, BETWEEN_PROCESSES)) and (
        new_low > old_high or new_high < old_low or _have_slow_steps(old.timing, new.timing)
    ):
        finding = direction_of(ratio)
    found = Evidence(method="runs", old_ms=old_ms, new_ms=new_ms, ratio=ratio, estimate=None, finding=finding)
    for times_of, note in ((LayerTimes.of_profile, UNTESTED), (LayerTimes.of_operators, f"{UNTESTED} {BY_OPERATORS}")):
        before, after = (result.profile and times_of(result.profile) for result in (old, new))
        if before and after and (layers := Contrast.of(before, after, old_ms)).overlap:
            return replace(found, blame=layers.largest(1 + BETWEEN_PROCESSES, WORTH_NAMING * threshold), notes=(note,))
    return found.with_note(f"{UNTESTED} {OTHER_NAMES}")
