"""One result as text. The first lines match TorchBench's exactly, because scripts parse them."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from benchsuite.document.blocks import Block, Facts, Notes, Paragraph, Preformatted, Section
from benchsuite.document.table import EMPTY, Cell
from benchsuite.document.text import as_text
from benchsuite.profiler.query.answer import folded_layers
from benchsuite.profiler.render.summary import SCREEN_ROWS, brief_profile, if_disturbed, profile_table
from benchsuite.report.text.memory import leak_line, memory_section
from benchsuite.report.text.ranks import collectives_section, ranks_line, ranks_section, straggler_line
from benchsuite.report.text.tuning import tuning_blocks
from benchsuite.results.metrics import METRICS
from benchsuite.results.modes import BatchSearch, Compilation, Stress, TraceTotals, slow_steps
from benchsuite.results.profile import ProfileRecord
from benchsuite.results.result import Result, Timing
from benchsuite.results.spec import COLLECTIVES, EXPORTERS, RunSpec, compiler_settings
from benchsuite.results.units import MISSING, printable, rounded, scaled

SCREEN_RANKS = 16
MAX_BREAK_REASONS = 3
GB = 1e9
# Processes can agree by chance, but no time repeats more exactly than this share.
MIN_UNCERTAINTY = 0.002
DEFAULT_METRICS = ("cpu_peak_mem", "gpu_peak_mem", "ttfb")
_OPENINGS = {"script": "Running", "trace": "The trace", "profile": "The profile of"}
FP16_HINT = "TorchBench evaluates on CUDA in fp16 by default. To compare, add --precision fp16."


def failure_line(result: Result) -> str:
    return printable(f"{result.spec.label}: {result.status}: {result.error}")


def run_text(result: Result, rows: int | None = SCREEN_ROWS, *, layers: bool = True, brief: bool = False) -> str:
    """With `brief`, it fits a screen: repeated blocks are folded, and most further tables are left out."""
    warnings = Notes([f"Warning: {warning}" for warning in result.warnings])
    if result.timing is None:
        verdict = [_heading(result.spec), _aligned("Accuracy:", "fail_accuracy")] if result.accuracy else []
        explained = [*run_sections(result), warnings] if result.status == "oom" else []
        return as_text(Notes([*verdict, failure_line(result)]), *explained)
    blocks: list[Block] = [
        Notes([_heading(result.spec), *(_aligned(*line) for line in _torchbench_lines(result, result.timing))]),
        Section("", [Facts(run_facts(result, result.timing) | (_peak_fact(result) if brief else {})), warnings]),
        *run_sections(replace(result, peak=None) if brief else result, None if rows is None else SCREEN_RANKS),
    ]
    if result.profile and layers:
        if result.distributed and not result.collectives:
            blocks.append(Paragraph(f"The layers of rank {result.distributed.ranks[0].rank}:"))
        profile = replace(result.profile, notes=further_notes(result))
        if brief:
            blocks += brief_profile(profile, folded_layers(profile), result.spec.batch_size)
        else:
            blocks.append(Preformatted(profile_table(profile, rows=rows, batch_size=result.spec.batch_size)))
    return as_text(*blocks)


def _peak_fact(result: Result) -> dict[str, str | list[str]]:
    if not result.peak:
        return {}
    kinds = ", ".join(f"{kind} {scaled(size, 'B')}" for kind, size in Counter(result.peak.by_kind()).most_common(3))
    return {"At the peak": f"{scaled(result.peak.bytes, 'B')} are alive, most of it {kinds}"}


def run_sections(result: Result, max_ranks: int | None = None) -> Iterator[Block]:
    """Yield what comes between a run's facts and its layers, in every format."""
    if result.tuning:
        yield Section("Tuning", tuning_blocks(result.tuning))
    if result.collectives:
        yield collectives_section(result.collectives)
    elif result.distributed:
        yield ranks_section(result.distributed, max_ranks)
    if result.status == "oom":
        yield Section("", [Facts(dict(_measured_before(result)))])
    yield memory_section(result)


def _measured_before(result: Result) -> Iterator[tuple[str, str]]:
    if timing := result.partial_timing:
        yield "Until then", f"{timing.step_ms:,.3f} ms for a step, in {sum(map(len, timing.samples_ms)):,} steps"
    if result.stress:
        yield from _stress_facts(result.stress)


def further_notes(result: Result) -> list[str]:
    """The profile's notes that are not among the run's warnings."""
    return [note for note in (result.profile.notes if result.profile else ()) if note not in result.warnings]


def rate(timing: Timing) -> float:
    """Steps per second, if the batch size is not known."""
    return timing.throughput or timing.samples_per_s or 1000 / timing.step_ms


def rate_unit(timing: Timing) -> str:
    return timing.throughput_unit or ("samples" if timing.samples_per_s else "steps")


def as_measured(timing: Timing, value: float) -> str:
    """Write a value that follows from the step's time, with the digits that its interval allows."""
    share = (timing.ci95_ms[1] - timing.ci95_ms[0]) / 2 / timing.step_ms if timing.ci95_ms else None
    return rounded(value, None if share is None else value * max(share, MIN_UNCERTAINTY))


def interval_text(timing: Timing, between: str = " – ") -> str:
    return between.join(as_measured(timing, end) for end in timing.ci95_ms) if timing.ci95_ms else MISSING


def throughput(timing: Timing) -> str:
    return f"{as_measured(timing, rate(timing))} {rate_unit(timing)}/s"


def throughput_cell(timing: Timing) -> Cell:
    """The model names the unit, so this is the user's text."""
    return Cell(throughput(timing), rate(timing))


def metric_cell(name: str, result: Result) -> Cell:
    value = METRICS[name].of(result)
    return EMPTY if value is None else Cell(METRICS[name].text(value), value, own=True)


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
    mode = "eager"
    if spec.compile:
        mode = spec.backend if spec.backend in ("cudagraph", *EXPORTERS) else f"dynamo {spec.backend}"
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
        yield label, f"{timing.step_ms:.3f} milliseconds"
    if {"flops", "model_flops"} & set(metrics) and result.profile and result.profile.layers[0].forward_flops:
        root = result.profile.layers[0]
        flops = (root.forward_flops or 0) + (root.backward_flops or 0)
        yield "Model Flops:", f"{flops / timing.step_ms / 1e9:.4f} TFLOPs per second"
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


def run_facts(result: Result, timing: Timing) -> dict[str, str | list[str]]:
    steps = f"{sum(map(len, timing.samples_ms))} steps"
    interval = f"none ({steps} in one process; an interval needs at least two processes)"
    if timing.ci95_ms:
        interval = f"{interval_text(timing, ' to ')} ms ({steps} in {len(timing.samples_ms)} processes)"
    facts: dict[str, str | list[str]] = {"95% interval": interval}
    if (result.spec.kind != "model" or timing.statistic == "mean") and timing.mean_ms:
        facts["Mean"] = _mean(timing)
    facts["Throughput"] = _throughput_fact(result, timing)
    facts.update(_metric_facts(result))
    facts.update(_mode_facts(result))
    if result.spec.kind == "model" and result.spec.model != COLLECTIVES:
        facts["Weights"] = _source(result.weights, result.weights_source)
        facts["Data"] = _source(result.data, result.data_source)
    if result.supplied:
        facts["Training"] = result.supplied
    if machine := result.machine:
        software = f"torch {(machine.packages or {}).get('torch')}, {machine.threads} thread(s)"
        facts["Machine"] = f"{machine.hostname}, {machine.device_name or machine.cpu}, {software}"
    spec = result.spec
    if (spec.kind, spec.device_type, spec.test, spec.precision) == ("model", "cuda", "eval", "torch_default"):
        facts["Hint"] = FP16_HINT
    return facts


def _mean(timing: Timing) -> str:
    slow, steps = (sum(map(len, each)) for each in (map(slow_steps, timing.samples_ms), timing.samples_ms))
    text = (
        f"{as_measured(timing, timing.mean_ms or 0)} ms, and the median is {as_measured(timing, timing.median_ms)} ms"
    )
    return f"{text}; {slow:,} of {steps:,} steps were slow" if slow else text


def _throughput_fact(result: Result, timing: Timing) -> str:
    text = throughput(timing)
    if result.spec.model == COLLECTIVES:
        text += ", the bus bandwidth of the step's all-reduce"
    if timing.samples_per_s and timing.throughput not in (None, timing.samples_per_s):
        text += f" ({as_measured(timing, timing.samples_per_s)} samples/s)"
    if result.script and not timing.samples_per_s:
        text += ". The samples in a step could not be counted, and --bs N states them"
    if result.distributed and timing.samples_per_s:
        text += " on all ranks together"
    return text


def _source(kind: str | None, name: str | None) -> str:
    return f"{kind} ({name})" if name else f"{kind} (seeded)"


def _metric_facts(result: Result) -> dict[str, str]:
    """Make the lines that the table of metrics asks for. A metric that was not measured is left out."""
    gpu, profile = result.gpu, result.profile
    context = {"causes": f", by {' and '.join(gpu.throttled_by)}" if gpu and gpu.throttled_by else ""}
    if profile and (limits := profile.limits):
        at_least = " (or more: some FLOPs are not counted)" if profile.uncounted else ""
        busy = if_disturbed(limits)
        context["peak_flops"] = (
            f"the measured peak of {scaled(limits.flops_per_s, 'FLOP/s')} in {limits.dtype}{busy}{at_least}"
        )
        context["peak_bw"] = scaled(limits.bytes_per_s, "B/s") + busy
    phrases = defaultdict(list)
    for metric in METRICS.values():
        if metric.unit == "W" and gpu and gpu.no_power:
            phrases["Power"] = [f"not measured: {gpu.no_power}"]
        elif metric.line and (value := metric.of(result)) is not None:
            line = metric.line.format_map(
                defaultdict(lambda: "the peak", context, label=metric.label, value=metric.text(value))
            )
            label, _, phrase = line.partition(": ")
            phrases[label].append(phrase)
    return {label: ", ".join(parts) for label, parts in phrases.items()}


def _mode_facts(result: Result) -> Iterator[tuple[str, str | list[str]]]:
    """Yield the facts that only some models and modes have."""
    if script := result.script:
        yield "Step", f"ends at {script.ends_at}"
        if script.slow_steps is not None:
            causes = [cause.description for cause in script.slow_steps]
            yield "Slow steps", causes or "none came when the steps were run again"
    if result.distributed:
        yield "Ranks", ranks_line(result.distributed)
        if straggler := straggler_line(result.distributed):
            yield "Straggler", straggler
    if result.imported:
        yield "Trace", _trace(result.imported)
        yield from _totals_of_trace(result.imported, result.profile)
    if result.batch_search:
        yield "Batch", _batch(result.batch_search)
    if compilation := result.compilation:
        settings = "".join(f"; {name}={value}" for name, value in compiler_settings(result.spec).items())
        yield "Compiling", _compiling(compilation) + settings
        if reasons := list(compilation.break_reasons.items())[:MAX_BREAK_REASONS]:
            yield "Graph breaks", "; ".join(f"{count} × {reason}" for reason, count in reasons)
    if export := result.export:
        what = "Exported" if result.spec.backend in EXPORTERS else "Quantised"
        yield what, f"by {export.library} in {export.seconds:,.1f} s, to {scaled(export.size_bytes, 'B')}"
        if export.precisions:
            yield "Products", ", ".join(f"{count} in {name}" for name, count in export.precisions.items())
    if result.accuracy:
        yield "Checked", result.accuracy.summary
        if result.accuracy.agreement:
            yield "Agreement", f"{result.accuracy.agreement}, on {result.data} data"
    if result.stress:
        yield from _stress_facts(result.stress)


def _trace(totals: TraceTotals) -> str:
    frames = f"{totals.module_frames:,} module frame(s)"
    if totals.busy_ms is None:
        return frames
    device = totals.device_name or "the device"
    return f"{totals.device_activities:,} activities keep {device} busy for {totals.busy_ms:,.3f} ms in all; {frames}"


def _totals_of_trace(totals: TraceTotals, profile: ProfileRecord | None) -> Iterator[tuple[str, str]]:
    if totals.step_flops:
        yield "FLOPs", f"{'at least ' if profile and profile.uncounted else ''}{scaled(totals.step_flops)} in a step"
    if profile and profile.peak_bytes is not None:
        yield "Memory", f"the last step's tensors rise by {scaled(profile.peak_bytes, 'B')}"
    if profile and (total_ms := totals.communication_ms):
        hidden = max(1 - sum(profile.communication_ms.values()) / total_ms, 0)
        yield "Collectives", f"{total_ms:,.3f} ms in a step, of which {hidden:.0%} overlap with computing"


def _batch(search: BatchSearch) -> str:
    if search.limit != "memory":
        return f"{search.fitted[-1]:,}, the largest that ran; it did not reach the device's memory limit"
    within = f" in {scaled(search.memory_bytes, 'B')}" if search.memory_bytes else ""
    return f"{search.fitted[-1]:,}, the largest that fits{within}"


def _compiling(compilation: Compilation) -> str:
    text = f"{compilation.graphs} graph(s) in {compilation.seconds:,.1f} s"
    if compilation.cache:
        text += f", {compilation.cache}"
    if compilation.cached_s is not None and compilation.cache != "cached":
        text += f"; {compilation.cached_s:,.1f} s once cached"
    return text


def _stress_facts(stress: Stress) -> Iterator[tuple[str, str]]:
    if stress.stretches:
        yield "Stress", _stress(stress)
    if stress.growth:
        yield "Leak", leak_line(stress.growth)


def _stress(stress: Stress) -> str:
    first, last = stress.stretches[0], stress.stretches[-1]
    held = (scaled(one.device_bytes or one.resident_bytes, "B") for one in (first, last))
    return (
        f"{sum(one.steps for one in stress.stretches):,} steps in {stress.seconds:,.1f} s;"
        f" from {first.median_ms:,.3f} to {last.median_ms:,.3f} ms, and from {' to '.join(held)}"
    )
