"""Patches on the collectives of torch.distributed, and a count of those that have started."""

from contextlib import suppress
from functools import cache
from typing import Any

import torch.distributed as dist

from benchsuite.profiler.capture.torch_private.hooks import Patch

_dist: Any = dist
# Parts of the names of a process group's methods. torch renames them from time to time.
_COLLECTIVES = ("reduce", "gather", "scatter", "alltoall", "all_to_all", "broadcast", "barrier", "send", "recv")


def has_ranks() -> bool:
    return dist.is_available() and dist.is_initialized()


@cache
def starts() -> dict[Patch, str]:
    """The functions that start a collective, with their names. DDP's own all-reduce starts in C++."""
    names = [name for name in vars(dist.ProcessGroup) if any(part in name for part in _COLLECTIVES)]
    patches = {Patch(dist.ProcessGroup, name): name for name in names}
    return patches | {Patch(dist, "_broadcast_coalesced"): "broadcast"}


@cache
def waits() -> list[Patch]:
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return [Patch(dist.Work, "wait"), Patch(AsyncCollectiveTensor, "trigger_wait")]


def started() -> int:
    """How many collectives this rank has started, in all its groups."""
    count = 0
    for group in list(_dist.distributed_c10d._world.pg_map):
        for device in group._device_types:
            with suppress(RuntimeError):  # Some back ends do not count.
                count += group._get_backend(device)._get_sequence_number_for_group()
    return count
