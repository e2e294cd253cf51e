"""Writes a document as HTML. Every string is escaped and made printable, and only `Html` passes unchanged."""

import json
from collections.abc import Iterable
from functools import lru_cache
from html import escape
from typing import Any, Literal

from benchsuite.document.blocks import (
    Block,
    Bullets,
    Chart,
    Facts,
    Folded,
    Notes,
    Only,
    Paragraph,
    Preformatted,
    Section,
)
from benchsuite.document.table import Cell, Column, Html, Table
from benchsuite.results.units import printable

Content = str | Block | Iterable["Content"]
_WITHOUT_END_TAG = ("br", "input")


def element(tag: str, *content: Content, **attributes: str | float | None) -> Html:
    """Make an element. `class_` and `aria_label` stand for `class` and `aria-label`, and None for no attribute."""
    written = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{_escaped(str(value))}"'
        for name, value in attributes.items()
        if value is not None
    )
    return Html(f"<{tag}{written}>" if tag in _WITHOUT_END_TAG else f"<{tag}{written}>{as_html(content)}</{tag}>")


def joined(*content: Content) -> Html:
    return Html(as_html(content))


def as_html(content: Content) -> str:
    if content is None:
        return ""
    if isinstance(content, Html):
        return content.markup
    if isinstance(content, str):
        return _escaped(content)
    if isinstance(content, Iterable):
        return "".join(map(as_html, content))
    return as_html(_content_of(content))


def _escaped(text: str) -> str:
    return escape(printable(text))


def _content_of(block: Block) -> Content:
    match block:
        case Paragraph(text, style):
            return element("p", text, class_=style or None)
        case Bullets(lines, style) | Notes(lines, style):
            return bullets(lines, style)
        case Facts(values):
            pairs = ((element("dt", label), element("dd", _fact(value))) for label, value in values.items())
            return element("dl", pairs, class_="facts")
        case Preformatted(text):
            return element("pre", ((line, Html("\n")) for line in text.splitlines()), tabindex=0)
        case Table():
            return _interactive_table(block)
        case Chart(data, title, caption):
            return figure(data, title, element("div", class_="plot"), caption and element("figcaption", caption))
        case Folded(summary, blocks, is_open):
            return folded(summary, blocks, is_open=is_open)
        case Section(title, blocks):
            heading = block.page_title or title, block.remark and joined(" ", element("small", block.remark))
            if block.is_minor:
                return element("h3", heading), blocks
            return element("section", element("h2", heading), blocks)
        case Only(formats, inner) if "html" in formats:
            return inner
    return None


def bullets(items: Iterable[Content], style: str = "") -> Html | None:
    listed = [element("li", item) for item in items]
    return element("ul", listed, class_=style or None) if listed else None


def folded(summary: Content, *content: Content, is_open: bool = False, style: str = "") -> Html:
    return element("details", element("summary", summary), content, open="" if is_open else None, class_=style or None)


def _fact(value: str | list[str]) -> Content:
    first, *rest = [value] if isinstance(value, str) else value
    return first, [(element("br"), line) for line in rest]


def figure(data: dict[str, Any], title: str, *content: Content) -> Html:
    """Make a figure with the data that the page's scripts draw."""
    # Without a "<", nothing can end the element that holds the data.
    encoded = json.dumps(_printable_data(data), separators=(",", ":")).replace("<", "\\u003c")
    script = element("script", Html(encoded), type="application/json")
    return element("figure", script, content, data_chart=data["kind"], aria_label=title)


def _printable_data(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _printable_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [item if type(item) in (int, float) else _printable_data(item) for item in value]
    return printable(value) if isinstance(value, str) else value


def standalone_table(table: Table, caption: str) -> Html:
    """Make a table that needs neither the page's style sheet nor its scripts, as in a notebook."""
    # The classes keep a notebook from reading dollar signs as mathematics.
    classes = "tex2jax_ignore mathjax_ignore"
    content = element("caption", caption), _head_and_body(table, standalone=True)
    return element("table", content, class_=classes, style="font-family:monospace")


def _interactive_table(table: Table) -> Html:
    tools = None
    if table.has_filter:
        search = element("input", type="search", placeholder="Filter", aria_label=f"Filter {table.name.lower()}")
        tools = element("div", search, element("output", aria_live="polite"), class_="tools")
    whole = element("table", _head_and_body(table, standalone=False))
    style = "scroll tall" if table.has_filter else "scroll"
    scroller = element("div", whole, class_=style, tabindex=0, role="region", aria_label=table.name)
    return element("div", tools, scroller, class_="grid")


def _head_and_body(table: Table, *, standalone: bool) -> Content:
    headers = (_cell(_header(column, standalone), "col", column.is_numeric, standalone) for column in table.columns)
    rows = []
    for at, row in enumerate(table.rows):
        cells = (
            _cell(cell, None if number else "row", column.is_numeric, standalone)
            for number, (cell, column) in enumerate(zip(row, table.columns, strict=True))
        )
        rows.append(element("tr", Html("".join(cells)), data_words=table.keywords[at] if table.keywords else None))
    return element("thead", element("tr", Html("".join(headers)))), element("tbody", rows)


def _header(column: Column, standalone: bool) -> Cell:
    if standalone:
        return Cell(column.header)
    return Cell(column.header, html=column.html or element("button", column.header, type="button"))


@lru_cache(4096)
def _cell(cell: Cell, scope: Literal["col", "row"] | None, is_numeric: bool, standalone: bool) -> str:
    """Write a cell, or with `scope` a header. A large sweep has half a million, and `element` is too slow for that."""
    content = cell.html.markup if cell.html else _escaped(cell.text)
    if standalone:
        tag = "th" if scope == "col" else "td"
        return f'<{tag} style="text-align:{"right" if is_numeric else "left"};white-space:pre">{content}</{tag}>'
    tag, attributes = ("th", f' scope="{scope}"') if scope else ("td", "")
    if is_numeric:
        attributes += ' class="n span"' if " – " in cell.text else ' class="n"'
    if cell.key is not None:
        attributes += f' data-key="{cell.key:.10g}"'
    if cell.hint:
        attributes += f' title="{_escaped(cell.hint)}"'
    if cell.tone:
        content = f'<b class="{cell.tone}">{content}</b>'
    return f"<{tag}{attributes}>{content}</{tag}>"
