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


def single_run(tmp_path):
    return next(save(tmp_path / "run", replace(Network().result(), profile=real_profile())).iterdir())


def backward_peak_profile():
    profile = real_profile()
    layers = [
        replace(layer, backward_peak_bytes=86_500_000, self_backward_peak_bytes=86_500_000)
        if layer.path == "first.own"
        else layer
        for layer in profile.layers
    ]
    return replace(profile, layers=layers)


def host_times_profile():
    profile = real_profile()
    times = [name for name in profile.layers[0].__slots__ if name.endswith("_ms") and "host" not in name]
    layers = [
        replace(layer, **dict.fromkeys(times), host_self_forward_ms=2.0, host_self_backward_ms=1.0)
        for layer in profile.layers
    ]
    outside = dict.fromkeys(["outside_ms", "loss_ms", "optimizer_ms", "unattributed_ms", "limits", "samples"])
    return replace(profile, device="mps", layers=layers, step_ms=20, host_outside_ms=2.0, **outside)


in_both_browsers = pytest.mark.parametrize("browser", ["chromium", "firefox"], indirect=True)
