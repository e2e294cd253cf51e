"""Turns cProfile's call graph into a tree.

cProfile records only the direct callers of a function. So only a function with one caller is expanded under that
caller. Any other function has its own block, and each caller shows a reference with the counts and times of its calls.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from benchsuite.profiler.render.exports import Exportable
from benchsuite.profiler.render.nodes import Node, tree_text
from benchsuite.profiler.trace.cprofile import prof_bytes
from benchsuite.results.profile import Calls, Function

REFERENCE = " +++"
# By default the text leaves out what took under this share of the step.
MIN_SHARE = 0.005


@dataclass
class Branch:
    """`stats` covers the calls from the parent. For a block, it covers all calls."""

    number: int
    stats: Calls
    is_reference: bool = False
    callees: list["Branch"] = field(default_factory=list)


def is_entry(function: Function) -> bool:
    """Whether the function was called from outside the profiled code."""
    return function.figures.calls > sum(caller.calls for caller in function.callers)


def blocks_of(functions: Sequence[Function], start: int | None = None) -> list[Branch]:
    """Build the top-level blocks. The function with index `start` always gets one."""
    branches = [Branch(number, function.figures) for number, function in enumerate(functions)]
    blocks = []
    for function, branch in zip(functions, branches, strict=True):
        if len(function.callers) == 1 and not is_entry(function) and branch.number != start:
            branches[function.callers[0].function].callees.append(branch)
            continue
        blocks.append(branch)
        for caller in function.callers:
            branches[caller.function].callees.append(Branch(branch.number, caller, is_reference=True))
    return blocks


def arranged(
    branches: Iterable[Branch], keep: Callable[[Branch], bool], order: Callable[[Branch], Any]
) -> list[Branch]:
    """Return a filtered and sorted copy. Dropping a branch also drops its callees."""
    return [
        Branch(branch.number, branch.stats, branch.is_reference, arranged(branch.callees, keep, order))
        for branch in sorted(filter(keep, branches), key=order)
    ]


def _values(branch: Branch) -> dict[str, Any]:
    stats = branch.stats
    return {
        "calls": stats.calls,
        "primitive_calls": stats.primitive_calls,
        "self_ms": 1000 * stats.own_s,
        "total_ms": 1000 * stats.total_s,
    }


class CallGraph(Exportable):
    """Made by `Profile.call_graph`. Print it, read `to_dict()`, or `write` it."""

    _FORMATS = ("text", "json", "prof")

    def __init__(self, functions: Sequence[Function], min_ms: float | None = None) -> None:
        self._functions, self._min_ms = functions, min_ms
        self._step_ms = 1000 * sum(function.figures.own_s for function in functions)

    def _blocks(self, min_ms: float) -> list[Branch]:
        return arranged(
            blocks_of(self._functions),
            keep=lambda branch: 1000 * branch.stats.total_s >= min_ms,
            order=lambda branch: -branch.stats.total_s,
        )

    def _entry(self, branch: Branch) -> dict[str, Any]:
        function = self._functions[branch.number]
        location = {"function": function.name, "file": function.file, "line": function.line}
        return (
            location
            | _values(branch)
            | {"reference": branch.is_reference, "callees": [*map(self._entry, branch.callees)]}
        )

    def to_dict(self) -> dict[str, Any]:
        """`blocks` of functions, each with its `callees`. A `reference` points to another block."""
        return {"step_ms": self._step_ms, "blocks": [*map(self._entry, self._blocks(self._min_ms or 0))]}

    _data = to_dict

    def _node(self, branch: Branch) -> Node:
        function, values = self._functions[branch.number], _values(branch)
        values["share"] = values["total_ms"] / self._step_ms
        values["where"] = f"{function.file.rpartition('-packages/')[2]}:{function.line}" if function.line else ""
        name = function.name + REFERENCE if branch.is_reference else function.name
        return Node(name, values, children=[*map(self._node, branch.callees)])

    def text(self, *, color: bool = False) -> str:
        min_ms = MIN_SHARE * self._step_ms if self._min_ms is None else self._min_ms
        columns = ["calls", "primitive_calls", "self_ms", "total_ms", "share", "where"]
        return (
            f"One step under cProfile, on the host: {self._step_ms:,.3f} ms. Calls under {min_ms:,.3f} ms are left"
            f" out. A function marked{REFERENCE} has its own block\n"
            + tree_text([*map(self._node, self._blocks(min_ms))], columns, color=color)
        )

    def _encoded(self, format: str) -> bytes:
        return prof_bytes(self._functions) if format == "prof" else super()._encoded(format)
