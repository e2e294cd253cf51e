"""This process's resident memory, on Linux. `ru_maxrss` will not do: a forked child inherits it."""

import ctypes
import gc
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


def settle() -> int | None:
    """Give back what is no longer used, such as a checkpoint's copy, start a new peak, and return the size."""
    gc.collect()
    with suppress(AttributeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    return _status_bytes("VmRSS")
