"""This process's resident memory, on Linux. `ru_maxrss` will not do: a forked child inherits it."""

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
    """Beyond this an allocation fails, instead of the kernel killing a process or the machine swapping."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = (_status_bytes("VmData") or 0) + more_bytes
    resource.setrlimit(resource.RLIMIT_DATA, (limit if soft == resource.RLIM_INFINITY else min(limit, soft), hard))


def settle() -> int | None:
    """Give back what is no longer used, such as a checkpoint's copy, start a new peak, and return the size."""
    gc.collect()
    with suppress(AttributeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    return size_bytes()
