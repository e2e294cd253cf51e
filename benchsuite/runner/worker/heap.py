"""Stops glibc's allocator from adding noise to layer times.

By default, glibc returns the top of the heap to the kernel when it is free. The next layer that needs this memory then
has page faults, which can triple its time. Whether this happens depends on all earlier allocations. So it is the same
in every fork of one server, but differs between servers.
"""

import ctypes
import os
from collections.abc import Mapping
from contextlib import suppress

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
NEVER = 2**31 - 1
# glibc's maximum, which is also the limit of its own dynamic threshold.
MMAP_BYTES = 32 * 2**20


def is_chosen(env: Mapping[str, str]) -> bool:
    """Whether the user has configured the allocator, in `env` or in this process's environment."""
    names = {**os.environ, **env}
    return any(name.startswith("MALLOC_") or name in ("GLIBC_TUNABLES", "LD_PRELOAD") for name in names)


def hold() -> None:
    """Keep freed memory for the rest of this process's life."""
    with suppress(AttributeError):  # Only glibc has it.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, MMAP_BYTES)
        mallopt(M_TRIM_THRESHOLD, NEVER)
