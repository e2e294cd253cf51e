"""Lists the ways to read a checkpoint's keys as a model's keys.

A reading starts at one place in the checkpoint, such as `state_dict.model`. Below it, a wrapper is a name that has no
other name beside it and is on only one side. So `encoder._orig_mod.fc.weight` is read as `encoder.fc.weight`.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from benchsuite.zoo.loading.checkpoints.contents import Entry, Key, is_tensor
from benchsuite.zoo.loading.checkpoints.fit import Layout


@dataclass(frozen=True, eq=False)
class Reading:
    """`entries` has the entries from the checkpoint, under the keys that the model will get."""

    place: Key
    entries: dict[str, Entry]

    @property
    def name(self) -> str:
        return ".".join(self.place)

    @property
    def label(self) -> str:
        return self.name or "the top level"

    @property
    def state(self) -> dict[str, Any]:
        return {key: entry.value for key, entry in self.entries.items()}


@dataclass(eq=False)
class _Node:
    """A tree of keys that are split at their dots."""

    children: dict[str, "_Node"] = field(default_factory=dict)
    entries: list[Entry] = field(default_factory=list)

    @classmethod
    def of(cls, entries: Iterable[Entry]) -> "_Node":
        root = cls()
        for entry in entries:
            node = root
            for name in entry.key:
                node = node.children.setdefault(name, cls())
            node.entries.append(entry)
        return root

    def inside_wrappers(self) -> Iterator[tuple[Key, "_Node"]]:
        """Each node below this one that is reached through only children, with the names on the way."""
        names: Key = ()
        node = self
        while len(node.children) == 1:
            ((name, node),) = node.children.items()
            if node.entries:
                return
            names += (name,)
            yield names, node

    def below(self) -> Iterator[Entry]:
        for child in self.children.values():
            yield from child.entries
            yield from child.below()

    def places(self) -> Iterator[tuple[Key, "_Node", bool]]:
        """The outer ones first, each with whether it has all of a dict's entries."""
        waiting: deque[tuple[Key, _Node, bool]] = deque([((), self, True)])
        while waiting:
            place, node, is_whole = waiting.popleft()
            is_whole = is_whole or all(len(entry.holder) >= len(place) for entry in node.below())
            yield place, node, is_whole
            is_whole = is_whole and len(node.children) == 1
            waiting += (((*place, name), child, is_whole) for name, child in node.children.items() if child.children)


def _renamed(saved: _Node, model: _Node, start: Key, may_add: bool = True) -> Iterator[tuple[str, Entry]]:
    """Removes the checkpoint's wrappers or adds the model's, wherever more names are then the same."""
    pairs = [(saved, model, start), *((inner, model, start) for _, inner in saved.inside_wrappers())]
    if may_add:
        pairs += [(saved, inner, start + names) for names, inner in model.inside_wrappers()]
    saved, model, start = max(pairs, key=lambda pair: len(pair[0].children.keys() & pair[1].children.keys()))
    for name, child in saved.children.items():
        yield from ((".".join((*start, name)), entry) for entry in child.entries)
        if child.children:
            yield from _renamed(child, model.children.get(name) or _Node(), (*start, name))


def renamed_readings(entries: list[Entry], layout: Layout) -> Iterator[Reading]:
    """One for each place that has any of the model's keys."""
    model = _Node.of(Entry(tuple(key.split(".")), (), None) for key in layout.keys)
    for place, node, is_whole in _Node.of(entries).places():
        # If wrappers were added to a part of a dict, one layer of a large model would pass for a model of one layer.
        pairs = list(_renamed(node, model, (), may_add=is_whole))
        holders = {entry.holder for key, entry in pairs if key in layout.keys}
        # The other dicts at this place hold other things, such as an optimizer's state.
        pairs = [
            (key, entry)
            for key, entry in pairs
            if entry.holder in holders and (key in layout.keys or is_tensor(entry.value))
        ]
        if pairs and len(dict(pairs)) == len(pairs):
            yield Reading(place, dict(pairs))


def plain_readings(entries: list[Entry]) -> Iterator[Reading]:
    """Each dict, and each group of its keys with one prefix. They are for a model that converts keys by itself."""
    for place, node, _ in _Node.of(entries).places():
        held = [entry for entry in node.below() if len(entry.holder) <= len(place)]
        found = {".".join(entry.key[len(place) :]): entry for entry in held}
        if held and len(found) == len(held):
            yield Reading(place, found)
