"""What a reader does with the page, in Chromium and in Firefox."""

import re
from dataclasses import replace

import pytest
from report.page.reading import READY, in_both_browsers, names, section, single_run, traces, until_it_says
from reported import real_profile, save_sweep, two_nights, with_spec
from simulated import Network, failed

from benchsuite.report.text.run import run_text
from benchsuite.sweep.folder import SweepFolder

pytestmark = in_both_browsers
IN_SIGHT = """element => {
    const box = element.getBoundingClientRect();
    const top = document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
    return box.left >= 0 && box.right <= innerWidth && element.contains(top);
}"""


def bad_night(results_dir):
    """Ten runs break for one cause, two get slower, and one is fixed."""
    networks = [Network(f"net{number}") for number in range(13)]
    first = [network.result(night=0) for network in networks]
    save_sweep(results_dir, "1-a", [*first[:12], failed(first[12])])
    later = [one.result(night=1, change={"*": 1.3} if at in (10, 11) else {}) for at, one in enumerate(networks)]
    errors = (f"RuntimeError: no kernel for size {at} (log: /logs/{at}.log)" for at in range(10))
    path = save_sweep(results_dir, "2-b", [*map(failed, later, ["failed"] * 10, errors), *later[10:]])
    (log := SweepFolder(path).log_path(0)).parent.mkdir(exist_ok=True)
    log.write_text("early\n" * 100 + 'Traceback\n  File "<b>net.py</b>", line 7\nRuntimeError: no kernel')
    return path


def test_the_peak_has_backward_too_and_its_columns_are_explained(opened, tmp_path):
    profile = real_profile()
    layers = [
        replace(layer, backward_peak_bytes=86_500_000, self_backward_peak_bytes=86_500_000)
        if layer.path == "first.own"
        else layer
        for layer in profile.layers
    ]
    profile = replace(profile, layers=layers)
    table = section(opened(single_run(tmp_path, profile)), "Layers")
    for header in ("Peak", "Own peak"):
        table.get_by_role("button", name=header, exact=True).click()
        assert names(table)[0] == "first.own" and table.locator("tbody tr").first.inner_text().count("86.5 MB") == 2
    assert {"Peak", "Own peak", "Saved", "Bound"} <= set(table.locator(".meanings dt").all_inner_texts())
    assert re.search(r"own \(Linear\).* 86.5 MB", run_text(replace(Network().result(), profile=profile)))


def test_a_link_names_its_benchmark(opened, tmp_path):
    old = [Network(name).result() for name in ("b", "c d.py:make")]
    page = opened(save_sweep(tmp_path / "one", "a", old))
    page.get_by_role("link", name="c d.py").click()
    page.locator("#view h1").wait_for()
    link = page.url.partition("#")[2]
    page = opened(save_sweep(tmp_path / "two", "a", [Network("a").result(), *old]), run=link)
    assert page.title() == "c d.py:make train cpu bs=1 fp32 · benchsuite"
    page = opened(tmp_path / "two" / "a", run="run-0")
    assert page.locator("#unknown").is_visible() and page.locator("#front").is_visible()


def test_the_filter_finds_what_a_reader_means_and_survives_a_reload(opened, tmp_path):
    def result(name, size, night, memory=1):
        one = with_spec(Network(name, seed=night).result(night=night), batch_size=size)
        return replace(one, memory=replace(one.memory, cpu_peak_bytes=memory * 10**9))

    save_sweep(tmp_path / "results", "1-a", [result("a", 128, 0), result("b", 1, 0), result("c", 12, 0)])
    later = [result("a", 128, 1), failed(result("b", 1, 1)), result("c", 12, 1, memory=2)]
    page = opened(save_sweep(tmp_path / "results", "2-b", later))
    table = section(page, "Benchmarks")
    wanted = {"ok": ["a", "c"], "bs=128": ["a"], "bs=1": ["b"], "memory": ["c"], "a train cpu bs=128 fp32:": ["a"]}
    for words, rows in wanted.items():
        table.get_by_role("searchbox").fill(words)
        assert names(table) == rows, words
    page.locator("#theme").click()
    dark = page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor")
    page.reload()
    page.wait_for_selector(READY)
    assert names(table) == ["a"] and dark == "rgb(18, 21, 26)"
    assert page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor") == dark


def test_one_cause_is_one_card_and_hides_no_slowdown(opened, tmp_path):
    page = opened(bad_night(tmp_path / "results"))
    broken, *slower = page.locator(".card:visible").all()
    assert "10 runs with one cause" in broken.inner_text() and broken.inner_text().count("since 2026-01-02") == 10
    assert [card.locator(".badge").inner_text() for card in slower] == ["slower", "slower"]
    broken.get_by_text("The end of the log").click()
    assert 'File "<b>net.py</b>", line 7\nRuntimeError' in broken.locator("pre").inner_text()
    assert "fixed net12 train" in section(page, "Fixed or faster").inner_text()
    assert "broken" in section(page, "Benchmarks").locator(".meanings").inner_text()


@pytest.mark.parametrize("width", [390, 1280])
def test_a_row_keeps_its_name_and_verdict_in_sight(opened, tmp_path, width):
    page = opened(two_nights(tmp_path / "results"), width=width)
    table = section(page, "Benchmarks")
    row = table.locator("tbody tr").nth(1)
    row.scroll_into_view_if_needed()
    hidden_px = table.locator(".scroll").evaluate("box => (box.scrollLeft = box.scrollWidth - box.clientWidth)")
    assert (hidden_px > 0) == (width == 390) and page.evaluate("document.documentElement.scrollWidth") <= width
    assert row.locator(".name").evaluate(IN_SIGHT) and row.locator("th .badge", has_text="slower").evaluate(IN_SIGHT)


def test_sorting_a_scrolled_table_shows_its_top(opened, tmp_path):
    page = opened(save_sweep(tmp_path / "results", "a", [Network(f"n{at}", layers=2).result() for at in range(60)]))
    table = section(page, "Benchmarks")
    assert table.locator(".scroll").evaluate("box => (box.scrollTop = 400, box.scrollTop)") > 0
    table.get_by_role("button", name="Median ms").click()
    assert table.locator(".scroll").evaluate("box => box.scrollTop") == 0


def test_keys_work_after_a_click_on_the_flame_chart(opened, tmp_path):
    page = opened(single_run(tmp_path))
    figure = page.locator("[data-chart=flame]")
    figure.scroll_into_view_if_needed()
    box = figure.locator(".bars .point").nth(1).bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    figure.locator(".hovertext").wait_for()
    page.mouse.down()
    page.mouse.up()
    until_it_says(figure, "The forward pass")
    for key, says in (("ArrowRight", "The backward pass"), ("Escape", "The profiled step")):
        page.keyboard.press(key)
        until_it_says(figure, says)


def test_a_run_has_one_step_in_its_advice_a_copy_button_its_settings_and_links_to_its_dots(opened, tmp_path):
    page = opened(single_run(tmp_path))
    median = page.locator(".tiles dd").first.inner_text().split()[0]
    advice = section(page, "Advice")
    assert f"one step of {median} ms" in advice.inner_text()
    parts = re.findall(r"([\d.]+) ms(?:, | \()(\d+)% of the step", advice.inner_text())
    assert len(parts) > 1 and all(abs(100 * float(ms) / float(median) - int(share)) <= 0.51 for ms, share in parts)
    advice.get_by_role("button", name="Copy").first.click()
    advice.get_by_role("button", name=re.compile("Copied|Selected")).wait_for()
    assert page.evaluate("getSelection().toString()").startswith("benchsuite ab net")

    page.get_by_text("Settings, software and machine").click()
    assert re.search(r"processes\s+3\s+measured steps", page.locator("details .facts").inner_text())
    page.locator('.dot[data-layer="first.own"]').click()
    roofline = page.locator("[data-chart=roofline]")
    roofline.locator(".annotation-text", has_text="first.own").wait_for()
    assert roofline.locator(".plot").evaluate("plot => 10 ** plot.layout.annotations[0].x") == pytest.approx(
        traces(roofline)[1]["x"][0]
    )
