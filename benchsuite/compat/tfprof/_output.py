"""Applies tfprof's options to a view, and turns the result into tfprof's records, text and files.

The options are applied without recursion, since a graph is as deep as its model is long.
"""

import json
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchsuite.compat.tfprof._members import Entry, Member
from benchsuite.compat.tfprof._options import NOT_METRICS, Options
from benchsuite.compat.tfprof._records import METRICS, GraphNodeProto, MultiGraphNodeProto
from benchsuite.errors import UsageError
from benchsuite.profiler.query.options import some_of
from benchsuite.profiler.query.table import chrome_trace, pprof_profile
from benchsuite.profiler.render.nodes import Node, formatted, largest, own_part, total
from benchsuite.results.atomic import write_output
from benchsuite.results.units import MISSING, printable, scaled

Metrics = dict[str, Any]
_UNITS = {"parameters": " params", "float_ops": " flops"}


@dataclass(eq=False)
class Shown:
    name: str
    members: list[Member]
    own: Metrics
    total: Metrics
    children: list["Shown"]

    def describe(self, attribute: str) -> Any:
        """The value of an attribute that is not a metric."""
        return {
            "name": self.name,
            "devices": sorted({member.device for member in self.members if member.device}),
            "op_types": sorted({kind for member in self.members for kind in member.types}),
            "input_shapes": self.members[0].input_shapes if len(self.members) == 1 else None,
        }[attribute]


def _types(member: Member) -> tuple[str, ...]:
    return (*member.types, member.device) if member.device else member.types


def _added(parts: Sequence[Metrics]) -> Metrics:
    """Sum each metric that occurs in any part. Peaks may happen at different times, so take the largest."""
    sums = {}
    for metric in set().union(*parts):
        values = [part[metric] for part in parts if metric in part]
        known = (largest if metric == "peak_bytes" else total)(values)
        sums[metric] = None if None in values and not known else known
    return sums


def _ordered(nodes: list[Shown], attribute: str) -> list[Shown]:
    if attribute in NOT_METRICS:
        return sorted(nodes, key=lambda node: (node.describe(attribute) or [], node.name))
    return sorted(nodes, key=lambda node: (-(node.total.get(attribute) or 0), node.name))


class Accountant:
    def __init__(self, top: Entry, options: Options) -> None:
        self._top, self._options = top, options
        self._entries = [top]
        for entry in self._entries:
            self._entries += entry.children
        members = [member for entry in self._entries for member in entry.members]
        self._measured = ["occurrence"] + [
            metric
            for metric in METRICS
            if metric == "parameters" or any(member.metrics.get(metric) is not None for member in members)
        ]
        types = sorted({kind for member in members for kind in _types(member)})
        self._accounted = options.matching("account", types)
        if not self._accounted:
            warnings.warn(f"account_type_regexes matches no type.{some_of(types)}", stacklevel=4)
        names = [entry.name for entry in self._entries]
        self._named = {kind: options.matching(kind, names) for kind in ("start", "show", "hide", "trim")}

    def check_measured(self, hint: str, uncounted: Sequence[str]) -> None:
        options = self._options
        for metric in dict.fromkeys([*options.minimums, options.order_by, *options.select]):
            if metric not in (*self._measured, *NOT_METRICS):
                raise UsageError(f"{metric} was not measured. {hint}")
            missing = [
                m.name for e in self._entries for m in e.members if m.metrics.get(metric, 0) is None and not m.covered
            ]
            if metric == "float_ops":
                missing += uncounted
            if missing:
                warnings.warn(f"The totals of {metric} leave out some work.{some_of(missing, 5)}", stacklevel=4)

    def _eligible(self, max_depth: int) -> set[Entry]:
        """The entries that pass the name and depth filters. Depth counts from a node that matches `start`."""
        named, depths = self._named, dict[Entry, int | None]({self._top: None})
        eligible, visible = set(), named["show"] - named["hide"]
        for entry in self._entries:
            if entry in depths:
                depth = depths[entry]
                depth = 0 if depth is None and entry.name in named["start"] else depth
                if depth is not None and depth <= max_depth and entry.name in visible:
                    eligible.add(entry)
                if entry.name not in named["trim"]:
                    depths |= dict.fromkeys(entry.children, None if depth is None else depth + 1)
        return eligible

    def shown(self, *, flat: bool) -> Shown:
        """In a `flat` view, max_depth is the number of rows."""
        options, measured = self._options, self._measured
        eligible = self._eligible(1 if flat else options.max_depth)
        totals: dict[Entry, Metrics] = {}
        # The nodes shown for each entry: the entry itself, or its children if it is hidden.
        shown_for: dict[Entry, list[Shown]] = {}
        for entry in reversed(self._entries):
            members = [member for member in entry.members if not self._accounted.isdisjoint(_types(member))]
            own = _added([member.metrics | {"occurrence": 1} for member in members])
            whole = totals[entry] = _added([own, *(totals[child] for child in entry.children)])
            shown_for[entry] = [node for child in entry.children for node in shown_for[child]]
            # A value that was not measured passes the filter.
            enough = all(
                whole.get(name, 0) is None or whole.get(name, 0) >= least for name, least in options.minimums.items()
            )
            if entry is self._top or (entry in eligible and whole and enough):
                children = _ordered(shown_for[entry], options.order_by)[: options.max_depth if flat else None]
                whole = _added([own, *(child.total for child in children)]) if options.displayed_only else whole
                shown_for[entry] = [Shown(entry.name, members, own, whole, children)]
        for node in (shown := shown_for[self._top]):
            node.own, node.total = ({f: metrics.get(f, 0) for f in measured} for metrics in (node.own, node.total))
            shown += node.children
        return shown_for[self._top][0]


def _walk(top: Shown) -> Iterator[tuple[Shown, int]]:
    pending = [(top, 0)]
    while pending:
        node, depth = pending.pop()
        yield node, depth
        pending += ((child, depth + 1) for child in reversed(node.children))


def _fields(node: Shown) -> dict[str, Any]:
    fields = {attribute: node.describe(attribute) for attribute in ("name", "devices", "input_shapes")}
    return fields | {f: node.own.get(f) for f in METRICS} | {f"total_{f}": node.total.get(f) for f in METRICS}


def _graph_node(member: Member) -> GraphNodeProto:
    return GraphNodeProto(**_fields(Shown(member.name, [member], member.metrics, member.metrics, [])))


def record_of(top: Shown, *, grouped: bool) -> Any:
    records: dict[Shown, Any] = {}
    for node, _ in reversed(list(_walk(top))):
        fields: dict[str, Any] = _fields(node) | {"children": [records[child] for child in node.children]}
        fields |= {"graph_nodes": list(map(_graph_node, node.members))} if grouped else {}
        records[node] = (MultiGraphNodeProto if grouped else GraphNodeProto)(**fields)
    return records[top]


def _with_unit(name: str, value: float | None) -> str:
    if value is None:
        return MISSING
    if name.endswith("micros"):
        return f"{value / 1000:,.3f} ms"
    return scaled(value, "B" if name.endswith("bytes") else "")


def _text(top: Shown, select: list[str]) -> str:
    lines = [" | ".join(["node name", *(name if name in NOT_METRICS else f"{name} (own/total)" for name in select)])]
    for node, depth in _walk(top):
        cells = (
            formatted(name, node.describe(name) or None)
            if name in NOT_METRICS
            else f"{_with_unit(name, node.own[name])}/{_with_unit(name, node.total[name])}{_UNITS.get(name, '')}"
            for name in select
        )
        lines.append(f"{'  ' * depth}{printable(node.name)} ({', '.join(cells)})")
    return "\n".join(lines) + "\n"


def _flame(node: Shown) -> Node:
    """A node's own value is its total minus the totals of its shown children, so it includes hidden nodes."""

    def rest(metric: str, scale: float = 1) -> float | None:
        if node.total.get(metric) is None:
            return None
        return float(max(node.total[metric] - sum(child.total[metric] or 0 for child in node.children), 0)) * scale

    own = {"total_ms": rest("exec_micros", 1 / 1000), "flops": rest("float_ops")}
    own |= {"allocated_bytes": rest("requested_bytes"), "params": rest("parameters")}
    return Node(node.name, {}, own_part(own), list(map(_flame, node.children)))


def deliver(top: Shown, options: Options, view: str) -> None:
    select = [name for name in options.select if name != "name"]
    match options.output:
        case "stdout":
            print(_text(top, select), end="")
        case "file":
            write_output(Path(options.outfile), _text(top, select).encode())
        case "timeline":
            write_output(Path(options.outfile), json.dumps(chrome_trace([_flame(top)], f"{view} view")).encode())
        case "pprof":
            write_output(Path(options.outfile), pprof_profile([_flame(top)]))
