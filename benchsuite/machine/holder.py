"""Says which process holds a file lock. A note beside the lock names it."""

import fcntl
import os
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec
import psutil

from benchsuite.results.atomic import write_atomically
from benchsuite.results.units import printable


def _note_path(lock: Path) -> Path:
    return lock.with_name(f"{lock.name}.holder")


@dataclass(frozen=True)
class Holder:
    """`limit_s` is the longest that it should keep the lock."""

    host: str
    pid: int
    since: float
    work: str
    limit_s: float | None

    @classmethod
    def note(cls, lock: Path, work: str, limit_s: float | None = None) -> None:
        """Name this process as the holder."""
        holder = cls(printable(socket.gethostname()), os.getpid(), time.time(), printable(work), limit_s)
        with suppress(OSError):  # The lock works without its note.
            write_atomically(_note_path(lock), msgspec.json.encode(holder))

    @staticmethod
    def forget(lock: Path) -> None:
        with suppress(OSError):
            _note_path(lock).unlink()

    @classmethod
    def of(cls, lock: Path) -> Self | None:
        with suppress(OSError, ValueError, msgspec.DecodeError):
            return msgspec.json.decode(_note_path(lock).read_bytes(), type=cls)
        return None

    @property
    def is_stopped(self) -> bool:
        """As after Ctrl-Z. This is known only on its own host."""
        with suppress(psutil.Error):
            stopped = psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP
            return self.host == socket.gethostname() and psutil.Process(self.pid).status() in stopped
        return False

    def __str__(self) -> str:
        text = f"It is process {self.pid} on {self.host}{f' ({self.work})' if self.work else ''}."
        if self.is_stopped:
            text += f" That process is stopped. `kill -CONT {self.pid}` continues it, and `kill -9 {self.pid}` ends it."
        return text


def is_held(lock: Path) -> bool:
    """This needs no right to write."""
    try:
        with lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
