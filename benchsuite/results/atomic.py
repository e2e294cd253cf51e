"""Writes files atomically, so that a reader never sees a partial file, even on a shared disk."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_IMODE
from typing import IO


@contextmanager
def synced_file(path: Path, mode: int | None) -> Iterator[IO[bytes]]:
    """Create a file, and wait at the end until it is on the disk. Until it has `mode`, only its owner can read it."""
    path.touch(0o666 if mode is None else 0o600)
    with path.open("wb") as file:
        if mode is not None:
            path.chmod(mode)
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_atomically(path: Path, content: bytes, *, replace: bool = True, mode: int | None = None) -> None:
    """Without `replace`, raise FileExistsError if another writer came first. A replaced file keeps its mode."""
    with suppress(FileNotFoundError):
        mode = S_IMODE(path.stat().st_mode) if mode is None else mode
    temporary = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with synced_file(temporary, mode) as file:
            file.write(content)
        if replace:
            temporary.replace(path)
        else:
            path.hardlink_to(temporary)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary.unlink(missing_ok=True)


def write_output(path: Path, content: bytes) -> None:
    """Write to a path that the user gave. It may be a link, a pipe or /dev/stdout."""
    if path.exists() and not path.is_file():
        path.write_bytes(content)
    else:
        write_atomically(path.resolve(), content)
