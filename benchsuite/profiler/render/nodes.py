"""The rows of a view as trees: filtering them, fitting them to a screen, and making a table of them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from benchsuite.document.table import Cell, Column, Table
from benchsuite.document.text import BOLD, heat, lines_of, painted
from benchsuite.results.profile import Layer, Owner, ProfileRecord
from benchsuite.results.units import MISSING, number, printable, scaled

ROOT = "(model)"
CODE_WIDTH = 72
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


def full_name(layer: Layer) -> str:
    return f"{layer.path} ({layer.type})" if layer.path else layer.type


def owner_name(profile: ProfileRecord, owner: Owner) -> str:
    return full_name(profile.layers[owner]) if isinstance(owner, int) else f"({owner})"


def parents_of(layers: Sequence[Layer]) -> dict[str, str]:
    """Map each layer's path to the path of its parent module. The root has no entry."""
    paths = {layer.path for layer in layers}
    parents = {}
    for layer in layers[1:]:
        parent = layer.path.rpartition(".")[0]
        while parent and parent not in paths:
            parent = parent.rpartition(".")[0]
        parents[layer.path] = parent
    return parents


def fold(layers: Sequence[Layer], weight: Callable[[Layer], float], rows: int | None) -> Node:
    """Keep the layers with the largest `weight` and their ancestors, in the model's order. `rows=None` keeps all.

    Each node has its layer in `values["layers"]`. Siblings that were left out share one last node.
    """
    by_path = {layer.path: layer for layer in layers}
    children: dict[str, list[Layer]] = defaultdict(list)
    parent = parents_of(layers)
    for layer in layers[1:]:
        children[parent[layer.path]].append(layer)

    shown = set(by_path) if rows is None or len(layers) <= rows else {""}
    opened: set[str] = set()
    for layer in sorted(layers, key=weight, reverse=True):
        partly_shown = sum(any(child.path not in shown for child in children[path]) for path in opened)
        if rows is None or len(shown) + partly_shown >= rows or not weight(layer):
            break
        path = layer.path
        while path not in shown:
            shown.add(path)
            path = parent[path]
            opened.add(path)

    def node_of(layer: Layer) -> Node:
        visible = [child for child in children[layer.path] if child.path in shown]
        rest = [child for child in children[layer.path] if child.path not in shown] if visible else []
        if len(rest) == 1:
            visible, rest = children[layer.path], []
        node = Node("", {"layers": [layer]}, children=list(map(node_of, visible)))
        if rest:
            node.children.append(Node("", {"layers": rest}))
        return node

    return node_of(layers[0])


def formatted(column: str, value: Any) -> str:
    """Format a value of a query. The column's name gives the unit."""
    if value is None:
        return MISSING
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return printable(
            ", ".join(item if isinstance(item, str) else f"[{'×'.join(map(str, item))}]" for item in value)
        )
    if isinstance(value, str):
        return printable(f"{value[: CODE_WIDTH - 1]}…" if column == "code" and len(value) > CODE_WIDTH else value)
    if column == "share":
        return f"{value:.1%}"
    if column.endswith("_ms"):
        return number(value, 3)
    if column.endswith("_bytes"):
        return scaled(value, "B")
    return scaled(value) if column.endswith(("flops", "params", "_per_s")) else number(value).removesuffix(".00")


def branches(nodes: Sequence[Node], parent: Node | None = None, indent: str = "") -> Iterator[tuple[str, str, Node]]:
    """For each row, yield its tree lines, its name without the parent's prefix, and its node."""
    for node in nodes:
        twig, stem = ("", "") if parent is None else ("└─ ", "   ") if node is nodes[-1] else ("├─ ", "│  ")
        yield indent + twig, printable(node.name.removeprefix(f"{parent.name}." if parent else "")), node
        yield from branches(node.children, node, indent + stem)


def tree_table(nodes: Sequence[Node], columns: Sequence[str]) -> Table:
    rows = [
        [Cell(lines + name), *(Cell(formatted(column, node.values.get(column))) for column in columns)]
        for lines, name, node in branches(nodes)
    ]
    numeric = {column for node in walk(nodes) for column in columns if isinstance(node.values.get(column), int | float)}
    return Table([Column(header, header in numeric) for header in ("name", *columns)], rows, compact=True)


def tree_text(nodes: Sequence[Node], columns: Sequence[str], *, color: bool) -> str:
    """With `color`, the header is bold, and the rows with large shares are red or yellow."""
    lines = lines_of(tree_table(nodes, columns))
    if color:
        lines = map(painted, lines, [BOLD, None, *(heat(node.values.get("share")) for node in walk(nodes))])
    return "\n".join(lines)
