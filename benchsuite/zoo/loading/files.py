"""Finds the images, recordings or text that a dataset or a user's path holds."""

import os
import random
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TypeVar

from benchsuite.errors import UsageError, one_line
from benchsuite.zoo.assets import Medium

SUFFIXES: dict[Medium, tuple[str, ...]] = {
    "images": (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"),
    "audio": (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff", ".au"),
    "text": (".txt", ".md"),
}
# A batch is drawn from the files among this many names, so that a folder of any size costs little.
MAX_NAMES = 100_000
_T = TypeVar("_T")


@cache
def find(path: Path, medium: Medium) -> list[Path]:
    """A file itself, or the files of that medium under a folder, in a fixed order. Hidden ones are left out."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise UsageError(f"--data: there is no file or folder {path}. It takes auto, standard, synthetic or a path.")
    found: list[Path] = []
    looked_at = 0
    for folder, subfolders, names in os.walk(path, followlinks=True):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        wanted = (name for name in sorted(names)[:MAX_NAMES] if name.lower().endswith(SUFFIXES[medium]))
        found += (Path(folder, name) for name in wanted if not name.startswith("."))
        looked_at += 1 + len(names)
        if looked_at >= MAX_NAMES:
            break
    if not found:
        where = f"among the first {MAX_NAMES:,} names in" if looked_at >= MAX_NAMES else "in"
        raise UsageError(f"--data: no {medium} found {where} {path}. It looked for {' '.join(SUFFIXES[medium])}.")
    return found


def draw(
    path: Path, medium: Medium, count: int, read: Callable[[Path], _T], seed: int, warnings: list[str]
) -> list[tuple[Path, _T]]:
    """`count` files with what `read` made of each. Damaged ones are skipped, and too few are repeated."""
    files = find(path, medium)
    drawn: list[tuple[Path, _T]] = []
    skipped = []
    for file in random.Random(seed).sample(files, len(files)):
        try:
            drawn.append((file, read(file)))
        except Exception as error:  # Decoders raise all kinds for a damaged file.
            skipped.append(f"{file} ({one_line(error)})")
        if len(drawn) == count:
            break
    if not drawn:
        raise UsageError(f"--data: none of the files in {path} can be read as {medium}. The first: {skipped[0]}")
    if skipped:
        warnings.append(f"Skipped {len(skipped)} unreadable file(s). The first: {skipped[0]}")
    if len(drawn) < count:
        warnings.append(f"{path} gave {len(drawn)} sample(s), repeated to fill the batch of {count}.")
    return [drawn[index % len(drawn)] for index in range(count)]
