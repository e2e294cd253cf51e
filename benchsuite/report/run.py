"""One result as text. The first lines are TorchBench's, to the letter, since scripts parse them."""

from benchsuite.profiler.table import SCREEN_ROWS, profile_table
from benchsuite.results.result import Result, Timing
from benchsuite.results.units import printable

GB = 1e9


def failure_line(result: Result) -> str:
    return printable(f"{result.spec.label}: {result.status}: {result.error}")


def run_text(result: Result, rows: int | None = SCREEN_ROWS) -> str:
    if result.timing is None:
        return failure_line(result)
    lines = [*_torchbench_lines(result, result.timing), "", *_own_lines(result, result.timing)]
    lines += (f"Warning: {warning}" for warning in result.warnings)
    text = "\n".join(map(printable, lines))
    if result.profile:
        text += "\n\n" + profile_table(result.profile, rows=rows, batch_size=result.spec.batch_size)
    return text


def _torchbench_lines(result: Result, timing: Timing) -> list[str]:
    spec, memory = result.spec, result.memory
    mode = "dynamo inductor" if spec.compile else "eager"
    figures = {}
    if timing.device_median_ms is not None:
        figures["GPU Time per batch:"] = f"{timing.device_median_ms:.3f} milliseconds"
    figures["CPU Wall Time per batch:"] = figures["CPU Wall Time:"] = f"{timing.median_ms:.3f} milliseconds"
    figures["Time to first batch:"] = f"{timing.build_ms + timing.first_step_ms:.4f} ms"
    if memory and memory.device_peak_bytes is not None:
        figures[f"GPU {spec.device.partition(':')[2] or 0} Peak Memory:"] = f"{memory.device_peak_bytes / GB:.4f} GB"
    if memory and memory.cpu_peak_bytes is not None:
        figures["CPU Peak Memory:"] = f"{memory.cpu_peak_bytes / GB:.4f} GB"
    return [
        f"Running {spec.test} method from {spec.model} on {spec.device} in {mode} mode"
        f" with input batch size {spec.batch_size} and precision {spec.precision}.",
        *(f"{label:<20} {value:>20}" for label, value in figures.items()),
    ]


def _own_lines(result: Result, timing: Timing) -> list[str]:
    steps = f"{sum(map(len, timing.samples_ms))} steps"
    interval = f"none, since {steps} in one process say nothing of the next"
    if timing.ci95_ms:
        interval = (
            f"{timing.ci95_ms[0]:.3f} to {timing.ci95_ms[1]:.3f} ms ({steps} in {len(timing.samples_ms)} processes)"
        )
    facts = {
        "95% interval": interval,
        "Throughput": f"{timing.samples_per_s:,.2f} samples/s",
        "Weights": _source(result.weights, result.weights_source),
        "Data": _source(result.data, result.data_source),
    }
    if machine := result.machine:
        software = f"torch {(machine.packages or {}).get('torch')}, {machine.threads} threads"
        facts["Machine"] = f"{machine.hostname}, {machine.device_name or machine.cpu}, {software}"
    if result.spec.device_type == "cuda" and (result.spec.test, result.spec.precision) == ("eval", "fp32"):
        facts["Hint"] = "TorchBench evaluates on CUDA in fp16 by default. To compare, add --precision fp16."
    return [f"{label + ':':<14}{value}" for label, value in facts.items()]


def _source(kind: str | None, name: str | None) -> str:
    return f"{kind} ({name})" if name else f"{kind} (seeded)"
