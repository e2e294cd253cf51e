"""The text for a run's metrics, and for their changes."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from benchsuite.profiler.render.summary import DISTURBED
from benchsuite.report.grid import Cell, Grid, numeric, words
from benchsuite.results.comparison import Comparison, MetricChange
from benchsuite.results.metrics import IDLE_TIME, METRICS, Metric
from benchsuite.results.result import Result
from benchsuite.results.units import scaled

# With a verdict of slower or faster, a metric is mentioned if it changed by this share.
NOTABLE = 0.05


def cell(name: str, result: Result) -> Cell:
    metric = METRICS[name]
    return numeric(metric.of(result), metric.text(metric.of(result)))


def metric_lines(result: Result) -> dict[str, str]:
    """The label and the text of each line. A metric that was not measured is left out."""
    gpu, profile = result.gpu, result.profile
    context = {"causes": f", by {' and '.join(gpu.throttled_by)}" if gpu and gpu.throttled_by else ""}
    if profile and (limits := profile.limits):
        at_least = " (or more: some FLOPs are not counted)" * bool(profile.uncounted)
        busy = f" ({DISTURBED})" * limits.disturbed
        context["peak_flops"] = (
            f"the measured peak of {scaled(limits.flops_per_s, 'FLOP/s')} in {limits.dtype}{busy}{at_least}"
        )
        context["peak_bw"] = scaled(limits.bytes_per_s, "B/s") + busy
    phrases = defaultdict(list)
    for metric in METRICS.values():
        if metric.unit == "W" and gpu and gpu.no_power:
            phrases["Power"] = [f"not measured: {gpu.no_power}"]
        elif metric.line and (value := metric.of(result)) is not None:
            line = metric.line.format_map(
                defaultdict(lambda: "the peak", context, label=metric.label, value=metric.text(value))
            )
            label, _, phrase = line.partition(": ")
            phrases[label].append(phrase)
    return {label: ", ".join(parts) for label, parts in phrases.items()}


def _changes(comparison: Comparison, quote: Callable[[str], str]) -> Iterator[tuple[str, Metric, MetricChange]]:
    """Each with its label. A metric that only a later release knows is left out."""
    for change in comparison.metrics:
        if metric := IDLE_TIME if change.name == IDLE_TIME.name else METRICS.get(change.name):
            layer = quote(change.layer) if change.layer else "the model's own code"
            yield metric.label + f" in {layer}" * (change.layer is not None), metric, change


def _is_notable(comparison: Comparison, metric: Metric, change: MetricChange) -> bool:
    """A count is exact, so any change in it is notable. The other metrics vary, so they only explain a verdict."""
    if change.old is None or change.new is None:
        return False
    if metric.unit == "count":
        return round(change.old) != round(change.new)
    return comparison.verdict in ("slower", "faster") and abs(change.new - change.old) > NOTABLE * change.old


def changes_grid(comparison: Comparison) -> Grid:
    old, new = ("A", "B") if comparison.pairs else ("Old", "New")
    rows = []
    for label, metric, change in _changes(comparison, str):
        tone = ""
        if metric.better and _is_notable(comparison, metric, change):
            tone = "good" if ((change.new or 0) < (change.old or 0)) == (metric.better == "lower") else "bad"
        before, after = Cell(metric.text(change.old), change.old), Cell(metric.text(change.new), change.new, tone=tone)
        rows.append({"Metric": words(label), old: before, new: after})
    return Grid.of(rows)


def change_lines(comparison: Comparison, quote: Callable[[str], str]) -> Iterator[str]:
    for label, metric, change in _changes(comparison, quote):
        if _is_notable(comparison, metric, change):
            yield f"{label}: {metric.text(change.old)} → {metric.text(change.new)}"
