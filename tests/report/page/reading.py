"""Reads parts of a report that is open in a browser."""

import re
from dataclasses import replace

import pytest
from reported import real_profile
from simulated import Network, save

READY = "body[aria-busy=false]"


def section(page, title):
    return page.locator("section:visible", has=page.locator("h2", has_text=re.compile(f"^{title}")))


def names(table):
    return table.locator("tbody tr:visible th").evaluate_all(
        "cells => cells.map(cell => (cell.querySelector('.name') ?? cell).innerText)"
    )


def traces(figure):
    return figure.locator(".plot").evaluate("plot => plot.data")


def frames(figure):
    """The width of each frame that is drawn, by the name in its tooltip."""
    bars = traces(figure)[0]
    return {text.partition(":")[0]: width for text, width in zip(bars["hovertext"], bars["x"], strict=True)}


def span_ms(figure):
    return figure.locator(".plot").evaluate("plot => plot.layout.xaxis.range[1]")


def until_it_says(figure, text):
    figure.locator("output", has_text=text).wait_for()


def single_run(tmp_path, profile=None):
    return next(save(tmp_path / "run", replace(Network().result(), profile=profile or real_profile())).iterdir())


in_both_browsers = pytest.mark.parametrize("browser", ["chromium", "firefox"], indirect=True)
