"""The charts of one run and of its trend, except the flame charts."""

from collections import defaultdict
from datetime import UTC, datetime
from itertools import pairwise
from operator import itemgetter
from statistics import median

from benchsuite.analysis.environment import Facts
from benchsuite.analysis.index import Indexed
from benchsuite.analysis.trends import Trend
from benchsuite.document.blocks import Chart
from benchsuite.profiler.render.nodes import full_name, name_of, total
from benchsuite.profiler.render.summary import if_disturbed
from benchsuite.report import findings
from benchsuite.report.overview import tone
from benchsuite.report.page.flames import type_colours
from benchsuite.results.comparison import Change
from benchsuite.results.memory import PEAK_KINDS
from benchsuite.results.profile import ProfileRecord
from benchsuite.results.result import Timing
from benchsuite.results.units import scaled

COMMIT_DIGITS = 9


def roofline(profile: ProfileRecord) -> Chart | None:
    """Each layer's own work. A layer without counted FLOPs cannot be shown on logarithmic axes."""
    if (limits := profile.limits) is None:
        return None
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
    data = {
        "kind": "roofline",
        "flops_per_s": limits.flops_per_s,
        "bytes_per_s": limits.bytes_per_s,
        "groups": [[name, colours.get(name, "muted"), members] for name, members in points.items()],
    }
    caption = (
        f"The roof is the machine's measured peak: {scaled(limits.flops_per_s, 'FLOP/s')} in {limits.dtype},"
        f" and {scaled(limits.bytes_per_s, 'B/s')} from memory{if_disturbed(limits)}."
        " Caches or faster algorithms can put a layer above it."
        f" Only layers with counted FLOPs are shown: {shown_ms / profile.step_ms:.0%} of the step."
    )
    return Chart(data, "Each layer's rate against the machine's limits", caption)


def layers_in(roofline: Chart) -> set[str]:
    """Name the layers that have a dot."""
    return {point[-1] for _, _, points in roofline.data["groups"] for point in points}


def memory(profile: ProfileRecord) -> Chart | None:
    """A result of an earlier release, and an imported trace, have no kinds."""
    if (curve := profile.memory_curve) is None:
        return None
    kinds: dict[str, list[int]] = {
        kind: curve.bytes_by_kind[kind] for kind in PEAK_KINDS if kind in curve.bytes_by_kind
    }
    caption = "All that is alive during one traced step, by kind."
    if not kinds:
        kinds = {"tensors": curve.held_bytes}
        caption = (
            "Tensors and scratch space in one traced step, above their lowest level."
            " The weights and the optimizer's state are not included."
        )
    points = []
    for at, owner, phase, *sizes in zip(curve.at, curve.owners, curve.phases, *kinds.values(), strict=True):
        name = f"{full_name(profile.layers[owner])}, {phase}" if isinstance(owner, int) else f"({owner})"
        points.append([at, sum(sizes), name, scaled(sum(sizes), "B")])
    stacked = [[kind, PEAK_KINDS.index(kind) if kind in PEAK_KINDS else 4, sizes] for kind, sizes in kinds.items()]
    data = {"kind": "memory", "points": points, "kinds": stacked, "peak": max(points, key=itemgetter(1), default=None)}
    return Chart(data, "Memory through the step", caption)


def samples(timing: Timing) -> Chart:
    processes = [[round(ms, 6) for ms in steps] for steps in timing.samples_ms]
    data = {"kind": "samples", "processes": processes, "step_ms": timing.step_ms, "ci95_ms": timing.ci95_ms}
    caption = "Every measured step, taken with no profiler attached. The line is "
    caption += "their mean" if timing.statistic == "mean" else "the median of the processes' medians"
    caption += ", and the band is its 95% interval." if timing.ci95_ms else "."
    return Chart(data, "Every measured step", caption)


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
            median(run.step_ms for run in runs[start:end]),
        )
        for start, end in pairwise([0, *starts, len(runs)] if starts else [])
    ]


def _change_point(history: Trend, change: Change) -> dict[str, str]:
    what = [*findings.layer_lines(change, 3), *map(findings.difference, change.differences[:3])]
    return {
        "date": _place(history, next(run for run in history.lines[0].runs if run.id == change.new_id)),
        "text": f"{(findings.size(change) or 1) - 1:+.1%}",
        "colour": tone(findings.verdict_word(change)) or "muted",
        "detail": "; ".join([findings.verdict_word(change), *what]),
    }


def _detail(facts: Facts) -> str:
    software = f"torch {facts.get('torch')} on {facts.get('host')}"
    return f"commit {facts['commit']}, {software}" if "commit" in facts else software


def trend(history: Trend) -> Chart:
    lines = [
        {
            "name": line.name,
            "dates": [_place(history, run) for run in line.runs],
            "ms": [round(run.step_ms, 6) for run in line.runs],
            "details": list(map(_detail, line.environments)),
        }
        for line in history.lines
    ]
    data = {
        "kind": "trend",
        "lines": lines,
        "lapses": [[_place(history, lapse), lapse.status] for lapse in history.lapses],
        "levels": _levels(history),
        "changes": [_change_point(history, change) for change in history.changes],
        "commits": history.commits
        and list(dict.fromkeys(commit[:COMMIT_DIGITS] for commit in history.commits.values())),
    }
    caption = "Each run's median step. A dashed line is a change point, and a cross is a run without a measured time."
    return Chart(data, "The median step of each run", caption)
