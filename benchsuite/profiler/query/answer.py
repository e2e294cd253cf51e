"""Answers a query: builds the view, then filters, folds and sorts the rows. Filtering rows never changes a value."""

import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import fields, replace
from itertools import groupby
from math import inf
from statistics import median
from typing import Any, TypeVar

from benchsuite.errors import UsageError
from benchsuite.profiler.query import layer_views, operator_views
from benchsuite.profiler.query.options import DEFAULT_COLUMNS, NESTED_VIEWS, Query, pattern, some_of
from benchsuite.profiler.query.table import Table
from benchsuite.profiler.render.nodes import Node, largest, name_of, parents_of, pruned, total, walk
from benchsuite.profiler.scopes import (
    DURING_BACKWARD,
    FORWARD,
    RECOMPUTE,
    UNATTRIBUTED,
    Columns,
    Scope,
    column,
    communication_in,
)
from benchsuite.results.profile import COMMUNICATION, REGION, Layer, Operator, ProfileRecord, ScopeSamples, Site
from benchsuite.results.units import NS_PER_MS

_HEADINGS = {
    "tree": "Layers, including their children",
    "type": "Layers by type, without their children",
    "flow": "Layers and their inputs",
    "operator": "Operators",
    "line": "Operators by the Python line that called them",
    "stack": "Operators by Python stack",
}
# In a run's own table, a block that is slower than the others by this share of the step is not folded.
STANDS_OUT = 0.05
_ALIKE = ("type", "params", "opaque", "input_shapes", "output_shapes")
_O = TypeVar("_O", bound=Operator)
_OF_MEANS = [field.name for field in fields(Layer) if field.name.endswith(("_sd_ms", "_per_s", "headroom_ms", "bound"))]


def _matching(option: str, regex: str | None, names: Iterable[str], notes: list[str]) -> set[str]:
    names = list(names)
    found = set(names if regex is None else filter(pattern(option, regex, names).fullmatch, names))
    if names and not found:
        notes.append(f"{option} {regex!r} matches no whole name.{some_of(names)}")
    return found


class _Selection:
    """The layers that `type` and `within` select. Without these options, work outside the model is included too."""

    def __init__(self, profile: ProfileRecord, query: Query, notes: list[str]) -> None:
        layers = profile.layers
        self.is_everything = query.type is None and query.within is None
        types = _matching("type", query.type, (layer.type for layer in layers), notes)
        ancestors = _matching("within", query.within, map(name_of, layers), notes)
        parents = parents_of(layers)
        inside: set[str] = set()
        for layer in layers:
            if name_of(layer) in ancestors or parents.get(layer.path) in inside:
                inside.add(layer.path)
        self._typed = {index for index, layer in enumerate(layers) if layer.type in types}
        self._ancestors = {index for index, layer in enumerate(layers) if name_of(layer) in ancestors}
        self.layers = {index for index in self._typed if layers[index].path in inside}

    def has(self, site: Site) -> bool:
        """Decide by the callers, so that a shared module's operators count for the block that ran them."""
        if self.is_everything or site.chain is None:
            return self.is_everything or site.owner in self.layers
        return site.owner in self._typed and not self._ancestors.isdisjoint(site.chain)


def _view(profile: ProfileRecord, query: Query, selection: _Selection) -> tuple[list[Node], float | None]:
    """Return the view's rows, and the total time that their shares refer to."""
    outside = layer_views.outside_rows(profile) if selection.is_everything else []
    match query.view:
        case "tree":
            return layer_views.by_tree(profile, selection.layers) + outside, profile.step_ms
        case "type":
            return layer_views.by_type(profile, selection.layers) + outside, profile.step_ms
        case "flow":
            return layer_views.by_flow(profile, selection.layers, query.depth), profile.step_ms
        case "operator":
            sites = operator_views.operators_of(profile)
            nodes = operator_views.by_operator(list(filter(selection.has, sites)))
        case _:
            sites = operator_views.sites_of(profile)
            grouped = operator_views.by_line if query.view == "line" else operator_views.by_stack
            nodes = grouped(list(filter(selection.has, sites)), profile.frames or [])
    return nodes, total(site.ms for site in sites)


def _below(nodes: list[Node], depth: int) -> Iterator[Node]:
    while nodes and depth >= 0:
        nodes, depth = [child for node in nodes for child in node.children], depth - 1
    return walk(nodes)


def _ordered(nodes: Iterable[Node], column: str) -> list[Node]:
    """Numbers descend, text ascends, and values that were not measured come last."""

    def rank(node: Node) -> tuple[Any, ...]:
        value = node.name if column == "name" else node.values.get(column)
        return (1,) if value is None else (0, -value if isinstance(value, int | float) else value)

    return sorted(nodes, key=rank)


def _choose(nodes: list[Node], query: Query, notes: list[str]) -> list[Node]:
    names = [node.name for node in walk(nodes)]
    shown = _matching("name", query.name, names, notes)
    if query.hide is not None:
        shown -= _matching("hide", query.hide, names, notes)
    for node in walk(nodes):
        node.wanted &= node.name in shown
    for node in _below(nodes, query.depth) if query.depth is not None else ():
        node.wanted = False
    nodes = _folded(nodes) if query.fold else nodes
    for node in walk(nodes):
        node.wanted &= all((node.values.get(column) or 0) >= low for column, low in query.minimums.items())
    if query.top:
        for node in _ordered((node for node in walk(nodes) if node.wanted), query.order_by or "total_ms")[query.top :]:
            node.wanted = False
    return pruned(nodes)


def _caveats(profile: ProfileRecord, query: Query) -> Iterator[str]:
    if profile.uncounted and "flops" in " ".join(query.columns or DEFAULT_COLUMNS[query.view]):
        yield f"FLOPs leave out {', '.join(profile.uncounted)}."
    if query.view in ("line", "stack", "operator") and any(site.samples is None for site in profile.sites or ()):
        by_operator_pass = query.view == "operator" and profile.outside_operators is not None
        lost = "FLOPs and bytes are" if by_operator_pass else "time is"
        yield f"Compiled layers ran eagerly to find their lines, so their {lost} left out."
    by_blocks = (query.view, query.within is None) == ("type", False) or (query.view == "flow" and query.depth)
    if by_blocks and (shared := layer_views.called_from_elsewhere(profile)):
        lost = "the data flow is" if query.view == "flow" and query.type is None else "all the work is"
        yield f"These modules are shared, but {lost} listed under their own paths: {', '.join(shared[:10])}."
    yield from profile.notes


def _check_measured(profile: ProfileRecord, query: Query, nodes: list[Node]) -> None:
    for name in sorted({*query.minimums, query.order_by or "name"} - {"name"}):
        if nodes and all(node.values.get(name) is None for node in walk(nodes)):
            needs_stacks = query.view == "operator" and not profile.sites
            hint = " Make it with stacks=True, or run with --stacks." if needs_stacks else ""
            raise UsageError(f"This profile did not measure {name}, so rows cannot be chosen or ordered by it.{hint}")


def _last(node: Node) -> str:
    return node.name.rpartition(".")[2]


def _structure(node: Node) -> Hashable:
    """A key that is equal for rows that can be merged. Rows that a filter treats differently are not merged."""
    facts = repr([node.values.get(column) for column in _ALIKE])
    return facts, node.wanted, tuple((_last(child), _structure(child)) for child in node.children)


def _combined(column: str, values: list[Any]) -> Any:
    if column == "other_threads":
        return any(values) or None
    if column.endswith(("_sd_ms", "_per_s")) or None in values:
        return None
    if column == "uncounted":
        return sorted(set().union(*values))
    if not isinstance(values[0], int | float):
        return values[0] if values.count(values[0]) == len(values) else None
    return largest(values) if column.endswith("peak_bytes") else sum(values)


def _merged(name: str, nodes: Sequence[Node]) -> Node:
    first = nodes[0]
    values = {column: _combined(column, [node.values[column] for node in nodes]) for column in first.values}
    merged = Node(name, values, wanted=first.wanted)
    for node in nodes:
        merged.own.update(node.own)
    for children in zip(*(node.children for node in nodes), strict=True):
        merged.children.append(_merged(f"{name}.{_last(children[0])}", children))
    if values["params"] != sum(member.own["params"] for member in walk([merged])):
        values["params"] = None  # Some weights are tied, and the profile does not say which.
    values["repeats"] = sum(node.values["repeats"] or 1 for node in nodes)
    return merged


def _split_at_slow(blocks: list[Node], min_extra_ms: float) -> Iterator[list[Node]]:
    """A block stands alone if it takes over twice as long as the typical one, and at least `min_extra_ms` more."""
    typical_ms = median(block.values["total_ms"] or 0 for block in blocks)
    limit_ms = typical_ms + max(typical_ms, min_extra_ms)
    for _, run in groupby(blocks, key=lambda block: (block.values["total_ms"] or 0) > limit_ms and block.name):
        yield list(run)


def _folded(siblings: list[Node], min_extra_ms: float = inf) -> list[Node]:
    """Merge consecutive numbered blocks with the same structure into one row with their sums."""
    rows = []
    for _, members in groupby(siblings, key=lambda node: (re.sub(r"\d+", "0", _last(node)), _structure(node))):
        for run in _split_at_slow(list(members), min_extra_ms):
            row = run[0] if len(run) == 1 else _merged(f"{run[0].name}–{_last(run[-1])}", run)
            row.children = _folded(row.children, min_extra_ms)
            rows.append(row)
    return rows


def folded_layers(profile: ProfileRecord) -> list[Layer]:
    """The layers, with one in place of each run of repeated blocks. Its type says how many it stands for."""

    def layers_in(node: Node, repeats_above: int) -> Iterator[Layer]:
        repeats = node.values["repeats"] or 1
        values = {field.name: node.values.get(field.name) for field in fields(Layer)}
        times = f" ×{repeats // repeats_above}" if repeats > repeats_above else ""
        known: dict[str, Any] = values | {"path": "" if node is root else node.name, "type": f"{values['type']}{times}"}
        yield Layer(**known)
        for child in node.children:
            yield from layers_in(child, repeats)

    [root] = _folded(layer_views.by_tree(profile, range(len(profile.layers))), STANDS_OUT * profile.step_ms)
    return list(layers_in(root, 1))


def answer(profile: ProfileRecord, query: Query) -> Table:
    notes = list(_caveats(profile, query))
    which = f"step {query.step} of {profile.steps}" if query.step else f"mean of {profile.steps} step(s)"
    profile = at_step(profile, query.step) if query.step else profile
    nodes, whole_ms = _view(profile, query, _Selection(profile, query, notes))
    for node in walk(nodes):
        ms = node.values["total_ms"]
        node.values["share"] = ms / whole_ms if whole_ms and ms is not None else None
    _check_measured(profile, query, nodes)
    top = Node("", {}, children=_choose(nodes, query, notes))
    if order := query.order_by or (None if query.view in ("tree", "flow") else "total_ms"):
        for node in walk([top]):
            node.children = _ordered(node.children, order)

    whole = "the step" if query.view in ("tree", "type", "flow") else "all operators"
    heading = f"{_HEADINGS[query.view]}, on {profile.device} ({which})"
    return Table(
        heading if whole_ms is None else f"{heading}. Shares are of {whole}: {whole_ms:,.3f} ms",
        top.children,
        [column for column in dict.fromkeys(query.columns or DEFAULT_COLUMNS[query.view]) if column != "name"],
        notes,
        _nested=query.view in NESTED_VIEWS,
        _every_column=query.columns is not None,
    )


def _operator(operator: _O, index: int) -> _O:
    if operator.samples is None:
        return operator
    calls, ms, host_ms = operator.samples[index]
    return replace(operator, calls=calls or 0, ms=ms, host_ms=host_ms)


def _columns(samples: list[ScopeSamples], index: int, layers: int) -> Columns:
    scopes = [Scope(s.owner if isinstance(s.owner, int) else UNATTRIBUTED, s.phase, tuple(s.chain)) for s in samples]
    columns = {"calls": column(scopes, [sample.calls[index] for sample in samples], layers, FORWARD, own=True)}
    for side, series in (("", [s.ns for s in samples]), ("host_", [s.host_ns for s in samples])):
        ms = [ns[index] / NS_PER_MS if ns else 0.0 for ns in series]
        for name, phases in (("forward", FORWARD), ("backward", DURING_BACKWARD), ("recompute", RECOMPUTE)):
            columns[f"{side}{name}_ms"] = column(scopes, ms, layers, phases)
            columns[f"{side}self_{name}_ms"] = column(scopes, ms, layers, phases, own=True)
    return columns


def _outside(profile: ProfileRecord, samples: list[ScopeSamples], index: int, step_ms: float) -> dict[str, Any]:
    if profile.outside_ms is None:
        return {}
    own_ms = dict.fromkeys([*profile.outside_parts, "unattributed"], 0.0)
    busy_ms = data_ms = 0.0
    for sample in samples:
        ms = sample.ns[index] / NS_PER_MS if sample.ns else 0.0
        busy_ms += ms
        if isinstance(sample.owner, str):
            own_ms[sample.owner if sample.owner in own_ms else "unattributed"] += ms
        if sample.owner == "data":
            data_ms += sample.host_ns[index] / NS_PER_MS if sample.host_ns else ms
    if profile.device_idle_ms is not None:
        own_ms["device idle"] = step_ms - busy_ms
    plain = {name: ms for name, ms in own_ms.items() if not name.startswith((REGION, COMMUNICATION))}
    fields: dict[str, Any] = {f"{name.replace(' ', '_')}_ms": ms for name, ms in plain.items()}
    fields["communication_ms"] = communication_in(own_ms)
    regions = [
        replace(region, ms=None, host_ms=None, self_ms=own_ms.get(REGION + region.name)) for region in profile.regions
    ]
    data = {"data_ms": None if profile.data_ms is None else data_ms, "unattributed_lines": None}
    return fields | data | {"regions": regions, "outside_ms": sum(own_ms.values())}


def at_step(profile: ProfileRecord, number: int) -> ProfileRecord:
    """`number` counts from 1 in each pass. Values that are derived from the means become None."""
    if profile.samples is None:
        raise UsageError("This profile has only means. `benchsuite.profile` and `run` keep each step.")
    if not 1 <= number <= profile.steps:
        raise UsageError(f"There is no step {number}: the profile has steps 1 to {profile.steps}.")
    index, samples = number - 1, profile.samples.places
    columns = _columns(samples, index, len(profile.layers))
    layers = []
    for row, layer in enumerate(profile.layers):
        changes: dict[str, Any] = dict.fromkeys(_OF_MEANS)
        changes |= {name: values[row] for name, values in columns.items() if getattr(layer, name, None) is not None}
        changes |= {"calls": None} if layer.other_threads else {}  # The samples have only the profiled thread's.
        operators = layer.operators and [_operator(operator, index) for operator in layer.operators]
        layers.append(replace(layer, **changes, operators=operators))
    step_ms = profile.samples.step_ns[index] / NS_PER_MS
    outside = profile.outside_operators
    return replace(
        profile,
        step_ms=step_ms,
        step_sd_ms=None,
        slow_steps_ms=None,
        idle_ms_by_cause=None,
        layers=layers,
        outside_operators=outside and {owner: [_operator(o, index) for o in rows] for owner, rows in outside.items()},
        sites=profile.sites and [_operator(site, index) for site in profile.sites],
        **_outside(profile, samples, index, step_ms),
    )
