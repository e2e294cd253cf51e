"""The default report of a profile: its tree of layers, and the sections that follow it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import isclose

from benchsuite.document.blocks import Block, Bullets, Notes, Only, Paragraph, Section, explanation
from benchsuite.document.table import Cell, Table, decimal, numeric, size, words
from benchsuite.document.text import as_text
from benchsuite.profiler.render import peak
from benchsuite.profiler.render.columns import TEXT_HEADERS, layer_cells, share_cell
from benchsuite.profiler.render.nodes import branches, fold, full_name, owner_name, total
from benchsuite.results.profile import Layer, Limits, Operator, ProfileRecord
from benchsuite.results.soundness import TOLERANCE
from benchsuite.results.units import decimals_for, first_few, number, printable, scaled

SCREEN_ROWS, BRIEF_ROWS = 24, 16
TOP_LAYERS = 5
TOP_OPERATORS = 10
NAME_WIDTH, LINE_WIDTH = 48, 80
DISTURBED = "measured while the machine was busy, so its real limits are higher"
_ACTIVITY_FIELDS = {
    "Idle ms": "idle_ms",
    "Longest gap ms": "longest_gap_ms",
    "Syncs": "synchronizations",
    "Sync ms": "synchronization_ms",
    "Copies to GPU": "copies_to_device",
    "Copies to host": "copies_to_host",
    "Copy ms": "copy_ms",
    "Collective ms": "collective_ms",
}
IDLE_PHRASES = {
    "data": "while the host loads data",
    "synchronization": "after the host has waited for it",
    "host": "while the host prepares the next kernel",
    "device": "between kernels that were already launched",
}
_Cells = dict[str, Cell]


@dataclass(frozen=True)
class Room:
    """How much a section may show: its rows, and the layers named for a fused kernel and for a graph break."""

    rows: int | None
    fused_names: int
    break_names: int
    shortens_names: bool = True


ON_A_SCREEN = Room(rows=TOP_LAYERS, fused_names=TOP_LAYERS, break_names=2)
IN_FULL = Room(rows=None, fused_names=100, break_names=100)
ON_THE_PAGE = Room(rows=5000, fused_names=100, break_names=5, shortens_names=False)


def profile_table(profile: ProfileRecord, *, rows: int | None = SCREEN_ROWS, batch_size: int | None = None) -> str:
    uncounted = [f"FLOPs not counted: {', '.join(profile.uncounted)}"] if profile.uncounted else []
    return as_text(
        Paragraph(heading(profile)),
        _Tree(profile, batch_size).table(rows),
        *profile_sections(profile, IN_FULL if rows is None else ON_A_SCREEN),
        Section(peak.heading(profile.peak), [peak.kinds_table(profile.peak)]) if profile.peak else None,
        Notes([*uncounted, *profile.notes]),
    )


def brief_profile(profile: ProfileRecord, layers: list[Layer], batch_size: int | None) -> list[Block]:
    """What a run prints of its profile. `layers` stand in for the profile's own."""
    table = _Tree(replace(profile, layers=layers), batch_size).table(BRIEF_ROWS)
    decimals = min(max(decimals_for(profile.step_ms / 500), 0), 3)
    rows = [
        [
            _with_decimals(cell, decimals) if "ms" in header else cell
            for header, cell in zip(table.headers, row, strict=True)
        ]
        for row in table.rows
    ]
    uncounted = [f"FLOPs not counted: {', '.join(profile.uncounted)}"] if profile.uncounted else []
    return [
        Section(heading(profile, decimals), [replace(table, rows=rows)]),
        *(section(profile) for section in (_regions, _lines, _top_operators)),
        Notes([*_idle_causes(profile), *uncounted, *profile.notes]),
    ]


def _with_decimals(cell: Cell, decimals: int) -> Cell:
    return (
        cell if cell.key is None else cell._replace(text="≥" * cell.text.startswith("≥") + number(cell.key, decimals))
    )


def profile_sections(profile: ProfileRecord, room: Room) -> list[Block]:
    """List what follows the layers, in every format."""
    return [
        _fused(profile, room),
        _graph_breaks(profile, room),
        _regions(profile),
        _lines(profile),
        _device_activity(profile, room),
        Only(["text"], _largest_savings(profile)),
        Only(["text"], _top_operators(profile)),
    ]


def heading(profile: ProfileRecord, decimals: int = 3) -> str:
    spread = "" if profile.step_sd_ms is None else f" ± {profile.step_sd_ms:,.{decimals}f}"
    steps = "1 step" if profile.steps == 1 else f"mean of {profile.steps} steps"
    text = f"Profiled step on {profile.device}: {profile.usual_step_ms:,.{decimals}f}{spread} ms ({steps})"
    if profile.slow_steps_ms:
        text += f"; with the slow steps {profile.step_ms:,.{decimals}f} ms"
    elif profile.clean_step_ms is not None:
        # A stored profile may have the ratio of two medians.
        is_median = not isclose(profile.slowdown or 0, profile.step_ms / profile.clean_step_ms, rel_tol=TOLERANCE)
        text += f"; without the profiler {profile.clean_step_ms:,.{decimals}f} ms{' (median)' * is_median}"
        text += f"; slowdown {'of the median ' * is_median}{profile.slowdown:.2f}×"
    if profile.device_busy_ms is not None:
        text += f"; kernels ran for {profile.device_busy_ms:,.{decimals}f} ms"
    return text


def if_disturbed(limits: Limits) -> str:
    return f" ({DISTURBED})" if limits.disturbed else ""


def rates_of(limits: Limits) -> str:
    rates = f"{scaled(limits.flops_per_s, 'FLOP/s')} in {limits.dtype} and {scaled(limits.bytes_per_s, 'B/s')}"
    return rates + if_disturbed(limits)


def _shortened(name: str) -> str:
    """Shorten a long name. A layer loses its type first, because its path tells it from the others."""
    name = printable(name)
    if len(name) > NAME_WIDTH:
        name = re.sub(r"(?<=\S) \(\w+\)$", "", name)
    return name if len(name) <= NAME_WIDTH else f"{name[: NAME_WIDTH // 3]}…{name[-(2 * NAME_WIDTH // 3 - 1) :]}"


def _table(rows: Iterable[Mapping[str, Cell]], order: Sequence[str] = ()) -> Table:
    return Table.of(rows, order, absent=Cell(""), compact=True)


def _more(left_out: int) -> list[str]:
    return [f"… {left_out} more"] if left_out else []


@dataclass(frozen=True)
class _Tree:
    profile: ProfileRecord
    batch_size: int | None

    def table(self, max_rows: int | None) -> Table:
        """Without `max_rows`, it has every layer and its operators."""
        profile, rows = self.profile, []
        for branch, _, node in branches([fold(profile.layers, self._weight, max_rows)]):
            layers = node.values["layers"]
            rows.append(self._layer(branch, layers))
            if max_rows is None:
                indent = branch.replace("├─ ", "│  ").replace("└─ ", "   ")
                rows += (self._operator(indent, operator) for operator in layers[0].operators or ())
        if profile.data_ms is not None and profile.device != "cpu":
            rows.append({"Layer": Cell("(data)"), "Host ms": decimal(profile.data_ms)})
        for name, ms in profile.outside_parts.items():
            rows.append(self._part(_shortened(name), ms))
            if max_rows is None:
                rows += (self._operator("", operator) for operator in (profile.outside_operators or {}).get(name, ()))
        rows.append(self._part("step", profile.step_ms))
        return _table(rows, TEXT_HEADERS)

    def _weight(self, layer: Layer) -> float:
        """The layer's time. If device times are missing, its host time."""
        if self.profile.outside_ms is None:
            return (layer.host_forward_ms or 0.0) + (layer.host_backward_ms or 0.0)
        return layer.total_ms or 0.0

    def _shares(self, ms: float | None) -> _Cells:
        sample_ms = ms / self.batch_size if ms is not None and self.batch_size else None
        return {"Share": share_cell(ms, self.profile.step_ms), "ms/sample": decimal(sample_ms)}

    def _part(self, name: str, ms: float) -> _Cells:
        return {"Layer": Cell(f"({name})"), "Total ms": decimal(ms), **self._shares(ms)}

    def _layer(self, branch: str, layers: Sequence[Layer]) -> _Cells:
        first, cells = layers[0], layer_cells(layers, TEXT_HEADERS)
        if len(layers) == 1:
            name = f"{first.path.rpartition('.')[2]} ({first.type})" if first.path else first.type
            cells["Layer"] = Cell(branch + _shortened(name) + first.mark)
        else:
            cells["Layer"] = Cell(f"{branch}… {len(layers)} more")
            del cells["Calls"], cells["Peak"], cells["Bound"]
        return cells | self._shares(cells["Total ms"].key)

    @staticmethod
    def _operator(indent: str, operator: Operator) -> _Cells:
        return {
            "Layer": Cell(f"{indent}· {_shortened(operator.name)}"),
            "Calls": numeric(operator.calls),
            f"{operator.phase.title()} ms": decimal(operator.ms),
            "Host ms": decimal(operator.host_ms),
        }


def _fused(profile: ProfileRecord, room: Room) -> Section | None:
    if not profile.fused:
        return None
    rows = []
    for group in profile.fused[: room.rows]:
        owner = profile.layers[group.owner]
        prefix = f"{owner.path}." if room.shortens_names else ""
        names = [
            "its own code" if at == group.owner else profile.layers[at].path.removeprefix(prefix) for at in group.layers
        ]
        rows.append(
            {
                "Counted in": words(_shortened(full_name(owner)) if room.shortens_names else full_name(owner)),
                "Phase": words(group.phase),
                "Calls": numeric(group.calls),
                "ms": decimal(group.ms),
                "Layers": words(first_few(names, room.fused_names)),
            }
        )
    blocks: list[Block] = [
        _table(rows).named("Fused kernels", has_filter=True),
        Notes(_more(len(profile.fused) - len(rows))),
        explanation("A kernel that does the work of several layers counts for their nearest common parent."),
    ]
    return Section("Kernels that are fused from several layers:", blocks, page_title="Fused kernels")


def _graph_breaks(profile: ProfileRecord, room: Room) -> Section | None:
    if not profile.graph_breaks:
        return None
    lines = []
    for each in profile.graph_breaks[: room.rows]:
        names = first_few([full_name(profile.layers[at]) for at in each.layers], room.break_names)
        lines.append(f"{names}, at {each.where}: {each.reason}")
    lines += _more(len(profile.graph_breaks) - len(lines))
    return Section("Graph breaks:", [Bullets(lines)], page_title="Graph breaks")


def _regions(profile: ProfileRecord) -> Section | None:
    rows = [
        {
            "Region": Cell(_shortened(region.name)),
            "Calls": numeric(region.calls),
            "Total ms": decimal(region.ms),
            "Share": share_cell(region.ms, profile.step_ms),
            "Host ms": decimal(region.host_ms),
        }
        for region in sorted(profile.regions, key=lambda region: -(region.ms or region.host_ms or 0.0))[:SCREEN_ROWS]
    ]
    table = _table(rows).named("Regions")
    return Section("Regions, with all the work in them:", [table], page_title="Regions") if rows else None


def _lines(profile: ProfileRecord) -> Section | None:
    rows = [
        {"Line": Cell(_shortened(line.where)), "Host ms": decimal(line.ms), "Code": Cell(line.text[:LINE_WIDTH])}
        for line in profile.unattributed_lines or ()
    ]
    title = "The longest lines of the loss and of the unattributed time"
    return Section(f"{title}:", [_table(rows).named(title)], page_title=title) if rows else None


def _device_activity(profile: ProfileRecord, room: Room) -> Section | None:
    """Show the layers with the longest idle time, then as many others that synchronise or transfer data."""
    if not (activity := profile.device_activity):
        return None
    chosen = activity[: room.rows]
    others = [row for row in activity[len(chosen) :] if row.synchronizations or row.copy_ms or row.collective_ms]
    others.sort(key=lambda row: -((row.synchronization_ms or 0.0) + row.copy_ms + row.collective_ms))
    chosen += others[: room.rows]
    # Most models never copy or communicate.
    fields = {header: name for header, name in _ACTIVITY_FIELDS.items() if any(getattr(row, name) for row in chosen)}
    rows = []
    for row in chosen:
        layer = owner_name(profile, row.owner)
        cells = {"Layer": words(_shortened(layer) if room.shortens_names else layer)}
        for header, name in fields.items():
            cells[header] = decimal(getattr(row, name)) if name.endswith("_ms") else numeric(getattr(row, name))
        rows.append(cells)
    blocks: list[Block] = [
        _table(rows).named("Idle time, synchronisations and copies", has_filter=True),
        Notes([*_more(len(activity) - len(chosen)), *_idle_causes(profile)]),
        explanation(
            "Each row is a layer's own code in the profiled step. Idle ms is the time for which the GPU had nothing to"
            " do while the host ran that code. Tracing slows the host, so a clean step has shorter gaps. A sync is a"
            " call that makes the host wait for the GPU. Collective ms is communication that did not overlap with"
            " computation."
        ),
    ]
    title = "Layers whose host code kept the GPU idle, waited for it, or copied data in the profiled step:"
    return Section(title, blocks, page_title="Where the GPU waits for the host")


def _idle_causes(profile: ProfileRecord) -> list[str]:
    causes = sorted((profile.idle_ms_by_cause or {}).items(), key=lambda item: -item[1])
    phrases = [f"{ms:,.3f} ms {IDLE_PHRASES[cause]}" for cause, ms in causes if round(ms, 3)]
    return [f"The device is idle for {', '.join(phrases)}."] if phrases else []


def _largest_savings(profile: ProfileRecord) -> Section | None:
    ranked = sorted(profile.layers, key=lambda layer: layer.self_headroom_ms or 0.0, reverse=True)[:TOP_LAYERS]
    rows = []
    for layer in ranked:
        if layer.self_headroom_ms and layer.self_ms:
            flops = total([layer.self_forward_flops, layer.self_backward_flops, layer.self_recompute_flops]) or 0
            rows.append(
                {
                    "Layer": words(_shortened(full_name(layer))),
                    "Own ms": decimal(layer.self_ms),
                    "Could save ms": decimal(layer.self_headroom_ms),
                    "FLOP/s": size(1000 * flops / layer.self_ms),
                    "Bytes/s": size(1000 * (layer.self_moved_bytes or 0) / layer.self_ms),
                }
            )
    if profile.limits is None or not rows:
        return None
    return Section(f"Largest possible savings, at this machine's {rates_of(profile.limits)}:", [_table(rows)])


def _top_operators(profile: ProfileRecord) -> Section | None:
    owned = [(full_name(layer), operator) for layer in profile.layers for operator in layer.operators or ()]
    owned += [(f"({name})", op) for name, operators in (profile.outside_operators or {}).items() for op in operators]
    owned.sort(key=lambda pair: (pair[1].ms or 0.0, pair[1].host_ms or 0.0), reverse=True)
    rows = [
        {
            "Operator": words(_shortened(operator.name)),
            "Layer": words(_shortened(owner)),
            "Phase": words(operator.phase),
            "Calls": numeric(operator.calls),
            "ms": decimal(operator.ms),
            "Host ms": decimal(operator.host_ms),
        }
        for owner, operator in owned[:TOP_OPERATORS]
    ]
    return Section("Longest operators:", [_table(rows)]) if rows else None
