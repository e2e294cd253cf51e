"""Lists a checkpoint's tensors, and the ways to read their keys as a model's keys.

Each tensor has one dotted key, such as `state_dict.model.fc.weight`. A reading starts at one place in the checkpoint,
such as `state_dict.model`. Below it, a wrapper is a name that has no other name beside it and is on only one side. So
`encoder._orig_mod.fc.weight` is read as `encoder.fc.weight`.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from benchsuite.zoo.loading.checkpoints.fit import Layout
from benchsuite.zoo.loading.checkpoints.formats import Unknown, is_tensor

MAX_DEPTH = 100
# One dict or object may be in a file under many names, and their number can double at each level.
MAX_NAMES_PER_OBJECT = 16
Key = tuple[str, ...]
_CONTAINERS = (dict, list, tuple, Unknown)


@dataclass(frozen=True, eq=False)
class Entry:
    """`holder` is the start of `key` that names the dict, list or module with this value in it."""

    key: Key
    holder: Key
    value: Any

    @property
    def name(self) -> str:
        return ".".join(self.key)


def _attributes(value: Unknown) -> Mapping[Any, Any]:
    return value.state if isinstance(value.state, dict) else {}


def _module_members(value: Any) -> Mapping[Any, Any] | None:
    """The parameters, buffers and submodules of a pickled or TorchScript module. None for anything else."""
    if not isinstance(value, Unknown):
        return None
    attributes = _attributes(value)
    if value.name.startswith("__torch__."):
        return attributes
    groups = [attributes.get(name) for name in ("_parameters", "_buffers", "_modules")]
    unsaved = attributes.get("_non_persistent_buffers_set")
    if not all(isinstance(group, dict) for group in groups):
        return None
    members = {name: member for group in filter(None, groups) for name, member in group.items()}
    return {name: member for name, member in members.items() if not (isinstance(unsaved, set) and name in unsaved)}


def _members(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return value.items()
    if not isinstance(value, Unknown):
        return enumerate(value)
    if (members := _module_members(value)) is not None:
        return members.items()
    state = _attributes(value) or {"state": value.state}
    return [*value.entries.items(), *state.items(), *enumerate(value.arguments)]


def entries_of(saved: Any, also: Callable[[Key], bool]) -> Iterator[Entry]:
    """Every tensor, and each other value in a dict whose key `also` accepts."""
    visits: Counter[int] = Counter()
    waiting: deque[tuple[Any, Key, Key, tuple[int, ...]]] = deque()
    if isinstance(saved, _CONTAINERS):
        waiting.append((saved, (), (), (id(saved),)))
    while waiting:
        container, start, holder, parents = waiting.popleft()
        for position, (name, value) in enumerate(_members(container)):
            if not isinstance(value, (Tensor, *_CONTAINERS)) and not isinstance(name, str):
                continue
            key = (*start, *str(name if isinstance(name, str | int | float) else position).split("."))
            if len(key) > MAX_DEPTH:
                continue
            if is_tensor(value) or also(key):
                yield Entry(key, holder, value)
            elif isinstance(value, _CONTAINERS) and id(value) not in parents:
                visits[id(value)] += 1
                if visits[id(value)] <= MAX_NAMES_PER_OBJECT:
                    is_submodule = _module_members(value) is not None and _module_members(container) is not None
                    waiting.append((value, key, holder if is_submodule else key, (*parents, id(value))))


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
