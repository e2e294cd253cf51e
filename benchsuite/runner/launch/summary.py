"""Combines the replies of a run's workers into the records of its result."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from itertools import accumulate, pairwise
from math import exp, log, sqrt
from statistics import fmean, median, stdev
from typing import Any

from benchsuite.results.memory import MIN_LEAK_BYTES, Growth
from benchsuite.results.metrics import METRICS
from benchsuite.results.modes import (
    BUS_FACTORS,
    CacheUse,
    Collective,
    Compilation,
    Distributed,
    Rank,
    ScriptSteps,
    Stress,
    added_by_slow_steps,
)
from benchsuite.results.profile import FUSED, Layer, ProfileRecord
from benchsuite.results.result import STATISTICS, LayerSamples, Memory, Result, Statistic, Timing, percentiles
from benchsuite.results.units import scaled
from benchsuite.results.warnings import RunWarning
from benchsuite.runner.loop import drift
from benchsuite.runner.messages import Built, CompilerCounts, DeviceIdentity, Labels, PartTimes, RankSteps, Timed

# Steps are uneven if their mean is this far from their median.
UNEVEN = 0.10
# Slow steps get a row in the profile if they add this share to the time of a step.
MIN_SLOW_SHARE = 0.05
# Warn if the step time changes by this share, in the same direction in every process.
DRIFT_LIMIT = 0.10
# Warn if the processes' medians differ by this share.
SPREAD_LIMIT = 0.15
# Warn if the steps slow down by this share under stress, or if the memory grows by both of these.
SLOWDOWN_LIMIT = 0.10
MIN_GROWTH_BYTES, MIN_GROWTH_SHARE = 16 * 2**20, 0.02


def interval(process_ms: Sequence[float], step_ms: float) -> tuple[float, float] | None:
    """Student's 95% interval on the logarithms of the processes' step times. It needs at least two processes."""
    if len(process_ms) < 2:
        return None
    from scipy.special import stdtrit

    logs = [log(value) for value in process_ms]
    margin = float(stdtrit(len(logs) - 1, 0.975)) * stdev(logs) / sqrt(len(logs))
    return min(exp(fmean(logs) - margin), step_ms), max(exp(fmean(logs) + margin), step_ms)


def _combined(processes: Sequence[Timed], record: str) -> dict[str, Any]:
    """Combine the workers' values for each metric of one record. A metric that no worker measured is None."""
    combined = {}
    for metric in METRICS.values():
        if metric.record == record and metric.combine:
            values = [value for one in processes if (value := one.metrics.get(metric.name)) is not None]
            combined[metric.name] = metric.combine(values) if values else None
    return combined


def are_uneven(processes: Sequence[Timed]) -> bool:
    """In every process. A busy machine rarely disturbs them all."""
    shares = [fmean(process.measured_ms) / median(process.measured_ms) - 1 for process in processes]
    return min(shares) > UNEVEN or max(shares) < -UNEVEN


def timing(processes: Sequence[Timed], statistic: Statistic, *, is_script: bool = False) -> Timing:
    metrics = _combined(processes, "timing")
    first_steps_ms = [(process.warmup_ms or process.measured_ms)[0] for process in processes]
    every_ms = [ms for process in processes for ms in process.measured_ms]
    samples = None
    if all(process.samples_per_step for process in processes):
        samples = sum((process.samples_per_step or 0) * len(process.measured_ms) for process in processes) / len(
            every_ms
        )
    step_ms = fmean(every_ms) if statistic == "mean" else metrics["median_ms"]
    samples_per_s = samples and 1000 * samples / step_ms
    units = samples * processes[0].units_per_sample if samples else processes[0].units_per_step
    return Timing(
        **metrics,
        ci95_ms=interval([STATISTICS[statistic](process.measured_ms) for process in processes], step_ms),
        samples_ms=[process.measured_ms for process in processes],
        samples_per_s=samples_per_s,
        # The first process compiles, and the others find its work in the cache.
        first_step_ms=first_steps_ms[0] if processes[0].compiler else median(first_steps_ms),
        warmup_steps=[len(process.warmup_ms) for process in processes],
        throughput=units and 1000 * units / step_ms,
        throughput_unit=processes[0].unit if units else None,
        **percentiles(every_ms),
        mean_ms=fmean(every_ms),
        statistic=statistic,
        samples_per_step=samples if is_script else None,
    )


def memory(processes: Sequence[Timed]) -> Memory:
    highest = max(processes, key=lambda process: process.metrics.get("cpu_peak_bytes") or 0)
    return Memory(**_combined(processes, "memory"), cpu_baseline_bytes=highest.cpu_baseline_bytes)


def distributed(processes: Sequence[Timed], built: Built) -> Distributed:
    """Each rank has its highest peak."""
    each = zip(*(process.ranks for process in processes), strict=True)
    ranks = [max(same, key=lambda rank: rank.peak_bytes or 0) for same in each]
    return Distributed(parallel=built.parallel, backend=built.backend, ranks=ranks)


def collectives(processes: Sequence[Sequence[RankSteps]]) -> Iterator[Collective]:
    """All ranks of a process report the same times."""
    for same in zip(*(ranks[0].collectives for ranks in processes), strict=True):
        (name, size_bytes, _), ms = same[0], median(ms for _, _, ms in same)
        rate = 1000 * size_bytes / ms
        bus_rate = rate * BUS_FACTORS[name](len(processes[0]))
        yield Collective(name=name, size_bytes=size_bytes, ms=ms, algorithm_bytes_per_s=rate, bus_bytes_per_s=bus_rate)


def with_machine(result: Result, **facts: Any) -> Result:
    assert result.machine is not None
    return replace(result, machine=replace(result.machine, **facts))


def with_labels(result: Result, labels: Labels) -> Result:
    return replace(result, spec=replace(result.spec, **vars(labels), auto_test=False))


def with_build(result: Result, built: Built) -> Result:
    result = with_machine(result, threads=built.threads, interop_threads=built.interop_threads, switches=built.switches)
    if built.gpu_libraries and result.machine:
        result = with_machine(result, torch_build={**(result.machine.torch_build or {}), **built.gpu_libraries})
    result = with_labels(result, built.labels)
    if built.script:
        result = replace(result, script=ScriptSteps(ends_at=built.script.step_ends, models=built.script.models))
    if built.identity:
        result = with_machine(result, **vars(built.identity))
    result = replace(result, weights=built.weights, weights_source=built.weights_source, export=built.export)
    return replace(result, data=built.data, data_source=built.data_source, workload_version=built.workload_version)


def compilation(processes: Sequence[Timed]) -> Compilation | None:
    first, *later = (process.compiler for process in processes)
    if first is None:
        return None
    reasons: Counter[str] = Counter()
    for reason, count in first.breaks.items():
        reasons[reason.strip().partition("\n")[0][:200]] += count
    cached_s = [counts.seconds for counts in later if counts and _cache_use(counts) == "cached"]
    return Compilation(
        seconds=first.seconds,
        cache=_cache_use(first),
        cached_s=median(cached_s) if cached_s else None,
        graphs=first.graphs,
        graph_breaks=reasons.total(),
        break_reasons=dict(reasons.most_common()),
    )


def _cache_use(counts: CompilerCounts) -> CacheUse | None:
    if counts.hits:
        return "partly cached" if counts.misses else "cached"
    return "cold" if counts.misses else None


def layer_samples(processes: Sequence[PartTimes], steps: int) -> LayerSamples | None:
    """Make one table of all processes' layer times. A layer that did not run in a process has the time 0 there."""
    if not processes or not all(processes):
        return None
    kinds = {path: kind for process in processes for path, (kind, _) in process.items()}
    kinds |= {path: kind for process in processes for path, (kind, _) in process.items() if kind.endswith(FUSED)}
    self_ms = [[process[path][1] if path in process else 0.0 for path in kinds] for process in processes]
    return LayerSamples(paths=list(kinds), kinds=list(kinds.values()), self_ms=self_ms, steps=steps)


def warnings(processes: Sequence[Timed]) -> Iterator[RunWarning]:
    drifts = [drift(process.measured_ms) or 0.0 for process in processes]
    if min(drifts) > DRIFT_LIMIT or max(drifts) < -DRIFT_LIMIT:
        text = f"The step time changed by {median(drifts):+.0%} while it was measured. Raise --warmup."
        yield RunWarning("drift", text)
    medians_ms = [median(process.measured_ms) for process in processes]
    if (spread := max(medians_ms) / min(medians_ms) - 1) > SPREAD_LIMIT:
        text = f"The medians of the processes are {spread:.0%} apart. Stop other work, or raise --processes."
        yield RunWarning("spread", text)
    for process in processes:
        yield from process.warnings


def _grown_bytes(stress: Stress, field: str) -> int | None:
    """Only if every period of the last third is above all of the first third, so that one spike is ignored."""
    if not (third := len(stress.stretches) // 3):
        return None
    sizes: list[int] = [getattr(one, field) or 0 for one in stress.stretches]
    growth = min(sizes[-third:]) - max(sizes[:third])
    return growth if growth > max(MIN_GROWTH_BYTES, MIN_GROWTH_SHARE * max(sizes[:third])) else None


def leak(stress: Stress, found: Growth | None) -> Growth | None:
    """`found` is what the worker saw grow. If that is little or nothing, the resident memory gives the bytes."""
    if found and found.bytes_per_step >= MIN_LEAK_BYTES:
        return found
    if not _grown_bytes(stress, "resident_bytes"):
        return None
    first, *later = stress.stretches
    grown_bytes = (later[-1].resident_bytes or 0) - (first.resident_bytes or 0)
    return Growth(
        bytes_per_step=round(grown_bytes / sum(one.steps for one in later)), where=found.where if found else None
    )


def stress_warnings(stress: Stress) -> Iterator[RunWarning]:
    if third := len(stress.stretches) // 3:
        times_ms = [one.median_ms for one in stress.stretches]
        if (slowdown := min(times_ms[-third:]) / max(times_ms[:third]) - 1) > SLOWDOWN_LIMIT:
            yield RunWarning("stress", f"Under stress the steps slowed by at least {slowdown:.0%}.")
    for field, name in (("resident_bytes", "resident"), ("device_bytes", "device")):
        if growth := _grown_bytes(stress, field):
            yield RunWarning("stress", f"Under stress the {name} memory grew by at least {scaled(growth, 'B')}.")


def with_step_of(timing: Timing, profile: ProfileRecord, *, has_slow_steps: bool) -> ProfileRecord:
    """A few steps give a poor mean. So the profile takes the run's, and what slow steps add is a part of its own."""
    step_ms, added_ms = timing.step_ms, timing.step_ms - profile.step_ms
    excess_ms = fmean(added_by_slow_steps(times) / len(times) for times in timing.samples_ms)
    if added_ms > 2 * excess_ms:  # The profiled steps were faster for another reason.
        added_ms = excess_ms
    if has_slow_steps and profile.outside_ms is not None and added_ms >= MIN_SLOW_SHARE * step_ms:
        outside_ms = profile.outside_ms + added_ms
        profile = replace(profile, step_ms=profile.step_ms + added_ms, outside_ms=outside_ms, slow_steps_ms=added_ms)
    return replace(profile, clean_step_ms=step_ms, slowdown=profile.step_ms / step_ms)


def shortened(profile: ProfileRecord) -> ProfileRecord:
    """Derived values keep five digits. The other twelve mean nothing, and would be much of a packed result."""
    derived = [field.name for field in fields(Layer) if field.name.endswith(("_sd_ms", "_per_s", "headroom_ms"))]

    def short(layer: Layer) -> Layer:
        values: dict[str, Any] = {name: float(f"{value:.5g}") for name in derived if (value := getattr(layer, name))}
        return replace(layer, **values)

    return replace(profile, layers=list(map(short, profile.layers)))


def _labels(each: Sequence[Labels]) -> Labels:
    """The global batch is known only if all ranks have the same."""
    is_equal = len({one.batch_size for one in each}) == 1
    return each[0] if is_equal else replace(each[0], batch_size=None)


def steps_ms(each: Sequence[Sequence[float]]) -> list[float]:
    """A step of the job ends when its last rank ends it. The ranks start together."""
    if len(each) == 1:
        return list(each[0])
    ends_ms = map(max, zip(*map(accumulate, each), strict=True))
    return [later - earlier for earlier, later in pairwise([0.0, *ends_ms])]


def built(each: Sequence[Built]) -> Built:
    first = replace(each[0], labels=_labels([one.labels for one in each]))
    warnings = list(dict.fromkeys(warning for one in each for warning in one.warnings))
    return replace(first, build_ms=max(one.build_ms for one in each), warnings=warnings)


def timed(each: Sequence[Timed], hosts: Sequence[str], devices: Sequence[DeviceIdentity]) -> Timed:
    """Each metric other than the step has the highest value of any rank."""
    measured_ms = steps_ms([one.measured_ms for one in each])
    metrics = {
        name: max((value for one in each if (value := one.metrics.get(name)) is not None), default=None)
        for name in each[0].metrics
    }
    ranks = []
    for rank, (one, host, device) in enumerate(zip(each, hosts, devices, strict=True)):
        peak = one.metrics.get("device_peak_bytes" if device.device_name else "cpu_peak_bytes")
        identity = {"device_name": device.device_name, "device_uuid": device.device_uuid}
        ranks.append(Rank(rank=rank, hostname=host, peak_bytes=None if peak is None else int(peak), **identity))  # type: ignore[arg-type]
    return replace(
        each[0],
        warmup_ms=steps_ms([one.warmup_ms for one in each]),
        measured_ms=measured_ms,
        metrics=metrics | {"median_ms": median(measured_ms)},
        labels=_labels([one.labels for one in each]),
        samples_per_step=sum(one.samples_per_step or 0 for one in each)
        if all(one.samples_per_step for one in each)
        else None,
        cpu_s=sum(one.cpu_s for one, host in zip(each, hosts, strict=True) if host == hosts[0]),
        warnings=list(dict.fromkeys(warning for one in each for warning in one.warnings)),
        ranks=ranks,
    )
