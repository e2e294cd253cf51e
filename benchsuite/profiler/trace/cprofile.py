"""Runs cProfile, and converts its statistics to and from the pstats format."""

import cProfile
import marshal
import pstats
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from benchsuite.results.profile import Calls, Function

_T = TypeVar("_T")
_OWN_CALL = "<method 'disable' of '_lsprof.Profiler' objects>"


def under_cprofile(work: Callable[[], _T]) -> tuple[pstats.Stats, _T]:
    profiler = cProfile.Profile()
    value = profiler.runcall(work)
    return pstats.Stats(profiler), value


def functions_of(stats: pstats.Stats) -> list[Function]:
    """Leave out cProfile's own last call. In pstats, a caller's two call counts are in reverse order."""
    table: dict[Any, Any] = {key: row for key, row in vars(stats)["stats"].items() if key[2] != _OWN_CALL}
    numbers = {key: number for number, key in enumerate(table)}

    def calls_of(key: Any, primitive_calls: int, calls: int, own_s: float, total_s: float) -> Calls:
        return Calls(function=numbers[key], primitive_calls=primitive_calls, calls=calls, own_s=own_s, total_s=total_s)

    return [
        Function(
            file=key[0],
            line=key[1],
            name=key[2],
            figures=calls_of(key, *row[:4]),
            callers=[calls_of(caller, its[1], its[0], *its[2:]) for caller, its in row[4].items() if caller in numbers],
        )
        for key, row in table.items()
    ]


def prof_bytes(functions: Sequence[Function]) -> bytes:
    """The content of a .prof file."""
    keys = [(function.file, function.line, function.name) for function in functions]
    table = {}
    for key, function in zip(keys, functions, strict=True):
        own = function.figures
        callers = {keys[c.function]: (c.calls, c.primitive_calls, c.own_s, c.total_s) for c in function.callers}
        table[key] = own.primitive_calls, own.calls, own.own_s, own.total_s, callers
    return marshal.dumps(table)
