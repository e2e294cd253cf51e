"""The text of a comparison's findings, for the terminal and Markdown. `quote` wraps the user's text."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import geometric_mean
from typing import Protocol

from benchsuite.analysis.environment import Benchmark
from benchsuite.report import metrics
from benchsuite.results.comparison import Comparison, Difference, KindChange, LayerChange
from benchsuite.results.spec import place_and_size
from benchsuite.results.units import number, printable, scaled, span
from benchsuite.zoo import registry

Quote = Callable[[str], str]

HEADERS = ("Benchmark", "Verdict", "Old ms", "New ms", "Ratio", "95% interval", "By layers")
MOST_LAYERS = 8
_URGENCY = ("broken", "slower", "missing", "faster", "fixed", "added", "incomparable", "inconclusive", "same")
_PEAKS = {
    "cpu_peak_bytes": "Resident memory",
    "device_peak_bytes": "Device memory",
    "step_peak_bytes": "Tensor memory of a step",
}
_COUNTERS = {
    "flops": "FLOPs",
    "parameters": "Parameters",
    "operators": "Operator calls",
    "kernels": "Kernel launches",
    "allocated_bytes": "Allocated bytes",
    "graph_breaks": "Graph breaks",
}
_RATIOS = {"pairs": "paired ratio", "probes": "corrected ratio"}


class WithLayers(Protocol):
    @property
    def layers(self) -> list[LayerChange]: ...

    @property
    def kinds(self) -> list[KindChange]: ...


def modes_of(benchmark: Benchmark | Comparison, settings: str) -> str:
    return ("compiled " * benchmark.compile + "channels-last " * benchmark.channels_last + settings).rstrip()


def label_of(benchmark: Benchmark | Comparison, settings: str, *, auto_batch: bool = False) -> str:
    where = place_and_size(benchmark.device, "auto" if auto_batch else benchmark.batch_size, benchmark.precision)
    return f"{benchmark.model} {benchmark.test} {where} {modes_of(benchmark, settings)}".rstrip()


def label(comparison: Comparison) -> str:
    return label_of(comparison, comparison.settings)


def size(comparison: Comparison) -> float | None:
    """The best estimate of a change: the layers' ratio if only the layers show it, or else the step's."""
    return comparison.layer_ratio if comparison.by_layers else comparison.ratio


def by_urgency(comparisons: Sequence[Comparison]) -> list[Comparison]:
    return sorted(comparisons, key=lambda one: (_URGENCY.index(one.verdict), -(one.layer_ratio or one.ratio or 0)))


def ratio_line(comparison: Comparison) -> str | None:
    if comparison.ratio is None:
        return None
    interval = f"95% interval {span(comparison.ci95)}" if comparison.ci95 else "no interval"
    ratio = f"{_RATIOS.get('pairs' if comparison.pairs else comparison.method, 'ratio')} {comparison.ratio:.3f}"
    line = f"{number(comparison.old_ms, 3)} → {number(comparison.new_ms, 3)} ms, {ratio} ({interval})"
    return f"{line}; by layers {comparison.layer_ratio:.3f}" if comparison.layer_ratio else line


def row(comparison: Comparison, quote: Quote) -> list[str]:
    numbers = (number(value, 3) for value in (comparison.old_ms, comparison.new_ms, comparison.ratio))
    by_layers = number(comparison.layer_ratio, 3)
    how = {"pairs": "paired", "probes": "by probes"}.get("" if comparison.pairs else comparison.method)
    remarks = ", ".join(filter(None, ["by layers" if comparison.by_layers else how, "accepted" * comparison.accepted]))
    verdict = comparison.verdict + f" ({remarks})" * bool(remarks)
    return [quote(label(comparison)), verdict, *numbers, span(comparison.ci95), by_layers]


def difference(fact: Difference, quote: Quote) -> str:
    old, new = ("none" if value is None else quote(value) for value in (fact.old, fact.new))
    return f"{quote(fact.name)}: {old} → {new}"


def layer_lines(comparison: WithLayers, quote: Quote, most: int | None = MOST_LAYERS) -> Iterator[str]:
    for kind in comparison.kinds[:most]:
        yield f"{kind.delta_ms:+,.3f} ms in the {kind.layers} {quote(kind.kind)} layers together (total of this type)"
    for layer in comparison.layers[:most]:
        of_kind = "" if layer.kind == layer.path else f" ({quote(layer.kind)})"
        place = quote(layer.path) if layer.path else "the model's own code"
        yield f"{layer.delta_ms:+,.3f} ms in {place}{of_kind}"
    if most and (rest := comparison.layers[most:]):
        yield f"{sum(layer.delta_ms for layer in rest):+,.3f} ms in {len(rest)} more layer(s), which --json lists"


def growth_lines(comparison: Comparison) -> Iterator[str]:
    """Memory that grew, and counts that changed."""
    for growth in comparison.memory_growth:
        yield f"{_PEAKS[growth.name]} grew from {scaled(growth.old_bytes, 'B')} to {scaled(growth.new_bytes, 'B')}"
    for counter in comparison.counters:
        old, new = scaled(counter.old), scaled(counter.new)
        if old == new or counter.new < 10**5:
            old, new = f"{counter.old:,}", f"{counter.new:,}"
        yield f"{_COUNTERS[counter.name]}: {old} → {new}"


def since_lines(comparison: Comparison, quote: Quote, *, with_commands: bool = True) -> Iterator[str]:
    """Since when a regression is open, and how to find its cause."""
    if since := comparison.since:
        commit = f", commit {quote(since.commit[:12])}" if since.commit else ""
        runs = "this is its first run" if since.runs == 1 else f"{since.runs} runs"
        yield f"Since {printable(since.date[:10])}{commit}: {runs}"
    if comparison.accepted:
        yield "This run was accepted as the new baseline"
    yield from (f"To find the cause: {quote(command)}" for command in comparison.bisect if with_commands)


def side_lines(comparison: Comparison, quote: Quote) -> list[str]:
    return [f"{name}: {quote(side)}" for name, side in zip("AB", comparison.sides or (), strict=False)]


def old_warnings(comparison: Comparison) -> list[str]:
    return [
        text for text, code in zip(comparison.warnings, comparison.warning_codes, strict=False) if code[:4] == "old:"
    ]


def details(comparison: Comparison, shared: Sequence[Difference], quote: Quote) -> list[str]:
    """The lines below the table. Environment differences are listed only if something changed."""
    lines = [*layer_lines(comparison, quote), *growth_lines(comparison), *metrics.change_lines(comparison, quote)]
    lines += map(printable, comparison.notes)
    if comparison.verdict not in ("same", "inconclusive"):
        lines += map(quote, comparison.warnings)
    if lines or comparison.verdict in ("slower", "faster"):
        lines += (difference(fact, quote) for fact in comparison.differences if fact not in shared)
    return [*lines, *since_lines(comparison, quote)]


def shared_differences(comparisons: Sequence[Comparison]) -> dict[Difference, int]:
    """The differences to list once, each with its number of runs. A host is listed only if most runs have it."""
    paired = sum(bool(comparison.old_id and comparison.new_id) for comparison in comparisons)
    counts = Counter(fact for comparison in comparisons for fact in comparison.differences)
    return {fact: count for fact, count in counts.items() if fact.name != "host" or count > paired / 2}


def everywhere(comparisons: Sequence[Comparison]) -> list[Difference]:
    measured = [comparison for comparison in comparisons if comparison.old_ms and comparison.new_ms]
    return [fact for fact, count in shared_differences(comparisons).items() if count >= max(len(measured), 1)]


def environment_lines(comparisons: Sequence[Comparison], quote: Quote) -> list[str]:
    common = everywhere(comparisons)
    return [
        difference(fact, quote) + ("" if fact in common else f" (in {count} run{'s' * (count > 1)})")
        for fact, count in shared_differences(comparisons).items()
    ]


def suite_rows(comparisons: Sequence[Comparison]) -> list[list[str]]:
    """Each suite's geometric mean of the measured ratios. Ratios between machines are not mixed with the others."""
    ratios: dict[str, list[float]] = defaultdict(list)
    for comparison in comparisons:
        if comparison.ratio is not None:
            about = registry.metadata_of(comparison.model) if comparison.model in registry.names() else None
            for suite in ("all", *([about.domain, *about.suites] if about else [])):
                across = ", across machines" if comparison.verdict == "incomparable" else ""
                ratios[suite + across].append(comparison.ratio)
    if sum(len(values) for suite, values in ratios.items() if suite.startswith("all")) < 2:
        return []
    return [[suite, str(len(values)), number(geometric_mean(values), 3)] for suite, values in ratios.items()]


def tally(comparisons: Sequence[Comparison], threshold: float | None) -> str:
    counts = Counter[str](comparison.verdict for comparison in comparisons)
    parts = [f"{counts[verdict]} {verdict}" for verdict in _URGENCY if counts[verdict]]
    if grown := sum(bool(comparison.memory_growth) for comparison in comparisons):
        parts.append(f"{grown} with more memory")
    if counted := sum(bool(comparison.counters) for comparison in comparisons):
        parts.append(f"{counted} with other counts")
    return ", ".join(parts) + ("" if threshold is None else f", at a threshold of {100 * threshold:g}%")
