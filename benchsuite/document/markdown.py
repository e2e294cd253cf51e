"""Writes a document as Markdown. Users' text goes into code spans, where nothing is a tag, a link or a mention."""

import re
from collections.abc import Iterable, Iterator
from html import escape

from benchsuite.document.blocks import (
    Block,
    Bullets,
    Facts,
    Folded,
    Notes,
    Only,
    Paragraph,
    Preformatted,
    Prose,
    Quoted,
    Section,
    Strong,
)
from benchsuite.document.table import Table
from benchsuite.results.units import printable


def as_markdown(title: str, *blocks: Block, level: int = 1) -> str:
    """`level` is that of the title. The sections' headings are one level below it."""
    return "\n\n".join([f"{'#' * level} {_inline(title)}", *_paragraphs(blocks, level + 1)]) + "\n"


def _paragraphs(blocks: Iterable[Block], level: int) -> Iterator[str]:
    for block in blocks:
        match block:
            case Paragraph(text):
                yield _inline(text)
            case Notes(lines):
                yield from map(_inline, lines)
            case Bullets(lines) if lines:
                yield "\n".join(f"- {_inline(line)}" for line in lines)
            case Facts(values) if values:
                yield "\n".join(_fact(label, value) for label, value in values.items())
            case Preformatted(text):
                fence = _fence(text).ljust(3, "`")
                yield "\n".join([f"{fence}text", *map(printable, text.split("\n")), fence])
            case Table() if block.columns:
                yield _table(block)
            case Section(title, inner):
                if title:
                    yield _inline(title) if block.is_minor else f"{'#' * level} {_inline(title)}"
                yield from _paragraphs(inner, level + 1)
            case Folded(summary, inner, is_open):
                yield f"<details{' open' if is_open else ''}><summary>{escape(printable(summary))}</summary>"
                yield from _paragraphs(inner, level)
                yield "</details>"
            case Only(formats, shown) if "markdown" in formats:
                yield from _paragraphs([shown], level)


def _fence(text: str) -> str:
    return "`" * (1 + max(map(len, re.findall("`+", text)), default=0))


def _code(text: str) -> str:
    text = printable(text)
    fence = _fence(text)
    # Markdown drops one space from each end, unless the text is only spaces.
    padded = len(fence) > 1 or not text or (text.strip() and text != text.strip())
    return f"{fence} {text} {fence}" if padded else f"`{text}`"


def _inline(text: str) -> str:
    return "".join(map(_part, text.parts)) if isinstance(text, Prose) else _code(text)


def _part(text: str) -> str:
    if isinstance(text, Prose | Quoted):
        return _inline(text)
    return f"**{printable(text)}**" if isinstance(text, Strong) else printable(text)


def _fact(label: str, value: str | list[str]) -> str:
    lines = [value] if isinstance(value, str) else value
    return f"- {_inline(label)}: {'; '.join(map(_inline, lines))}"


def _table(table: Table) -> str:
    rows = ([cell.text if cell.own else _inline(cell.text) for cell in row] for row in table.rows)
    lines = [table.headers, ["---"] * len(table.columns), *([text.replace("|", r"\|") for text in row] for row in rows)]
    return "\n".join(f"| {' | '.join(texts)} |" for texts in lines)
