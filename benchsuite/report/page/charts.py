"""The data of the page's charts, except the flame charts."""

from collections import defaultdict
from datetime import UTC, datetime
from itertools import pairwise
from statistics import median

from benchsuite.analysis.environment import Facts
from benchsuite.analysis.history.index import Indexed
from benchsuite.analysis.history.trends import Trend
from benchsuite.profiler.render.nodes import name_of, total
from benchsuite.profiler.render.summary import DISTURBED, full_name
from benchsuite.report import findings
from benchsuite.report.overview import tone
from benchsuite.report.page.flames import Chart, type_colours
from benchsuite.report.text.run import peak_bytes, rate, rate_unit, throughput
from benchsuite.report.text.scaling import Scaling
from benchsuite.report.text.serving import Serving
from benchsuite.results.comparison import Change
from benchsuite.results.modes import Collective, Distributed
from benchsuite.results.profile import MemoryCurve, ProfileRecord
from benchsuite.results.result import Timing
from benchsuite.results.units import scaled

COMMIT_DIGITS = 9


def roofline(profile: ProfileRecord) -> Chart | None:
    """Each layer's own work. A layer without counted FLOPs cannot be shown on logarithmic axes."""
    if (limits := profile.limits) is None:
        return None
    busy = f" ({DISTURBED})" * limits.disturbed
    colours, points, shown_ms = type_colours(profile.layers), defaultdict(list), 0.0
    for layer in profile.layers:
        flops = total([layer.self_forward_flops, layer.self_backward_flops, layer.self_recompute_flops])
        if flops and layer.self_ms and layer.self_moved_bytes and not layer.uncounted:
            intensity, speed = flops / layer.self_moved_bytes, 1000 * flops / layer.self_ms
            detail = f"{layer.self_ms:,.3f} ms, {scaled(speed, 'FLOP/s')}, {intensity:,.1f} FLOPs per byte"
            name = layer.type if layer.type in colours else "other layers"
            points[name].append(
                [intensity, speed, layer.self_ms / profile.step_ms, full_name(layer), detail, name_of(layer)]
            )
            shown_ms += layer.self_ms
    if not points:
        return None
    return {
        "kind": "roofline",
        "flops_per_s": limits.flops_per_s,
        "bytes_per_s": limits.bytes_per_s,
        "groups": [[name, colours.get(name, "muted"), members] for name, members in points.items()],
        "caption": f"The roof is the machine's measured peak: {scaled(limits.flops_per_s, 'FLOP/s')} in {limits.dtype},"
        f" and {scaled(limits.bytes_per_s, 'B/s')} from memory{busy}."
        " Caches or faster algorithms can put a layer above it."
        f" Only layers with counted FLOPs are shown: {shown_ms / profile.step_ms:.0%} of the step.",
    }


def layers_in(chart: Chart | None) -> set[str]:
    """Those that have a dot in a roofline."""
    return {point[-1] for _, _, points in chart["groups"] for point in points} if chart else set()


def memory(profile: ProfileRecord, curve: MemoryCurve) -> Chart:
    points = []
    for at, held_bytes, owner, phase in zip(curve.at, curve.held_bytes, curve.owners, curve.phases, strict=True):
        if isinstance(owner, int):
            name, part = f"{full_name(profile.layers[owner])}, {phase}", "forward" if phase == "forward" else "backward"
        else:
            name, part = f"({owner})", "outside the model"
        points.append([at, held_bytes, part, name, scaled(held_bytes, "B")])
    return {"kind": "memory", "points": points}


def serving(found: Serving) -> Chart:
    points = []
    for choice in found.choices:
        timing, accuracy = choice.timing, choice.result.accuracy
        facts = [
            f"p50 {choice.latency_ms:,.3f} ms",
            throughput(timing),
            f"peak {scaled(peak_bytes(choice.result), 'B')}",
        ]
        facts += [f"p99 {timing.p99_ms:,.3f} ms"] if timing.p99_ms else []
        facts += [accuracy.agreement] if accuracy and accuracy.agreement else []
        backend = choice.name.partition(",")[0]
        points.append([choice.latency_ms, rate(timing), backend, found.is_best(choice), choice.name, ", ".join(facts)])
    return {"kind": "serving", "points": points, "limit_ms": found.limit_ms, "unit": rate_unit(found.choices[0].timing)}


def ranks(distributed: Distributed) -> Chart:
    rows = [
        [rank.rank, rank.hostname or "", rank.compute_ms, rank.communication_ms, rank.waiting_ms]
        for rank in distributed.ranks
    ]
    return {"kind": "ranks", "rows": rows}


def scaling(found: Scaling) -> Chart:
    points = [
        [result.spec.ranks, found.speedup(result, timing), f"{throughput(timing)}, {efficiency:.0%}"]
        for result, timing in found.runs
        if (efficiency := found.efficiency(result, timing))
    ]
    return {"kind": "scaling", "points": points}


def collectives(measured: list[Collective]) -> Chart:
    return {"kind": "collectives", "points": [[one.name, one.size_bytes, one.bus_bytes_per_s] for one in measured]}


def samples(timing: Timing) -> Chart:
    processes = [[round(ms, 6) for ms in steps] for steps in timing.samples_ms]
    return {"kind": "samples", "processes": processes, "median_ms": timing.median_ms, "ci95_ms": timing.ci95_ms}


def _moment(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S}"


def _place(history: Trend, run: Indexed) -> str:
    """On the horizontal axis."""
    return history.commits[run.id][:COMMIT_DIGITS] if history.commits else _moment(run.started_s)


def _levels(history: Trend) -> list[tuple[str, str, float]]:
    """The start, the end and the median of each segment between change points."""
    runs, first_ids = history.lines[0].runs, {change.new_id for change in history.changes}
    starts = [at for at, run in enumerate(runs) if run.id in first_ids and at]
    return [
        (
            _place(history, runs[start]),
            _place(history, runs[min(end, len(runs) - 1)]),
            median(run.median_ms for run in runs[start:end]),
        )
        for start, end in pairwise([0, *starts, len(runs)] if starts else [])
    ]


def _change_point(history: Trend, change: Change) -> dict[str, str]:
    what = [*findings.layer_lines(change, str, 3), *(findings.difference(fact, str) for fact in change.differences[:3])]
    return {
        "date": _place(history, next(run for run in history.lines[0].runs if run.id == change.new_id)),
        "text": f"{(findings.size(change) or 1) - 1:+.1%}",
        "colour": tone(change.verdict),
        "detail": "; ".join([change.verdict, *what]),
    }


def _detail(facts: Facts) -> str:
    return (
        f"commit {facts.get('commit')}, " * ("commit" in facts) + f"torch {facts.get('torch')} on {facts.get('host')}"
    )


def trend(history: Trend) -> Chart:
    lines = [
        {
            "name": line.name,
            "dates": [_place(history, run) for run in line.runs],
            "ms": [round(run.median_ms, 6) for run in line.runs],
            "details": list(map(_detail, line.environments)),
        }
        for line in history.lines
    ]
    return {
        "kind": "trend",
        "lines": lines,
        "lapses": [[_place(history, lapse), lapse.status] for lapse in history.lapses],
        "levels": _levels(history),
        "changes": [_change_point(history, change) for change in history.changes],
        "commits": history.commits
        and list(dict.fromkeys(commit[:COMMIT_DIGITS] for commit in history.commits.values())),
    }
