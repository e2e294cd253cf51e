"""Records which scope created each autograd node, and finds the few nodes that need a hook in backward.

Nodes are numbered in order of creation, so the nodes created between two scope switches form a range of numbers. In one
thread, the engine always runs the newest ready node. The nodes of a range therefore run together, and only the entry
into each range needs a hook.

A parameter's gradient is accumulated right after the last node that uses it. This needs a hook only if that node is not
from the layer that owns the parameter.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from benchsuite.profiler.capture.torch_private.hooks import AccumulateGrad, ReentrantCheckpoint, node_number
from benchsuite.profiler.scopes import Scope

# A graph that is left unused for this many rounds is forgotten, which bounds the memory of a long loop.
REMEMBERED_ROUNDS = 32
# Limits the memory of a loop that builds graphs but never runs backward or calls step().
MAX_RANGES = 500_000


class NodeScopes:
    def __init__(self) -> None:
        self.starts: list[int] = []
        self.scope_ids: list[int] = []
        self._rounds: deque[int] = deque(maxlen=REMEMBERED_ROUNDS)
        self._oldest_in_use = 0

    def range_of(self, node_number: int) -> int:
        """An index into `scope_ids`, or -1 for a node that was made before the profiler or has been forgotten."""
        index = bisect_right(self.starts, node_number) - 1
        if node_number < self._oldest_in_use and index >= 0:
            self._oldest_in_use = node_number
        return index

    def end_round(self, next_number: int) -> None:
        """Forget the ranges before the oldest node that a recent round made or ran."""
        self._rounds.append(min(self._oldest_in_use, next_number))
        self._oldest_in_use = next_number
        if len(self._rounds) == REMEMBERED_ROUNDS:
            self._forget(max(bisect_right(self.starts, min(self._rounds)) - 1, 0))

    def trim(self) -> None:
        if len(self.starts) > MAX_RANGES:
            self._forget(MAX_RANGES // 2)

    def _forget(self, count: int) -> None:
        del self.starts[:count], self.scope_ids[:count]


class Switches(NamedTuple):
    """Each node comes with the scope that created it, and each accumulation with the layer that owns the parameter."""

    entries: list[tuple[Any, int]]
    checkpoints: list[tuple[Any, int]]
    accumulations: dict[Any, int]


def find_switches(
    roots: Sequence[Any], node_scopes: NodeScopes, scopes: Sequence[Scope], owners: Mapping[int, int]
) -> Switches:
    found = Switches([], [], {})
    range_of, makers = node_scopes.range_of, node_scopes.scope_ids
    seen = set(roots)
    # Each node, with the range of the node from which it was reached, or -1.
    pending = [(root, -1) for root in roots if type(root) is not AccumulateGrad]
    while pending:
        node, reached_from = pending.pop()
        node_range = range_of(node_number(node))
        maker = makers[node_range] if node_range >= 0 else 0
        if type(node) is ReentrantCheckpoint:
            found.checkpoints.append((node, maker))
            node_range = -1  # A different scope is active after this node.
        elif node_range != reached_from or node_range < 0:
            found.entries.append((node, maker))
        for following, _ in node.next_functions:
            if type(following) is AccumulateGrad:
                owner = owners.get(id(following.variable))  # type: ignore[attr-defined]
                if owner is not None and owner != scopes[maker].layer:
                    found.accumulations[following] = owner
            elif following is not None and following not in seen:
                seen.add(following)
                pending.append((following, node_range))
    return found
