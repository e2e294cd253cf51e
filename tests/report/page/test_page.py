"""What the page shows, and what a reader does with it, in headless Chromium and in Firefox."""

import json
import re
from dataclasses import replace
from functools import partial

import pytest
from report.page.reading import (
    READY,
    backward_peak_profile,
    frames,
    in_both_browsers,
    names,
    section,
    single_run,
    span_ms,
    traces,
    until_it_says,
)
from reported import SHOWN, forty_nights, hostile_nights, real_profile, save_sweep, two_nights, with_spec
from simulated import RELEASED, TEMPLATE, Network, failed, ranks_of, save

from benchsuite.report.page import flames, render
from benchsuite.report.text.run import run_text
from benchsuite.results.modes import Collective
from benchsuite.results.result import Source
from benchsuite.sweep.folder import SweepFolder

IN_SIGHT = """element => {
    const box = element.getBoundingClientRect();
    const top = document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
    return box.left >= 0 && box.right <= innerWidth && element.contains(top);
}"""


def test_a_sweep_has_what_broke_or_regressed_then_the_table_then_the_machines(opened, tmp_path):
    page = opened(two_nights(tmp_path / "results"))
    assert page.locator("h1").inner_text() == "1 broken, 1 slower"
    titles = [title.split(" all ")[0] for title in page.locator("h2").all_inner_texts()]
    assert titles == [
        "Needs attention",
        "Against the baseline",
        "What differs from the baseline",
        "Benchmarks",
        "Machines",
    ]
    broken, slower = page.locator(".card").all_inner_texts()
    assert "oom train" in broken and "it ran out of memory" in broken
    assert re.search(r"\+[23]\.\d+ ms in block2\.1 \(BatchNorm2d\)", slower) and "torch: 2.14.1 → 2.15.0" in slower
    headers = section(page, "Benchmarks").locator("thead").inner_text()
    assert all(header in headers for header in ("95% interval", "Throughput", "Peak memory", "Ratio's interval"))
    bars = section(page, "Benchmarks").locator("svg.ratio circle:not(.layers)")
    steady, slow = (float(dot.get_attribute("cx").rstrip("%")) for dot in bars.all())
    assert abs(steady - 50) < 10 < slow - 50


def test_sorting_is_by_value_with_the_unmeasured_last_and_filtering_by_every_word(opened, tmp_path):
    table = section(opened(two_nights(tmp_path / "results")), "Benchmarks")
    orders = []
    for header in ("Step ms", "Step ms", "Step ms", "Model"):
        table.get_by_role("button", name=header).click()
        orders.append(names(table))
    # As text, steady's 1,200 ms would come before slow's 32.
    by_plan = ["steady", "slow", "oom"]
    assert orders == [by_plan, ["slow", "steady", "oom"], by_plan, ["oom", "slow", "steady"]]
    for words, rows in {"SLOWER train": ["slow"], "ok cpu 1": ["slow", "steady"], "(": [], "": orders[-1]}.items():
        table.get_by_role("searchbox").fill(words)
        assert (names(table), table.locator("output").inner_text()) == (rows, f"{len(rows)} of 3 rows")


@in_both_browsers
def test_the_keyboard_reaches_a_run_and_returns_to_its_place(opened, tmp_path):
    page = opened(two_nights(tmp_path / "results"))
    for key in ("Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    figure = page.locator("#view [data-chart=flame]")
    until_it_says(figure, "block2.1 (BatchNorm2d)")
    assert page.evaluate("document.activeElement.textContent").startswith("slow train")
    page.evaluate("history.back()")  # In Firefox, playwright's go_back waits for a load that does not come.
    page.locator("#front").wait_for()
    assert page.evaluate("document.activeElement.textContent") == "slow train cpu bs=1 fp32"


def test_a_run_s_charts_show_its_values(opened, tmp_path):
    profile = real_profile()
    page = opened(single_run(tmp_path))
    by_path = {layer.path: layer for layer in profile.layers}
    widths = frames(page.locator("[data-chart=flame]"))
    assert widths["The profiled step"] == pytest.approx(profile.step_ms, abs=1e-5)
    assert widths["first (Fn), forward"] == pytest.approx(by_path["first"].forward_ms, abs=1e-5)
    assert widths["second (Fn), backward"] == pytest.approx(by_path["second"].backward_ms, abs=1e-5)

    roof, linear = traces(page.locator("[data-chart=roofline]"))
    own = by_path["first.own"]
    flops = 2 * 2 * 512 * 64 * 256  # Forward, and the weights' gradient.
    assert max(roof["y"]) == pytest.approx(profile.limits.flops_per_s)
    assert (linear["x"][0], linear["y"][0]) == pytest.approx((flops / own.moved_bytes, 1000 * flops / own.total_ms))

    *parts, curve = traces(page.locator("[data-chart=memory]"))
    assert {"parameters", "gradients", "activations"} <= {part["name"] for part in parts}
    assert parts[-1]["y"] == curve["y"] and max(curve["y"]) == profile.peak.bytes
    assert "peak: " in page.locator("[data-chart=memory]").inner_text()
    [stored] = (json.loads(file.read_text()) for file in (tmp_path / "run").iterdir())
    drawn = [trace["y"] for trace in traces(page.locator("[data-chart=samples]"))]
    assert drawn == [pytest.approx(steps) for steps in stored["timing"]["samples_ms"]]
    assert names(section(page, "Layers"))[:3] == ["(model)", "first", "first.own"]
    assert "Not checked: layout_conversions" in section(page, "Advice").inner_text()


@in_both_browsers
def test_the_flame_chart_zooms_by_mouse_by_keyboard_and_from_the_table(view):
    page, layers = view("net"), {layer.path: layer for layer in real_profile().layers}
    figure = page.locator("[data-chart=flame]")
    whole_ms = span_ms(figure)
    figure.scroll_into_view_if_needed()
    box = figure.locator(".bars .point").nth(list(frames(figure)).index("The backward pass")).bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    figure.locator(".hovertext").wait_for()
    page.mouse.down()
    page.mouse.up()
    until_it_says(figure, "The backward pass")
    assert span_ms(figure) == pytest.approx(layers[""].backward_ms, abs=1e-5)
    assert "The forward pass" not in frames(figure)

    for key, says in (("ArrowLeft", "The forward pass"), ("ArrowDown", "Fn, forward"), ("Escape", "The profiled step")):
        page.keyboard.press(key)
        until_it_says(figure, says)
    assert span_ms(figure) == whole_ms

    section(page, "Layers").get_by_role("searchbox").fill("relu")
    page.keyboard.press("Enter")
    until_it_says(figure, "second.act (ReLU)")
    section(page, "Layers").get_by_role("searchbox").clear()
    section(page, "Layers").get_by_role("button", name="second", exact=True).click()
    until_it_says(figure, "second (Fn)")
    assert span_ms(figure) == pytest.approx(max(layers["second"].forward_ms, layers["second"].backward_ms), abs=1e-5)


@pytest.mark.parametrize("stored", [False, True])
def test_a_comparison_s_flame_has_colour_only_where_layers_changed(opened, view, cli, tmp_path, stored):
    if stored:
        two_nights(tmp_path / "results")
        cli("compare", "1-a", "2-b", "--json", "c.json", expect=3)
    page = opened("c.json", run="slow/train/cpu/bs=1/fp32") if stored else view("slow")
    figure = page.locator("#view [data-chart=flame]")
    legend = figure.locator(".legend li").evaluate_all(
        "items => items.map(item => [getComputedStyle(item.firstChild).backgroundColor, item.textContent])"
    )
    meaning = {tuple(re.findall(r"\d+", colour)): name for colour, name in legend}
    colours = (meaning[tuple(re.findall(r"\d+", colour)[:3])] for colour in traces(figure)[0]["marker"]["color"])
    assert {name: told for name, told in zip(frames(figure), colours, strict=True) if told != "no change found"} == {
        "The profiled step": "contains a slower layer",
        "block2": "contains a slower layer",
        "block2.1 (BatchNorm2d)": "slower",
        "block5": "contains a faster layer",
        "block5.0 (Conv2d)": "faster",
    }


def test_a_history_has_trends_change_points_and_their_causes(opened, tmp_path):
    page = opened(forty_nights(tmp_path / "results"))
    assert page.locator("h1").inner_text() == "1 broken; 1 slowdown over time"
    cause = section(page, "Changes over time").inner_text()
    assert re.search(r"2026-01-21 slower, \+(9|10)\.\d%: BatchNorm2d, 1 model, with torch 2.15.0", cause)
    assert [spark.locator("path").count() for spark in page.locator(".spark").all()] == [0, 1]
    section(page, "Changes over time").get_by_role("link").click()
    until_it_says(page.locator("#view [data-chart=flame]"), "block2.1")
    figure = page.locator("#view [data-chart=trend]")
    line, crosses = traces(figure)
    assert (len(line["y"]), [date[:10] for date in crosses["x"]]) == (38, ["2026-01-06", "2026-02-09"])
    shapes = figure.locator(".plot").evaluate("plot => plot.layout.shapes")
    assert [shape["y0"] for shape in shapes[:2]] == pytest.approx([30, 33], rel=0.01)
    assert shapes[2]["x0"].startswith("2026-01-21")


@pytest.mark.parametrize("whole", [False, True], ids=["sweep", "history"])
def test_names_and_errors_stay_text(opened, tmp_path, whole):
    sweep = hostile_nights(tmp_path / "results")
    page = opened(sweep.parent if whole else sweep)
    assert SHOWN in names(section(page, "Benchmarks")) and f"failed: {SHOWN}" in page.locator("#front").inner_text()
    section(page, "Benchmarks").get_by_role("link", name="onerror").click()
    page.wait_for_selector("#view [data-chart=samples] svg")
    assert SHOWN in names(section(page, "Layers")) and page.locator("#view h1").inner_text().startswith(SHOWN)
    for figure in page.locator("#view [data-chart=flame], #view [data-chart=roofline]").all():
        figure.locator(".plot").evaluate("""plot => {
            const curveNumber = plot.data.findIndex(trace => trace.hovertext);
            const texts = plot.data[curveNumber].hovertext.map(text => text.replaceAll("<br>", ""));
            const pointNumber = texts.findIndex(text => text.includes("onerror"));
            Plotly.Fx.hover(plot, [{curveNumber, pointNumber}]);
        }""")
        assert SHOWN.replace(" ", "") in figure.locator(".hovertext").text_content().replace(" ", "")
    assert page.locator("img, svg a, a:not([href^='#'])").count() == 0


CONTRAST = """() => {
    const probe = document.body.appendChild(document.createElement("i"));
    const light = name => {
        probe.style.color = `var(--${name})`;
        const parts = getComputedStyle(probe).color.match(/\\d+/g).map(part => ((part / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * parts[0] + 0.7152 * parts[1] + 0.0722 * parts[2] + 0.05;
    };
    const fills = "frame other slower faster holds-slower holds-faster c0 c1 c2 c3 c4 c5 c6".split(" ");
    const inks = "text muted link bad good doubt".split(" ");
    const pairs = [...fills.map(fill => ["text", fill]), ...inks.flatMap(ink => [[ink, "page"], [ink, "panel"]])];
    return pairs.filter(([one, other]) => Math.max(light(one) / light(other), light(other) / light(one)) < 4.5);
}"""


@in_both_browsers
def test_light_and_dark_both_have_wcag_s_contrast_and_the_charts_follow(opened, tmp_path):
    page, grounds = opened(single_run(tmp_path)), []
    click = page.locator("#theme").click
    # playwright cannot change Firefox's setting for the system's theme.
    is_chromium = page.context.browser.browser_type.name == "chromium"
    for switch in (lambda: None, partial(page.emulate_media, color_scheme="dark") if is_chromium else click, click):
        switch()
        page.wait_for_function(
            """() => [...document.querySelectorAll(".plot")].every(plot => plot.layout.paper_bgcolor.includes(
                getComputedStyle(plot.closest("section")).backgroundColor.match(/\\d+/g).join()))"""
        )
        grounds.append(page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor"))
        assert page.evaluate(CONTRAST) == []
    assert grounds[0] == grounds[2] != grounds[1]


@in_both_browsers
def test_nothing_overflows_a_phone(view):
    page = view("steady")
    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("document.body.ariaBusy == 'false' && document.documentElement.scrollWidth <= 390")
    assert all(200 < plot.bounding_box()["width"] < 390 for plot in page.locator(".plot > div").all())


@pytest.mark.parametrize("path", [RELEASED, *RELEASED.parents[1].iterdir()], ids=lambda path: path.name)
def test_released_results_have_a_page(opened, path):
    page = opened(path)
    if not page.locator("[data-chart=flame]").count():
        section(page, "Benchmarks").get_by_role("link").first.click()
        page.wait_for_selector("#view [data-chart=flame] svg")
    assert len(frames(page.locator("[data-chart=flame]:visible"))) > 3
    assert ("has no memory curve" in section(page, "Memory").inner_text()) == (path.name != "0.1.0-curve")


def test_a_profile_of_host_times_says_so(view):
    figure = view("host").locator("[data-chart=flame]")
    assert figure.locator("figcaption").inner_text().startswith("Host times")
    assert [frames(figure)[name] for name in ("The profiled step", "first (Fn), forward")] == [20, 4]


def test_limits_keep_a_large_sweep_s_page_small(opened, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(render, "MAX_VIEWS", 2)
    sweep = two_nights(tmp_path / "results")
    page = opened(sweep)
    assert section(page, "Benchmarks").get_by_role("link").all_inner_texts() == ["slow", "oom"]
    assert "Only 2 runs have a view" in section(page, "Benchmarks").inner_text()
    monkeypatch.setattr(flames, "MAX_FRAMES", 4)
    chart = flames.step_flame(real_profile())
    assert len(chart["ms"]) <= 4 and chart["ms"][0] == pytest.approx(real_profile().step_ms, abs=1e-5)
    monkeypatch.setattr(render, "MAX_ROWS", 2)
    assert "at most 2 runs, not 3" in cli("report", sweep, expect=2)


def test_an_unfinished_sweep_says_what_has_no_result(opened, tmp_path):
    result = Network().result()
    page = opened(save_sweep(tmp_path / "results", "1-a", [result, replace(result.spec, model="later")]))
    assert page.locator("h1").inner_text() == "1 with no result"
    assert "later" in page.locator(".card").inner_text()


def test_a_trend_by_commit_and_an_open_regression_with_its_command(opened, tmp_path):
    network, commits = Network(), [f"{number}" * 40 for number in (7, 3, 9, 1, 8, 2)]
    for night, commit in enumerate(commits):
        result = network.result(night=night, change=network.adding("block2.1", 0.2) if night > 2 else {})
        save(tmp_path / "results", replace(result, source=Source(commit=commit, dirty=False, branch="main")))
    page = opened("results", "--by", "commit", "--branch", "main")
    figure = page.locator("figure[data-chart=trend]")
    figure.scroll_into_view_if_needed()
    figure.locator(".xtick").first.wait_for()
    assert figure.locator(".xtick").all_text_contents() == [commit[:9] for commit in commits]
    text = section(page, "Against its baseline").inner_text()
    assert "Since 2026-01-04, commit 111111111111: it has lasted for 3 runs" in text
    assert "benchsuite bisect net -d cpu" in text
    assert "Change ms, at the old run's machine speed" in text


def test_ranks_stand_side_by_side_and_their_scaling_is_drawn(opened, tmp_path):
    def on(ranks, ms):
        spec, timing = replace(TEMPLATE.spec, ranks=ranks), replace(TEMPLATE.timing, median_ms=ms)
        distributed = ranks_of(ranks, {ranks - 1: ("layer2", 20)})
        return replace(TEMPLATE, id=str(ranks), spec=spec, timing=timing, distributed=distributed)

    links = [
        Collective(name="all_reduce", size_bytes=size, ms=1, algorithm_bytes_per_s=1, bus_bytes_per_s=size)
        for size in (8, 64)
    ]
    last = replace(on(2, 1), id="links", spec=replace(TEMPLATE.spec, model="collectives", ranks=2), collectives=links)
    page = opened(save_sweep(tmp_path / "results", "a", [on(1, 100), on(2, 110), on(4, 125), last]))
    scaling = section(page, "Scaling of")
    assert "80%" in scaling.inner_text() and traces(scaling)[1]["y"] == pytest.approx([1, 200 / 110, 3.2])
    page.get_by_role("link", name="word_lstm").nth(2).click()
    page.wait_for_selector("#view [data-chart=ranks] .main-svg")
    compute, _, waiting = traces(section(page, "Ranks"))
    section(page, "Ranks").get_by_role("button", name="Rank", exact=True).click()
    assert names(section(page, "Ranks")) == ["3", "2", "1", "0"]
    assert max(compute["y"]) == compute["y"][3] and waiting["y"][3] == 0 < waiting["y"][0]
    assert "rank 3 on node0 holds the others up" in page.locator("#view").inner_text()
    page.go_back()
    page.get_by_role("link", name="collectives").click()
    page.wait_for_selector("#view [data-chart=collectives] .main-svg")
    assert traces(section(page, "Collectives"))[0]["y"] == [8, 64]


def test_a_finger_on_a_chart_scrolls_the_page(opened, tmp_path):
    page = opened(single_run(tmp_path), width=390, has_touch=True, is_mobile=True)
    plot = page.locator("[data-chart=roofline] .plot")
    plot.scroll_into_view_if_needed()
    top, before = plot.bounding_box()["y"], page.evaluate("scrollY")
    session = page.context.new_cdp_session(page)
    for step, kind in enumerate(["touchStart", *["touchMove"] * 6]):
        session.send(
            "Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": 220, "y": top + 220 - 20 * step}]}
        )
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_function("before => scrollY > before + 50", arg=before, timeout=5000)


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


@in_both_browsers
def test_the_peak_has_backward_too_and_its_columns_are_explained(view):
    table = section(view("peak"), "Layers")
    for header in ("Peak", "Own peak"):
        table.get_by_role("button", name=header, exact=True).click()
        assert names(table)[0] == "first.own" and table.locator("tbody tr").first.inner_text().count("86.5 MB") == 2
    assert {"Peak", "Own peak", "Saved", "Bound"} <= set(table.locator(".meanings dt").all_inner_texts())
    assert re.search(
        r"own \(Linear\).* 86.5 MB", run_text(replace(Network().result(), profile=backward_peak_profile()))
    )


@in_both_browsers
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


@in_both_browsers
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


@in_both_browsers
def test_one_cause_is_one_card_and_hides_no_slowdown(opened, tmp_path):
    page = opened(bad_night(tmp_path / "results"))
    broken, *slower = page.locator(".card:visible").all()
    assert "10 runs with one cause" in broken.inner_text() and broken.inner_text().count("since 2026-01-02") == 10
    assert [card.locator(".badge").inner_text() for card in slower] == ["slower", "slower"]
    broken.get_by_text("The end of the log").click()
    assert 'File "<b>net.py</b>", line 7\nRuntimeError' in broken.locator("pre").inner_text()
    assert "fixed net12 train" in section(page, "Fixed or faster").inner_text()
    assert "broken" in section(page, "Benchmarks").locator(".meanings").inner_text()


@in_both_browsers
@pytest.mark.parametrize("width", [390, 1280])
def test_a_row_keeps_its_name_and_verdict_in_sight(opened, tmp_path, width):
    page = opened(two_nights(tmp_path / "results"), width=width)
    table = section(page, "Benchmarks")
    row = table.locator("tbody tr").nth(1)
    row.scroll_into_view_if_needed()
    hidden_px = table.locator(".scroll").evaluate("box => (box.scrollLeft = box.scrollWidth - box.clientWidth)")
    assert (hidden_px > 0) == (width == 390) and page.evaluate("document.documentElement.scrollWidth") <= width
    assert row.locator(".name").evaluate(IN_SIGHT) and row.locator("th .badge", has_text="slower").evaluate(IN_SIGHT)


@in_both_browsers
def test_sorting_a_scrolled_table_shows_its_top(opened, tmp_path):
    page = opened(save_sweep(tmp_path / "results", "a", [Network(f"n{at}", layers=2).result() for at in range(60)]))
    table = section(page, "Benchmarks")
    assert table.locator(".scroll").evaluate("box => (box.scrollTop = 400, box.scrollTop)") > 0
    table.get_by_role("button", name="Step ms").click()
    assert table.locator(".scroll").evaluate("box => box.scrollTop") == 0


@in_both_browsers
def test_keys_work_after_a_click_on_the_flame_chart(view):
    page = view("net")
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


@in_both_browsers
def test_a_run_has_one_step_in_its_advice_a_copy_button_its_settings_and_links_to_its_dots(view):
    page = view("net")
    median = page.locator(".tiles dd").first.inner_text().split()[0]
    advice = section(page, "Advice")
    assert f"one step of {median} ms" in advice.inner_text()
    shares = re.findall(r"(\d+)% of the step", advice.inner_text())
    assert shares and all(2 <= int(share) <= 100 for share in shares)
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
