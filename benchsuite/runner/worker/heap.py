"""Tells the page faults that a model causes from those that come by chance.

By default, glibc returns the top of the heap to the kernel when it is free. The next layer that needs this memory then
has page faults, which can triple its time. Whether this happens depends on all earlier allocations. So it differs
between plain processes, but would be the same in every fork of one server. A step is always timed with these faults.
"""

import ctypes
import gc
import math
import os
import random
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
NEVER = 2**31 - 1
# glibc's maximum, which is also the limit of its own dynamic threshold.
MMAP_BYTES = 32 * 2**20
MAX_BLOCKS = 2000
LARGE_HOLE_BYTES = 2**16


def is_chosen(env: Mapping[str, str]) -> bool:
    """Whether the user has configured the allocator, in `env` or in this process's environment."""
    names = {**os.environ, **env}
    return any(name.startswith("MALLOC_") or name in ("GLIBC_TUNABLES", "LD_PRELOAD") for name in names)


def shuffle(seed: int) -> None:
    """Leave some blocks and some holes of random sizes in the heap."""
    library, chance = ctypes.CDLL(None), random.Random(seed)
    library.malloc.restype, library.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    blocks = [library.malloc(int(2 ** chance.uniform(4, 16))) for _ in range(chance.randrange(MAX_BLOCKS))]
    freed_share = chance.random()
    for block in blocks:
        if chance.random() < freed_share:
            library.free(block)


class _Usage(ctypes.Structure):
    """glibc's struct mallinfo2. `free` includes `top`."""

    _fields_ = (("before", ctypes.c_size_t * 8), ("free", ctypes.c_size_t), ("top", ctypes.c_size_t))


def fill_holes() -> None:
    """A plain process has no large holes. A worker's imports leave some, and a tensor in one never has page faults."""
    library = ctypes.CDLL(None)

    def hole_bytes() -> int:
        usage = library.mallinfo2()
        return int(usage.free - usage.top)

    with suppress(AttributeError):  # Only glibc has it.
        library.mallinfo2.restype, before = _Usage, math.inf
        while (now := hole_bytes()) < before - LARGE_HOLE_BYTES / 2:
            library.malloc(LARGE_HOLE_BYTES)
            before = now


def all_objects() -> Iterator[Any]:
    """gc.get_objects(), newest first. If that large list were freed in one piece, glibc would raise its thresholds."""
    objects = gc.get_objects()
    while objects:
        yield objects.pop()


def hold() -> None:
    """Keep freed memory for the rest of this process's life."""
    with suppress(AttributeError):  # Only glibc has it.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, MMAP_BYTES)
        mallopt(M_TRIM_THRESHOLD, NEVER)
