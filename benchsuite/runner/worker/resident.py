"""This process's resident memory, on Linux. `ru_maxrss` cannot be used, because a forked child inherits it."""

import ctypes
import gc
import resource
from contextlib import suppress
from pathlib import Path


def _status_bytes(field: str) -> int | None:
    with suppress(OSError):
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith(f"{field}:"):
                return int(line.split()[1]) * 1024
    return None


def peak_bytes() -> int | None:
    return _status_bytes("VmHWM")


def size_bytes() -> int | None:
    return _status_bytes("VmRSS")


def limit_growth(more_bytes: int) -> None:
    """Make larger allocations fail, so that the kernel neither kills a process nor swaps."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = (_status_bytes("VmData") or 0) + more_bytes
    resource.setrlimit(resource.RLIMIT_DATA, (limit if soft == resource.RLIM_INFINITY else min(limit, soft), hard))


def settle() -> int | None:
    """Free unused memory, such as a loaded checkpoint. Then reset the peak, and return the resident size."""
    gc.collect()
    with suppress(AttributeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    return size_bytes()
