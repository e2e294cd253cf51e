"""The result of a query, and its output formats."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from benchsuite.document.blocks import Paragraph
from benchsuite.document.html import as_html, standalone_table
from benchsuite.document.text import as_csv
from benchsuite.profiler.query.flames import chrome_trace, pprof_profile
from benchsuite.profiler.render.exports import Exportable
from benchsuite.profiler.render.nodes import Node, tree_table, tree_text, walk
from benchsuite.results.units import printable

if TYPE_CHECKING:
    import pandas


@dataclass(repr=False, eq=False)
class Table(Exportable):
    """Made by `Profile.query`. Print it, read `rows`, or `write` it."""

    _FORMATS = ("text", "json", "csv", "html", "trace", "pprof")

    _heading: str
    _nodes: list[Node]
    _columns: list[str]
    notes: list[str]
    _nested: bool
    # If False, the text leaves out empty columns.
    _every_column: bool
    # If True, each top node is a benchmark and not a row.
    _several: bool = False

    @classmethod
    def _joined(cls, tables: Mapping[str, "Table"]) -> "Table":
        """Join the results of one query on several benchmarks."""
        first = next(iter(tables.values()))
        tops = [Node(label, {}, children=table._nodes) for label, table in tables.items()]
        notes = [f"{label}: {note}" for label, table in tables.items() for note in table.notes]
        return cls(f"{len(tables)} benchmarks", tops, first._columns, notes, first._nested, first._every_column, True)

    @property
    def columns(self) -> list[str]:
        """The keys of each row."""
        return [*["benchmark"] * self._several, "name", *["depth"] * self._nested, *self._columns]

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The rows, in the same order as the text. `depth` is the number of a row's ancestors that are shown."""
        columns = self.columns

        def below(nodes: Sequence[Node], benchmark: str, depth: int) -> Iterator[dict[str, Any]]:
            for node in nodes:
                values = node.values | {"benchmark": benchmark, "name": node.name, "depth": depth}
                yield {column: values.get(column) for column in columns}
                yield from below(node.children, benchmark, depth + 1)

        tops = self._nodes if self._several else [Node("", {}, children=self._nodes)]
        return [row for top in tops for row in below(top.children, top.name, 0)]

    def _data(self) -> list[dict[str, Any]]:
        return self.rows

    def _shown_columns(self) -> list[str]:
        filled = {column for node in walk(self._nodes) for column, value in node.values.items() if value is not None}
        return [column for column in self._columns if self._every_column or column in filled]

    def text(self, *, color: bool = False) -> str:
        body = tree_text(self._nodes, self._shown_columns(), color=color) if self._nodes else "No row is left."
        return "\n".join([printable(self._heading), body, *map(printable, self.notes)])

    def to_csv(self) -> str:
        """A value that was not measured is an empty cell, and a list is JSON."""
        return as_csv(self.columns, (row.values() for row in self.rows))

    def to_dataframe(self) -> "pandas.DataFrame":
        import pandas

        return pandas.DataFrame(self.rows, columns=self.columns)

    def to_html(self) -> str:
        table = standalone_table(tree_table(self._nodes, self._shown_columns()), self._heading)
        html = as_html([table, map(Paragraph, self.notes)])
        return html.encode("ascii", "xmlcharrefreplace").decode()

    _repr_html_ = to_html

    def _encoded(self, format: str) -> bytes:
        match format:
            case "csv":
                return self.to_csv().encode()
            case "html":
                return f"<!doctype html><title>Profile</title>{self.to_html()}\n".encode()
            case "trace":
                return json.dumps(chrome_trace(self._nodes, self._heading)).encode()
            case "pprof":
                return pprof_profile(self._nodes)
        return super()._encoded(format)
