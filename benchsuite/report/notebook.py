"""Results and comparisons that show themselves at Python's prompt and in a notebook."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from benchsuite.document.blocks import Paragraph
from benchsuite.document.html import Content, as_html, element, standalone_table
from benchsuite.document.table import Html, Table
from benchsuite.document.text import as_text
from benchsuite.report.data import ReportData, Row, with_tags
from benchsuite.report.export.spreadsheet import COLUMNS, values_of
from benchsuite.report.overview import runs_table
from benchsuite.report.text.comparison import ab_text
from benchsuite.report.text.run import run_text
from benchsuite.report.text.sweep import failure_lines
from benchsuite.results import comparison, result
from benchsuite.results.units import counted

if TYPE_CHECKING:
    import pandas

MAX_SHOWN = 200


def _in_notebook(content: Content) -> str:
    return as_html(content).encode("ascii", "xmlcharrefreplace").decode()


def _preformatted(text: str) -> str:
    lines = ((line, Html("\n")) for line in text.split("\n"))
    return _in_notebook(element("pre", lines, class_="tex2jax_ignore mathjax_ignore"))


class Result(result.Result):
    """One run. docs/results.md has its fields."""

    def __repr__(self) -> str:
        return run_text(self, brief=True)

    def _repr_html_(self) -> str:
        return _preformatted(repr(self))


class Results(list[Result]):
    """A list of results. Print it, or make a DataFrame of it."""

    def __init__(self, results: Iterable[result.Result]) -> None:
        super().__init__(Result(**vars(each)) for each in results)

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Results(found) if isinstance(index, slice) else found

    def __add__(self, other: Any) -> "Results":  # type: ignore[override]
        return Results([*self, *other])

    def to_dataframe(self) -> "pandas.DataFrame":
        """A row for each run, with the columns of `report -o FILE.csv`."""
        import pandas

        rows = [values_of(Row(spec=each.spec, result=each)) for each in self]
        frame = pandas.DataFrame(rows, columns=list(COLUMNS))
        return frame.assign(started_at=pandas.to_datetime(frame["started_at"], utc=True, format="ISO8601"))

    def _caption(self) -> str:
        return counted(len(self), "run") + (
            f", of which the last {MAX_SHOWN} are shown" if len(self) > MAX_SHOWN else ""
        )

    def _table(self) -> Table:
        rows = with_tags([Row(spec=each.spec, result=each) for each in self[-MAX_SHOWN:]])
        return runs_table(ReportData(title="", rows=rows, threshold=None))

    def __repr__(self) -> str:
        return as_text(Paragraph(self._caption()), self._table(), *map(Paragraph, failure_lines(self[-MAX_SHOWN:])))

    def _repr_html_(self) -> str:
        failures = map(Paragraph, failure_lines(self[-MAX_SHOWN:]))
        return _in_notebook([standalone_table(self._table(), self._caption()), failures])


@dataclass(frozen=True, kw_only=True, repr=False)
class Comparison(comparison.Comparison):
    """What `ab` found. docs/regressions.md has its fields."""

    threshold: float

    def __repr__(self) -> str:
        return ab_text(self, self.threshold)

    def _repr_html_(self) -> str:
        return _preformatted(repr(self))
