"""A report as Markdown."""

from collections.abc import Iterator

from benchsuite.analysis.history.causes import grouped
from benchsuite.profiler.advice.adviser import advise
from benchsuite.report import findings, overview
from benchsuite.report.data import ReportData, Row
from benchsuite.report.export.markdown import bullets, code, details, fenced, table
from benchsuite.report.grid import Grid
from benchsuite.report.text import nodes
from benchsuite.report.text.comparison import history_text
from benchsuite.report.text.run import run_text
from benchsuite.report.text.scaling import scalings
from benchsuite.report.text.serving import servings


def _grid(grid: Grid) -> str:
    return table(grid.headers, ([cell.text if cell.own else code(cell.text) for cell in row] for row in grid.rows))


def _findings(report: ReportData) -> Iterator[str]:
    common = findings.everywhere(report.comparisons)
    improved = [
        overview.Problem(row.comparison.verdict, row)
        for row in report.rows
        if row.comparison and row.comparison.verdict == "faster" and not overview.problem_of(row)
    ]
    for word, row in overview.problems(report) + improved:
        comparison, result = row.comparison, row.result
        lines = [*filter(None, [findings.ratio_line(comparison)]), *details(comparison, common)] if comparison else []
        if result and result.error and not (comparison and f"new:{result.status}" in comparison.warning_codes):
            lines.append(code(f"{result.status}: {result.error}"))
        yield bullets(f"**{word}**: {code(row.label)}", lines)
    if lines := findings.environment_lines(report.comparisons, code):
        yield bullets("**What differs**", lines)


def _single_run(row: Row) -> Iterator[str]:
    if result := row.result:
        yield fenced(run_text(result))
        if result.profile:
            yield fenced(advise(result.profile, result.spec, result.timing.median_ms if result.timing else None).text())


def report_markdown(report: ReportData) -> str:
    blocks = [f"# {overview.headline(report)}", code(report.title), *overview.summary(report, code)]
    blocks += (line for comparison in report.comparisons for line in findings.side_lines(comparison, code))
    blocks += [*map(code, report.notes), *_findings(report)]
    if report.changes is not None:
        newest_first = grouped(report.changes)[::-1]
        blocks += ["## Changes over time", fenced(history_text(newest_first)) if newest_first else "None was found."]
    blocks += ["## Benchmarks", _grid(overview.runs_grid(report))]
    for serving in servings(report.results):
        blocks += [f"## {code(serving.title)}", _grid(serving.grid()), *map(code, serving.notes())]
    for scaling in scalings(report.results):
        blocks += [f"## {code(scaling.title)}", _grid(scaling.grid()), *scaling.notes()]
    rankings = nodes.rankings_of(report.results)
    for ranking in rankings:
        blocks += [f"## {code(nodes.title(ranking))}", _grid(nodes.grid(ranking)), *map(code, nodes.notes(ranking))]
    blocks += map(code, nodes.conclusions(rankings, report.results))
    if len(report.rows) == 1:
        blocks += _single_run(report.rows[0])
    if (machines := overview.machines_grid(report.results)).rows:
        blocks += ["## Machines", _grid(machines)]
    return "\n\n".join(blocks) + "\n"
