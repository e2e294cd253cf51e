"""A report in Prometheus's text format: a sample of each gauge for each benchmark's last run."""

from collections import defaultdict
from collections.abc import Iterator

from benchsuite.analysis.environment import hardware, hardware_name
from benchsuite.report import findings, overview
from benchsuite.report.data import ReportData, Row
from benchsuite.report.text.run import peak_bytes, rate, rate_unit
from benchsuite.results.store import started
from benchsuite.results.units import printable

GAUGES = {
    "ok": "1 if the run was measured, and 0 if it failed or has no result.",
    "regression": "1 if the run has a regression that --fail-on names, and 0 if it was compared and has none.",
    "started_timestamp_seconds": "When the run started.",
    "step_seconds": "The time of a step.",
    "step_low_seconds": "The lower end of the step's 95% interval.",
    "step_high_seconds": "The upper end of the step's 95% interval.",
    "step_ratio": "The step's time divided by that of its baseline.",
    "throughput_per_second": "The throughput, in the unit that the label names.",
    "peak_memory_bytes": "The peak of memory on the run's device.",
    "compile_seconds": "The time for compiling or exporting.",
}


def _labels(row: Row) -> dict[str, object]:
    """A script's batch size and precision are observations, so they must not start a new series."""
    benchmark, is_script = row.benchmark, row.spec is not None and row.spec.kind == "script"
    batch_size = "auto" if row.spec and row.spec.auto_batch else benchmark.batch_size
    return {
        "model": benchmark.model,
        "test": benchmark.test,
        "device": benchmark.device,
        "batch_size": None if is_script else batch_size,
        "precision": None if is_script else benchmark.precision,
        "settings": findings.modes_of(benchmark, row.settings),
        "machine": hardware_name(hardware(row.result)) if row.result and row.result.machine else None,
    }


def _values(row: Row, report: ReportData) -> Iterator[tuple[str, float | None]]:
    result, comparison = row.result, row.comparison
    if row.status and (row.status != "unsupported" or (result and result.failed)):
        yield "ok", int(row.status == "ok")
    if comparison and comparison.verdict != "added":
        yield "regression", int(bool(comparison.regressions(report.fail_on)))
        yield "step_ratio", comparison.ratio
    if result:
        yield "started_timestamp_seconds", started(result).timestamp()
        yield "peak_memory_bytes", peak_bytes(result)
        if compilation := result.compilation or result.export:
            yield "compile_seconds", compilation.seconds
    if result and (timing := result.timing):
        yield "step_seconds", timing.step_ms / 1000
        yield "throughput_per_second", rate(timing)
        if timing.ci95_ms:
            yield from zip(("step_low_seconds", "step_high_seconds"), (ms / 1000 for ms in timing.ci95_ms), strict=True)


def _written(labels: dict[str, object]) -> str:
    texts = {name: printable(str(value)) for name, value in labels.items() if value}
    return ",".join(
        '{}="{}"'.format(name, text.replace("\\", "\\\\").replace('"', '\\"')) for name, text in texts.items()
    )


def report_prometheus(report: ReportData) -> str:
    """Prometheus refuses a file in which two samples have the same labels, so such runs get a `variant`."""
    by_labels: dict[str, list[Row]] = defaultdict(list)
    for row in report.rows:
        if not row.stale or overview.problem_of(row):
            by_labels[_written(_labels(row))].append(row)
    samples: dict[str, dict[str, float]] = defaultdict(dict)
    for rows in by_labels.values():
        for row in rows:
            labels = _labels(row) | {"variant": row.tag if len(rows) > 1 else None}
            for name, value in _values(row, report):
                timing = row.result.timing if row.result and name == "throughput_per_second" else None
                if value is not None:
                    samples[name][_written(labels | {"unit": timing and rate_unit(timing)})] = value
    lines = []
    for name in filter(samples.__contains__, GAUGES):
        lines += [f"# HELP benchsuite_{name} {GAUGES[name]}", f"# TYPE benchsuite_{name} gauge"]
        lines += (f"benchsuite_{name}{{{labels}}} {value!r}" for labels, value in samples[name].items())
    return "".join(f"{line}\n" for line in lines)
