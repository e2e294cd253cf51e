"""The rows of a view as trees, before they are filtered and sorted."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from benchsuite.results.profile import Layer

ROOT = "(model)"
# These columns can be summed over rows without double counting, so a flame chart can show them.
ADDITIVE = ("forward_ms", "backward_ms", "total_ms", "flops", "allocated_bytes", "params")


@dataclass
class Node:
    """`values` has the columns. `own` has the ADDITIVE ones without the children's part, if they were measured."""

    name: str
    values: dict[str, Any]
    own: Counter[str] = field(default_factory=Counter)
    children: list["Node"] = field(default_factory=list)
    wanted: bool = True


def own_part(values: dict[str, Any]) -> Counter[str]:
    return Counter({column: values[column] for column in ADDITIVE if values.get(column) is not None})


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    """Parents before their children."""
    pending = list(nodes)[::-1]
    while pending:
        yield (node := pending.pop())
        pending += reversed(node.children)


def pruned(nodes: Iterable[Node], above: Node | None = None) -> list[Node]:
    """Remove unwanted nodes. Their children move up, and their own values go to the nearest remaining ancestor."""
    kept = []
    for node in nodes:
        if node.wanted:
            node.children = pruned(node.children, node)
            kept.append(node)
        else:
            if above:
                above.own.update(node.own)
            kept += pruned(node.children, above)
    return kept


def total(values: Iterable[Any]) -> Any:
    """The sum, or None if nothing was measured."""
    measured = [value for value in values if value is not None]
    return sum(measured) if measured else None


def largest(values: Iterable[Any]) -> Any:
    return max((value for value in values if value is not None), default=None)


def name_of(layer: Layer) -> str:
    return layer.path or ROOT
