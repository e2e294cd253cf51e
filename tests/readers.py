"""Other people's readers of the formats that benchsuite writes."""

import re
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from functools import cache

import pytest

_READ_TRACE = """async text => {
    const model = (await import(location.href)).TraceModel.Model.createWithAllHandlers();
    await model.parse(JSON.parse(text).traceEvents);
    const parsed = model.parsedTrace();
    return [...(parsed.data ?? parsed).Renderer.entryToNode.values()].map(
        node => [node.entry.name, node.parent?.entry.name ?? null, node.entry.dur / 1000]
    );
}"""


def _program(name):
    return shutil.which(name) or pytest.skip(f"needs {name}: .ci/run lists the packages")


@contextmanager
def browsers():
    """Yields a function from a browser's name to the browser. Each starts once, when it is first needed."""
    sync_playwright = pytest.importorskip("playwright.sync_api").sync_playwright
    with sync_playwright() as playwright, ExitStack() as started:

        @cache
        def browser(name):
            if name == "firefox":  # This channel drives Mozilla's own build, and not playwright's.
                launched = playwright.firefox.launch(channel="moz-firefox", executable_path=_program("firefox-esr"))
            else:
                launched = playwright.chromium.launch(executable_path=_program("chromium"))
            return started.enter_context(launched)

        yield browser


@contextmanager
def browser_page():
    with browsers() as browser:
        yield browser("chromium").new_page()


def spans_in_devtools(page, path):
    """Each span's name, parent and milliseconds, as the Performance panel of Chromium's developer tools reads them."""
    page.goto("devtools://devtools/bundled/models/trace/trace.js")
    return page.evaluate(_READ_TRACE, path.read_text())


def pprof_top(path, sample="time"):
    """Each function's own and whole value, by `go tool pprof`."""
    unit = {"time": "ns", "backward": "ns", "allocated": "bytes"}.get(sample, "count")
    flags = ["-top", "-nodefraction=0", f"-sample_index={sample}", f"-unit={unit}"]
    done = subprocess.run([_program("go"), "tool", "pprof", *flags, path], capture_output=True, text=True, check=True)
    assert done.stderr == ""
    rows = re.findall(r"^ *(\d+)\w* +\S+% +\S+% +(\d+)\w* +\S+% +(.*)$", done.stdout, re.MULTILINE)
    return {name: (int(own), int(whole)) for own, whole, name in rows}
