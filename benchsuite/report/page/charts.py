"""The data of the page's charts, except the flame charts."""

from collections import defaultdict
from datetime import UTC, datetime

from benchsuite.analysis.history.trends import Trend
from benchsuite.profiler.render.nodes import total
from benchsuite.profiler.render.summary import DISTURBED, full_name
from benchsuite.report import findings
from benchsuite.report.overview import tone
from benchsuite.report.page.flames import Chart, type_colours
from benchsuite.results.comparison import Change
from benchsuite.results.profile import MemoryCurve, ProfileRecord
from benchsuite.results.result import Timing
from benchsuite.results.units import scaled


def roofline(profile: ProfileRecord) -> Chart | None:
    """Each layer's own work. A layer without counted FLOPs cannot be shown on logarithmic axes."""
    if (limits := profile.limits) is None:
        return None
    busy = f" ({DISTURBED})" * limits.disturbed
    colours, points, shown_ms = type_colours(profile.layers), defaultdict(list), 0.0
    for layer in profile.layers:
        flops = total([layer.self_forward_flops, layer.self_backward_flops, layer.self_recompute_flops])
        if flops and layer.self_ms and layer.self_moved_bytes and not layer.uncounted:
            intensity, rate = flops / layer.self_moved_bytes, 1000 * flops / layer.self_ms
            detail = f"{layer.self_ms:,.3f} ms, {scaled(rate, 'FLOP/s')}, {intensity:,.1f} FLOPs per byte"
            name = layer.type if layer.type in colours else "other layers"
            points[name].append([intensity, rate, layer.self_ms / profile.step_ms, full_name(layer), detail])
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


def memory(profile: ProfileRecord, curve: MemoryCurve) -> Chart:
    points = []
    for at, held_bytes, owner, phase in zip(curve.at, curve.held_bytes, curve.owners, curve.phases, strict=True):
        if isinstance(owner, int):
            name, part = f"{full_name(profile.layers[owner])}, {phase}", "forward" if phase == "forward" else "backward"
        else:
            name, part = f"({owner})", "outside the model"
        points.append([at, held_bytes, part, name, scaled(held_bytes, "B")])
    return {"kind": "memory", "points": points}


def samples(timing: Timing) -> Chart:
    processes = [[round(ms, 6) for ms in steps] for steps in timing.samples_ms]
    return {"kind": "samples", "processes": processes, "median_ms": timing.median_ms, "ci95_ms": timing.ci95_ms}


def _moment(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S}"


def _levels(history: Trend) -> list[tuple[str, str, float | None]]:
    """The start, the end and the median of each segment between change points."""
    runs, changes = history.lines[0].runs, history.changes
    first_ids = {change.new_id for change in changes}
    times = [_moment(run.started_s) for run in (runs[0], *(run for run in runs if run.id in first_ids), runs[-1])]
    medians = [change.old_ms for change in changes[:1]] + [change.new_ms for change in changes]
    return list(zip(times, times[1:], medians, strict=False))


def _change_point(change: Change) -> dict[str, str]:
    what = [*findings.layer_lines(change, str, 3), *(findings.difference(fact, str) for fact in change.differences[:3])]
    return {
        "date": _moment(datetime.fromisoformat(change.date).timestamp()),
        "text": f"{(findings.size(change) or 1) - 1:+.1%}",
        "colour": tone(change.verdict),
        "detail": "; ".join([change.verdict, *what]),
    }


def trend(history: Trend) -> Chart:
    lines = [
        {
            "name": line.name,
            "dates": [_moment(run.started_s) for run in line.runs],
            "ms": [round(run.median_ms, 6) for run in line.runs],
            "details": [f"torch {facts.get('torch')} on {facts.get('host')}" for facts in line.environments],
        }
        for line in history.lines
    ]
    lapses = [[_moment(lapse.started_s), lapse.status] for lapse in history.lapses]
    changes = list(map(_change_point, history.changes))
    return {"kind": "trend", "lines": lines, "lapses": lapses, "levels": _levels(history), "changes": changes}
