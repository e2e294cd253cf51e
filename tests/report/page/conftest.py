"""A console message, a dialog or a network request fails the test that opened the page."""

import re
from dataclasses import replace
from functools import cache

import pytest
from readers import browsers
from report.page.reading import READY, backward_peak_profile, host_times_profile
from reported import real_profile, two_nights
from simulated import Network

from benchsuite.cli.commands import report

WIDTH, HEIGHT = 1280, 900


def watched_page(browser, address, problems, width=WIDTH, **settings):
    page = browser.new_context(offline=True, viewport={"width": width, "height": HEIGHT}, **settings).new_page()
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda what: problems.append(what))  # noqa: PLW0108 - playwright tags its handlers
    page.on("request", lambda request: re.match(r"file:.*report.html|blob:", request.url) or problems.append(request))
    page.goto(address)
    page.wait_for_selector(READY)
    return page


@pytest.fixture(scope="module")
def browser_named():
    with browsers() as browser_named:
        yield browser_named


@pytest.fixture
def browser(request, browser_named):
    return browser_named(getattr(request, "param", "chromium"))


@pytest.fixture
def opened(browser, cli, tmp_path):
    """Writes the report of a path, and opens it in a new page."""
    problems, pages = [], []

    def open_page(*arguments, run=None, **settings):
        cli("report", *arguments, "-o", "report.html")
        address = (tmp_path / "report.html").as_uri() + ("" if run is None else f"#{run}")
        pages.append(watched_page(browser, address, problems, **settings))
        return pages[-1]

    yield open_page
    for page in pages:
        page.context.close()
    assert problems == []


@pytest.fixture(scope="module")
def shared_page(tmp_path_factory):
    """Each browser's page of one sweep, and its problems. Loading plotly.js takes most of the time of a new page."""
    folder = tmp_path_factory.mktemp("shared")
    with_advice = replace(real_profile(), has_bf16=True)
    profiles = {"net": with_advice, "peak": backward_peak_profile(), "host": host_times_profile()}
    more = (replace(Network(name).result(night=1), profile=profile) for name, profile in profiles.items())
    file = folder / "report.html"
    assert report.main([str(two_nights(folder / "results", *more)), "-o", str(file)]) == 0

    @cache
    def page_in(browser):
        problems = []
        return watched_page(browser, file.as_uri(), problems), problems

    return page_in


@pytest.fixture
def view(browser, shared_page):
    """Shows a run of the shared page. The page builds a view anew each time, so no test sees another's clicks."""
    page, problems = shared_page(browser)

    def show(model):
        page.evaluate("link => { location.hash = link }", f"{model}/train/cpu/bs=1/fp32")
        page.wait_for_selector(f"{READY} #view:not([hidden]) h1[data-title^='{model} ']")
        return page

    yield show
    page.mouse.move(0, 0)
    page.evaluate("() => { location.hash = '' }")
    page.wait_for_selector(f"{READY} #front:not([hidden])")
    page.set_viewport_size({"width": WIDTH, "height": HEIGHT})
    found, problems[:] = list(problems), []
    assert found == []
