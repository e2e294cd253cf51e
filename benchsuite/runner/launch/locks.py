"""File locks that let only one of a user's runs use a device at a time, across all commands."""

import hashlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event

from filelock import BaseFileLock, FileLock, Timeout

from benchsuite.errors import BenchsuiteError
from benchsuite.machine.holder import Holder
from benchsuite.machine.host import affinity
from benchsuite.runner.launch.pool import IMPORT_TIMEOUT_S, POLL_S, Stopped

# How long to wait for a holder that is stopped, and for one whose time limit is not known.
STOPPED_WAIT_S, UNKNOWN_WAIT_S = 60, 3600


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
def device_lock(
    key: str, device: str, stop: Event, note: Callable[[str], None], *, work: str = "", limit_s: float | None = None
) -> Iterator[None]:
    """Wait until no other run is using the device. `key` identifies the hardware across processes.

    `work` and `limit_s` tell those who wait what this process does, and for how long at most.
    """
    path = Path(tempfile.gettempdir(), _lock_name(hashlib.sha256(key.encode()).hexdigest()[:16]))
    lock = FileLock(path)
    _acquire(lock, device, stop, note)
    try:
        Holder.note(path, work, limit_s and limit_s + IMPORT_TIMEOUT_S)
        yield
    finally:
        Holder.forget(path)
        lock.release()


def _acquire(lock: BaseFileLock, device: str, stop: Event, note: Callable[[str], None]) -> None:
    """The limit is for one run of the holder, so a long sweep that makes progress is waited for."""
    seen: tuple[Holder | None, bool] | None = None
    since = time.monotonic()
    while not stop.is_set():
        with suppress(Timeout):
            lock.acquire(timeout=POLL_S)
            return
        holder = Holder.of(Path(lock.lock_file))
        stopped = bool(holder and holder.is_stopped)
        if seen is None or (stopped and not seen[1]):
            note(f"Waiting for another benchsuite run to finish with {device}. {holder or ''}".strip())
        if seen != (holder, stopped):
            seen, since = (holder, stopped), time.monotonic()
        limit_s = STOPPED_WAIT_S if stopped else (holder and holder.limit_s) or UNKNOWN_WAIT_S
        if time.monotonic() - since > limit_s:
            who = holder or f"It holds the lock {lock.lock_file}."
            raise BenchsuiteError(f"Another benchsuite run did not finish with {device} in {limit_s:,g} s. {who}")
    raise Stopped
