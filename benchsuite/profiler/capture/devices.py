"""Waits for a device, and reads its memory pools. It works without any private interface of torch."""

from collections import Counter
from collections.abc import Callable
from time import perf_counter

import torch

# The id of a memory pool of CUDA graphs.
Pool = tuple[int, ...]
_DEFAULT_POOL = (0, 0)


def devices_in_use(device: torch.device) -> list[torch.device]:
    """The device, and each other GPU that this process has used so far. A step may put work on any of them."""
    if not torch.cuda.is_initialized():
        return [device]
    if device == torch.device("cuda"):
        device = torch.device("cuda", torch.cuda.current_device())
    is_used = getattr(torch._C, "_cuda_hasPrimaryContext", torch.cuda.memory_reserved)
    gpus = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
    return [device, *(gpu for gpu in gpus if gpu != device and is_used(gpu.index))]


def synchronizer(device: torch.device) -> Callable[[], None]:
    """Return a function that waits for all queued work on the devices in use."""
    accelerators = [each for each in devices_in_use(device) if each.type not in ("cpu", "meta")]

    def synchronize() -> None:
        for each in accelerators:
            torch.accelerator.synchronize(each)

    return synchronize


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
