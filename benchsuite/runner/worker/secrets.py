"""Finds the secrets that the user's code has loaded, as from a settings file. Their names give them away."""

import os
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from itertools import islice
from types import FrameType, SimpleNamespace
from typing import Any

from benchsuite import masking
from benchsuite.profiler.capture.lines import variables_of

# A larger mapping or list is data, such as a vocabulary.
MOST_ENTRIES, MOST_ITEMS = 1000, 20
MOST_VARIABLES = 20_000


def _entries_of(value: Any) -> list[tuple[object, object]]:
    """Those of a dict, of a list, or of an object that holds settings."""
    kind = type(value)
    is_config = any(word in kind.__name__ for word in ("Config", "Cfg", "Settings", "Section", "Param", "Args"))
    with suppress(Exception):  # The mapping of a library may compute its values.
        if issubclass(kind, dict) or (is_config and issubclass(kind, Mapping)):
            return list(value.items()) if len(value) <= MOST_ENTRIES else []
        if issubclass(kind, list | tuple):
            return [("", each) for each in value] if len(value) <= MOST_ITEMS else []
        is_own = kind.__module__ == "__main__" or is_dataclass(kind)
        if is_config or is_own or issubclass(kind, Namespace | SimpleNamespace):
            return list(vars(value).items())
    return []


def _variables(frames: Iterable[FrameType]) -> Iterator[tuple[str, str]]:
    """The outer ones first."""
    pending: deque[object] = deque(names for frame in frames for names in (variables_of(frame), frame.f_globals.copy()))
    visited: dict[int, object] = {}
    while pending:
        for name, value in _entries_of(pending.popleft()):
            if type(name) is not str or name.startswith("__"):
                continue
            if type(value) is str:
                yield name, value
            elif id(value) not in visited and len(visited) < MOST_VARIABLES:
                visited[id(value)] = value
                pending.append(value)


def look_in(frames: Iterable[FrameType]) -> None:
    """And in the environment, which may have got the content of a .env file."""
    strings = (pair for pair in _variables(frames) if len(pair[1]) >= masking.MIN_KNOWN_LENGTH)
    masking.seen_in_code.update(masking.secrets_among([*os.environ.items(), *islice(strings, MOST_VARIABLES)]))
