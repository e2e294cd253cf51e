"""Builds the page. Each run's view and plotly.js are compressed, and the browser unpacks them when needed."""

import gzip
from base64 import b64encode
from collections import Counter
from dataclasses import replace
from functools import cache
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from string import Template
from urllib.parse import quote

from benchsuite import __version__
from benchsuite.document.html import as_html, element
from benchsuite.document.table import Html
from benchsuite.errors import UsageError
from benchsuite.report import overview
from benchsuite.report.data import ReportData, Row
from benchsuite.report.page.front import Front
from benchsuite.report.page.run import run_view

PARTS = Path(__file__).with_name("parts")
SCRIPTS = ("plot.js", "flame.js", "charts.js", "tables.js", "page.js")
# Chromium then compiles the library on another thread, which halves the time for which the page freezes.
COMPILE_AHEAD = "//# allFunctionsCalledOnLoad\n"
MAX_ROWS = 10_000
# Further runs are rows of the table only. Those that need attention come first.
MAX_VIEWS = 500


def _part(name: str) -> str:
    return (PARTS / name).read_text(encoding="utf-8")


def _packed(name: str, text: str) -> Html:
    encoded = b64encode(gzip.compress(text.encode(errors="backslashreplace"), 6, mtime=0)).decode()
    return element("script", Html(encoded), type="application/gzip", id=name)


@cache
def _packed_plotly() -> Html:
    library = (files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8")
    return _packed("plotly", COMPILE_AHEAD + library)


def _policy(script: str) -> str:
    """The browser itself then refuses any request, and any script but this one and what it loads."""
    scripts = f"'sha256-{b64encode(sha256(script.encode()).digest()).decode()}' blob: 'unsafe-eval'"
    return f"default-src 'none'; script-src {scripts}; style-src 'unsafe-inline'; img-src data: blob:"


def _with_views(report: ReportData) -> list[Row]:
    with_problems = [problem.row for problem in overview.problems(report)]
    changed = [row for row in report.rows if row.trend and row.trend.changes]
    rows = {id(row): row for row in (*with_problems, *changed, *report.rows) if row.result or row.comparison}
    return list(rows.values())[:MAX_VIEWS]


def _links(report: ReportData, with_views: list[Row]) -> dict[int, str]:
    """By the id() of each row. A link names its benchmark and its machine, so it does not depend on the other rows."""
    chosen, links, seen = set(map(id, with_views)), {}, Counter[str]()
    for row in report.rows:
        name = quote(replace(row, tag="").label.replace(" ", "/"), safe="/=:,", errors="backslashreplace")
        seen[name := f"{name}~{sha256(ascii(row.description).encode()).hexdigest()[:6]}"] += 1
        if id(row) in chosen:
            links[id(row)] = name if seen[name] == 1 else f"{name}/{seen[name]}"
    return links


def report_html(report: ReportData) -> str:
    if len(report.rows) > MAX_ROWS:
        raise UsageError(f"A page holds at most {MAX_ROWS:,} runs, not {len(report.rows):,}. Write a .csv instead.")
    first, packed = report.rows[0], []
    if len(report.rows) == 1 and (first.result or first.comparison):
        front = as_html(run_view(report, first, alone=True))
    else:
        links = _links(report, _with_views(report))
        front = as_html(Front(report, links, is_full=len(links) == MAX_VIEWS < len(report.rows)).blocks())
        for row in report.rows:
            if link := links.get(id(row)):
                packed.append(_packed(f"packed-{link}", as_html(run_view(report, row, alone=False))))
    script = "\n".join(map(_part, SCRIPTS))
    return Template(_part("page.html")).substitute(
        title=as_html(first.label if len(report.rows) == 1 else report.title),
        policy=as_html(_policy(script)),
        style=_part("page.css"),
        front=front,
        version=__version__,
        packed=as_html([packed, _packed_plotly()]),
        script=script,
    )
