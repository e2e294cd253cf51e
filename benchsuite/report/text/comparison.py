"""Comparisons and histories as text for a terminal."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from itertools import groupby
from statistics import geometric_mean, median

from benchsuite.analysis.history.changes import split_by_settings
from benchsuite.analysis.history.index import Index, Run
from benchsuite.report import findings, metrics
from benchsuite.report.text.tables import table
from benchsuite.results.comparison import Change, Comparison
from benchsuite.results.units import number, printable, span

SUITE_HEADERS = ("Suite", "Runs", "Geometric mean")
HISTORY_LAYERS = 3


def _block(heading: str, lines: Iterable[str]) -> str:
    return "\n".join([heading, *(f"  {line}" for line in lines)])


def _metrics_table(comparison: Comparison) -> list[str]:
    grid = metrics.changes_grid(comparison)
    return [table(grid.headers, ([cell.text for cell in row] for row in grid.rows))] if grid.rows else []


def comparison_text(comparisons: Sequence[Comparison], threshold: float) -> str:
    ordered, common = findings.by_urgency(comparisons), findings.everywhere(comparisons)
    blocks = [table(findings.HEADERS, (findings.row(comparison, str) for comparison in ordered))]
    for comparison in ordered:
        if lines := findings.details(comparison, common, printable):
            blocks.append(_block(f"{printable(findings.label(comparison))}: {comparison.verdict}", lines))
    if len(comparisons) == 1:
        blocks += _metrics_table(comparisons[0])
    if lines := findings.environment_lines(comparisons, printable):
        blocks.append(_block("What differs", lines))
    if rows := findings.suite_rows(comparisons):
        blocks.append(table(SUITE_HEADERS, rows))
    return "\n\n".join([*blocks, findings.tally(comparisons, threshold)])


def ab_text(comparison: Comparison, threshold: float) -> str:
    assert comparison.sides and comparison.pairs is not None and comparison.ratio is not None
    limit = f"{100 * threshold:g}%"
    longer = (
        f"{comparison.ratio - 1:.1%} longer than" if comparison.ratio < 2 else f"{comparison.ratio:.1f}× as long as"
    )
    meaning = {
        "slower": f"B takes {longer} A",
        "faster": f"B takes {1 - comparison.ratio:.1%} less time than A",
        "same": f"the sides differ by less than {limit}",
        "inconclusive": f"the difference may be above or below {limit}. Measure more pairs to find out",
    }
    lines = [
        printable(f"A: {number(comparison.old_ms, 3):>10} ms  {comparison.sides[0]}"),
        printable(f"B: {number(comparison.new_ms, 3):>10} ms  {comparison.sides[1]}"),
        f"Ratio B/A: {comparison.ratio:.3f} (95% interval {span(comparison.ci95)},"
        f" from {len(comparison.pairs)} pair(s) of workers)",
        f"Verdict: {comparison.verdict}: {meaning[comparison.verdict]}.",
        *comparison.notes,
        *(f"Warning: {printable(warning)}" for warning in comparison.warnings),
    ]
    blocks = ["\n".join(lines)]
    if layers := list(findings.layer_lines(comparison, printable)):
        blocks.append(_block("Layers that changed", layers))
    if counts := list(findings.growth_lines(comparison)):
        blocks.append(_block("Counts and memory", counts))
    blocks += _metrics_table(comparison)
    if comparison.differences:
        blocks.append(_block("What differs", (findings.difference(fact, printable) for fact in comparison.differences)))
    return "\n\n".join(blocks)


def cause_line(group: Sequence[Change]) -> str:
    first, models = group[0], {change.model for change in group}
    fact = first.differences[0] if first.differences else None
    cause = "with no change of environment"
    if fact:
        cause = f"without {fact.name}" if fact.new is None else f"with {fact.name} {fact.new}"
    if first.node:
        cause = f"only on the node {first.node}"
    size = geometric_mean(findings.size(change) or 1 for change in group) - 1
    return printable(
        f"{first.date[:10]}  {first.verdict}, {size:+.1%}: {first.where or 'the whole step'},"
        f" {len(models)} model{'s' * (len(models) > 1)}, {cause}  [{first.hardware}]"
    )


def _group_lines(group: Sequence[Change]) -> Iterable[str]:
    common = [fact for fact in group[0].differences if all(fact in change.differences for change in group)]
    yield from (findings.difference(fact, printable) for fact in common if not group[0].node)
    for change in group:
        yield (
            f"{printable(findings.label(change))}, from {change.date[:16].replace('T', ' ')}:"
            f" {number(change.old_ms, 3)} → {number(change.new_ms, 3)} ms,"
            f" {'paired ' * (change.method == 'pairs')}ratio {number(change.ratio, 3)} ({span(change.ci95)})"
        )
        own = (findings.difference(fact, printable) for fact in change.differences if fact not in common)
        lines = (
            *findings.layer_lines(change, printable, HISTORY_LAYERS),
            *change.notes,
            *own,
            *findings.since_lines(change, printable),
        )
        yield from (f"  {line}" for line in lines)


def history_text(groups: Sequence[Sequence[Change]]) -> str:
    return "\n\n".join(_block(cause_line(group), _group_lines(group)) for group in groups)


def commits_text(index: Index, series: dict[int, list[Run]], since: str) -> str:
    """A table for each series, with a row for each commit that has a run from the day `since` on."""
    blocks = []
    for runs in (runs for mixed in series.values() for runs in split_by_settings(mixed)):
        rows = []
        for commit, group in groupby(runs, index.commit_of):
            own = list(group)
            day = f"{datetime.fromtimestamp(own[-1].started_s, UTC):%Y-%m-%d}"
            if day >= since:
                rows.append([str(commit)[:12], day, len(own), number(median(run.median_ms for run in own), 3)])
        label = printable(findings.label_of(index.series[runs[-1].series].benchmark, runs[-1].settings))
        blocks += [f"{label}\n{table(['Commit', 'Last run', 'Runs', 'Median ms'], rows)}"] * bool(rows)
    return "\n\n".join(blocks)
