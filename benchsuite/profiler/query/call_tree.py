"""cProfile's graph of functions as a tree.

cProfile knows who called a function, but not who called that caller. So only a function with one caller can be opened
under it. Any other has a block of its own, and under each caller a reference with the figures of those calls.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from benchsuite.profiler.render.exports import Exportable
from benchsuite.profiler.render.nodes import Node
from benchsuite.profiler.render.text import Grid
from benchsuite.profiler.trace.cprofile import prof_bytes
from benchsuite.results.profile import Calls, Function

REFERENCE = " +++"
# By default the text leaves out what took under this share of the step.
LEAST_SHARE = 0.005


@dataclass
class Branch:
    """`figures` are of the calls from its parent, or for a block, of all calls."""

    number: int
    figures: Calls
    is_reference: bool = False
    callees: list["Branch"] = field(default_factory=list)


def is_entry(function: Function) -> bool:
    """Whether it was called from outside what was profiled."""
    return function.figures.calls > sum(caller.calls for caller in function.callers)


def blocks_of(functions: Sequence[Function], start: int | None = None) -> list[Branch]:
    """The function numbered `start` has a block in any case."""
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
    """A copy. A branch that is not kept takes its callees with it."""
    return [
        Branch(branch.number, branch.figures, branch.is_reference, arranged(branch.callees, keep, order))
        for branch in sorted(filter(keep, branches), key=order)
    ]


def _figures(branch: Branch) -> dict[str, Any]:
    figures = branch.figures
    return {
        "calls": figures.calls,
        "primitive_calls": figures.primitive_calls,
        "self_ms": 1000 * figures.own_s,
        "total_ms": 1000 * figures.total_s,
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
            keep=lambda branch: 1000 * branch.figures.total_s >= min_ms,
            order=lambda branch: -branch.figures.total_s,
        )

    def _entry(self, branch: Branch) -> dict[str, Any]:
        function = self._functions[branch.number]
        place = {"function": function.name, "file": function.file, "line": function.line}
        return (
            place
            | _figures(branch)
            | {"reference": branch.is_reference, "callees": [*map(self._entry, branch.callees)]}
        )

    def to_dict(self) -> dict[str, Any]:
        """`blocks` of functions, each with its `callees`. One that is a `reference` has a block of its own."""
        return {"step_ms": self._step_ms, "blocks": [*map(self._entry, self._blocks(self._min_ms or 0))]}

    _data = to_dict

    def _node(self, branch: Branch) -> Node:
        function, values = self._functions[branch.number], _figures(branch)
        values["share"] = values["total_ms"] / self._step_ms
        values["where"] = f"{function.file.rpartition('-packages/')[2]}:{function.line}" if function.line else ""
        name = function.name + REFERENCE * branch.is_reference
        return Node(name, values, children=[*map(self._node, branch.callees)])

    def text(self, *, color: bool = False) -> str:
        min_ms = LEAST_SHARE * self._step_ms if self._min_ms is None else self._min_ms
        columns = ["calls", "primitive_calls", "self_ms", "total_ms", "share", "where"]
        return (
            f"One step under cProfile, on the host: {self._step_ms:,.3f} ms. Calls of under {min_ms:,.3f} ms are left"
            f" out, and{REFERENCE} has a block of its own\n"
            + Grid([*map(self._node, self._blocks(min_ms))], columns).text(color=color)
        )

    def _encoded(self, format: str) -> bytes:
        return prof_bytes(self._functions) if format == "prof" else super()._encoded(format)
