"""Turns a filtered view into tfprof's records, text and files."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchsuite.compat.tfprof._accounting import Shown
from benchsuite.compat.tfprof._members import Member
from benchsuite.compat.tfprof._options import NOT_METRICS, Options
from benchsuite.compat.tfprof._records import METRICS, GraphNodeProto, MultiGraphNodeProto
from benchsuite.profiler.query.flames import chrome_trace, pprof_profile
from benchsuite.profiler.render.nodes import Node, formatted, own_part
from benchsuite.results.atomic import write_output
from benchsuite.results.units import MISSING, printable, scaled

_UNITS = {"parameters": " params", "float_ops": " flops"}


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
