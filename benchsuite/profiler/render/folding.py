"""Chooses the rows of a layer tree that fit a screen."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from benchsuite.profiler.render.nodes import Node
from benchsuite.results.profile import Layer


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
        return Node(
            "", {"layers": [layer]}, children=[*map(node_of, visible), *[Node("", {"layers": rest})] * bool(rest)]
        )

    return node_of(layers[0])
