"""File locks that let only one of a user's runs use a device at a time, across all commands."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Event

from filelock import FileLock, Timeout

from benchsuite.machine.host import affinity
from benchsuite.runner.launch.pool import POLL_S, Stopped


def cpu_key() -> str:
    return f"cpu{affinity()}"


def _lock_name(digest: str) -> str:
    return f"benchsuite-{os.getuid()}-{digest}.lock"


def any_is_taken() -> bool:
    """Whether this user is measuring on any device or set of cores."""
    try:
        for path in Path(tempfile.gettempdir()).glob(_lock_name("*")):
            with FileLock(path).acquire(blocking=False):
                pass
    except Timeout:
        return True
    return False


@contextmanager
def device_lock(key: str, device: str, stop: Event, note: Callable[[str], None]) -> Iterator[None]:
    """Wait until no other run is using the device. `key` identifies the hardware across processes."""
    lock = FileLock(Path(tempfile.gettempdir(), _lock_name(hashlib.sha256(key.encode()).hexdigest()[:16])))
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
