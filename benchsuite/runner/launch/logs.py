"""The log of a run: it stays small however much the model prints, and it keeps no secret."""

import os
import re
from contextlib import suppress
from pathlib import Path

from benchsuite.masking import masked_output

# The size of the start and of the end that are kept. A log is cut when it is four times as long.
KEPT_BYTES = 2**18
CUT = b"\n[benchsuite removed lines here, because the log was over 1 MiB]\n"
_REFUSAL = re.compile(
    r"^.*(?:Permission denied|PermissionError|unable to open database file|Cannot open: File exists).*$", re.MULTILINE
)
_MUCH_DATA = re.compile(r"^.* add --allow-writes .*$", re.MULTILINE)


def append(log: Path, text: str) -> None:
    with suppress(OSError), log.open("a", encoding="utf-8", errors="backslashreplace") as output:
        output.write(masked_output(text))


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


def mask(log: Path) -> None:
    """In place, like `limit`."""
    with suppress(OSError), log.open("r+b", buffering=0) as file:
        if (masked := masked_output(text := os.fsdecode(file.read()))) != text:
            file.seek(0)
            file.write(os.fsencode(masked))
            file.truncate()


def refused_write(log: Path) -> str | None:
    """What a program in a sandbox last said about a write that the kernel refused. The script may have ignored that."""
    with suppress(OSError):
        if lines := _REFUSAL.findall(text := log.read_text(errors="replace")):
            return (
                f'A write may have been stopped: "{lines[-1].strip()[-300:]}". benchsuite stops the writes that it'
                " cannot redirect. To make them real, name their folder with --allow-writes."
            )
        return next(iter(_MUCH_DATA.findall(text)), None)
    return None
