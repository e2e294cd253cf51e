"""Writes CSV in which a spreadsheet cannot mistake text for a formula."""

import csv
import io
import json
from collections.abc import Iterable, Sequence
from typing import Any

from benchsuite.results.units import printable

# A spreadsheet evaluates a cell that starts with one of these.
_FORMULA_STARTS = ("=", "+", "-", "@")


def _cell(value: Any) -> Any:
    if not isinstance(value, str):
        return json.dumps(value) if isinstance(value, list) else value
    return "'" * value.lstrip().startswith(_FORMULA_STARTS) + printable(value)


def csv_text(columns: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    """Null is an empty cell, and a list is JSON."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([columns, *(map(_cell, row) for row in rows)])
    return text.getvalue()
