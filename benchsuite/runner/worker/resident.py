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


def limit_growth(more_bytes: int) -> int:
    """Make larger allocations fail, so that the kernel neither kills a process nor swaps.

    Returns the bytes by which the process can grow, which `ulimit` may have made fewer.
    """
    for kind, field in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        (soft, hard), size = resource.getrlimit(kind), _status_bytes(field) or 0
        more_bytes = more_bytes if soft == resource.RLIM_INFINITY else min(more_bytes, soft - size)
    resource.setrlimit(resource.RLIMIT_DATA, (size + more_bytes, hard))
    return more_bytes


def lift_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (hard, hard))


def settle() -> int | None:
    """Free unused memory, such as a loaded checkpoint. Then reset the peak, and return the resident size."""
    gc.collect()
    with suppress(AttributeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    return size_bytes()
