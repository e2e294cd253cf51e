"""Rows for a terminal or a notebook."""

import os
from collections.abc import Iterator, Sequence
from html import escape
from typing import Any, TextIO

from benchsuite.profiler.render.nodes import Node
from benchsuite.results.units import MISSING, number, printable, scaled

CODE_WIDTH = 72
BOLD = "1"
# The minimum share for each ANSI colour: red, then yellow.
_HEAT = ((0.2, "31"), (0.05, "33"))


def wants_color(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def painted(text: str, code: str | None) -> str:
    return f"\x1b[{code}m{text}\x1b[0m" if code else text


def heat(share: float | None) -> str | None:
    return next((code for least, code in _HEAT if (share or 0) >= least), None)


def cell(column: str, value: Any) -> str:
    if value is None:
        return MISSING
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return printable(
            ", ".join(item if isinstance(item, str) else f"[{'×'.join(map(str, item))}]" for item in value)
        )
    if isinstance(value, str):
        return printable(f"{value[: CODE_WIDTH - 1]}…" if column == "code" and len(value) > CODE_WIDTH else value)
    if column == "share":
        return f"{value:.1%}"
    if column.endswith("_ms"):
        return number(value, 3)
    if column.endswith("_bytes"):
        return scaled(value, "B")
    return scaled(value) if column.endswith(("flops", "params", "_per_s")) else number(value).removesuffix(".00")


def branches(nodes: Sequence[Node], parent: Node | None = None, indent: str = "") -> Iterator[tuple[str, str, Node]]:
    """For each row, yield its tree lines, its name without the parent's prefix, and its node."""
    for node in nodes:
        twig, stem = ("", "") if parent is None else ("└─ ", "   ") if node is nodes[-1] else ("├─ ", "│  ")
        yield indent + twig, printable(node.name.removeprefix(f"{parent.name}." if parent else "")), node
        yield from branches(node.children, node, indent + stem)


def aligned(headers: Sequence[str], rows: Sequence[Sequence[str]], right: Sequence[bool]) -> list[str]:
    """The lines of a table. `right` says for each column whether it is aligned to the right."""
    widths = [max(map(len, cells)) for cells in zip(headers, *rows, strict=True)]
    formats = [f"{'>' if is_right else '<'}{width}" for is_right, width in zip(right, widths, strict=True)]
    return ["  ".join(map(format, line, formats)).rstrip() for line in (headers, ["-" * n for n in widths], *rows)]


class Grid:
    def __init__(self, nodes: Sequence[Node], columns: Sequence[str]) -> None:
        rows = [(lines + name, node) for lines, name, node in branches(nodes)]
        self._headers = ["name", *columns]
        self._cells = [[label, *(cell(column, node.values.get(column)) for column in columns)] for label, node in rows]
        self._shares = [node.values.get("share") for _, node in rows]
        numeric = (any(isinstance(node.values.get(column), int | float) for _, node in rows) for column in columns)
        self._right = [False, *numeric]

    def text(self, *, color: bool) -> str:
        lines, codes = aligned(self._headers, self._cells, self._right), [BOLD, None, *map(heat, self._shares)]
        return "\n".join(map(painted, lines, codes) if color else lines)

    def html(self, caption: str) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            styles = (f"text-align:{'right' if right else 'left'};white-space:pre" for right in self._right)
            tags = (f'<{tag} style="{style}">{escape(text)}</{tag}>' for text, style in zip(cells, styles, strict=True))
            return f"<tr>{''.join(tags)}</tr>"

        # The classes keep a notebook from reading dollar signs as mathematics.
        return (
            '<table class="tex2jax_ignore mathjax_ignore" style="font-family:monospace">'
            f"<caption>{escape(printable(caption))}</caption><thead>{row('th', self._headers)}</thead>"
            f"<tbody>{''.join(row('td', cells) for cells in self._cells)}</tbody></table>"
        )
