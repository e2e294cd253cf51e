"""Counts the collectives that a rank has started."""

from contextlib import suppress
from typing import Any

import torch.distributed as dist

from benchsuite.profiler.capture.torch_private import table

_dist: Any = dist


def started() -> int:
    """How many collectives this rank has started, in all its groups."""
    table.COLLECTIVE_COUNTS.require()
    count = 0
    for group in list(_dist.distributed_c10d._world.pg_map):
        for device in group._device_types:
            with suppress(RuntimeError):  # Some back ends do not count.
                count += group._get_backend(device)._get_sequence_number_for_group()
    return count
