"""The first view of a page with several runs: what needs attention, and the table of all runs."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from benchsuite.analysis.changes import grouped
from benchsuite.analysis.verdict import RUNS_AGAIN
from benchsuite.document.blocks import Block, Bullets, Folded, Notes, Paragraph, Section
from benchsuite.document.html import Content, bullets, element, folded, joined
from benchsuite.document.table import Html, Table
from benchsuite.report import findings, overview
from benchsuite.report.causes import cause_key, cause_of
from benchsuite.report.data import ReportData, Row
from benchsuite.report.overview import Problem, tone
from benchsuite.report.page.pieces import RatioScale, badge, explained, log_end, muted, since, sparkline
from benchsuite.report.text.comparison import cause_line
from benchsuite.results.comparison import Change, Comparison, Difference

# Further cards of one kind are folded away, and so is a card's list if it has more runs.
MAX_OPEN_CARDS, MAX_OPEN_RUNS = 6, 12
MAX_CULPRITS = 3


@dataclass(frozen=True)
class Front:
    report: ReportData
    # The address of each row's view, by the row's id().
    links: Mapping[int, str]
    # Whether some runs have no view, because the page holds no more.
    is_full: bool

    def blocks(self) -> list[Block]:
        report = self.report
        differences = findings.environment_lines(report.comparisons)
        return [
            Paragraph(report.title, "eyebrow"),
            element("h1", overview.headline(report), tabindex=-1),
            *overview.summary(report),
            Notes(report.notes, "notice"),
            self._needs_attention(),
            *overview.side_by_side(report),
            self._improved(),
            Section("What differs from the baseline", [Bullets(differences)]) if differences else None,
            self._changes_over_time(),
            *map(self._with_links, overview.sections(report)),
            self._benchmarks(),
            overview.machines_section(report.results),
        ]

    def _linked(self, text: str, row: Row | None) -> Content:
        link = self.links.get(id(row))
        return element("a", text, href=f"#{link}") if link else text

    def _with_links(self, block: Block) -> Block:
        """Link the first cell of each row that stands for a run."""
        if isinstance(block, Section):
            return replace(block, blocks=list(map(self._with_links, block.blocks)))
        if not (isinstance(block, Table) and block.result_ids):
            return block
        rows = {row.result.id: row for row in self.report.rows if row.result}
        named = zip(block.rows, block.result_ids, strict=True)
        return block.with_row_names(joined(self._linked(cells[0].text, rows.get(id))) for cells, id in named)

    def _needs_attention(self) -> Section | None:
        common, blocks = findings.everywhere(self.report.comparisons), []
        for groups in _by_kind_and_cause(overview.problems(self.report)):
            cards = [self._shared_card(group) if group[1:] else self._own_card(group[0], common) for group in groups]
            blocks.append(_cards(cards))
        return Section("Needs attention", blocks) if blocks else None

    def _shared_card(self, group: Sequence[Problem]) -> Html:
        word, first = group[0]
        cause, runs = cause_of(first.result) if first.result else None, []
        comparisons = [row.comparison for _, row in group if row.comparison]
        shared = (fact for one in comparisons[:1] for fact in one.differences)
        changes = [fact for fact in shared if all(fact in one.differences for one in comparisons)]
        for _, row in group:
            start = row.comparison.since if row.comparison else None
            runs.append([self._linked(row.label, row), _aside(f"since {start.date[:10]}") if start else None])
        return element(
            "li",
            element("h3", badge(word), f" {len(group)} runs with one cause" if cause else f" {len(group)} runs"),
            Paragraph(cause, "error") if cause else None,
            log_end(first),
            Bullets(list(map(findings.difference, changes))),
            since(comparisons[0]) if comparisons else None,
            Folded("The runs", [bullets(runs)], is_open=len(group) <= MAX_OPEN_RUNS),
            class_=f"card {tone(word)}",
        )

    def _own_card(self, problem: Problem, common: Sequence[Difference]) -> Html:
        word, row = problem
        comparison, result = row.comparison, row.result
        heading: list[Content] = [badge(word), " ", self._linked(row.label, row)]
        body: list[Content] = []
        if result and result.error:
            body += [Paragraph(f"{result.status}: {result.error}", "error"), log_end(row)]
        elif comparison and word == "broken":
            body.append(Bullets(comparison.warnings, "error"))
        if comparison:
            body += _evidence(comparison, common)
        if comparison and word == "slower":
            how = (" ", element("small", "by layers")) if comparison.by_layers else None
            heading += [" ", element("span", f"{(findings.size(comparison) or 1) - 1:+.1%}", how, class_="size")]
            if warnings := comparison.warnings:
                body.append(folded(f"{len(warnings)} warning(s) on these runs", Bullets(warnings), style="notice"))
        if result and self.report.every_result:
            body.append(muted(f"Last run {overview.run_day(result)} UTC"))
        return element("li", element("h3", heading), body, class_=f"card {tone(word)}")

    def _improved(self) -> Section | None:
        items: list[Content] = []
        for row in self.report.rows:
            if comparison := row.comparison:
                word = "fixed" if RUNS_AGAIN in comparison.notes else comparison.verdict
                if word in ("fixed", "faster"):
                    items.append(
                        [badge(word), " ", self._linked(row.label, row), _aside(findings.ratio_line(comparison))]
                    )
        return Section("Fixed or faster", [bullets(items, "plain")]) if items else None

    def _changes_over_time(self) -> Section | None:
        if self.report.changes is None:
            return None
        rows = {change.new_id: row for row in self.report.rows if row.trend for change in row.trend.changes}
        cards = [self._cause_card(group, rows) for group in reversed(grouped(self.report.changes))]
        nothing = muted("No lasting change was found. A new level needs two runs before it and two after.")
        return Section("Changes over time", [_cards(cards) if cards else nothing])

    def _cause_card(self, group: Sequence[Change], rows: Mapping[str | None, Row]) -> Html:
        items = (
            [
                self._linked(findings.label(change), rows.get(change.new_id)),
                _aside(findings.ratio_line(change)),
                _culprits(change, MAX_CULPRITS if len(group) == 1 else 1),
            ]
            for change in group
        )
        word = "accepted" if all(change.accepted for change in group) else group[0].verdict
        heading = cause_line(group), (" ", badge(word)) if word == "accepted" else None
        return element("li", element("h3", heading), bullets(items), class_=f"card cause {tone(word)}")

    def _row_name(self, row: Row) -> Html:
        model, problem = row.benchmark.model, overview.problem_of(row)
        return joined(
            element("span", self._linked(model, row), class_="name"),
            element("small", row.label.removeprefix(model), class_="narrow"),
            [" ", badge(problem)] if problem else None,
        )

    def _benchmarks(self) -> Section:
        rows, comparisons = self.report.rows, self.report.comparisons
        table = overview.runs_table(self.report)
        alike = {
            header: table.cells_of(header)[0].text
            for header in ("Device", "Precision", "Settings")
            if header in table.headers and len(set(table.cells_of(header))) == 1
        }
        table = table.without(alike).with_row_names(map(self._row_name, rows))
        table = replace(table, name="Benchmarks", has_filter=True, keywords=list(map(_keywords, rows)))
        if any(row.trend for row in rows):
            lines = (sparkline(row.trend) if row.trend else None for row in rows)
            table = table.with_pictures("Model", joined("Trend"), lines)
        notes = [explained([*map(findings.verdict_word, comparisons), *(row.status for row in rows)])]
        if scale := RatioScale.of(comparisons):
            table = table.with_pictures("Ratio", scale.ticks(), (scale.bar(row.comparison) for row in rows))
            legend = "The ratio is the new time divided by the old time. The bar is its 95% interval."
            if "By layers" in table.headers:
                legend += (
                    " The ring is the ratio from the changed layers alone, which is more reliable on a noisy machine."
                )
            notes.append(muted(legend))
        if self.is_full:
            limit = f"Only {len(self.links)} runs have a view here. For any other run, use "
            notes.append(muted(limit, element("code", "benchsuite report FILE"), "."))
        return Section("Benchmarks", [table, *notes], remark=f"all {', '.join(alike.values())}" if alike else "")


def _by_kind_and_cause(problems: Sequence[Problem]) -> list[list[list[Problem]]]:
    """Group runs with one cause to share a card. The kinds stay apart, so that one kind cannot hide another."""
    by_kind: dict[str, dict[Hashable, list[Problem]]] = defaultdict(lambda: defaultdict(list))
    for problem in problems:
        key: Hashable = "" if problem.word == "no result" else id(problem.row)
        if (result := problem.row.result) and result.error:
            key = cause_key(result)
        by_kind[problem.word][key].append(problem)
    return [sorted(same.values(), key=len, reverse=True) for same in by_kind.values()]


def _cards(cards: Sequence[Html]) -> Html:
    shown, rest = cards[:MAX_OPEN_CARDS], cards[MAX_OPEN_CARDS:]
    more = folded(f"{len(rest)} more", element("ul", rest, class_="cards")) if rest else None
    return joined(element("ul", shown, class_="cards"), more)


def _aside(text: str | None) -> Html:
    return joined(" ", element("span", text, class_="muted"))


def _culprits(comparison: Comparison, shown: int) -> Bullets:
    """List the layers and kinds that changed most."""
    lines = list(findings.layer_lines(comparison, max_layers=None))
    if len(lines) > shown:
        lines[shown:] = [f"and {len(lines) - shown} more"]
    return Bullets(lines, "culprits")


def _evidence(comparison: Comparison, common: Sequence[Difference]) -> Iterator[Block]:
    yield _culprits(comparison, MAX_CULPRITS)
    if comparison.ratio:
        yield muted(f"{findings.ratio_line(comparison)}. {' '.join(comparison.notes)}")
    yield Bullets(list(findings.growth_lines(comparison)))
    yield Bullets([findings.difference(fact) for fact in comparison.differences if fact not in common])
    yield since(comparison)


def _keywords(row: Row) -> str:
    """List what the filter finds in a row besides its cells: its names here and in a terminal, and its problem."""
    names = [row.label, row.spec.label if row.spec else None]
    return "|".join(filter(None, [*names, overview.problem_of(row), "out of memory" if row.status == "oom" else None]))
