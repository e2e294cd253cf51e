"""The memory of CUDA graphs. A replay allocates nothing: its tensors are in a pool reserved during capture."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from benchsuite.profiler.capture.devices import Pool, pool_sizes
from benchsuite.profiler.capture.torch_private import hooks
from benchsuite.profiler.scopes import Scope
from benchsuite.profiler.trace.memory import StepMemory
from benchsuite.results.memory import Part


@contextmanager
def watch_replays(scope_id: Callable[[], int] = int) -> Iterator[dict[Pool, set[int]]]:
    """Collect the pool of each graph that is replayed in the block, with the ids of the scopes that replayed it."""
    replays: dict[Pool, set[int]] = defaultdict(set)

    def wrap(replay: hooks.Function) -> hooks.Function:
        @hooks.hidden_from_dynamo(callees=True)
        def watched(graph: Any) -> Any:
            replays[tuple(graph.pool())].add(scope_id())
            return replay(graph)

        return watched

    with hooks.REPLAY_GRAPH.wrapped(wrap):
        yield replays


def add_graph_pools(memory: StepMemory, replays: dict[Pool, set[int]], scopes: Sequence[Scope]) -> StepMemory:
    """Add each pool to the peak of every layer that contains all the pool's replays.

    The peak of a layer that contains only some replays is unknown. So are the allocations inside a graph.
    """
    sizes, columns = pool_sizes(), memory.columns
    for pool, scope_ids in replays.items():
        chains = [set(scopes[scope_id].chain) for scope_id in scope_ids]
        owners = {scopes[scope_id].layer for scope_id in scope_ids}
        for name, values in columns.items():
            own = name.startswith("self_")
            whole = (owners if len(owners) == 1 else set()) if own else set.intersection(*chains)
            for layer in (owners if own else set.union(*chains)) if "saved" not in name else ():
                if layer >= 0 and values[layer] is not None:
                    known = name in ("peak_bytes", "self_peak_bytes") and layer in whole
                    values[layer] = values[layer] + sizes[pool] if known else None
    pool_bytes = sum(sizes[pool] for pool in replays)
    assert memory.curve and memory.peak_bytes is not None
    curve = replace(memory.curve, held_bytes=[level + pool_bytes for level in memory.curve.held_bytes])
    peak, free = memory.peak, pool_sizes(free_only=True)
    if peak and (unseen := sum(free[pool] for pool in replays)):  # A replay uses these bytes for its own tensors.
        parts = sorted([*peak.parts, Part(kind="other", layer=None, bytes=unseen)], key=lambda part: -part.bytes)
        peak, other = replace(peak, bytes=peak.bytes + unseen, parts=parts), curve.bytes_by_kind.get("other")
        curve.bytes_by_kind["other"] = [level + unseen for level in other or [0] * len(curve.at)]
    return StepMemory(columns, memory.peak_bytes + pool_bytes, curve, pool_bytes, peak)
