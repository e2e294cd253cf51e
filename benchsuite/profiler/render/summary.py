"""The default text report of a profile."""

import re
from collections.abc import Sequence

from benchsuite.profiler.render.folding import fold
from benchsuite.profiler.render.nodes import total
from benchsuite.profiler.render.text import aligned, branches
from benchsuite.results.profile import Layer, Limits, Operator, Owner, ProfileRecord
from benchsuite.results.units import MISSING, number, printable, scaled

SCREEN_ROWS = 24
TOP_LAYERS = 5
TOP_OPERATORS = 10
NAME_WIDTH, LINE_WIDTH = 48, 80
DISTURBED = "measured while the machine was busy, so its real limits are higher"
ACTIVITY_HEADERS = {
    "Idle ms": "idle_ms",
    "Longest gap ms": "longest_gap_ms",
    "Syncs": "synchronizations",
    "Sync ms": "synchronization_ms",
    "Copies to GPU": "copies_to_device",
    "Copies to host": "copies_to_host",
    "Copy ms": "copy_ms",
    "Collective ms": "collective_ms",
}
# The columns that leave out the work of other threads.
_LOWER_BOUNDS = ("Forward ms", "Backward ms", "Total ms", "Host ms", "FLOPs", "Peak", "Saved")
_Cells = dict[str, str]


def profile_table(profile: ProfileRecord, *, rows: int | None = SCREEN_ROWS, batch_size: int | None = None) -> str:
    sections = [
        heading(profile),
        _Tree(profile, batch_size).text(rows),
        _fused(profile, None if rows is None else TOP_LAYERS),
        _graph_breaks(profile, None if rows is None else TOP_LAYERS),
        _regions(profile),
        _lines(profile),
        _device_activity(profile, None if rows is None else TOP_LAYERS),
        _largest_savings(profile),
        _top_operators(profile),
        "\n".join(_notes(profile)),
    ]
    return "\n\n".join(filter(None, sections))


def _aligned(headers: Sequence[str], rows: Sequence[_Cells], left: Sequence[str]) -> str:
    """Empty columns are left out."""
    kept = [header for header in headers if any(row.get(header, MISSING) != MISSING for row in rows)]
    cells = [[row.get(header, "") for header in kept] for row in rows]
    return "\n".join(aligned(kept, cells, [header not in left for header in kept]))


def _shortened(name: str) -> str:
    """A long layer loses its type first, because its path tells it from the others."""
    name = printable(name)
    if len(name) > NAME_WIDTH:
        name = re.sub(r"(?<=\S) \(\w+\)$", "", name)
    return name if len(name) <= NAME_WIDTH else f"{name[: NAME_WIDTH // 3]}…{name[-(2 * NAME_WIDTH // 3 - 1) :]}"


def heading(profile: ProfileRecord) -> str:
    spread = "" if profile.step_sd_ms is None else f" ± {profile.step_sd_ms:,.3f}"
    steps = "1 step" if profile.steps == 1 else f"mean of {profile.steps} steps"
    text = f"Profiled step on {profile.device}: {profile.step_ms:,.3f}{spread} ms ({steps})"
    if profile.clean_step_ms is not None:
        text += f"; without the profiler {profile.clean_step_ms:,.3f} ms (median); slowdown {profile.slowdown:.2f}×"
    if profile.device_busy_ms is not None:
        text += f"; kernels ran for {profile.device_busy_ms:,.3f} ms"
    return text


def _total(layers: Sequence[Layer], *names: str) -> float | None:
    result: float | None = total(getattr(layer, name) for layer in layers for name in names)
    return result


class _Tree:
    HEADERS = (
        *("Layer", "Calls", "Forward ms", "Backward ms", "Recompute ms", "Total ms", "Host ms"),
        *("Share", "ms/sample", "FLOPs", "Peak", "Saved", "Bound"),
    )

    def __init__(self, profile: ProfileRecord, batch_size: int | None) -> None:
        self._profile, self._batch_size = profile, batch_size

    def text(self, rows: int | None) -> str:
        profile = self._profile
        cells = []
        for branch, _, node in branches([fold(profile.layers, self._weight, rows)]):
            layers = node.values["layers"]
            cells.append(self._layer(branch, layers))
            if rows is None:
                indent = branch.replace("├─ ", "│  ").replace("└─ ", "   ")
                cells += (self._operator(indent, operator) for operator in layers[0].operators or ())
        if profile.data_ms is not None and profile.device != "cpu":
            cells.append({"Layer": "(data)", "Host ms": number(profile.data_ms, 3)})
        for name, ms in profile.outside_parts.items():
            cells.append({"Layer": f"({_shortened(name)})", **self._shares(ms)})
            if rows is None:
                cells += (self._operator("", op) for op in (profile.outside_operators or {}).get(name, ()))
        cells.append({"Layer": "(step)", **self._shares(profile.step_ms)})
        return _aligned(self.HEADERS, cells, left=("Layer", "Bound"))

    def _weight(self, layer: Layer) -> float:
        """The layer's time. If device times are missing, its host time."""
        if self._profile.outside_ms is None:
            return _total([layer], "host_forward_ms", "host_backward_ms") or 0.0
        return layer.total_ms or 0.0

    def _shares(self, ms: float | None) -> _Cells:
        return {
            "Total ms": number(ms, 3),
            "Share": MISSING if ms is None else f"{ms / self._profile.step_ms:.1%}",
            "ms/sample": MISSING if ms is None or not self._batch_size else number(ms / self._batch_size, 3),
        }

    def _layer(self, branch: str, layers: Sequence[Layer]) -> _Cells:
        first = layers[0]
        flops = scaled(_total(layers, "forward_flops", "backward_flops"))
        cells = {
            "Layer": f"{branch}… {len(layers)} more",
            "Forward ms": number(_total(layers, "forward_ms"), 3),
            "Backward ms": number(_total(layers, "backward_ms"), 3),
            "Recompute ms": number(_total(layers, "recompute_ms"), 3),
            "Host ms": number(_total(layers, "host_forward_ms", "host_backward_ms"), 3),
            "FLOPs": f"≥{flops}" if any(layer.uncounted for layer in layers) else flops,
            "Saved": scaled(_total(layers, "saved_bytes"), "B"),
            **self._shares(_total(layers, "forward_ms", "backward_ms")),
        }
        if any(layer.lacks_kernel_times for layer in layers):
            cells |= self._shares(None) | dict.fromkeys(["Forward ms", "Backward ms", "Recompute ms"], MISSING)
        if len(layers) == 1:
            name = f"{first.path.rpartition('.')[2]} ({first.type})" if first.path else first.type
            cells["Layer"] = branch + _shortened(name) + first.mark
            cells["Calls"] = MISSING if first.calls is None else f"{first.calls:g}"
            cells["Peak"] = scaled(first.step_peak_bytes, "B")
            cells["Bound"] = first.bound or MISSING
        if any(layer.other_threads for layer in layers):
            for header in (header for header in _LOWER_BOUNDS if cells.get(header, MISSING) != MISSING):
                cells[header] = f"≥{cells[header].removeprefix('≥')}"
        return cells

    @staticmethod
    def _operator(indent: str, operator: Operator) -> _Cells:
        return {
            "Layer": f"{indent}· {_shortened(operator.name)}",
            "Calls": f"{operator.calls:g}",
            f"{operator.phase.title()} ms": number(operator.ms, 3),
            "Host ms": number(operator.host_ms, 3),
        }


def full_name(layer: Layer) -> str:
    return f"{layer.path} ({layer.type})" if layer.path else layer.type


def owner_name(profile: ProfileRecord, owner: Owner) -> str:
    return full_name(profile.layers[owner]) if isinstance(owner, int) else f"({owner})"


def _relative_names(profile: ProfileRecord, layers: Sequence[int], owner: int, most: int) -> str:
    prefix = f"{profile.layers[owner].path}."
    names = [profile.layers[at].path.removeprefix(prefix) if at != owner else "its own code" for at in layers]
    return printable(", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most))


def fused_rows(profile: ProfileRecord, most_names: int = 100) -> list[_Cells]:
    return [
        {
            "Counted in": _shortened(full_name(profile.layers[group.owner])),
            "Phase": group.phase,
            "Calls": f"{group.calls:g}",
            "ms": number(group.ms, 3),
            "Layers": _relative_names(profile, group.layers, group.owner, most_names),
        }
        for group in profile.fused
    ]


def _fused(profile: ProfileRecord, most: int | None) -> str:
    rows = fused_rows(profile, most or 100)
    if not rows:
        return ""
    rest = f"\n… {len(rows) - most} more" if most and len(rows) > most else ""
    table = _aligned(list(rows[0]), rows[:most], left=["Counted in", "Phase", "Layers"])
    return f"Kernels that are fused from several layers:\n{table}{rest}"


def graph_break_lines(profile: ProfileRecord, most_names: int = 100) -> list[str]:
    def names(layers: list[int]) -> str:
        text = ", ".join(full_name(profile.layers[at]) for at in layers[:most_names])
        return text + f" and {len(layers) - most_names} more" * (len(layers) > most_names)

    return [printable(f"{names(each.layers)}, at {each.where}: {each.reason}") for each in profile.graph_breaks]


def _graph_breaks(profile: ProfileRecord, most: int | None) -> str:
    lines = graph_break_lines(profile, 2 if most else 100)
    rest = [f"… {len(lines) - most} more"] if most and len(lines) > most else []
    return "\n  ".join(["Graph breaks:", *lines[:most], *rest]) if lines else ""


def _regions(profile: ProfileRecord) -> str:
    rows = [
        {
            "Region": _shortened(region.name),
            "Calls": f"{region.calls:g}",
            "Total ms": number(region.ms, 3),
            "Share": MISSING if region.ms is None else f"{region.ms / profile.step_ms:.1%}",
            "Host ms": number(region.host_ms, 3),
        }
        for region in sorted(profile.regions, key=lambda region: -(region.ms or region.host_ms or 0.0))[:SCREEN_ROWS]
    ]
    return f"Regions, with all the work in them:\n{_aligned(list(rows[0]), rows, left=['Region'])}" if rows else ""


def _lines(profile: ProfileRecord) -> str:
    rows = [
        {"Line": _shortened(line.where), "Host ms": number(line.ms, 3), "Code": printable(line.text[:LINE_WIDTH])}
        for line in profile.unattributed_lines or ()
    ]
    heading = "The longest lines of the loss and of the unattributed time:"
    return f"{heading}\n{_aligned(list(rows[0]), rows, left=['Line', 'Code'])}" if rows else ""


def _device_activity(profile: ProfileRecord, most: int | None) -> str:
    """The `most` layers with the longest idle time, then up to `most` others that synchronise or transfer data."""
    activity = profile.device_activity or []
    others = [row for row in activity[most or 0 :] if row.synchronizations or row.copy_ms or row.collective_ms]
    others.sort(key=lambda row: -((row.synchronization_ms or 0.0) + row.copy_ms + row.collective_ms))
    chosen = activity[:most] + others[:most] if most else activity
    rows = [
        {"Layer": _shortened(owner_name(profile, row.owner))}
        | {header: _activity_cell(header, getattr(row, name)) for header, name in ACTIVITY_HEADERS.items()}
        for row in chosen
    ]
    if not rows:
        return ""
    # Most models never copy or communicate.
    headers = [header for header, name in ACTIVITY_HEADERS.items() if any(getattr(row, name) for row in chosen)]
    rest = f"\n… {len(activity) - len(chosen)} more" * (len(activity) > len(chosen))
    heading = "Layers whose host code kept the GPU idle, waited for it, or copied data in the profiled step:"
    return f"{heading}\n{_aligned(['Layer', *headers], rows, left=['Layer'])}{rest}"


def _activity_cell(header: str, value: float | None) -> str:
    return number(value, 3) if value is None or header.endswith(" ms") else f"{value:g}"


def rates_of(limits: Limits) -> str:
    rates = f"{scaled(limits.flops_per_s, 'FLOP/s')} in {limits.dtype} and {scaled(limits.bytes_per_s, 'B/s')}"
    return rates + f" ({DISTURBED})" * limits.disturbed


def _largest_savings(profile: ProfileRecord) -> str:
    limits = profile.limits
    ranked = sorted(profile.layers, key=lambda layer: layer.self_headroom_ms or 0.0, reverse=True)[:TOP_LAYERS]
    rows = []
    for layer in ranked:
        if layer.self_headroom_ms and layer.self_ms:
            flops = _total([layer], "self_forward_flops", "self_backward_flops", "self_recompute_flops") or 0
            rows.append(
                {
                    "Layer": _shortened(full_name(layer)),
                    "Own ms": number(layer.self_ms, 3),
                    "Could save ms": number(layer.self_headroom_ms, 3),
                    "FLOP/s": scaled(1000 * flops / layer.self_ms),
                    "Bytes/s": scaled(1000 * (layer.self_moved_bytes or 0) / layer.self_ms),
                }
            )
    if limits is None or not rows:
        return ""
    rates = rates_of(limits)
    return f"Largest possible savings, at this machine's {rates}:\n{_aligned(list(rows[0]), rows, left=['Layer'])}"


def _top_operators(profile: ProfileRecord) -> str:
    owned = [(full_name(layer), operator) for layer in profile.layers for operator in layer.operators or ()]
    owned += [(f"({name})", op) for name, operators in (profile.outside_operators or {}).items() for op in operators]
    owned.sort(key=lambda pair: (pair[1].ms or 0.0, pair[1].host_ms or 0.0), reverse=True)
    rows = [
        {
            "Operator": _shortened(operator.name),
            "Layer": _shortened(owner),
            "Phase": operator.phase,
            "Calls": f"{operator.calls:g}",
            "ms": number(operator.ms, 3),
            "Host ms": number(operator.host_ms, 3),
        }
        for owner, operator in owned[:TOP_OPERATORS]
    ]
    return f"Longest operators:\n{_aligned(list(rows[0]), rows, left=['Operator', 'Layer', 'Phase'])}" if rows else ""


def _notes(profile: ProfileRecord) -> list[str]:
    uncounted = [f"FLOPs not counted: {printable(', '.join(profile.uncounted))}"] if profile.uncounted else []
    return [*uncounted, *map(printable, profile.notes)]
