"""Links, filters and small screens."""

from dataclasses import replace
from urllib.parse import quote

import pytest
import torch
from layers import train_step
from report.page.reading import READY, in_both_browsers, names, section, traces
from reported import on_ranks, save_sweep, served, two_nights
from simulated import Network, failed, save

import benchsuite
from benchsuite.results.result import Source


def title(page):
    page.wait_for_selector(f"{READY} #view:not([hidden])")
    return page.locator("#view h1").get_attribute("data-title")


def test_a_link_still_leads_to_its_machine_when_another_joins_or_it_is_encoded(opened, tmp_path):
    networks = Network("a net"), Network("b", seed=1)
    save_sweep(tmp_path / "results", "1-a", [network.result(cpu="old") for network in networks])
    link = section(opened("results"), "Benchmarks").locator("a").first.get_attribute("href")[1:]
    save_sweep(tmp_path / "results", "2-a", [network.result(night=1, cpu="new") for network in networks])
    for each in (link, quote(link, safe="")):
        assert title(opened("results", run=each)).startswith("a net train cpu bs=1 fp32 (old")


def test_enter_opens_the_run_with_exactly_the_pasted_name(opened, tmp_path):
    results = [Network(name).result() for name in ("resnet50_int8", "timm_resnet50", "resnet50")]
    page = opened(save_sweep(tmp_path / "results", "a", results))
    for typed in ("resnet50 train cpu bs=1 fp32:", "resnet50"):
        page.get_by_role("searchbox").fill(typed)
        page.keyboard.press("Enter")
        assert title(page) == "resnet50 train cpu bs=1 fp32"
        page.locator("#back").click()


@in_both_browsers
def test_the_filter_and_the_order_last_through_back_and_a_reload(opened, tmp_path):
    page = opened(two_nights(tmp_path / "results"))
    table = section(page, "Benchmarks")
    table.get_by_role("searchbox").fill("ok")
    table.get_by_role("button", name="Model").click()
    table.get_by_role("link", name="slow").click()
    page.locator("#back").click()
    page.reload()
    page.wait_for_selector(READY)
    assert names(section(page, "Benchmarks")) == ["slow", "steady"]


def test_the_serving_plot_has_the_limit_on_the_axis_of_p99_and_rows_link_to_their_runs(opened, tmp_path):
    results = [served(10, 8, slowest=30), served(12, 2), on_ranks(1, 100), on_ranks(2, 125)]
    page = opened(save_sweep(tmp_path / "results", "a", results))
    figure = page.locator("[data-chart=serving]")
    [points] = traces(figure)
    [mark] = figure.locator(".plot").evaluate("plot => plot.layout.annotations")
    assert points["x"] == [30, 12] and 10 ** mark["x"] == pytest.approx(12) and "p99" in figure.inner_text()
    section(page, "Serving").get_by_role("link").last.click()
    assert "bs=2" in title(page)
    page.locator("#back").click()
    section(page, "Scaling").get_by_role("link", name="2").click()
    assert "ranks=2" in title(page)


def test_runs_that_one_commit_broke_have_its_bisect_command(opened, tmp_path):
    networks = Network("a.py:make"), Network("b.py:make", seed=1)
    for night, commit in enumerate(["1" * 40, "2" * 40]):
        source = Source(commit=commit, dirty=False, branch="main")
        results = [replace(network.result(night=night), source=source) for network in networks]
        save_sweep(tmp_path / "results", f"{night}-a", list(map(failed, results)) if night else results)
    [card] = (page := opened("latest")).locator(".card").all_inner_texts()
    assert "2 runs with one cause" in card and f"commit {'2' * 12}" in card and "benchsuite bisect" in card
    page.get_by_role("button", name="Copy").click()
    page.get_by_role("button", name="Copy", exact=True).wait_for(state="detached")
    page.get_by_role("button", name="Copy", exact=True).wait_for()


def test_operators_and_lines_have_tables(opened, tmp_path):
    model = torch.nn.Linear(64, 64)
    profile = benchsuite.profile(model, train_step(model, torch.randn(8, 64)), steps=1, stacks=True)._record
    page = opened(next(save(tmp_path / "run", replace(Network().result(), profile=profile)).iterdir()))
    assert "aten::linear" in names(section(page, "Operators")) and "layers.py" in section(page, "Lines").inner_text()


@pytest.mark.parametrize("width", [390, 1280])
def test_no_toolbar_covers_a_legend_and_no_size_wraps_and_tooltips_fit(view, width):
    page = view("net")
    page.set_viewport_size({"width": width, "height": 900})
    page.wait_for_function(
        "width => [...document.querySelectorAll('.plot')].every(p => p.layout.width < width)", arg=width
    )
    page.wait_for_selector(READY)
    for kind in ("roofline", "memory", "samples"):
        figure = page.locator(f"[data-chart={kind}]")
        toolbar, legend, axis = (figure.locator(part).bounding_box() for part in (".modebar", ".legend", ".g-xtitle"))
        assert toolbar["y"] + toolbar["height"] <= axis["y"] + axis["height"] <= legend["y"] + 2
    wrapping = "cells => cells.filter(cell => getComputedStyle(cell).whiteSpace !== 'nowrap').length"
    assert section(page, "Layers").locator("td.n").evaluate_all(wrapping) == 0
    figure = page.locator("[data-chart=roofline]")
    figure.locator(".plot").evaluate("plot => Plotly.Fx.hover(plot, [{curveNumber: 1, pointNumber: 0}])")
    box = figure.locator(".hovertext").bounding_box()
    assert 0 <= box["x"] < box["x"] + box["width"] <= width


def test_a_focused_header_is_not_under_the_pinned_column(view):
    page = view("net")
    page.set_viewport_size({"width": 390, "height": 900})
    headers = section(page, "Layers").locator("thead th")
    headers.locator("button").last.focus()
    for _ in range(headers.locator("button").count() - 2):
        page.keyboard.press("Shift+Tab")
        pinned = headers.first.bounding_box()
        assert page.evaluate("document.activeElement.getBoundingClientRect().x") >= pinned["x"] + pinned["width"] - 1
