"""Finds the few autograd nodes that need a hook for every node to be charged to the slot that made it.

On one thread the engine runs the newest ready node, so the nodes that a slot made in one stretch run together, and
only the way into each stretch needs a hook. A parameter's gradient is added as soon as its last user has run, so that
needs a hook only if the user is not the owner.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from benchsuite.profiler.authorship import Authorship
from benchsuite.profiler.places import Place
from benchsuite.profiler.torch_private import AccumulateGrad, ReentrantCheckpoint, node_number


class Switches(NamedTuple):
    """Nodes, each with the slot that made it; and accumulations, each with the layer that owns its parameter."""

    entries: list[tuple[Any, int]]
    checkpoints: list[tuple[Any, int]]
    accumulations: dict[Any, int]


def find_switches(
    roots: Sequence[Any], authorship: Authorship, places: Sequence[Place], owners: Mapping[int, int]
) -> Switches:
    found = Switches([], [], {})
    stretch_of, makers = authorship.stretch_of, authorship.slots
    seen = set(roots)
    # Each node, with the stretch of the node from which it was reached. -1 is none.
    pending = [(root, -1) for root in roots if type(root) is not AccumulateGrad]
    while pending:
        node, reached_from = pending.pop()
        stretch = stretch_of(node_number(node))
        maker = makers[stretch] if stretch >= 0 else 0
        if type(node) is ReentrantCheckpoint:
            found.checkpoints.append((node, maker))
            stretch = -1  # It leaves another slot behind.
        elif stretch != reached_from or stretch < 0:
            found.entries.append((node, maker))
        for following, _ in node.next_functions:
            if type(following) is AccumulateGrad:
                owner = owners.get(id(following.variable))  # type: ignore[attr-defined]
                if owner is not None and owner != places[maker].layer:
                    found.accumulations[following] = owner
            elif following is not None and following not in seen:
                seen.add(following)
                pending.append((following, stretch))
    return found
