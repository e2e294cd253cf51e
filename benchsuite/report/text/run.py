"""One result as text. The first lines match TorchBench's exactly, because scripts parse them."""

import shlex
from collections.abc import Iterator
from dataclasses import replace

from benchsuite.profiler.render.summary import SCREEN_ROWS, profile_table
from benchsuite.report.metrics import metric_lines
from benchsuite.report.text.modes import SLOW_STEPS, mode_facts
from benchsuite.report.text.ranks import MOST_RANKS, collectives_grid, ranks_grid
from benchsuite.report.text.tables import grid_text
from benchsuite.results.modes import SLOW_FACTOR, slow_steps
from benchsuite.results.result import Result, Timing
from benchsuite.results.spec import COLLECTIVES, EXPORTERS, RunSpec
from benchsuite.results.units import printable

GB = 1e9
DEFAULT_METRICS = ("cpu_peak_mem", "gpu_peak_mem", "ttfb")
_OPENINGS = {"script": "Running", "trace": "The trace", "profile": "The profile of"}
FP16_HINT = "TorchBench evaluates on CUDA in fp16 by default. To compare, add --precision fp16."


def failure_line(result: Result) -> str:
    return printable(f"{result.spec.label}: {result.status}: {result.error}")


def run_text(result: Result, rows: int | None = SCREEN_ROWS, *, layers: bool = True) -> str:
    if result.timing is None:
        verdict = [_heading(result.spec), _aligned("Accuracy:", "fail_accuracy")] if result.accuracy else []
        return "\n".join([*map(printable, verdict), failure_line(result)])
    lines = [_heading(result.spec), *(_aligned(*line) for line in _torchbench_lines(result, result.timing)), ""]
    for label, value in run_facts(result, result.timing).items():
        first, *more = value.split("\n") if label == SLOW_STEPS else [value]
        lines += [f"{label + ':':<14}{first}", *(f"{'':<14}{line}" for line in more)]
    lines += (f"Warning: {warning}" for warning in result.warnings)
    text = "\n".join(map(printable, lines))
    if result.collectives:
        text += f"\n\n{grid_text(collectives_grid(result.collectives))}"
    elif distributed := result.distributed:
        text += f"\n\n{grid_text(grid := ranks_grid(distributed, rows and MOST_RANKS))}"
        if left_out := len(distributed.ranks) - len(grid.rows):
            text += f"\n… and {left_out:,} more. The report's page has them all."
        text += f"\n\nThe layers of rank {distributed.ranks[0].rank}:" * bool(result.profile and layers)
    if result.profile and layers:
        profile = replace(result.profile, notes=further_notes(result))
        text += "\n\n" + profile_table(profile, rows=rows, batch_size=result.spec.batch_size)
    return text


def further_notes(result: Result) -> list[str]:
    """The profile's notes that are not among the run's warnings."""
    return [note for note in (result.profile.notes if result.profile else ()) if note not in result.warnings]


def rate(timing: Timing) -> float:
    """Steps per second, if the batch size is not known."""
    return timing.throughput or timing.samples_per_s or 1000 / timing.median_ms


def rate_unit(timing: Timing) -> str:
    return timing.throughput_unit or ("samples" if timing.samples_per_s else "steps")


def throughput(timing: Timing) -> str:
    return f"{rate(timing):,.{2 if rate(timing) >= 1 else 4}f} {rate_unit(timing)}/s"


def peak_bytes(result: Result) -> int | None:
    """On the run's own device."""
    if result.memory is None:
        return None
    return result.memory.cpu_peak_bytes if result.spec.device_type == "cpu" else result.memory.device_peak_bytes


def _heading(spec: RunSpec) -> str:
    if spec.kind != "model":
        return f"{_OPENINGS[spec.kind]} {shlex.join([spec.model, *spec.script_args])}: {_seen(spec)}."
    if spec.model == COLLECTIVES:
        return f"Running the collectives of {spec.ranks} ranks on {spec.device}, in {spec.precision}."
    mode = "eager" if not spec.compile else "dynamo " * (spec.backend not in ("cudagraph", *EXPORTERS)) + spec.backend
    return (
        f"Running {spec.test} method from {spec.model} on {spec.device} in {mode} mode"
        f" with input batch size {spec.batch_size} and precision {spec.precision}."
    )


def _seen(spec: RunSpec) -> str:
    parts = [spec.batch_size and f"batch size {spec.batch_size}", spec.precision and f"precision {spec.precision}"]
    return ", ".join([f"{spec.test} on {spec.device}", *map(str, filter(None, parts))])


def _aligned(label: str, value: str) -> str:
    return f"{label:<20} {value:>20}"


def _torchbench_lines(result: Result, timing: Timing) -> Iterator[tuple[str, str]]:
    spec, memory = result.spec, result.memory
    metrics = DEFAULT_METRICS if spec.metrics is None else spec.metrics
    if timing.device_median_ms is not None:
        yield "GPU Time per batch:", f"{timing.device_median_ms:.3f} milliseconds"
    for label in ("CPU Wall Time per batch:", "CPU Wall Time:"):
        yield label, f"{timing.median_ms:.3f} milliseconds"
    if {"flops", "model_flops"} & set(metrics) and result.profile and result.profile.layers[0].forward_flops:
        root = result.profile.layers[0]
        flops = (root.forward_flops or 0) + (root.backward_flops or 0)
        yield "Model Flops:", f"{flops / timing.median_ms / 1e9:.4f} TFLOPs per second"
    if "ttfb" in metrics and timing.build_ms is not None and timing.first_step_ms is not None:
        yield "Time to first batch:", f"{timing.build_ms + timing.first_step_ms:.4f} ms"
    if "gpu_peak_mem" in metrics and memory and memory.device_peak_bytes is not None:
        index = (result.machine and result.machine.device_index) or spec.device.partition(":")[2] or 0
        yield f"GPU {index} Peak Memory:", f"{memory.device_peak_bytes / GB:.4f} GB"
    if "cpu_peak_mem" in metrics and memory and memory.cpu_peak_bytes is not None:
        yield "CPU Peak Memory:", f"{memory.cpu_peak_bytes / GB:.4f} GB"
    if result.compilation:
        yield "PT2 Compilation time:", f"{result.compilation.seconds:.3f} seconds"
        yield "PT2 Graph Breaks:", str(result.compilation.graph_breaks)
    if result.accuracy:
        yield "Accuracy:", "pass"


def run_facts(result: Result, timing: Timing) -> dict[str, str]:
    steps = f"{sum(map(len, timing.samples_ms))} steps"
    interval = f"none ({steps} in one process; an interval needs at least two processes)"
    if timing.ci95_ms:
        interval = (
            f"{timing.ci95_ms[0]:.3f} to {timing.ci95_ms[1]:.3f} ms ({steps} in {len(timing.samples_ms)} processes)"
        )
    facts = {
        "95% interval": interval,
        **({"Mean": _mean(timing)} if result.spec.kind != "model" and timing.mean_ms else {}),
        "Throughput": throughput(timing),
        **metric_lines(result),
        **dict(mode_facts(result)),
    }
    if result.spec.model == COLLECTIVES:
        facts["Throughput"] += ", the bus bandwidth of the step's all-reduce"
    elif result.spec.kind == "model":
        facts["Weights"] = _source(result.weights, result.weights_source)
        facts["Data"] = _source(result.data, result.data_source)
    if result.supplied:
        facts["Training"] = result.supplied
    if timing.samples_per_s and timing.throughput not in (None, timing.samples_per_s):
        facts["Throughput"] += f" ({timing.samples_per_s:,.2f} samples/s)"
    if result.distributed and timing.samples_per_s:
        facts["Throughput"] += " on all ranks together"
    if machine := result.machine:
        software = f"torch {(machine.packages or {}).get('torch')}, {machine.threads} thread(s)"
        facts["Machine"] = f"{machine.hostname}, {machine.device_name or machine.cpu}, {software}"
    spec = result.spec
    if (spec.kind, spec.device_type, spec.test, spec.precision) == ("model", "cuda", "eval", "torch_default"):
        facts["Hint"] = FP16_HINT
    return facts


def _mean(timing: Timing) -> str:
    slow, steps = (sum(map(len, each)) for each in (map(slow_steps, timing.samples_ms), timing.samples_ms))
    text = f"{timing.mean_ms:,.3f} ms, and the median is {timing.median_ms:,.3f} ms"
    return text + f"; {slow:,} of {steps:,} steps took over {SLOW_FACTOR:g} times the median" * bool(slow)


def _source(kind: str | None, name: str | None) -> str:
    return f"{kind} ({name})" if name else f"{kind} (seeded)"
