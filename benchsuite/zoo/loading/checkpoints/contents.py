"""Lists the tensors anywhere in a checkpoint, each under one dotted key such as `state_dict.model.fc.weight`."""

from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from benchsuite.zoo.loading.checkpoints.pickles import Unknown

MAX_DEPTH = 100
# One dict or object may be in a file under many names, and their number can double at each level.
MAX_NAMES_PER_OBJECT = 16
# An error is cut to 400 characters, and may have two lists.
LIST_CHARACTERS = 90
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


def some_of(names: Collection[str]) -> str:
    """As many names as fit in a message."""
    shown: list[str] = []
    for name in names:
        if shown and len(", ".join([*shown, name])) > LIST_CHARACTERS:
            return f"{', '.join(shown)} and {len(names) - len(shown)} more"
        shown.append(name)
    return ", ".join(shown) or "nothing"


def is_tensor(value: Any) -> bool:
    """Also true for a kind of tensor whose values could not be read, such as a DTensor."""
    return isinstance(value, Tensor) or (isinstance(value, Unknown) and value.name.startswith("torch._utils._rebuild"))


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
