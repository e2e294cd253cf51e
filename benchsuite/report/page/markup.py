"""Makes text safe for the page: markup is escaped, and control characters are made printable."""

import json
from collections.abc import Sequence
from functools import lru_cache
from html import escape
from typing import Any

from markupsafe import Markup

from benchsuite.report.grid import Cell
from benchsuite.results.units import printable


def as_text(value: Any) -> Any:
    """Applied to everything that a template prints. `Markup` passes unchanged."""
    return printable(value) if type(value) is str else value


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [item if type(item) in (int, float) else _plain(item) for item in value]
    return as_text(value)


def script_data(data: dict[str, Any]) -> Markup:
    """Without a "<", nothing can end the element that holds it."""
    return Markup(json.dumps(_plain(data), separators=(",", ":")).replace("<", "\\u003c"))


@lru_cache(4096)
def _cell(cell: Cell, is_numeric: bool) -> str:
    text = escape(printable(cell.text))
    attributes = ' class="n"' * is_numeric + ("" if cell.key is None else f' data-key="{cell.key:.10g}"')
    attributes += f' title="{escape(printable(cell.hint))}"' if cell.hint else ""
    return f'<td{attributes}><b class="{cell.tone}">{text}</b></td>' if cell.tone else f"<td{attributes}>{text}</td>"


def cells(row: Sequence[Cell], is_numeric: Sequence[bool]) -> Markup:
    """A large sweep has half a million cells, and a template is too slow for that."""
    return Markup("".join(map(_cell, row, is_numeric)))
