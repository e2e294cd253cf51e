"""A user's runs take turns on each device, whichever command started them."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Event

from filelock import BaseFileLock, FileLock, Timeout

from benchsuite.machine.host import affinity
from benchsuite.runner.pool import POLL_S, Stopped


def cpu_key() -> str:
    return f"cpu{affinity()}"


def _lock(key: str) -> BaseFileLock:
    name = f"benchsuite-{os.getuid()}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.lock"
    return FileLock(Path(tempfile.gettempdir(), name))


def is_taken(key: str) -> bool:
    try:
        with _lock(key).acquire(blocking=False):
            return False
    except Timeout:
        return True


@contextmanager
def device_lock(key: str, device: str, stop: Event, note: Callable[[str], None]) -> Iterator[None]:
    """Wait until no other run is using the device. `key` names the hardware, the same in every process."""
    lock = _lock(key)
    told = False
    while not lock.is_locked:
        if stop.is_set():
            raise Stopped
        try:
            lock.acquire(timeout=POLL_S)
        except Timeout:
            if not told:
                note(f"Waiting for another benchsuite run to finish with {device}.")
                told = True
    try:
        yield
    finally:
        lock.release()
