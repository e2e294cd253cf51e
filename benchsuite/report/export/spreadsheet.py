"""A report as CSV: a row for each run, with unrounded values."""

from collections.abc import Iterable
from typing import Any

from benchsuite.document.text import as_csv
from benchsuite.profiler.render.nodes import ROOT
from benchsuite.report.data import ReportData, Row
from benchsuite.report.text.run import rate, rate_unit
from benchsuite.results.comparison import Change
from benchsuite.results.metrics import METRICS

# Programs may rely on this order. The other metrics follow.
_FIRST_COLUMNS = (
    *("model", "test", "device", "batch_size", "precision", "compile", "channels_last", "settings", "status"),
    *("median_ms", "ci95_low_ms", "ci95_high_ms", "device_median_ms", "samples_per_s", "throughput", "throughput_unit"),
    *("cpu_peak_bytes", "device_peak_bytes", "verdict", "old_ms", "new_ms", "ratio", "ratio_low", "ratio_high"),
    *("layer_ratio", "layer", "layer_delta_ms", "weights", "data", "hostname", "cpu", "device_name", "threads"),
    *("torch", "started_at", "id", "error", "warnings", "sides", "gpu_throttled_by", "gpu_no_power"),
)
_LAST_COLUMNS = ("statistic", "commit", "dirty", "branch", "tags")
COLUMNS = tuple(dict.fromkeys([*_FIRST_COLUMNS, *(metric.column for metric in METRICS.values()), *_LAST_COLUMNS]))


def _taken(record: object, *names: str) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names} if record else {}


def values_of(row: Row) -> list[Any]:
    """One for each of `COLUMNS`."""
    values = row.benchmark._asdict() | {"settings": row.settings, "status": row.status}
    if result := row.result:
        values |= _taken(result, "weights", "data", "started_at", "id", "error", "warnings")
        values |= {metric.column: metric.of(result) for metric in METRICS.values()}
        values |= {f"gpu_{name}": value for name, value in _taken(result.gpu, "throttled_by", "no_power").items()}
        values |= _taken(result.machine, "hostname", "cpu", "device_name", "threads")
        values |= _taken(result.source, "commit", "dirty", "branch")
        values["tags"] = [f"{key}={value}" for key, value in result.tags.items()]
        values["torch"] = result.machine and (result.machine.packages or {}).get("torch")
        if timing := result.timing:
            values |= _taken(timing, "samples_per_s", "statistic")
            values |= {"throughput": rate(timing), "throughput_unit": rate_unit(timing)}
            values["ci95_low_ms"], values["ci95_high_ms"] = timing.ci95_ms or (None, None)
    if comparison := row.comparison:
        values |= _taken(comparison, "verdict", "old_ms", "new_ms", "ratio", "layer_ratio")
        values["ratio_low"], values["ratio_high"] = comparison.ci95 or (None, None)
        values["sides"] = comparison.sides and list(comparison.sides)
        if isinstance(comparison, Change):
            values["started_at"] = comparison.date
        for layer in comparison.layers[:1]:
            values |= {"layer": layer.path or ROOT, "layer_delta_ms": layer.delta_ms}
    return [values.get(column) for column in COLUMNS]


def report_csv(report: ReportData) -> str:
    """For a results folder, every run has a row, but only each benchmark's last run has a verdict."""
    rows: Iterable[Row] = report.rows
    if report.every_result:
        last = {row.result.id: row for row in report.rows if row.result}
        rows = (last.get(result.id) or Row(spec=result.spec, result=result) for result in report.every_result())
    return as_csv(COLUMNS, map(values_of, rows))
