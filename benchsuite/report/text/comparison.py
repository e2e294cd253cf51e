"""Comparisons and histories as text for a terminal."""

from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from itertools import groupby
from statistics import geometric_mean, median

from benchsuite.analysis.changes import split_by_settings
from benchsuite.analysis.index import Index, Run
from benchsuite.document.blocks import Bullets, Notes, Paragraph, Section
from benchsuite.document.table import Table
from benchsuite.document.text import as_text
from benchsuite.pairing.bisection import Bisection, short
from benchsuite.report import findings
from benchsuite.report.text.suite import Suite
from benchsuite.results.comparison import Change, Comparison
from benchsuite.results.units import counted, first_few, number, printable, span

HISTORY_LAYERS = 3
MAX_CANDIDATES, MAX_FILES = 20, 12


def comparison_text(comparisons: Sequence[Comparison], threshold: float, suite: Suite | None = None) -> str:
    """With a `suite`, the runs of two machines are listed by their speed-ups, and not among the verdicts."""
    notable, quiet = findings.notable_and_quiet(comparisons, with_machines=not suite)
    common = findings.everywhere(comparisons)
    return as_text(
        Paragraph(findings.tally(comparisons, threshold)),
        findings.verdicts_table(notable) if notable else None,
        *findings.detail_sections(notable, common),
        suite.section(each_run=len(notable) + len(quiet) < len(comparisons)) if suite else None,
        findings.verdicts_table(quiet) if quiet else None,
        *findings.detail_sections(quiet, common),
        findings.metrics_section(comparisons[0]) if len(comparisons) == 1 else None,
        findings.what_differs(findings.environment_lines(comparisons)),
    )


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
        f"A: {number(comparison.old_ms, 3):>10} ms  {comparison.sides[0]}",
        f"B: {number(comparison.new_ms, 3):>10} ms  {comparison.sides[1]}",
        f"Ratio B/A: {comparison.ratio:.3f} (95% interval {span(comparison.ci95)},"
        f" from {len(comparison.pairs)} pair(s) of workers)",
        f"Verdict: {comparison.verdict}: {meaning[comparison.verdict]}.",
        *comparison.notes,
        *(f"Warning: {warning}" for warning in comparison.warnings),
    ]
    layers, counts = list(findings.layer_lines(comparison)), list(findings.growth_lines(comparison))
    return as_text(
        Notes(lines),
        Section("Layers that changed", [Bullets(layers)]) if layers else None,
        Section("Counts and memory", [Bullets(counts)]) if counts else None,
        findings.metrics_section(comparison),
        findings.what_differs(list(map(findings.difference, comparison.differences))),
    )


def cause_line(group: Sequence[Change]) -> str:
    first, models = group[0], {change.model for change in group}
    fact = first.differences[0] if first.differences else None
    cause = "with no change of environment"
    if fact:
        cause = f"without {fact.name}" if fact.new is None else f"with {fact.name} {fact.new}"
    if first.node:
        cause = f"only on the node {first.node}"
    size = geometric_mean(findings.size(change) or 1 for change in group) - 1
    return (
        f"{first.date[:10]}  {first.verdict}, {size:+.1%}: {first.where or 'the whole step'},"
        f" {counted(len(models), 'model')}, {cause}  [{first.hardware}]"
    )


def _group_lines(group: Sequence[Change]) -> Iterable[str]:
    common = [fact for fact in group[0].differences if all(fact in change.differences for change in group)]
    if not group[0].node:
        yield from map(findings.difference, common)
    for change in group:
        ratio = "paired ratio" if change.method == "pairs" else "ratio"
        yield (
            f"{findings.label(change)}, from {change.date[:16].replace('T', ' ')}:"
            f" {number(change.old_ms, 3)} → {number(change.new_ms, 3)} ms,"
            f" {ratio} {number(change.ratio, 3)} ({span(change.ci95)})"
        )
        lines = (
            *findings.layer_lines(change, HISTORY_LAYERS),
            *change.notes,
            *(findings.difference(fact) for fact in change.differences if fact not in common),
            *findings.since_lines(change),
            *findings.bisect_lines(change),
        )
        yield from (f"  {line}" for line in lines)


def history_text(groups: Sequence[Sequence[Change]]) -> str:
    return as_text(*(Section(cause_line(group), [Bullets(list(_group_lines(group)))]) for group in groups))


def commits_text(index: Index, series: dict[int, list[Run]], since: str) -> str:
    """Write a table for each series, with a row for each commit that has a run from the day `since` on."""
    sections = []
    for runs in (runs for mixed in series.values() for runs in split_by_settings(mixed)):
        rows = []
        for commit, group in groupby(runs, index.commit_of):
            own = list(group)
            day = f"{datetime.fromtimestamp(own[-1].started_s, UTC):%Y-%m-%d}"
            if day >= since:
                rows.append([str(commit)[:12], day, str(len(own)), number(median(run.step_ms for run in own), 3)])
        if rows:
            label = findings.label_of(index.shown(runs[-1]), runs[-1].settings)
            table = Table.of_rows(["Commit", "Last run", "Runs", "Step ms"], rows, right=["Step ms"])
            sections.append(Section(label, [table]))
    return as_text(*sections)


def bisection_text(found: Bisection, about: Callable[[str], str], files: Sequence[str] = ()) -> str:
    """`about` describes a commit or a version. `files` are those that the first bad commit changed."""
    if found.first_bad:
        lines = [f"First bad: {found.first_bad} {about(found.first_bad)}"]
        if files:
            lines.append(f"It changed {counted(len(files), 'file')}: {first_few(files, MAX_FILES)}")
    elif found.range:
        lines = [f"The cause is after {short(found.range[0])}, and at or before {short(found.range[1])}."]
        if found.candidates:
            lines.append("Some of these had to be skipped, so any of them may be the first bad one:")
        lines += (f"  {short(name)} {about(name)}" for name in found.candidates[:MAX_CANDIDATES])
        if rest := found.candidates[MAX_CANDIDATES:]:
            lines.append(f"  and {len(rest)} more, which --json lists")
    else:
        lines = ["There is nothing to search for."]
    if found.error:
        lines.append(f"It fails with: {found.error}")
    if found.ratio:
        against = f" to {short(found.range[0])}" if found.range else ""
        lines.append(f"Ratio{against}: {found.ratio:.3f} (95% interval {span(found.ci95)})")
    lines += [*found.notes, *(f"  {line}" for line in findings.layer_lines(found))]
    return "\n".join(map(printable, lines))
