"""The lines of a result that only some models and modes have."""

from collections.abc import Iterator

from benchsuite.report.text.ranks import ranks_line, straggler_line
from benchsuite.results.modes import BatchSearch, Cause, Compilation, Stress, TraceTotals
from benchsuite.results.result import Result
from benchsuite.results.spec import EXPORTERS, compiler_settings
from benchsuite.results.units import scaled

MOST_REASONS = 3
# Its text has a line for each cause.
SLOW_STEPS = "Slow steps"


def mode_facts(result: Result) -> Iterator[tuple[str, str]]:
    """Labels, and their texts."""
    if script := result.script:
        yield "Step", f"ends at {script.ends_at}"
        if script.slow_steps is not None:
            yield SLOW_STEPS, "\n".join(map(_cause, script.slow_steps)) or "none came when the steps were run again"
    if result.distributed:
        yield "Ranks", ranks_line(result.distributed)
        if straggler := straggler_line(result.distributed):
            yield "Straggler", straggler
    if result.imported:
        yield "Trace", _trace(result.imported)
    if result.batch_search:
        yield "Batch", _batch(result.batch_search)
    if compilation := result.compilation:
        settings = "".join(f"; {name}={value}" for name, value in compiler_settings(result.spec).items())
        yield "Compiling", _compiling(compilation) + settings
        if reasons := list(compilation.break_reasons.items())[:MOST_REASONS]:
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
        yield "Stress", _stress(result.stress)


def _trace(totals: TraceTotals) -> str:
    frames = f"{totals.module_frames:,} module frame(s)"
    if totals.busy_ms is None:
        return frames
    device = totals.device_name or "the device"
    return f"{totals.device_activities:,} activities keep {device} busy for {totals.busy_ms:,.3f} ms in all; {frames}"


def _cause(cause: Cause) -> str:
    line = f", at {cause.where}: {cause.text}" * bool(cause.where)
    return f"{cause.work} adds {cause.ms:,.1f} ms to {cause.share:.1%} of the steps{line}"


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


def _stress(stress: Stress) -> str:
    first, last = stress.stretches[0], stress.stretches[-1]
    held = (scaled(one.device_bytes or one.resident_bytes, "B") for one in (first, last))
    return (
        f"{sum(one.steps for one in stress.stretches):,} steps in {stress.seconds:,.1f} s;"
        f" from {first.median_ms:,.3f} to {last.median_ms:,.3f} ms, and from {' to '.join(held)}"
    )
