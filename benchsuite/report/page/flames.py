"""Flame charts: of a profiled step, and of what changed between two sides."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from heapq import nlargest
from statistics import fmean
from typing import Any

from benchsuite.document.html import bullets, element, figure
from benchsuite.document.table import Html
from benchsuite.profiler.render.nodes import full_name, name_of, parents_of
from benchsuite.results.comparison import Comparison, LayerSides
from benchsuite.results.profile import Layer, ProfileRecord
from benchsuite.results.units import NS_PER_MS

FlameData = dict[str, Any]

# The narrowest frames beyond this number are left out. Their time stays in their parents' width.
MAX_FRAMES = 5000
COLOURS = 7


@dataclass
class _Frame:
    """`name` says in full what `label` shortens. `ms` includes the children."""

    parent: int
    label: str
    name: str
    colour: str
    path: str | None = None
    ms: float = 0.0


class _Flame:
    """Frames by key. A parent comes before its children, and siblings are in the order of creation."""

    def __init__(self, root: _Frame) -> None:
        self.frames = [root]
        self._numbers: dict[tuple[int, Hashable], int] = {}

    def child(self, key: Hashable, frame: _Frame) -> int:
        number = self._numbers.setdefault((frame.parent, key), len(self.frames))
        if number == len(self.frames):
            self.frames.append(frame)
        return number

    def find(self, parent: int, key: Hashable) -> int | None:
        return self._numbers.get((parent, key))

    def lineage(self, number: int) -> Iterator[int]:
        while number >= 0:
            yield number
            number = self.frames[number].parent

    def charge(self, number: int, ms: float) -> None:
        for each in self.lineage(number):
            self.frames[each].ms += ms

    def chart(self, details: Sequence[str], legend: dict[str, str], selected: int = 0) -> FlameData:
        widths = sorted((frame.ms for frame in self.frames), reverse=True)
        floor_ms = widths[MAX_FRAMES] if len(widths) > MAX_FRAMES else 0
        kept = [number for number, frame in enumerate(self.frames) if frame.ms > floor_ms or number == 0]
        place = {-1: -1} | {number: at for at, number in enumerate(kept)}
        frames = [self.frames[number] for number in kept]
        used = {frame.colour for frame in frames}
        return {
            "kind": "flame",
            "parents": [place[frame.parent] for frame in frames],
            "labels": [frame.label for frame in frames],
            "paths": [frame.path for frame in frames],
            "colours": [frame.colour for frame in frames],
            "ms": [round(frame.ms, 6) for frame in frames],
            "details": [details[number] for number in kept],
            "legend": [[colour, name] for colour, name in legend.items() if colour in used],
            "selected": place.get(selected, 0),
        }


def _short(path: str) -> str:
    """A name that is only a number keeps its parent module's name."""
    parts = path.split(".")
    return ".".join(parts[-2:] if parts[-1].isdigit() else parts[-1:])


def _own_ms(layer: Layer) -> float:
    """The device time, or the host time if no kernel times could be read."""
    if layer.self_ms is None:
        return (layer.host_self_forward_ms or 0.0) + (layer.host_self_backward_ms or 0.0)
    return layer.self_ms


def type_colours(layers: Sequence[Layer]) -> dict[str, str]:
    """For the types that take most time, if they take enough to be seen."""
    spent: dict[str, float] = defaultdict(float)
    for layer in layers:
        spent[layer.type] += _own_ms(layer)
    most = nlargest(COLOURS, spent, key=spent.__getitem__)
    return {name: f"c{number}" for number, name in enumerate(most) if spent[name] > 0.01 * sum(spent.values())}


def _own_times(profile: ProfileRecord) -> Iterator[tuple[str, Sequence[int], float]]:
    """Yields a phase, a call chain and its last layer's own time. A shared module appears under each caller."""
    if profile.samples:
        for place in profile.samples.places:
            if isinstance(place.owner, int):
                chain = place.chain if place.chain[-1:] == [place.owner] else [*place.chain, place.owner]
                ms = fmean((place.host_ns if profile.outside_ms is None else place.ns) or [0]) / NS_PER_MS
                yield "forward" if place.phase == "forward" else "backward", chain, ms
        return
    parents, side = parents_of(profile.layers), "host_" if profile.outside_ms is None else ""
    chains: dict[str, list[int]] = {}
    for index, layer in enumerate(profile.layers):
        chains[layer.path] = [*chains.get(parents.get(layer.path, layer.path), ()), index]
    for phase in ("forward", "backward"):
        for layer in profile.layers:
            yield phase, chains[layer.path], getattr(layer, f"{side}self_{phase}_ms") or 0.0


def step_flame(profile: ProfileRecord) -> FlameData:
    layers, colours = profile.layers, type_colours(profile.layers)
    flame = _Flame(_Frame(-1, "step", "The profiled step", "frame"))

    def frame_of(layer: Layer, phase: str, parent: int) -> _Frame:
        label, name = _short(layer.path) or layer.type, f"{full_name(layer)}, {phase}"
        return _Frame(parent, label, name, colours.get(layer.type, "other"), name_of(layer))

    for phase, chain, ms in sorted(_own_times(profile), key=lambda work: work[0] != "forward"):
        number = flame.child(phase, _Frame(0, phase, f"The {phase} pass", "frame"))
        for index in chain:
            number = flame.find(number, index) or flame.child(index, frame_of(layers[index], phase, number))
        flame.charge(number, ms)
    outside = {f"({name})": ms for name, ms in profile.outside_parts.items()}
    for name, ms in (outside or {"(outside the model)": profile.host_outside_ms or 0.0}).items():
        flame.charge(flame.child(name, _Frame(0, name.strip("()"), name, "frame", name)), ms)
    details = [
        f"{frame.name}: {frame.ms:,.3f} ms, {frame.ms / profile.step_ms:.1%} of the step" for frame in flame.frames
    ]
    return flame.chart(details, {colour: name for name, colour in colours.items()} | {"other": "other layers"})


def change_flame(comparison: Comparison, sides: LayerSides) -> FlameData:
    """A frame's width is the longer of its two times, so that a faster or removed layer is visible too."""
    flame = _Flame(_Frame(-1, "step", "The profiled step", "other"))
    named = {layer.path: layer.delta_ms for layer in comparison.layers}
    of_kind = {kind.kind: kind for kind in comparison.kinds}
    old_ms, new_ms, net_ms = (defaultdict[int, float](float) for _ in range(3))
    remarks: dict[int, str] = {}
    numbers = {}
    noise = (
        "the noise between pairs"
        if comparison.method == "pairs" or comparison.pairs
        else "the machine's own change of speed"
    )
    for path, kind, old, new in zip(sides.paths, sides.kinds, sides.old_ms, sides.new_ms, strict=True):
        # An operator or a kernel is its own kind, and its name is not a module path.
        parts, number = [path] if kind == path else path.split(".") if path else [], 0
        for depth in range(1, len(parts) + 1):
            prefix = ".".join(parts[:depth])
            number = flame.child(prefix, _Frame(number, prefix if kind == path else _short(prefix), prefix, "other"))
        frame, numbers[path] = flame.frames[number], number
        if path and kind != path:
            frame.name += f" ({kind})"
        flame.charge(number, max(old, new))
        # A kind's change already includes that of its layers.
        part_ms = of_kind[kind].delta_ms / of_kind[kind].layers if kind in of_kind else named.get(path, 0.0)
        for each in flame.lineage(number):
            old_ms[each] += old
            new_ms[each] += new
            net_ms[each] += part_ms
        if delta_ms := named.get(path, part_ms):
            frame.colour = "slower" if delta_ms > 0 else "faster"
            own = f" Without its children and {noise}, it changed by {delta_ms:+,.3f} ms."
            remarks[number] = own if path in named else f" All {kind} layers changed together."
    for number, frame in enumerate(flame.frames):
        if net_ms[number] and number not in remarks:
            frame.colour = "holds-slower" if net_ms[number] > 0 else "holds-faster"
    details = [
        f"{frame.name}: {old_ms[number]:,.3f} → {new_ms[number]:,.3f} ms as measured.{remarks.get(number, '')}"
        for number, frame in enumerate(flame.frames)
    ]
    legend = {"slower": "slower", "holds-slower": "contains a slower layer", "faster": "faster"}
    legend |= {"holds-faster": "contains a faster layer", "other": "no change found"}
    return flame.chart(details, legend, numbers.get(next(iter(named), ""), 0))


def flame_figure(data: FlameData, title: str, caption: str) -> Html:
    legend = ([element("i", style=f"background:var(--{colour})"), name] for colour, name in data["legend"])
    reset = element("button", "Whole step", type="button", class_="reset")
    label = f"{title}. Arrow keys move, Enter zooms, Escape resets."
    arrows = [(" ", element("kbd", arrow)) for arrow in "←→↑↓"]
    keys = arrows, ", ", element("kbd", "Enter"), " and ", element("kbd", "Esc")
    return figure(
        data,
        title,
        element("div", reset, bullets(legend, "legend"), class_="tools"),
        element("div", class_="plot", tabindex=0, role="application", aria_label=label),
        element("output", aria_live="polite"),
        element("figcaption", f"{caption} Click a frame to zoom, or use", keys, "."),
    )
