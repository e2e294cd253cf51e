"""The page's view of one run."""

from collections.abc import Container, Iterator
from heapq import nlargest

from benchsuite.analysis.environment import all_facts
from benchsuite.analysis.trends import Trend
from benchsuite.analysis.verdict import LATEST
from benchsuite.document.blocks import Block, Bullets, Chart, Facts, Folded, Notes, Paragraph, Preformatted, Section
from benchsuite.document.html import Content, element, folded, joined
from benchsuite.document.table import EMPTY, Cell, Html, Table, decimal, words
from benchsuite.profiler.advice import Advice, advise
from benchsuite.profiler.query.answer import answer
from benchsuite.profiler.query.options import DEFAULT_COLUMNS, Query, View
from benchsuite.profiler.render.columns import LAYER_COLUMNS, PAGE_HEADERS, layer_cells, share_cell
from benchsuite.profiler.render.nodes import formatted, name_of
from benchsuite.profiler.render.summary import ON_THE_PAGE, heading, profile_sections
from benchsuite.report import findings, overview
from benchsuite.report.data import ReportData, Row
from benchsuite.report.page import charts, flames
from benchsuite.report.page.pieces import RatioScale, badge, command, explained, log_end, muted, since
from benchsuite.report.text.run import further_notes, metric_cell, peak_bytes, run_facts, run_sections, throughput
from benchsuite.results.comparison import Change, Comparison
from benchsuite.results.profile import ProfileRecord
from benchsuite.results.result import Result, Timing
from benchsuite.results.units import number, scaled, span

MAX_LAYERS, MAX_OPERATORS = 5000, 200
_HEADERS = {column.name: column.header for column in LAYER_COLUMNS} | {
    name: name.title() for name in ("layers", "share", "code", "kernels")
}
_FACTS_IN_TILES = ("95% interval", "Throughput", "GPU busy")


def run_view(report: ReportData, row: Row, *, alone: bool) -> Iterator[Block]:
    """Yield the view's blocks. A run that is `alone` on its page also shows the report's notes."""
    result, comparison = row.result, row.comparison
    yield Paragraph(f"{report.title} · {overview.run_day(result)} UTC" if result else report.title, "eyebrow")
    states = [
        result.status if result and not result.timing else None,
        findings.verdict_word(comparison) if comparison else None,
    ]
    badges = [(" ", badge(word)) for word in states if word]
    yield element("h1", row.label, badges, tabindex=-1, data_title=row.label)
    if alone:
        yield Notes(report.notes, "notice")
    if result:
        yield from _outcome(row, result)
    if comparison:
        yield _verdict(report, row, comparison)
    if row.trend:
        yield _trend(row.trend)
    if result:
        yield from run_sections(result)
        yield from _measurements(result)
        yield element("section", Folded("Settings, software and machine", [_environment(result)]))


def _outcome(row: Row, result: Result) -> Iterator[Block]:
    if result.error:
        yield Paragraph(result.error, "error")
        yield log_end(row, is_open=True)
    if timing := result.timing:
        yield element("dl", _tiles(result, timing), class_="tiles")
        yield Facts({label: fact for label, fact in run_facts(result, timing).items() if label not in _FACTS_IN_TILES})
    yield Notes(result.warnings, "notice")


def _tile(name: str, value: str, remark: str = "") -> Html:
    return element("div", element("dt", name), element("dd", value, remark and element("small", remark)))


def _tiles(result: Result, timing: Timing) -> Iterator[Html]:
    interval = f"95% interval {span(timing.ci95_ms)}" if timing.ci95_ms else "One process gives no interval"
    yield _tile(f"{timing.statistic.title()} step", f"{number(timing.step_ms, 3)} ms", interval)
    yield _tile("Throughput", throughput(timing))
    if timing.device_median_ms is not None:
        yield _tile("On the device", f"{number(timing.device_median_ms, 3)} ms")
    if result.gpu and result.gpu.busy_share is not None:
        share, busy = (metric_cell(name, result).text for name in ("busy_share", "busy_ms"))
        yield _tile("GPU busy", share, f"kernels run for {busy}")
    kind = "resident, without the imports" if result.spec.device_type == "cpu" else "allocated on the device"
    yield _tile("Peak memory", scaled(peak_bytes(result), "B"), kind)
    if timing.build_ms is not None and timing.first_step_ms is not None:
        yield _tile("Time to first batch", f"{number(timing.build_ms + timing.first_step_ms, 0)} ms")


def _verdict(report: ReportData, row: Row, comparison: Comparison) -> Section:
    title = "B against A" if comparison.pairs else "New against old"
    if report.against:
        title = "Against its baseline" if report.against == LATEST else f"Against {report.against}"
    blocks: list[Block] = []
    word = findings.verdict_word(comparison)
    if isinstance(comparison, Change):
        blocks.append(Paragraph(f"From {comparison.date}, on {comparison.hardware}."))
    blocks.append(Bullets(findings.side_lines(comparison)))
    if scale := RatioScale.of([comparison]):
        blocks.append(element("p", badge(word), " ", findings.ratio_line(comparison)))
        if row.result and comparison.method == "pairs":
            blocks.append(
                muted("These two times are from pairs that ran after the steps above, so they differ a little.")
            )
        blocks.append(element("div", scale.bar(comparison), scale.ticks(), class_="wide"))
    else:
        old = f" The old step took {number(comparison.old_ms, 3)} ms." if comparison.old_ms else ""
        blocks.append(element("p", badge(word), f" There is no ratio.{old}"))
    warnings = comparison.warnings
    if row.result:  # Its own warnings are already above.
        warnings = [text for text, code in zip(warnings, comparison.warning_codes, strict=False) if code[:4] == "old:"]
    return Section(title, [*blocks, explained([word]), *_change(comparison), Notes(warnings, "notice")])


def _change(comparison: Comparison) -> Iterator[Block]:
    yield Notes(comparison.notes)
    yield Bullets(list(findings.growth_lines(comparison)))
    yield since(comparison)
    if comparison.layers or comparison.kinds:
        yield _changed_layers(comparison).named("Layers that changed")
    if comparison.layer_times:
        yield flames.flame_figure(
            flames.change_flame(comparison, comparison.layer_times),
            "Flame chart of the change",
            "A frame's width is the longer of its two times, forward plus backward. Only significant changes have a"
            " colour, because the measured times include the machine's drift.",
        )
    yield findings.metrics_section(comparison)
    yield findings.what_differs(list(map(findings.difference, comparison.differences)))


def _changed_layers(comparison: Comparison) -> Table:
    changed = [
        (f"all {kind.layers} of this kind together, including any listed below", kind.kind, kind.delta_ms)
        for kind in comparison.kinds
    ]
    header = (
        "Change ms" if comparison.method == "pairs" or comparison.pairs else "Change ms, at the old run's machine speed"
    )
    changed += [(layer.path or findings.OWN_CODE, layer.kind, layer.delta_ms) for layer in comparison.layers]
    return Table.of(
        {
            "Layer": words(place),
            "Kind": words(kind),
            header: Cell(f"{delta_ms:+,.3f}", delta_ms, tone="bad" if delta_ms > 0 else "good"),
        }
        for place, kind, delta_ms in changed
    )


def _trend(trend: Trend) -> Section:
    blocks: list[Block] = [charts.trend(trend)]
    for change in reversed(trend.changes):
        day, word = change.date[:16].replace("T", " "), findings.verdict_word(change)
        summary = day, " ", badge(word), " ", findings.ratio_line(change)
        blocks.append(folded(summary, _change(change), is_open=change is trend.changes[-1]))
    return Section("Trend", blocks)


def _measurements(result: Result) -> Iterator[Block]:
    profile, timing, panels = result.profile, result.timing, []
    if profile:
        step, roofline = flames.step_flame(profile), charts.roofline(profile)
        yield _where_the_time_goes(result, profile, step)
        yield _layers(profile, set(step["paths"]), roofline)
        yield from profile_sections(profile, ON_THE_PAGE)
        yield from _operators_and_lines(profile)
        no_roofline = muted("No layer has both a time and counted FLOPs, or the machine's limits were not measured.")
        panels = [
            Section("Roofline", [roofline or no_roofline]),
            Section("Memory through the step", [charts.memory(profile) or muted("This profile has no memory curve.")]),
        ]
    elif timing and not result.collectives:
        yield Section("Where the time goes", [muted("This run has no profile.")])
    if timing:
        yield element("div", panels, Section("Timing samples", [charts.samples(timing)]), class_="panels")
    if profile:
        yield _advice(advise(profile, result))


def _where_the_time_goes(result: Result, profile: ProfileRecord, step: flames.FlameData) -> Section:
    times = "Mean times" if profile.device == "cpu" else "The device's mean times"
    if profile.outside_ms is None:
        times = "Host times"
    caption = f"{times}. Each layer is drawn below its caller, with all its calls added up. This is not a timeline."
    blocks: list[Block] = [
        muted(f"{heading(profile)}."),
        Notes(further_notes(result), "notice"),
        flames.flame_figure(step, "Flame chart of the step", caption),
    ]
    remark = f"on rank {result.distributed.ranks[0].rank}" if result.distributed else ""
    return Section("Where the time goes", blocks, remark=remark)


def _layers_table(profile: ProfileRecord) -> Table:
    """List the layers in the model's order. If there are too many, only the slowest are kept."""
    kept = set(map(id, nlargest(MAX_LAYERS, profile.layers, key=lambda layer: layer.total_ms or 0)))
    records = [
        {
            "Layer": words(name_of(layer)),
            "Type": words(layer.type + layer.mark),
            "Share": share_cell(layer.total_ms, profile.step_ms),
            **layer_cells([layer], PAGE_HEADERS),
        }
        for layer in profile.layers
        if id(layer) in kept
    ]
    for name, ms in profile.outside_parts.items():
        share = share_cell(ms, profile.step_ms)
        records.append({"Layer": words(f"({name})"), "Total ms": decimal(ms), "Own ms": decimal(ms), "Share": share})
    return Table.of(records, PAGE_HEADERS).named("Layers", has_filter=True)


def _layers(profile: ProfileRecord, in_flame: Container[str], roofline: Chart | None) -> Section:
    def button(text: str, style: str, layer: str | None = None) -> Html:
        return element("button", text, type="button", class_=style, tabindex=-1, data_layer=layer)

    table = _layers_table(profile)
    names = [cell.text for cell in table.cells_of("Layer")]
    table = table.with_row_names(button(name, "find") if name in in_flame else None for name in names)
    usage: list[Content] = ["Click a name to zoom the flame chart to it. ", element("kbd", "Enter")]
    usage.append(" in the filter zooms to the first match")
    if roofline:
        with_dots = charts.layers_in(roofline)
        buttons = (button("show", "dot", name) if name in with_dots else None for name in names)
        table = table.with_pictures(table.headers[-1], joined("Roofline"), buttons)
        usage.append(", and marks its dot in the roofline")
    limit = f" Only the {MAX_LAYERS} slowest layers are listed." if len(profile.layers) > MAX_LAYERS else ""
    return Section("Layers", [table, explained(table.headers), muted(usage, ".", limit)])


def _operators_and_lines(profile: ProfileRecord) -> Iterator[Section]:
    views: list[tuple[str, View, bool]] = [
        ("Operators", "operator", profile.outside_operators is not None or profile.sites is not None),
        ("Lines", "line", profile.sites is not None),
    ]
    for title, view, is_recorded in views:
        columns = [*DEFAULT_COLUMNS[view], *(["kernels"] if view == "operator" else [])]
        if is_recorded and (rows := answer(profile, Query(view=view, top=MAX_OPERATORS, columns=columns)).rows):
            table = Table.of(
                {title[:-1]: words(row["name"]), **{_HEADERS[name]: _cell(name, row[name]) for name in columns}}
                for row in rows
            )
            limit = muted(f"Only the {MAX_OPERATORS} longest are listed.") if len(rows) == MAX_OPERATORS else None
            yield Section(title, [table.named(title, has_filter=True), limit])


def _cell(column: str, value: object) -> Cell:
    if value is None or value == []:
        return EMPTY
    return Cell(formatted(column, value), value if isinstance(value, int | float) else None)


def _advice(advice: Advice) -> Section:
    cards = [
        element(
            "li",
            element("h3", finding.title),
            Bullets(finding.evidence),
            element("p", finding.remedy),
            Preformatted(finding.how) if finding.how else None,
            element("p", "To measure it: ", command(finding.command)) if finding.command else None,
            class_="card",
        )
        for finding in advice.findings
    ]
    opening = "Nothing stands out."
    if cards:
        opening = f"The most promising change is first. All shares are of one step of {number(advice.step_ms, 3)} ms."
    tune = element("p", "To measure and combine the settings: ", command(advice.tune)) if advice.tune else None
    unchecked = map(muted, advice._unchecked_lines())
    return Section("Advice", [muted(opening), element("ul", cards, class_="cards"), tune, *unchecked])


def _environment(result: Result) -> Facts:
    facts: dict[str, str | list[str]] = {"id": result.id, "started": result.started_at}
    if timing := result.timing:
        facts["processes"] = str(len(timing.samples_ms))
        facts["measured steps"] = ", ".join(str(len(steps)) for steps in timing.samples_ms)
        if timing.warmup_steps:
            facts["warm-up steps"] = ", ".join(map(str, timing.warmup_steps))
    if result.spec.kind in ("model", "script") and result.spec.budget_s:
        facts["budget"] = f"{result.spec.budget_s:g} s"
    facts.update(all_facts(result))
    if result.source and result.source.branch:
        facts["branch"] = result.source.branch
    facts.update({f"tag {key}": value for key, value in result.tags.items()})
    if result.machine and (job := result.machine.slurm):
        facts["Slurm job"] = f"{job.job_id} on {job.node}, partition {job.partition}"
    return Facts(facts)
