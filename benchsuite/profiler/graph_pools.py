"""The memory of CUDA graphs. A replay allocates nothing: its tensors lie in a pool that the capture set aside."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from benchsuite.profiler import torch_private
from benchsuite.profiler.memory import StepMemory
from benchsuite.profiler.places import Place

Pool = tuple[int, ...]
_DEFAULT_POOL = (0, 0)


@contextmanager
def watch_replays(slot: Callable[[], int] = int) -> Iterator[dict[Pool, set[int]]]:
    """Each pool whose graphs are replayed in the block, with the slots that replayed them."""
    replays: dict[Pool, set[int]] = defaultdict(set)

    def wrap(replay: torch_private.Function) -> torch_private.Function:
        @torch_private.hidden_from_dynamo(callees=True)
        def watched(graph: Any) -> Any:
            replays[tuple(graph.pool())].add(slot())
            return replay(graph)

        return watched

    with torch_private.REPLAY_GRAPH.wrapped(wrap):
        yield replays


def pool_sizes(*, free_only: bool = False) -> Counter[Pool]:
    """The bytes of each pool but the default one. With `free_only`, those that torch does not count as allocated."""
    sizes: Counter[Pool] = Counter()
    # The other allocator, cudaMallocAsync, has no such pools.
    for segment in torch.cuda.memory_snapshot() if torch.cuda.get_allocator_backend() == "native" else ():
        if (pool := tuple(segment["segment_pool_id"])) != _DEFAULT_POOL:
            sizes[pool] += segment["total_size"] - free_only * segment["allocated_size"]
    return sizes


def add_graph_pools(memory: StepMemory, replays: dict[Pool, set[int]], places: Sequence[Place]) -> StepMemory:
    """A pool counts towards the peak of each layer that holds all its replays.

    Of a layer that holds only some, the peak is not known. Nor is what any of them allocates inside a graph.
    """
    sizes, columns = pool_sizes(), memory.columns
    for pool, slots in replays.items():
        chains = [set(places[slot].chain) for slot in slots]
        owners = {places[slot].layer for slot in slots}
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
    return StepMemory(columns, memory.peak_bytes + pool_bytes, curve, pool_bytes)
