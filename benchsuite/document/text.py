"""Writes a document as text for a terminal or a log, and rows as CSV."""

import csv
import io
import json
import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO

from benchsuite.document.blocks import Block, Bullets, Facts, Folded, Notes, Only, Paragraph, Preformatted, Section
from benchsuite.document.table import Table
from benchsuite.results.units import printable

LABEL_WIDTH = 14
BOLD = "1"
# The minimum share for each ANSI colour: red, then yellow.
_HEAT = ((0.2, "31"), (0.05, "33"))
# A spreadsheet evaluates a cell that starts with one of these.
_FORMULA_STARTS = ("=", "+", "-", "@")


def as_text(*blocks: Block) -> str:
    texts = ("\n".join(lines_of(block)) for block in blocks)
    return "\n\n".join(filter(None, texts))


def lines_of(block: Block) -> Iterator[str]:
    match block:
        case Paragraph(text):
            yield printable(text)
        case Notes(lines):
            yield from map(printable, lines)
        case Bullets(lines):
            yield from (f"  {printable(line)}" for line in lines)
        case Preformatted(text):
            yield from map(printable, text.split("\n"))
        case Facts():
            yield from map(printable, _fact_lines(block))
        case Table():
            yield from _table_lines(block)
        case Section(title, blocks) | Folded(title, blocks):
            if title:
                yield printable(title)
            for inner in blocks:
                yield from lines_of(inner)
        case Only(formats, inner) if "text" in formats:
            yield from lines_of(inner)


def _fact_lines(facts: Facts) -> Iterator[str]:
    for label, value in facts.values.items():
        first, *rest = [value] if isinstance(value, str) else value
        yield f"{label}:".ljust(LABEL_WIDTH) + first
        yield from (" " * LABEL_WIDTH + line for line in rest)


def _width(text: str) -> int:
    """Count a terminal's columns. A Chinese character takes two, and a combining accent none."""
    if text.isascii():
        return len(text)
    wide = sum(unicodedata.east_asian_width(char) in ("W", "F") for char in text)
    return len(text) + wide - sum(unicodedata.category(char) in ("Mn", "Me") for char in text)


def _table_lines(table: Table) -> Iterator[str]:
    if not table.columns:
        return
    rows = [[printable(cell.text) for cell in row] for row in table.rows]
    margin = 0 if table.compact else 2
    widths = [
        max([_width(header) + margin, *map(_width, texts)]) for header, *texts in zip(table.headers, *rows, strict=True)
    ]
    for row in (table.headers, ["-" * width for width in widths], *rows):
        padded = []
        for text, width, column in zip(row, widths, table.columns, strict=True):
            padding = " " * (width - _width(text))
            padded.append(padding + text if column.is_numeric else text + padding)
        yield "  ".join(padded).rstrip()


def wants_color(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def painted(text: str, code: str | None) -> str:
    return f"\x1b[{code}m{text}\x1b[0m" if code else text


def heat(share: float | None) -> str | None:
    """Choose the colour for a share of the step."""
    return next((code for minimum, code in _HEAT if (share or 0) >= minimum), None)


def _csv_cell(value: Any) -> Any:
    if isinstance(value, list):
        return json.dumps(value)
    if not isinstance(value, str):
        return value
    return f"'{printable(value)}" if value.lstrip().startswith(_FORMULA_STARTS) else printable(value)


def as_csv(columns: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    """Write unrounded values. None is an empty cell, a list is JSON, and no text can become a formula."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([columns, *(map(_csv_cell, row) for row in rows)])
    return text.getvalue()
