"""What a comparison lists besides its verdict: metrics, exact counts, memory, and commands that find the cause."""

import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from heapq import nlargest
from typing import Any

from benchsuite.analysis.environment import changed_settings
from benchsuite.results.comparison import Counter, CounterChange, MemoryGrowth, MetricChange, Peak
from benchsuite.results.memory import Part
from benchsuite.results.metrics import METRICS
from benchsuite.results.profile import ProfileRecord
from benchsuite.results.result import Result
from benchsuite.results.spec import RunSpec, default_precision
from benchsuite.settings.table import SETTINGS
from benchsuite.zoo.registry import user_file

COUNTS = ("synchronizations", "copies_to_device", "copies_to_host")
# A layer's idle time is reported if it changed by this share of the step's change, and by this share of the step.
MIN_IDLE_OF_CHANGE, MIN_IDLE_OF_STEP = 0.25, 0.02
# The least growth that is reported, as a share and in bytes. The resident size varies with the allocator. The other
# peaks count tensors, and are exact.
MIN_RESIDENT_GROWTH = 0.10, 32 * 2**20
MIN_EXACT_GROWTH = 0.0, 2**20
MAX_GROWN_PARTS = 3
SHORT_HASH = 12


def details(old: Result, new: Result, old_ms: float, change_ms: float, threshold: float) -> dict[str, Any]:
    """Return these fields of a `Comparison`. `change_ms` is the step's change, or 0 if none was found."""
    return {
        "metrics": _metric_changes(old, new, old_ms, change_ms),
        "counters": counter_changes(old, new),
        "memory_growth": _memory_growth(old, new, threshold),
    }


def _by_layer(profile: ProfileRecord) -> dict[str, dict[str, float]]:
    """Collect each metric's value for each layer. A metric that was not measured is left out."""
    idle_ms, activity = profile.clean_idle_ms_by_owner() or {}, profile.device_activity or []
    values: dict[str, dict[str, float]] = defaultdict(dict)
    for row in activity:
        path = profile.layers[row.owner].path if isinstance(row.owner, int) else f"({row.owner})"
        for name, value in ({name: getattr(row, name) for name in COUNTS} | {"idle_ms": idle_ms[row.owner]}).items():
            if value is not None:
                values[name][path] = value
    return values


def _of_layers(old: ProfileRecord, new: ProfileRecord, old_ms: float, change_ms: float) -> Iterator[MetricChange]:
    before, after = _by_layer(old), _by_layer(new)
    for name in filter(after.__contains__, before):
        for path in before[name] | after[name]:
            was, now = before[name].get(path, 0.0), after[name].get(path, 0.0)
            if name in COUNTS:
                changed = round(was) != round(now)
            else:
                min_ms = max(MIN_IDLE_OF_CHANGE * abs(change_ms), MIN_IDLE_OF_STEP * old_ms)
                changed = abs(now - was) >= min_ms and (now - was) * change_ms > 0
            if changed:
                yield MetricChange(name=name, old=was, new=now, layer=path)


def _metric_changes(old: Result, new: Result, old_ms: float, change_ms: float) -> list[MetricChange]:
    """List each metric of the whole step that either run has, and then the metrics of layers that changed."""
    changes = [
        MetricChange(name=metric.name, old=metric.of(old), new=metric.of(new))
        for metric in METRICS.values()
        if metric.compared and (metric.of(old), metric.of(new)) != (None, None)
    ]
    # Compiling hides layers and renames them.
    if old.profile and new.profile and old.spec.compile == new.spec.compile:
        changes += _of_layers(old.profile, new.profile, old_ms, change_ms)
    return changes


def _may_be_autotuned(result: Result, profile: ProfileRecord) -> bool:
    """An autotuner picks kernels by their times, so their number and their workspaces have noise."""
    if result.spec.compile_mode.startswith("max-autotune"):
        return True
    if profile.autotuned is None:
        return result.spec.device_type == "cuda"
    return profile.autotuned


def _counts(result: Result) -> dict[Counter, int | None]:
    counts: dict[Counter, int | None] = {}
    if (profile := result.profile) and profile.layers:
        root = profile.layers[0]
        counts["parameters"], counts["operators"] = root.params, profile.operator_calls
        is_fixed = not _may_be_autotuned(result, profile)
        counts["kernels"] = profile.kernel_launches if is_fixed else None
        if root.forward_flops is not None:
            counts["flops"] = root.forward_flops + (root.backward_flops or 0) + (root.recompute_flops or 0)
        if root.allocated_bytes is not None and is_fixed:
            counts["allocated_bytes"] = root.allocated_bytes + (root.backward_allocated_bytes or 0)
    return counts | {"graph_breaks": result.compilation.graph_breaks if result.compilation else None}


def counter_changes(old: Result, new: Result) -> list[CounterChange]:
    """Compare the exact counts of a step. They have no noise, so any change is reported."""
    before, after = _counts(old), _counts(new)
    return [
        CounterChange(name=name, old=was, new=now)
        for name, was in before.items()
        if was is not None and (now := after.get(name)) is not None and was != now
    ]


def _peaks(result: Result) -> dict[Peak, int]:
    memory = result.memory
    peaks: dict[Peak, int | None] = {
        "cpu_peak_bytes": memory.cpu_peak_bytes if memory else None,
        "device_peak_bytes": memory.device_peak_bytes if memory else None,
        "step_peak_bytes": result.profile.peak_bytes if result.profile else None,
        "alive_bytes": result.peak.bytes if result.peak else None,
    }
    return {name: size for name, size in peaks.items() if size is not None}


def _grown_parts(old: list[Part], new: list[Part]) -> list[Part]:
    before = {(part.kind, part.layer): part.bytes for part in old}
    gains = (replace(part, bytes=part.bytes - before.get((part.kind, part.layer), 0)) for part in new)
    return nlargest(MAX_GROWN_PARTS, (part for part in gains if part.bytes > 0), key=lambda part: part.bytes)


def _memory_growth(old: Result, new: Result, threshold: float) -> list[MemoryGrowth]:
    found, after = [], _peaks(new)
    for name, before in _peaks(old).items():
        share, min_bytes = MIN_RESIDENT_GROWTH if name == "cpu_peak_bytes" else MIN_EXACT_GROWTH
        if name in after and after[name] - before >= max(min_bytes, max(share, threshold) * before):
            parts = (
                _grown_parts(old.peak.parts, new.peak.parts) if name == "alive_bytes" and old.peak and new.peak else []
            )
            found.append(MemoryGrowth(name=name, old_bytes=before, new_bytes=after[name], parts=parts))
    return found


def _flags(spec: RunSpec) -> Iterator[str]:
    yield from (spec.model, "-d", spec.device, "-t", spec.test)
    if spec.kind == "script":
        spec = replace(spec, script_args=[])
    else:
        yield from ("--bs", str(spec.batch_size))
        if spec.precision != default_precision(spec.model, spec.device):
            yield from ("--precision", str(spec.precision))
    chosen = changed_settings(replace(spec, env={}, precision=RunSpec.precision), "work", "speed", "listed")
    chosen["models_dir"] = spec.models_dir
    if not user_file(spec.model):
        chosen |= {"weights": spec.weights, "data": spec.data}
    for name, value in chosen.items():
        if value not in (None, "auto"):
            yield from [SETTINGS[name].flag] if value is True else [SETTINGS[name].flag, str(value)]
    for variable in spec.env.items():
        yield from ("--env", "=".join(variable))
    for path in spec.allow_writes:
        yield from ("--allow-writes", path)


def _ranges(old: Result, new: Result) -> Iterator[tuple[str, ...]]:
    """Yield the flags for each thing that changed, followed by its good and its bad version."""
    was, now = (result.kept and result.kept.model for result in (old, new))
    # A commit to benchsuite matters to a model of its zoo only if it changed that model's folder.
    is_untouched = was and now and now.commit is None and was.copy == now.copy
    if old.source and new.source and old.source.commit != new.source.commit and not is_untouched:
        yield old.source.commit[:SHORT_HASH], new.source.commit[:SHORT_HASH]
    before = {library.folder: library.commit for library in old.kept.libraries} if old.kept else {}
    for library in new.kept.libraries if new.kept else ():
        if (good := before.get(library.folder)) and library.commit not in (None, good):
            yield "--repo", library.folder, good[:SHORT_HASH], str(library.commit)[:SHORT_HASH]
    olds, news = ((result.machine and result.machine.packages) or {} for result in (old, new))
    upgraded = [name for name in news if olds.get(name, news[name]) != news[name]]
    # These follow the version of torch.
    for name in upgraded:
        if "torch" not in upgraded or name not in ("torchvision", "torchaudio", "triton"):
            yield "--package", name, olds[name], news[name]


def bisect_commands(old: Result, new: Result) -> list[str]:
    """Write the `bisect` commands that would find the cause of a regression."""
    if new.spec.kind not in ("model", "script"):
        return []
    arguments = ["--", *new.spec.script_args] if new.spec.script_args else []
    start = f"cd {shlex.quote(new.spec.folder)} && " if new.spec.folder else ""
    return [
        start + shlex.join(["benchsuite", "bisect", *_flags(new.spec), *what, "--good", good, "--bad", bad, *arguments])
        for *what, good, bad in _ranges(old, new)
    ]
