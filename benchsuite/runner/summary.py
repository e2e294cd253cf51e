"""From the processes' raw samples to a run's figures."""

from collections import Counter
from collections.abc import Sequence
from math import exp, log, sqrt
from operator import sub
from statistics import fmean, median, stdev

from benchsuite.results.modes import CacheUse, Compilation
from benchsuite.results.result import LayerSamples, Memory, Timing
from benchsuite.runner.channel import Message
from benchsuite.runner.loop import drift

# Times that moved by this share, the same way in every process, never settled.
DRIFT_LIMIT = 0.10
# Processes whose medians lie this far apart were disturbed.
SPREAD_LIMIT = 0.15


def interval(medians_ms: Sequence[float]) -> tuple[float, float] | None:
    """Student's 95% interval on the logarithms of the processes' medians. One process says nothing of the next."""
    if len(medians_ms) < 2:
        return None
    from scipy.special import stdtrit

    logs = [log(value) for value in medians_ms]
    margin = float(stdtrit(len(logs) - 1, 0.975)) * stdev(logs) / sqrt(len(logs))
    middle = median(medians_ms)
    return min(exp(fmean(logs) - margin), middle), max(exp(fmean(logs) + margin), middle)


def timing(processes: Sequence[Message], batch_size: int) -> Timing:
    medians_ms = [median(process["measured_ms"]) for process in processes]
    device_medians_ms = [median(process["device_ms"]) for process in processes if process["device_ms"]]
    first_steps_ms = [(process["warmup_ms"] or process["measured_ms"])[0] for process in processes]
    samples_per_s = 1000 * batch_size / median(medians_ms)
    return Timing(
        median_ms=median(medians_ms),
        ci95_ms=interval(medians_ms),
        samples_ms=[process["measured_ms"] for process in processes],
        device_median_ms=median(device_medians_ms) if device_medians_ms else None,
        samples_per_s=samples_per_s,
        # The first process compiles, and the others find its work in the cache.
        first_step_ms=first_steps_ms[0] if processes[0]["compiler"] else median(first_steps_ms),
        build_ms=median(process["build_ms"] for process in processes),
        warmup_steps=[len(process["warmup_ms"]) for process in processes],
        system_ms=fmean(process["system_ms"] for process in processes),
        throughput=samples_per_s * processes[0]["units_per_sample"],
        throughput_unit=processes[0]["unit"],
        **_generation(processes, batch_size),
    )


def _generation(processes: Sequence[Message], batch_size: int) -> Message:
    if not processes[0]["first_token_ms"]:
        return {}
    later_ms = median(median(map(sub, process["measured_ms"], process["first_token_ms"])) for process in processes)
    later_tokens = batch_size * (processes[0]["units_per_sample"] - 1)
    return {
        "first_token_ms": median(median(process["first_token_ms"]) for process in processes),
        "later_tokens_per_s": 1000 * later_tokens / later_ms if later_tokens else None,
    }


def memory(processes: Sequence[Message]) -> Memory:
    """The peaks are the highest of any process."""
    highest = max(processes, key=lambda process: process["cpu_peak_bytes"] or 0)
    return Memory(
        cpu_peak_bytes=highest["cpu_peak_bytes"],
        cpu_baseline_bytes=highest["cpu_baseline_bytes"],
        **{
            name: max(process[name] or 0 for process in processes) or None
            for name in ("device_peak_bytes", "device_reserved_bytes", "graph_pool_bytes")
        },
    )


def compilation(processes: Sequence[Message]) -> Compilation | None:
    first, *later = (process["compiler"] for process in processes)
    if first is None:
        return None
    reasons: Counter[str] = Counter()
    for reason, count in first["breaks"].items():
        reasons[reason.strip().partition("\n")[0][:200]] += count
    cached_s = [counts["seconds"] for counts in later if _cache_use(counts) == "cached"]
    return Compilation(
        seconds=first["seconds"],
        cache=_cache_use(first),
        cached_s=median(cached_s) if cached_s else None,
        graphs=first["graphs"],
        graph_breaks=reasons.total(),
        break_reasons=dict(reasons.most_common()),
    )


def _cache_use(counts: Message) -> CacheUse | None:
    if counts["hits"]:
        return "partly cached" if counts["misses"] else "cached"
    return "cold" if counts["misses"] else None


def layer_samples(processes: Sequence[Message], steps: int) -> LayerSamples | None:
    """From each process's map of a path to its kind and time. A layer that did not run in one took no time there."""
    if not processes or not all(processes):
        return None
    kinds = {path: kind for process in processes for path, (kind, _) in process.items()}
    self_ms = [[process[path][1] if path in process else 0.0 for path in kinds] for process in processes]
    return LayerSamples(paths=list(kinds), kinds=list(kinds.values()), self_ms=self_ms, steps=steps)


def warnings(processes: Sequence[Message]) -> list[str]:
    found = []
    drifts = [drift(process["measured_ms"]) or 0.0 for process in processes]
    if min(drifts) > DRIFT_LIMIT or max(drifts) < -DRIFT_LIMIT:
        found.append(f"The times never settled: they moved by {median(drifts):+.0%} while measured. Raise --warmup.")
    medians_ms = [median(process["measured_ms"]) for process in processes]
    if max(medians_ms) > (1 + SPREAD_LIMIT) * min(medians_ms):
        spread = max(medians_ms) / min(medians_ms) - 1
        found.append(f"The processes' medians lie {spread:.0%} apart. Quieten the machine, or raise --processes.")
    if not all(process["finite"] for process in processes):
        found.append("The loss is not finite, so the step may not do its usual work.")
    if any(process["skipped_steps"] for process in processes):
        found.append("Some measured steps overflowed, and loss scaling left their optimizer out.")
    if processes[0]["compiler"]:
        if not processes[0]["compiler"]["graphs"]:
            found.append("torch.compile compiled nothing, so these are eager figures.")
        if any(process["compiler"]["graphs"] > process["compiler_when_warm"]["graphs"] for process in processes):
            found.append("Some measured steps were compiling. Raise --warmup, or add --dynamic-shapes.")
    return found
