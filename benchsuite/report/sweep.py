"""Plans and sweeps as text."""

from collections import Counter
from collections.abc import Mapping

from benchsuite.report.run import failure_line
from benchsuite.report.tables import table
from benchsuite.results.result import Result
from benchsuite.results.spec import RunSpec
from benchsuite.results.units import MISSING, number, printable, scaled
from benchsuite.sweep.plan import Plan

_RUN_HEADERS = ("Model", "Test", "Device", "Batch", "Precision")


def _run_cells(spec: RunSpec) -> list[object]:
    return [spec.model, spec.test, spec.device, spec.batch_size, spec.precision]


def plan_text(plan: Plan, most_rows: int | None = None) -> str:
    rows = [[*_run_cells(entry.spec), entry.spec.weights, entry.spec.data] for entry in plan.entries[:most_rows]]
    left_out = len(plan.entries) - len(rows)
    more = f"\n… and {left_out:,} more; --dry-run lists them all" if left_out else ""
    heading = f"Plan: {len(plan.entries):,} run(s) {'on Slurm' if plan.slurm else 'on this machine'}"
    return f"{heading}\n{table([*_RUN_HEADERS, 'Weights', 'Data'], rows)}{more}"


def result_line(result: Result) -> str:
    if result.timing is None:
        return failure_line(result)
    return printable(f"{result.spec.label}: ok: {result.timing.median_ms:,.3f} ms")


def _figures(result: Result) -> list[str]:
    timing, memory = result.timing, result.memory
    if timing is None or memory is None:
        return [MISSING] * 5
    interval = " – ".join(number(end, 3) for end in timing.ci95_ms) if timing.ci95_ms else MISSING
    peak = memory.cpu_peak_bytes if result.spec.device_type == "cpu" else memory.device_peak_bytes
    used = f"{result.weights}, {result.data}"
    return [number(timing.median_ms, 3), interval, number(timing.samples_per_s), scaled(peak, "B"), used]


def sweep_text(plan: Plan, results: Mapping[int, Result], states: Mapping[int, str]) -> str:
    """`states` says how entries without a result stand."""
    rows = []
    counts: Counter[str] = Counter()
    for index, entry in enumerate(plan.entries):
        result = results.get(index)
        state = result.status if result else states.get(index, "no result")
        counts[state] += 1
        rows.append([*_run_cells(entry.spec), state, *(_figures(result) if result else [MISSING] * 5)])
    headers = [*_RUN_HEADERS, "Status", "Median ms", "95% interval", "Samples/s", "Peak", "Weights, data"]
    lines = [table(headers, rows), ""]
    lines += (failure_line(result) for result in results.values() if result.status != "ok")
    if warned := sum(bool(result.warnings) for result in results.values()):
        lines.append(f"{warned} run(s) have warnings, which `benchsuite show FILE` prints.")
    lines.append(printable(", ".join(f"{count} {state}" for state, count in counts.most_common())))
    return "\n".join(lines)
