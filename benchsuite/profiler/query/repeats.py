"""Merges consecutive numbered blocks with the same structure into one row with their sums."""

import re
from collections.abc import Hashable, Sequence
from itertools import groupby
from typing import Any

from benchsuite.profiler.render.nodes import Node, largest, walk

_ALIKE = ("type", "params", "opaque", "input_shapes", "output_shapes")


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


def folded(siblings: list[Node]) -> list[Node]:
    rows = []
    for _, members in groupby(siblings, key=lambda node: (re.sub(r"\d+", "0", _last(node)), _structure(node))):
        run = list(members)
        row = run[0] if len(run) == 1 else _merged(f"{run[0].name}–{_last(run[-1])}", run)
        row.children = folded(row.children)
        rows.append(row)
    return rows
