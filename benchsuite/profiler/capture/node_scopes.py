"""Which scope made each autograd node, and which few nodes need a hook for backward to follow that.

Nodes are numbered as they are made, so the nodes that a scope made between two switches are a range of numbers. In one
thread the engine runs the newest ready node. So the nodes of a range run together, and only the way into each range
needs a hook. A parameter's gradient is added as soon as its last user has run. That needs a hook only if the user is
not the layer that owns the parameter.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from benchsuite.profiler.capture.torch_private.hooks import AccumulateGrad, ReentrantCheckpoint, node_number
from benchsuite.profiler.scopes import Scope

# A graph that is left unused for this many rounds is forgotten, which bounds the memory of a long loop.
REMEMBERED_ROUNDS = 32
# The bound for a loop that builds graphs and neither runs backward nor calls step().
MAX_RANGES = 500_000


class NodeScopes:
    def __init__(self) -> None:
        self.starts: list[int] = []
        self.scope_ids: list[int] = []
        self._rounds: deque[int] = deque(maxlen=REMEMBERED_ROUNDS)
        self._oldest_in_use = 0

    def range_of(self, node_number: int) -> int:
        """An index into `slots`, or -1 for a node that was made before the profiler or has been forgotten."""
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
    """Nodes, each with the slot that made it; and accumulations, each with the layer that owns its parameter."""

    entries: list[tuple[Any, int]]
    checkpoints: list[tuple[Any, int]]
    accumulations: dict[Any, int]


def find_switches(
    roots: Sequence[Any], node_scopes: NodeScopes, scopes: Sequence[Scope], owners: Mapping[int, int]
) -> Switches:
    found = Switches([], [], {})
    range_of, makers = node_scopes.range_of, node_scopes.scope_ids
    seen = set(roots)
    # Each node, with the node_range of the node from which it was reached. -1 is none.
    pending = [(root, -1) for root in roots if type(root) is not AccumulateGrad]
    while pending:
        node, reached_from = pending.pop()
        node_range = range_of(node_number(node))
        maker = makers[node_range] if node_range >= 0 else 0
        if type(node) is ReentrantCheckpoint:
            found.checkpoints.append((node, maker))
            node_range = -1  # It leaves another slot behind.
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
