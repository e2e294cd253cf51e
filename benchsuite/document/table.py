"""A table as data, and the cells of its usual columns."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from benchsuite.results.units import MISSING, scaled, span


@dataclass(frozen=True, slots=True)
class Html:
    """Finished markup, made by `html.element`. Only the page shows it."""

    markup: str


class Cell(NamedTuple):
    text: str
    # The value to sort by. It makes the column numeric.
    key: float | None = None
    # True for our own words and numbers. Markdown quotes all other text.
    own: bool = False
    # Only the page shows these: a colour ("good", "bad" or "doubt"), a tooltip, and markup in place of the text.
    tone: str = ""
    hint: str = ""
    html: Html | None = None


class Column(NamedTuple):
    header: str
    is_numeric: bool = False
    # The header of a column of pictures, which cannot be sorted.
    html: Html | None = None


EMPTY = Cell(MISSING, own=True)


def words(text: object) -> Cell:
    return EMPTY if text is None or text == "" else Cell(str(text))


def numeric(value: float | None, pattern: str = "{:,g}") -> Cell:
    return EMPTY if value is None else Cell(pattern.format(value), value, own=True)


def count(value: int | None) -> Cell:
    return numeric(value, "{:,.0f}")


def decimal(value: float | None) -> Cell:
    return numeric(value, "{:,.3f}")


def percent(share: float | None) -> Cell:
    return numeric(share, "{:.1%}")


def size(value: float | None, unit: str = "") -> Cell:
    return EMPTY if value is None else Cell(scaled(value, unit), value, own=True)


def byte_size(value: float | None) -> Cell:
    return size(value, "B")


def interval(ends: tuple[float, float] | None) -> Cell:
    """Make a cell that sorts by the interval's width, as a ratio."""
    if ends is None:
        return EMPTY
    return Cell(span(ends), ends[1] / ends[0] if ends[0] > 0 else 0, own=True)


@dataclass(frozen=True)
class Table:
    columns: list[Column]
    rows: list[list[Cell]]
    # In text, a column is two characters wider than its header, unless the table is compact.
    compact: bool = False
    # On the page: its name for screen readers, whether it has a filter, and more to find in each row, parted by "|".
    name: str = ""
    has_filter: bool = False
    keywords: Sequence[str] = ()
    # If each row stands for a run: its id. The page links to it.
    result_ids: Sequence[str] = ()

    @classmethod
    def of(
        cls,
        records: Iterable[Mapping[str, Cell]],
        order: Iterable[str] = (),
        *,
        absent: Cell = EMPTY,
        compact: bool = False,
    ) -> Self:
        """Make a table from each row's cells by header, without the columns that are empty in every row.

        The headers in `order` come first. `absent` stands for a cell that a row does not have.
        """
        records = list(records)
        filled = {header for record in records for header, cell in record.items() if cell is not EMPTY}
        named = dict.fromkeys([*order, *(header for record in records for header in record)])
        headers = [header for header in named if header in filled]
        rows = [[record.get(header, absent) for header in headers] for record in records]
        columns = [Column(header, any(row[at].key is not None for row in rows)) for at, header in enumerate(headers)]
        return cls(columns, rows, compact)

    @classmethod
    def of_rows(cls, headers: Iterable[str], rows: Iterable[Iterable[str | Cell]], right: Container[str] = ()) -> Self:
        """Make a table that keeps all its columns. Those in `right` are aligned to the right."""
        cells = [[cell if isinstance(cell, Cell) else Cell(cell) for cell in row] for row in rows]
        return cls([Column(header, header in right) for header in headers], cells)

    @property
    def headers(self) -> list[str]:
        return [column.header for column in self.columns]

    def named(self, name: str, *, has_filter: bool = False) -> Self:
        return replace(self, name=name, has_filter=has_filter)

    def cells_of(self, header: str) -> list[Cell]:
        at = self.headers.index(header)
        return [row[at] for row in self.rows]

    def without(self, headers: Container[str]) -> Self:
        kept = [at for at, header in enumerate(self.headers) if header not in headers]
        rows = [[row[at] for at in kept] for row in self.rows]
        return replace(self, columns=[self.columns[at] for at in kept], rows=rows)

    def with_row_names(self, names: Iterable[Html | None]) -> Self:
        """Give the first column markup, such as links."""
        rows = [[first._replace(html=name), *rest] for (first, *rest), name in zip(self.rows, names, strict=True)]
        return replace(self, rows=rows)

    def with_pictures(self, after: str, header: Html, pictures: Iterable[Html | None]) -> Self:
        """Insert a column of pictures after the column with this header."""
        at = self.headers.index(after) + 1
        rows = [[*row[:at], Cell("", html=each), *row[at:]] for row, each in zip(self.rows, pictures, strict=True)]
        return replace(self, columns=[*self.columns[:at], Column("", html=header), *self.columns[at:]], rows=rows)
