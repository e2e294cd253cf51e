"""Waits for a device, and reads its memory pools. It uses only public interfaces of torch."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from time import perf_counter

import torch

# The id of a memory pool of CUDA graphs.
Pool = tuple[int, ...]
_DEFAULT_POOL = (0, 0)


def synchronizer(device: torch.device) -> Callable[[], None]:
    """Return a function that waits for all queued work on the device."""
    if device.type in ("cpu", "meta"):
        return lambda: None
    return partial(torch.accelerator.synchronize, device)


def wall_ms(work: Callable[[], object], device: torch.device) -> float:
    synchronize = synchronizer(device)
    synchronize()
    started = perf_counter()
    work()
    synchronize()
    return 1000 * (perf_counter() - started)


def pool_sizes(*, free_only: bool = False) -> Counter[Pool]:
    """The size in bytes of each pool except the default one. With `free_only`, only the unallocated bytes."""
    sizes: Counter[Pool] = Counter()
    # The other allocator, cudaMallocAsync, has no such pools.
    for segment in torch.cuda.memory_snapshot() if torch.cuda.get_allocator_backend() == "native" else ():
        if (pool := tuple(segment["segment_pool_id"])) != _DEFAULT_POOL:
            sizes[pool] += segment["total_size"] - free_only * segment["allocated_size"]
    return sizes
