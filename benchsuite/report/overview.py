"""A report's summary and its tables of runs and machines."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from benchsuite.analysis.verdict import LATEST
from benchsuite.document.blocks import Block, Only, Paragraph, Prose, Quoted, Section
from benchsuite.document.table import EMPTY, Cell, Table, byte_size, count, decimal, interval, numeric, words
from benchsuite.report import findings
from benchsuite.report.data import ReportData, Row
from benchsuite.report.text.run import metric_cell, peak_bytes, throughput_cell
from benchsuite.report.text.suite import suite_in
from benchsuite.report.text.sweep import sweep_sections
from benchsuite.results.comparison import Comparison
from benchsuite.results.result import Result
from benchsuite.results.store import started
from benchsuite.results.units import counted

_TONES = {
    **dict.fromkeys(["slower", "broken", "failed", "oom", "timeout", "crashed"], "bad"),
    **dict.fromkeys(["more memory", "more FLOPs", "missing", "no result", "cancelled"], "doubt"),
    **dict.fromkeys(["faster", "fixed"], "good"),
}
_PROBLEMS = ("broken", "slower", "failed", "more memory", "more FLOPs", "missing", "cancelled", "no result")
_RUN_COLUMNS = (
    *("Model", "Test", "Device", "Batch", "Precision", "Settings", "Status", "Verdict", "Ratio", "Ratio's interval"),
    *("By layers", "Old ms", "New ms", "Step ms", "95% interval", "Throughput", "Peak memory"),
    *("GPU busy", "Energy per sample"),
)


class Problem(NamedTuple):
    word: str
    row: Row


def tone(word: str | None) -> str:
    return _TONES.get(word or "", "")


def problem_of(row: Row) -> str | None:
    comparison, result = row.comparison, row.result
    if row.stale and not comparison:
        return None
    if comparison and comparison.alarming:
        return "broken" if comparison.failed_check and comparison.verdict != "slower" else comparison.verdict
    if result and result.failed:
        return "cancelled" if result.status == "cancelled" else "failed"
    if comparison and (grown := comparison.regressions(["memory", "flops"])):
        return "more memory" if grown[0] == "memory" else "more FLOPs"
    if comparison and comparison.verdict == "missing":
        return "missing"
    return "no result" if row.status == "no result" else None


def problems(report: ReportData) -> list[Problem]:
    """The most serious first. Slowdowns are sorted by size."""
    found = [Problem(word, row) for row in report.rows if (word := problem_of(row))]

    def severity(problem: Problem) -> tuple[int, float]:
        comparison = problem.row.comparison
        return _PROBLEMS.index(problem.word), -((comparison and findings.size(comparison)) or 0)

    return sorted(found, key=severity)


def headline(report: ReportData) -> str:
    counts = Counter(problem.word for problem in problems(report))
    phrases = {"more memory": "with more memory", "more FLOPs": "with more FLOPs", "no result": "with no result"}
    verdicts = Counter(comparison.verdict for comparison in report.comparisons)
    is_checked = bool(verdicts.keys() & {"same", "inconclusive", "faster", "slower"})
    reasons = {
        "had no baseline": verdicts["added"],
        "could not be compared": sum(
            findings.verdict_word(one) == "incomparable" and bool(one.new_ms) for one in report.comparisons
        ),
        "could not run": sum(result.status == "unsupported" and not result.failed for result in report.results),
    }
    unchecked = " and ".join(f"{number:,} {reason}" for reason, number in reasons.items() if number)
    if counts:
        text = ", ".join(f"{number:,} {phrases.get(word, word)}" for word, number in counts.items())
        if unchecked and is_checked:
            text += f"; {unchecked}"
    elif is_checked:
        text = "No regression is open" if report.every_result else "No regression was found"
        if unchecked:
            text += f", but {unchecked}"
    elif suite := report.suite or suite_in(report.results):
        text = suite.headline()
    elif ratios := [one.ratio for one in report.comparisons if one.ratio and findings.is_of_two_machines(one)]:
        text = f"The new machine is {1 / ratios[0]:.2f}× as fast"
    elif any(result.timing for result in report.results):
        text = "No run failed, but nothing was compared"
    else:
        text = "Nothing was measured" if report.results else "Nothing was compared"
    if accepted := sum(one.accepted and one.verdict == "slower" for one in report.comparisons):
        text += f"; {counted(accepted, 'accepted slowdown')}"
    slowdowns = sum(change.verdict == "slower" and not change.node for change in report.changes or ())
    return f"{text}; {counted(slowdowns, 'slowdown')} over time" if slowdowns else text


def summary(report: ReportData) -> list[Paragraph]:
    lines = []
    if statuses := Counter(row.status for row in report.rows if row.status and not row.stale):
        what = "Each benchmark's last run" if report.every_result else f"{statuses.total():,} run(s)"
        moments = sorted(map(run_day, report.results))
        span = " to ".join(dict.fromkeys(moments[:1] + moments[-1:]))
        counts = ", ".join(f"{number:,} {status}" for status, number in statuses.most_common())
        lines.append(f"{what}{f', started {span} UTC' if span else ''}: {counts}.")
    if comparisons := report.comparisons:
        opening = "Verdicts"
        if report.against:
            opening = Prose("Against ", LATEST if report.against == LATEST else Quoted(report.against))
        lines.append(Prose(opening, f": {findings.tally(comparisons, report.threshold)}."))
    else:
        lines.append("There is no comparison with earlier results.")
    if stale := sum(row.stale and not row.comparison for row in report.rows):
        lines.append(f"{stale:,} more last ran over a week earlier. They are listed without a verdict.")
    return [Paragraph(Prose(line), "muted") for line in lines]


def side_by_side(report: ReportData) -> Iterator[Section]:
    """Yield the table against the baseline, and that of the report's own machines and modes."""
    if report.suite:
        is_of_machines = any(map(findings.is_of_two_machines, report.comparisons))
        yield replace(report.suite.section(each_run=is_of_machines), title=Prose("Against the baseline"))
    if suite := suite_in(report.results):
        yield suite.section(each_run=True)


def sections(report: ReportData) -> list[Block]:
    """List the sections that compare the runs of one sweep. Of a results folder, each comes from its newest sweep."""
    by_title: dict[str, Block] = {}
    for results in [report.results] if report.sweeps is None else report.sweeps:
        for at, block in enumerate(sweep_sections(results)):
            section = block.block if isinstance(block, Only) else block
            by_title.setdefault(section.title if isinstance(section, Section) else str(at), block)
    return list(by_title.values())


def run_day(result: Result) -> str:
    return f"{started(result):%Y-%m-%d %H:%M}"


def _measured(result: Result) -> dict[str, Cell]:
    timing = result.timing
    if timing is None:
        return {}
    return {
        "GPU busy": metric_cell("busy_share", result),
        "Energy per sample": metric_cell("energy_per_sample_j", result),
        "Step ms": decimal(timing.step_ms),
        "95% interval": interval(timing.ci95_ms),
        "Throughput": throughput_cell(timing),
        "Peak memory": byte_size(peak_bytes(result)),
    }


def _judged(comparison: Comparison, *, alone: bool) -> dict[str, Cell]:
    return {
        "Verdict": Cell(word := findings.verdict_word(comparison), own=True, tone=tone(word)),
        "Old ms": decimal(comparison.old_ms) if alone else EMPTY,
        "New ms": decimal(comparison.new_ms) if alone else EMPTY,
        "Ratio": decimal(comparison.ratio),
        "Ratio's interval": interval(comparison.ci95),
        "By layers": decimal(comparison.layer_ratio),
    }


def _run_cells(row: Row, *, dated: bool) -> dict[str, Cell]:
    benchmark, result = row.benchmark, row.result
    cells = {
        "Model": words(benchmark.model),
        "Test": words(benchmark.test),
        "Device": words(benchmark.device),
        "Batch": words("auto") if row.batch_is_unknown else count(benchmark.batch_size),
        "Precision": words(benchmark.precision),
        "Settings": words(findings.modes_of(benchmark, row.remarks)),
    }
    if row.status:
        cells["Status"] = Cell(row.status, own=True, tone=tone(row.status), hint=(result and result.error) or "")
    if row.comparison:
        cells |= _judged(row.comparison, alone=result is None)
    if result:
        cells |= _measured(result)
        cells["Warnings"] = count(len(result.warnings))._replace(hint=" ".join(result.warnings))
        cells["Last run"] = (
            Cell(run_day(result)[:10], started(result).timestamp(), hint=run_day(result)) if dated else EMPTY
        )
    return cells


def runs_table(report: ReportData) -> Table:
    """Make one row for each row of the report, in the same order."""
    return Table.of((_run_cells(row, dated=bool(report.every_result)) for row in report.rows), _RUN_COLUMNS)


def machines_section(results: Sequence[Result]) -> Section | None:
    """List each host and accelerator. A fact that differs between its runs is given with all its values."""
    groups = defaultdict(list)
    for result in results:
        if machine := result.machine:
            groups[machine.hostname, machine.slurm and machine.slurm.node, machine.device_name].append(machine)
    records = []
    for (host, node, device), machines in groups.items():
        facts: dict[str, list[object]] = {
            "CPU": [machine.cpu for machine in machines],
            "Threads": [machine.threads for machine in machines],
            "Accelerator": [device],
            "Driver": [gpu.driver for machine in machines for gpu in machine.gpus or ()],
            "torch": [(machine.packages or {}).get("torch") for machine in machines],
            "Python": [machine.python for machine in machines],
            "System": [machine.os for machine in machines],
            "Partition": [machine.slurm and machine.slurm.partition for machine in machines],
        }
        records.append(
            {
                "Host": words(host if node in (None, host) else f"{host} ({node})"),
                "Runs": count(len(machines)),
                "Cores": numeric(machines[-1].logical_cores),
                "Memory": byte_size(machines[-1].memory_bytes),
            }
            | {name: words(", ".join(dict.fromkeys(map(str, filter(None, facts[name]))))) for name in facts}
        )
    table = Table.of(records, ("Host", "Runs", "CPU")).named("Machines")
    return Section(Prose("Machines"), [table]) if records else None
