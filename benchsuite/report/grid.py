"""A table as data, for the page and for Markdown."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from benchsuite.results.units import MISSING, number, scaled, span


class Cell(NamedTuple):
    """`key` is the sort value, and makes the column numeric. `own` marks our own text, which needs no quoting."""

    text: str
    key: float | None = None
    own: bool = False
    tone: str = ""
    hint: str = ""


EMPTY = Cell(MISSING, own=True)


def words(text: object) -> Cell:
    return EMPTY if text is None or text == "" else Cell(str(text))


def numeric(value: float | None, text: str | None = None) -> Cell:
    return EMPTY if value is None else Cell(text or f"{value:,g}", value, own=True)


def count(value: int | None) -> Cell:
    return numeric(value, number(value, 0))


def decimal(value: float | None) -> Cell:
    return numeric(value, number(value, 3))


def size(value: float | None, unit: str = "") -> Cell:
    return numeric(value, scaled(value, unit))


def interval(ends: tuple[float, float] | None) -> Cell:
    """It sorts by its width, as a ratio."""
    if ends is None:
        return EMPTY
    return numeric(ends[1] / ends[0] if ends[0] > 0 else 0, span(ends))


@dataclass(frozen=True)
class Grid:
    """`is_numeric` has an entry for each column."""

    headers: list[str]
    is_numeric: list[bool]
    rows: list[list[Cell]]

    @classmethod
    def of(cls, records: Iterable[Mapping[str, Cell]], order: Iterable[str] = ()) -> "Grid":
        """Without the columns that are empty in every row."""
        records = list(records)
        named = dict.fromkeys([*order, *(header for record in records for header in record)])
        columns = {header: [record.get(header, EMPTY) for record in records] for header in named}
        columns = {header: cells for header, cells in columns.items() if any(cell is not EMPTY for cell in cells)}
        is_numeric = [any(cell.key is not None for cell in cells) for cells in columns.values()]
        return cls(list(columns), is_numeric, [list(row) for row in zip(*columns.values(), strict=True)])

    def without_alike(self, headers: Container[str]) -> tuple["Grid", list[str]]:
        """Drops each of these columns that has one value in all rows. Also returns those values."""
        columns = enumerate(zip(*self.rows, strict=True))
        alike = {at: cells[0].text for at, cells in columns if self.headers[at] in headers and len(set(cells)) == 1}
        kept = [at for at in range(len(self.headers)) if at not in alike]
        rest = [[row[at] for at in kept] for row in self.rows]
        return Grid([self.headers[at] for at in kept], [self.is_numeric[at] for at in kept], rest), [*alike.values()]
