"""What a comparison found, as sentences and tables for every format."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Protocol

from benchsuite.analysis.environment import Benchmark
from benchsuite.document.blocks import Bullets, Prose, Quoted, Section, Strong
from benchsuite.document.table import Cell, Table, words
from benchsuite.results.comparison import Comparison, Difference, KindChange, LayerChange, MetricChange
from benchsuite.results.metrics import IDLE_TIME, METRICS, Metric
from benchsuite.results.spec import place_and_size
from benchsuite.results.units import counted, number, scaled, span

MAX_LAYERS = 8
# With a verdict of slower or faster, a metric is mentioned if it changed by this share.
NOTABLE = 0.05
OWN_CODE = "the model's own code"
OTHER_MACHINE = "other machine"
# A note may name a layer. One that has only these characters means nothing special in Markdown.
_PLAIN_NOTE = re.compile(r"[A-Z]([A-Za-z0-9 ,'%+-]|[.:](?= |$|[0-9]))*")
_URGENCY = ("broken", "slower", "missing", "faster", "fixed", "added", "incomparable", "inconclusive", "same")
_PEAKS = {
    "cpu_peak_bytes": "Resident memory",
    "device_peak_bytes": "Device memory",
    "step_peak_bytes": "Tensor memory of a step",
    "alive_bytes": "What is alive at the peak",
}
_COUNTERS = {
    "flops": "FLOPs",
    "parameters": "Parameters",
    "operators": "Operator calls",
    "kernels": "Kernel launches",
    "allocated_bytes": "Allocated bytes",
    "graph_breaks": "Graph breaks",
}
_METHODS = {"pairs": "paired", "probes": "by probes"}
_RATIOS = {"pairs": "paired ratio", "probes": "corrected ratio"}


class WithLayers(Protocol):
    @property
    def layers(self) -> list[LayerChange]: ...

    @property
    def kinds(self) -> list[KindChange]: ...


def modes_of(benchmark: Benchmark | Comparison, settings: str) -> str:
    modes = {"compiled": benchmark.compile, "channels-last": benchmark.channels_last}
    return " ".join([*(mode for mode, is_on in modes.items() if is_on), settings]).rstrip()


def label_of(benchmark: Benchmark | Comparison, settings: str, *, auto_batch: bool = False) -> str:
    where = place_and_size(benchmark.device, "auto" if auto_batch else benchmark.batch_size, benchmark.precision)
    return f"{benchmark.model} {benchmark.test} {where} {modes_of(benchmark, settings)}".rstrip()


def label(comparison: Comparison) -> str:
    return label_of(comparison, comparison.settings)


def size(comparison: Comparison) -> float | None:
    """The best estimate of a change: the layers' ratio if only the layers show it, or else the step's."""
    return comparison.layer_ratio if comparison.by_layers else comparison.ratio


def notable_and_quiet(
    comparisons: Sequence[Comparison], *, with_machines: bool
) -> tuple[list[Comparison], list[Comparison]]:
    """Those in which something was found, the most urgent first, and the others."""
    notable: list[Comparison] = []
    quiet: list[Comparison] = []
    for one in sorted(comparisons, key=lambda one: (_URGENCY.index(one.verdict), -(one.layer_ratio or one.ratio or 0))):
        if with_machines or not is_of_two_machines(one):
            is_quiet = one.verdict in ("same", "inconclusive") and not (one.memory_growth or one.counters)
            (quiet if is_quiet else notable).append(one)
    return notable, quiet


def ratio_line(comparison: Comparison) -> str | None:
    if comparison.ratio is None:
        return None
    interval = f"95% interval {span(comparison.ci95)}" if comparison.ci95 else "no interval"
    ratio = f"{_RATIOS.get('pairs' if comparison.pairs else comparison.method, 'ratio')} {comparison.ratio:.3f}"
    where = " in pairs" if comparison.method == "pairs" and not comparison.pairs else ""
    line = f"{number(comparison.old_ms, 3)} → {number(comparison.new_ms, 3)} ms{where}, {ratio} ({interval})"
    return Prose(f"{line}; by layers {comparison.layer_ratio:.3f}" if comparison.layer_ratio else line)


def is_of_two_machines(comparison: Comparison) -> bool:
    """Its stored verdict is `incomparable`, because it can be no regression. But it is a comparison."""
    is_measured = comparison.old_ms and comparison.new_ms and not comparison.failed_check
    return bool(is_measured) and any(fact.name in ("device", "cpu", "cores") for fact in comparison.differences)


def verdict_word(comparison: Comparison) -> str:
    """The verdict as a reader sees it."""
    if comparison.verdict == "incomparable" and is_of_two_machines(comparison):
        return OTHER_MACHINE
    return "accepted" if comparison.accepted and comparison.verdict == "slower" else comparison.verdict


def _verdict(comparison: Comparison) -> str:
    if (word := verdict_word(comparison)) == OTHER_MACHINE:
        return word
    remarks = []
    if comparison.by_layers:
        remarks.append("by layers")
    elif not comparison.pairs and comparison.method in _METHODS:
        remarks.append(_METHODS[comparison.method])
    if comparison.accepted:
        remarks.append("accepted")
    return f"{comparison.verdict} ({', '.join(remarks)})" if remarks else comparison.verdict


def verdicts_table(comparisons: Sequence[Comparison]) -> Table:
    rows = []
    for one in comparisons:
        numbers = (number(value, 3) for value in (one.old_ms, one.new_ms, one.ratio))
        rows.append([label(one), *map(Prose, [_verdict(one), *numbers, span(one.ci95), number(one.layer_ratio, 3)])])
    headers = "Benchmark", "Verdict", "Old ms", "New ms", "Ratio", "95% interval", "By layers"
    return Table.of_rows(headers, rows, right=("Old ms", "New ms"))


def difference(fact: Difference) -> Prose:
    old, new = ("none" if value is None else Quoted(value) for value in (fact.old, fact.new))
    return Prose(Quoted(fact.name), ": ", old, " → ", new)


def layer_lines(comparison: WithLayers, max_layers: int | None = MAX_LAYERS) -> Iterator[str]:
    for kind in comparison.kinds[:max_layers]:
        start = f"{kind.delta_ms:+,.3f} ms in the {kind.layers} "
        yield Prose(start, Quoted(kind.kind), " layers together (total of this type)")
    for layer in comparison.layers[:max_layers]:
        of_kind = "" if layer.kind == layer.path else Prose(" (", Quoted(layer.kind), ")")
        noun = "layer " if layer.path[:1].isdigit() else ""
        yield Prose(f"{layer.delta_ms:+,.3f} ms in {noun}", Quoted(layer.path) or OWN_CODE, of_kind)
    if max_layers and (rest := comparison.layers[max_layers:]):
        rest_ms = sum(layer.delta_ms for layer in rest)
        yield Prose(f"{rest_ms:+,.3f} ms in {len(rest)} more layer(s), which --json lists")


def growth_lines(comparison: Comparison) -> Iterator[str]:
    """Describe the memory that grew, and the counts that changed."""
    for growth in comparison.memory_growth:
        old, new = scaled(growth.old_bytes, "B"), scaled(growth.new_bytes, "B")
        line = Prose(f"{_PEAKS[growth.name]} grew from {old} to {new}")
        for at, part in enumerate(growth.parts):
            where = "" if part.layer is None else Prose(" in ", Quoted(part.layer) or OWN_CODE)
            line = Prose(line, ", " if at else ": ", part.kind, where, f" +{scaled(part.bytes, 'B')}")
        yield line
    for counter in comparison.counters:
        old, new = scaled(counter.old), scaled(counter.new)
        if old == new or counter.new < 10**5:
            old, new = f"{counter.old:,}", f"{counter.new:,}"
        yield Prose(f"{_COUNTERS[counter.name]}: {old} → {new}")


def _metric_changes(comparison: Comparison) -> Iterator[tuple[str, Metric, MetricChange]]:
    """Yield each change with its label. A metric that only a later release knows is left out."""
    for change in comparison.metrics:
        if metric := IDLE_TIME if change.name == IDLE_TIME.name else METRICS.get(change.name):
            where = "" if change.layer is None else Prose(" in ", Quoted(change.layer) or OWN_CODE)
            yield Prose(metric.label, where), metric, change


def _is_notable(comparison: Comparison, metric: Metric, change: MetricChange) -> bool:
    """A count is exact, so any change in it is notable. The other metrics vary, so they only explain a verdict."""
    if change.old is None or change.new is None:
        return False
    if metric.unit == "count":
        return round(change.old) != round(change.new)
    return comparison.verdict in ("slower", "faster") and abs(change.new - change.old) > NOTABLE * change.old


def metrics_section(comparison: Comparison) -> Section | None:
    old, new = ("A", "B") if comparison.pairs else ("Old", "New")
    rows = []
    for name, metric, change in _metric_changes(comparison):
        tone = ""
        if metric.better and _is_notable(comparison, metric, change):
            tone = "good" if ((change.new or 0) < (change.old or 0)) == (metric.better == "lower") else "bad"
        before, after = Cell(metric.text(change.old), change.old), Cell(metric.text(change.new), change.new, tone=tone)
        rows.append({"Metric": words(name), old: before, new: after})
    title = "Metrics on the two sides"
    return Section("", [Table.of(rows).named(title)], page_title=title, is_minor=True) if rows else None


def since_lines(comparison: Comparison) -> Iterator[str]:
    """Say since when a regression is open."""
    if since := comparison.since:
        commit = Prose(", commit ", Quoted(since.commit[:12])) if since.commit else ""
        runs = "it is new in this run" if since.runs == 1 else f"it has lasted for {since.runs} runs"
        yield Prose(f"Since {since.date[:10]}", commit, f": {runs}")
    if comparison.accepted:
        yield Prose("It was accepted, so later runs are compared with the new level")


def bisect_lines(comparison: Comparison) -> list[str]:
    return [Prose("To find the cause: ", Quoted(command)) for command in comparison.bisect]


def side_lines(comparison: Comparison) -> list[str]:
    return [Prose(f"{name}: ", Quoted(side)) for name, side in zip("AB", comparison.sides or (), strict=False)]


def details(comparison: Comparison, shared: Sequence[Difference]) -> list[str]:
    """List all that explains a verdict. Differences of environment are listed only if something changed."""
    lines = [*layer_lines(comparison), *growth_lines(comparison)]
    for name, metric, change in _metric_changes(comparison):
        if _is_notable(comparison, metric, change):
            lines.append(Prose(name, f": {metric.text(change.old)} → {metric.text(change.new)}"))
    lines += (Prose(note) if _PLAIN_NOTE.fullmatch(note) else note for note in comparison.notes)
    if comparison.verdict not in ("same", "inconclusive"):
        lines += comparison.warnings
    if lines or comparison.verdict in ("slower", "faster"):
        lines += (difference(fact) for fact in comparison.differences if fact not in shared)
    return [*lines, *since_lines(comparison), *bisect_lines(comparison)]


def detail_sections(comparisons: Sequence[Comparison], shared: Sequence[Difference]) -> Iterator[Section]:
    for comparison in comparisons:
        if lines := details(comparison, shared):
            title = Prose(Quoted(label(comparison)), ": ", Strong(verdict_word(comparison)))
            yield Section(title, [Bullets(lines)], is_minor=True)


def shared_differences(comparisons: Sequence[Comparison]) -> dict[Difference, int]:
    """The differences to list once, each with its number of runs. A host is listed only if most runs have it."""
    paired = sum(bool(comparison.old_id and comparison.new_id) for comparison in comparisons)
    counts = Counter(fact for comparison in comparisons for fact in comparison.differences)
    return {fact: count for fact, count in counts.items() if fact.name != "host" or count > paired / 2}


def everywhere(comparisons: Sequence[Comparison]) -> list[Difference]:
    measured = [comparison for comparison in comparisons if comparison.old_ms and comparison.new_ms]
    return [fact for fact, count in shared_differences(comparisons).items() if count >= max(len(measured), 1)]


def environment_lines(comparisons: Sequence[Comparison]) -> list[str]:
    common = everywhere(comparisons)
    return [
        difference(fact) if fact in common else Prose(difference(fact), f" (in {counted(count, 'run')})")
        for fact, count in shared_differences(comparisons).items()
    ]


def what_differs(lines: Sequence[str]) -> Section | None:
    return Section(Prose(Strong("What differs")), [Bullets(lines)], is_minor=True) if lines else None


def tally(comparisons: Sequence[Comparison], threshold: float | None) -> str:
    counts = Counter(map(verdict_word, comparisons))
    phrases = {"accepted": "slower but accepted", OTHER_MACHINE: "compared with another machine"}
    parts = [f"{counts[word]} {phrases.get(word, word)}" for word in (*_URGENCY, *phrases) if counts[word]]
    if grown := sum(bool(comparison.memory_growth) for comparison in comparisons):
        parts.append(f"{grown} with more memory")
    if recounted := [comparison.counters for comparison in comparisons if comparison.counters]:
        names = dict.fromkeys(_COUNTERS[counter.name] for counters in recounted for counter in counters)
        what = " or ".join(name if name == "FLOPs" else name.lower() for name in names)
        parts.append(f"{len(recounted)} with a change in {what}")
    return ", ".join(parts) + ("" if threshold is None else f", at a threshold of {100 * threshold:g}%")
