"""Builds the page. Each run's view and plotly.js are compressed, and the browser unpacks them when needed."""

import gzip
from base64 import b64encode
from collections import Counter
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from benchsuite import __version__
from benchsuite.analysis.history.causes import grouped
from benchsuite.errors import UsageError
from benchsuite.profiler.advice.adviser import advise
from benchsuite.profiler.render.summary import graph_break_lines, heading
from benchsuite.report import findings, metrics, overview
from benchsuite.report.data import ReportData, Row
from benchsuite.report.page import attention, charts, flames, glyphs, layers, markup, meanings
from benchsuite.report.text import nodes, ranks
from benchsuite.report.text.comparison import cause_line
from benchsuite.report.text.run import further_notes, peak_bytes, run_facts, throughput
from benchsuite.report.text.scaling import scalings
from benchsuite.report.text.serving import servings
from benchsuite.results.units import number, scaled, span

PARTS = Path(__file__).with_name("parts")
SCRIPTS = ("plot.js", "flame.js", "charts.js", "tables.js", "page.js")
# Chromium then compiles the library on another thread, which halves the time for which the page freezes.
COMPILE_AHEAD = "//# allFunctionsCalledOnLoad\n"
MOST_ROWS = 10_000
# Further runs are rows of the table only. Those that need attention come first.
MOST_VIEWS = 500


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(PARTS),
        autoescape=True,
        finalize=markup.as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": number,
        "scaled": scaled,
        "span": span,
        "tone": overview.tone,
        "json": markup.script_data,
        "cells": markup.cells,
    }
    modules = attention, findings, metrics, overview, charts, flames, glyphs, layers, meanings, nodes, ranks
    functions = (
        advise,
        cause_line,
        further_notes,
        graph_break_lines,
        heading,
        scalings,
        servings,
        peak_bytes,
        run_facts,
        throughput,
    )
    environment.globals |= {each.__name__.rpartition(".")[2]: each for each in (*modules, *functions)}
    environment.globals |= {"plain": str, "version": __version__}
    return environment


def _packed(text: str) -> Markup:
    return Markup(b64encode(gzip.compress(text.encode(errors="backslashreplace"), 6, mtime=0)).decode())


def _policy(script: str) -> str:
    """The browser itself then refuses any request, and any script but this one and what it loads."""
    scripts = f"'sha256-{b64encode(sha256(script.encode()).digest()).decode()}' blob: 'unsafe-eval'"
    return f"default-src 'none'; script-src {scripts}; style-src 'unsafe-inline'; img-src data: blob:"


def _with_views(report: ReportData) -> list[Row]:
    with_problems = [problem.row for problem in overview.problems(report)]
    changed = [row for row in report.rows if row.trend and row.trend.changes]
    rows = {id(row): row for row in (*with_problems, *changed, *report.rows) if row.result or row.comparison}
    return list(rows.values())[:MOST_VIEWS]


def _links(report: ReportData, with_views: list[Row]) -> dict[int, str]:
    """By the id() of each row. A link names its benchmark, so it still leads there when the page has other rows."""
    chosen, links, seen = set(map(id, with_views)), {}, Counter[str]()
    for row in report.rows:
        seen[name := quote(row.label.replace(" ", "/"), safe="/=:,", errors="backslashreplace")] += 1
        if id(row) in chosen:
            links[id(row)] = name if seen[name] == 1 else f"{name}/{seen[name]}"
    return links


def report_html(report: ReportData) -> str:
    if len(report.rows) > MOST_ROWS:
        raise UsageError(f"A page holds at most {MOST_ROWS:,} runs, not {len(report.rows):,}. Write a .csv instead.")
    environment = _environment()
    run_view = environment.get_template("run.html")
    first, views = report.rows[0], {}
    if len(report.rows) == 1 and (first.result or first.comparison):
        front = run_view.render(report=report, row=first, alone=True)
    else:
        links = _links(report, _with_views(report))
        for row in filter(lambda row: id(row) in links, report.rows):
            views[links[id(row)]] = _packed(run_view.render(report=report, row=row, alone=False))
        of_change = {
            change.new_id: links.get(id(row)) for row in report.rows if row.trend for change in row.trend.changes
        }
        front = environment.get_template("overview.html").render(
            report=report,
            links=[links.get(id(row)) for row in report.rows],
            link_of=lambda row: links.get(id(row)),
            of_change=of_change,
            causes=None if report.changes is None else grouped(report.changes)[::-1],
            most_views=MOST_VIEWS if len(links) == MOST_VIEWS < len(report.rows) else None,
        )
    plotly = (files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8")
    script = "\n".join((PARTS / name).read_text(encoding="utf-8") for name in SCRIPTS)
    return environment.get_template("page.html").render(
        title=first.label if len(report.rows) == 1 else report.title,
        policy=_policy(script),
        style=Markup((PARTS / "page.css").read_text(encoding="utf-8")),
        front=Markup(front),
        views=views,
        plotly=_packed(COMPILE_AHEAD + plotly),
        script=Markup(script),
    )
