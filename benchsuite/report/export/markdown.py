"""A report as Markdown, and a comparison as Markdown for a pull request."""

from collections.abc import Iterator, Sequence

from benchsuite.analysis.changes import grouped
from benchsuite.document.blocks import (
    Block,
    Bullets,
    Folded,
    Notes,
    Paragraph,
    Preformatted,
    Prose,
    Quoted,
    Section,
    Strong,
)
from benchsuite.document.markdown import as_markdown
from benchsuite.profiler.advice import advise
from benchsuite.report import findings, overview
from benchsuite.report.data import ReportData
from benchsuite.report.text import nodes
from benchsuite.report.text.comparison import history_text
from benchsuite.report.text.run import run_text
from benchsuite.report.text.suite import Suite
from benchsuite.results.comparison import Comparison


def comparison_markdown(comparisons: Sequence[Comparison], threshold: float, suite: Suite | None = None) -> str:
    """Runs in which nothing was found are folded away."""
    notable, quiet = findings.notable_and_quiet(comparisons, with_machines=not suite)
    return as_markdown(
        Prose(f"Benchmarks: {findings.tally(comparisons, threshold)}"),
        Notes(findings.side_lines(comparisons[0])) if len(comparisons) == 1 else None,
        findings.verdicts_table(notable) if notable else None,
        *findings.detail_sections(notable, findings.everywhere(comparisons)),
        findings.what_differs(findings.environment_lines(comparisons)),
        suite.section(each_run=len(notable) + len(quiet) < len(comparisons)) if suite else None,
        Folded(f"{len(quiet)} with no change found", [findings.verdicts_table(quiet)]) if quiet else None,
        level=3,
    )


def _problems_and_gains(report: ReportData) -> Iterator[Section]:
    common = findings.everywhere(report.comparisons)
    improved = [
        overview.Problem(row.comparison.verdict, row)
        for row in report.rows
        if row.comparison and row.comparison.verdict == "faster" and not overview.problem_of(row)
    ]
    for word, row in overview.problems(report) + improved:
        comparison, result, lines = row.comparison, row.result, []
        if comparison:
            lines = [*filter(None, [findings.ratio_line(comparison)]), *findings.details(comparison, common)]
        if result and result.error and not (comparison and f"new:{result.status}" in comparison.warning_codes):
            lines.append(f"{result.status}: {result.error}")
        yield Section(Prose(Strong(word), ": ", Quoted(row.label)), [Bullets(lines)], is_minor=True)


def _changes_over_time(report: ReportData) -> Section | None:
    if report.changes is None:
        return None
    newest_first = grouped(report.changes)[::-1]
    body = Preformatted(history_text(newest_first)) if newest_first else Paragraph(Prose("None was found."))
    return Section(Prose("Changes over time"), [body])


def _single_run(report: ReportData) -> Iterator[Block]:
    if len(report.rows) == 1 and (result := report.rows[0].result):
        yield Preformatted(run_text(result))
        if result.profile:
            advice = advise(result.profile, result)
            yield Preformatted(advice.text())


def report_markdown(report: ReportData) -> str:
    results = report.results
    return as_markdown(
        Prose(overview.headline(report)),
        Paragraph(report.title),
        *overview.summary(report),
        *(Notes(findings.side_lines(comparison)) for comparison in report.comparisons),
        Notes(report.notes),
        *_problems_and_gains(report),
        *overview.side_by_side(report),
        findings.what_differs(findings.environment_lines(report.comparisons)),
        _changes_over_time(report),
        Section(Prose("Benchmarks"), [overview.runs_table(report)]),
        *overview.sections(report),
        Notes(list(nodes.conclusions(nodes.rankings_of(results), results))),
        *_single_run(report),
        overview.machines_section(results),
    )
