"""Walks a pytree: values nested in lists, tuples, mappings and dataclasses, such as a model's inputs."""

from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

_T = TypeVar("_T")


def leaves(value: Any, kind: type[_T]) -> Iterator[_T]:
    """Each instance of `kind` inside `value`."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item, kind)
    elif is_dataclass(value) and not isinstance(value, type):
        for member in fields(value):
            yield from leaves(getattr(value, member.name, None), kind)


def map_leaves(change: Callable[[_T], Any], value: Any, kind: type[_T]) -> Any:
    """Return a copy of `value` with `change` applied to each instance of `kind`."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, Mapping):
        return {key: map_leaves(change, item, kind) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_leaves(change, item, kind) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if is_dataclass(value) and not isinstance(value, type):
        value = copy(value)
        for member in fields(value):
            object.__setattr__(value, member.name, map_leaves(change, getattr(value, member.name), kind))
    return value
