"""The result of a query, and its output formats. Chrome's trace and pprof's profile are for flame-chart viewers."""

import gzip
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from benchsuite.document.blocks import Paragraph
from benchsuite.document.html import as_html, standalone_table
from benchsuite.document.text import as_csv
from benchsuite.errors import UsageError
from benchsuite.profiler.render.chrome import span_times
from benchsuite.profiler.render.exports import Exportable
from benchsuite.profiler.render.nodes import Node, tree_table, tree_text, walk
from benchsuite.results.units import NS_PER_MS, printable

if TYPE_CHECKING:
    import pandas
# For each column: pprof's name, pprof's unit, and the factor to that unit. Viewers show the first by default.
_SAMPLE_TYPES = {
    "total_ms": ("time", "nanoseconds", NS_PER_MS),
    "forward_ms": ("forward", "nanoseconds", NS_PER_MS),
    "backward_ms": ("backward", "nanoseconds", NS_PER_MS),
    "flops": ("flops", "count", 1),
    "allocated_bytes": ("allocated", "bytes", 1),
    "params": ("params", "count", 1),
}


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
        first = ["benchmark", "name"] if self._several else ["name"]
        return [*first, "depth", *self._columns] if self._nested else [*first, *self._columns]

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


def chrome_trace(nodes: Sequence[Node], title: str) -> dict[str, Any]:
    """Each row is a span as long as its time, inside its parent's."""
    if not any("total_ms" in node.own for node in walk(nodes)):
        raise UsageError("No row has a time, so there is no trace to write.")
    track = {"pid": 1, "tid": 1}
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", **track, "args": {"name": title}},
        {"ph": "M", "name": "thread_name", **track, "args": {"name": "rows end to end, not a timeline"}},
    ]

    def lay_out(row: Sequence[Node], now_ns: int) -> int:
        for node in row:
            span = {"ph": "X", "cat": "row", "name": node.name, **track}
            events.append(span)
            end_ns = lay_out(node.children, now_ns) + round(NS_PER_MS * node.own["total_ms"])
            span |= span_times(now_ns, end_ns)
            now_ns = end_ns
        return now_ns

    lay_out(nodes, 0)
    return {"traceEvents": [event for event in events if event.get("dur") != 0], "displayTimeUnit": "ms"}


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _message(*members: tuple[int, int | bytes]) -> bytes:
    """Encode a protocol buffer. Each field is a field number with an integer or a nested message."""
    return b"".join(
        _varint(number << 3) + _varint(value)
        if isinstance(value, int)
        else _varint(number << 3 | 2) + _varint(len(value)) + value
        for number, value in members
    )


def pprof_profile(nodes: Sequence[Node]) -> bytes:
    """Each row is a sample with its own values, and its ancestors are the stack. Field numbers follow profile.proto."""
    types = {column: kind for column, kind in _SAMPLE_TYPES.items() if any(column in node.own for node in walk(nodes))}
    if not types:
        raise UsageError("No row has a value, so there is no pprof profile to write.")
    strings: dict[str, int] = defaultdict(lambda: len(strings), {"": 0})
    locations: dict[str, int] = defaultdict(lambda: len(locations) + 1)

    def samples(row: Sequence[Node], callers: tuple[int, ...]) -> Iterator[tuple[int, bytes]]:
        for node in row:
            stack = locations[node.name], *callers
            values = ((2, round(node.own[column] * factor)) for column, (_, _, factor) in types.items())
            yield 2, _message(*((1, location) for location in stack), *values)
            yield from samples(node.children, stack)

    members: list[tuple[int, int | bytes]] = [*samples(nodes, ())]
    members += ((1, _message((1, strings[name]), (2, strings[unit]))) for name, unit, _ in types.values())
    members.append((3, _message((1, 1), (7, 1))))  # One mapping, which says that its functions are named already.
    for name, location in locations.items():
        members.append((4, _message((1, location), (2, 1), (4, _message((1, location))))))
        members.append((5, _message((1, location), (2, strings[name]))))
    members.append((14, strings[next(iter(types.values()))[0]]))
    members += ((6, text.encode(errors="replace")) for text in strings)
    return gzip.compress(_message(*members), mtime=0)
