"""Chooses the rows of a layer tree that fit a screen."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from benchsuite.results.profile import Layer


class Row(NamedTuple):
    """One layer, or with `folded` the siblings that were left out. `branch` is the tree's drawing before its name."""

    branch: str
    layers: list[Layer]
    folded: bool = False


def parents_of(layers: Sequence[Layer]) -> dict[str, str]:
    """Each path but the root's, to that of the layer that holds it."""
    paths = {layer.path for layer in layers}
    parents = {}
    for layer in layers[1:]:
        holder = layer.path.rpartition(".")[0]
        while holder and holder not in paths:
            holder = holder.rpartition(".")[0]
        parents[layer.path] = holder
    return parents


def fold(layers: Sequence[Layer], weight: Callable[[Layer], float], rows: int | None) -> list[Row]:
    """The heaviest layers with their ancestors, in the model's order. None keeps them all."""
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

    def below(path: str, indent: str) -> Iterator[Row]:
        visible = [child for child in children[path] if child.path in shown]
        rest = [child for child in children[path] if child.path not in shown] if visible else []
        if len(rest) == 1:
            visible, rest = children[path], []
        for child in visible:
            last = child is visible[-1] and not rest
            yield Row(indent + ("└─ " if last else "├─ "), [child])
            yield from below(child.path, indent + ("   " if last else "│  "))
        if rest:
            yield Row(indent + "└─ ", rest, folded=True)

    return [Row("", [layers[0]]), *below("", "")]
