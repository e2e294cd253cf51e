"""Takes the luck out of glibc's allocator.

By default it hands the top of the heap back to the kernel whenever that is free, and the next layer to need it pays for
page faults. Whether a step's tensors lie at the top depends on all that the process ever allocated. That can triple a
layer's time, alike in every fork of one server, and differently in the next server.
"""

import ctypes
import os
from collections.abc import Mapping
from contextlib import suppress

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
NEVER = 2**31 - 1
# The most that glibc allows, and as far as it would raise the threshold by itself.
MMAP_BYTES = 32 * 2**20


def is_chosen(env: Mapping[str, str]) -> bool:
    """Whether the user has said how memory is to be allocated, in `env` or in this process's environment."""
    names = {**os.environ, **env}
    return any(name.startswith("MALLOC_") or name in ("GLIBC_TUNABLES", "LD_PRELOAD") for name in names)


def hold() -> None:
    """Keep freed memory for the rest of this process's life."""
    with suppress(AttributeError):  # Only glibc has it.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, MMAP_BYTES)
        mallopt(M_TRIM_THRESHOLD, NEVER)
