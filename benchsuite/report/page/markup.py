"""The ways in which text enters the page. Escaping disarms markup, and `printable` control characters."""

import json
from collections.abc import Sequence
from functools import lru_cache
from html import escape
from typing import Any

from markupsafe import Markup

from benchsuite.report.grid import Cell
from benchsuite.results.units import printable


def as_text(value: Any) -> Any:
    """For all that a template prints. Markup is a subclass of str, and passes."""
    return printable(value) if type(value) is str else value


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [item if type(item) in (int, float) else _plain(item) for item in value]
    return as_text(value)


def script_data(figures: dict[str, Any]) -> Markup:
    """Without a "<", nothing can end the element that holds it."""
    return Markup(json.dumps(_plain(figures), separators=(",", ":")).replace("<", "\\u003c"))


@lru_cache(4096)
def _cell(cell: Cell, among_figures: bool) -> str:
    text = escape(printable(cell.text))
    attributes = ' class="n"' * among_figures + ("" if cell.key is None else f' data-key="{cell.key:.10g}"')
    attributes += f' title="{escape(printable(cell.hint))}"' if cell.hint else ""
    return f'<td{attributes}><b class="{cell.tone}">{text}</b></td>' if cell.tone else f"<td{attributes}>{text}</td>"


def cells(row: Sequence[Cell], figures: Sequence[bool]) -> Markup:
    """A sweep has half a million, for which a template is too slow."""
    return Markup("".join(map(_cell, row, figures)))
