import re

import pytest
from readers import browser_page
from report.page.reading import READY


@pytest.fixture(scope="module")
def browser(request):
    with browser_page(getattr(request, "param", "chromium")) as page:
        yield page.context.browser


@pytest.fixture
def opened(browser, cli, tmp_path):
    """Writes the report of a path, and opens it. A console message, a dialog or a network request fails the test."""
    problems, contexts = [], []

    def open_page(*arguments, run=None, width=1280, **settings):
        cli("report", *arguments, "-o", "report.html")
        contexts.append(browser.new_context(offline=True, viewport={"width": width, "height": 900}, **settings))
        page = contexts[-1].new_page()
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: problems.append(what))  # noqa: PLW0108 - playwright tags its handlers
        page.on(
            "request", lambda request: re.match(r"file:.*report.html|blob:", request.url) or problems.append(request)
        )
        page.goto((tmp_path / "report.html").as_uri() + ("" if run is None else f"#{run}"))
        page.wait_for_selector(READY)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert problems == []
