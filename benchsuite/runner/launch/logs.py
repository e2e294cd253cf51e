"""Keeps the log of a run small, however much the model prints."""

import os
from contextlib import suppress
from pathlib import Path

# The size of the start and of the end that are kept. A log is cut when it is four times as long.
KEPT_BYTES = 2**18
CUT = b"\n[benchsuite removed lines here, because the log was over 1 MiB]\n"


def append(log: Path, text: str) -> None:
    with suppress(OSError), log.open("a", encoding="utf-8", errors="backslashreplace") as output:
        output.write(text)


def limit(log: Path) -> None:
    """Cut the middle out in place, because a worker may have the file open. It then appends at the new end."""
    with suppress(OSError):
        if log.stat().st_size > 4 * KEPT_BYTES:
            with log.open("r+b", buffering=0) as file:
                file.seek(-KEPT_BYTES, os.SEEK_END)
                end = file.read(KEPT_BYTES)
                file.seek(KEPT_BYTES)
                file.write(CUT + end)
                file.truncate()
