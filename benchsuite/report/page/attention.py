"""The cards of the runs that need attention. Runs that failed for one cause share a card."""

import re
from collections import defaultdict
from collections.abc import Hashable

from benchsuite.analysis.baseline.verdicts import RUNS_AGAIN
from benchsuite.report import overview
from benchsuite.report.data import ReportData, Row
from benchsuite.report.overview import Problem


def cause_of(row: Row) -> str | None:
    """A run's error, without the path of its log."""
    result = row.result
    return f"{result.status}: {re.sub(r' [(]log: .*[)]$', '', result.error)}" if result and result.error else None


def cards(report: ReportData) -> list[list[list[Problem]]]:
    """By kind of problem, so that many cards of one kind cannot hide another kind."""
    by_kind: dict[str, dict[Hashable, list[Problem]]] = defaultdict(lambda: defaultdict(list))
    for problem in overview.problems(report):
        # Sizes, addresses, job ids and the model's own name differ between runs that have the same cause.
        cause = (cause_of(problem.row) or "").replace(problem.row.benchmark.model, "")
        key = re.sub(r"0x[0-9a-f]+|[0-9][0-9,.]*", "", cause) or (
            "" if problem.word == "no result" else id(problem.row)
        )
        by_kind[problem.word][key].append(problem)
    return [sorted(same.values(), key=len, reverse=True) for same in by_kind.values()]


def improved(report: ReportData) -> list[tuple[str, Row]]:
    found = [
        ("fixed" if RUNS_AGAIN in row.comparison.notes else row.comparison.verdict, row)
        for row in report.rows
        if row.comparison
    ]
    return [(word, row) for word, row in found if word in ("fixed", "faster")]


def filter_words(row: Row) -> str:
    """What the filter finds in a row, besides its cells: its names on the page and in a terminal, and its problem."""
    names = [row.label, row.spec.label if row.spec else None]
    return " ".join(filter(None, [*names, overview.problem_of(row), "out of memory" * (row.status == "oom")]))
