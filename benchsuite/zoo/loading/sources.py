"""Chooses a run's weights and data, and finds their files. By default it uses the best that is installed.

It never downloads.
"""

import os
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TypeVar

from benchsuite.errors import BenchsuiteError, UsageError, one_line
from benchsuite.zoo.assets import Medium
from benchsuite.zoo.loading.hooks import Needs
from benchsuite.zoo.loading.pins import is_library_name

SUFFIXES: dict[Medium, tuple[str, ...]] = {
    "images": (
        *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2", ".tga"),
        *(".ppm", ".pgm", ".pbm", ".pnm", ".pfm"),
    ),
    "audio": (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff", ".au"),
    "text": (".txt", ".md"),
}
# Look at no more than this many file names, so that a very large folder is still fast.
MAX_NAMES = 100_000
_T = TypeVar("_T")


@dataclass(frozen=True)
class Source:
    """`path` is None for random weights and synthetic data."""

    kind: str
    name: str | None = None
    path: Path | None = None

    @property
    def choice(self) -> str:
        """The value of `--weights` or `--data` that selects exactly this source."""
        return str(self.path) if self.kind == "custom" else self.kind


def _not_installed(what: str, model: str) -> BenchsuiteError:
    return BenchsuiteError(f"{model} needs {what}. Run `benchsuite install {model}` first.")


def choose_weights(choice: str, model: str, needs: Needs) -> Source:
    if choice not in ("auto", "pretrained", "random"):
        path = Path(choice).expanduser().absolute()
        if not split_place(path)[0].exists():
            raise UsageError(f"--weights: there is no file {path}. It takes auto, pretrained, random or a path.")
        return Source("custom", str(path), path)
    if choice != "random" and needs.weights and needs.weights.is_installed():
        return Source("pretrained", needs.weights.name, needs.weights.path)
    if choice == "pretrained":
        if needs.weights is None and not is_library_name(model):
            raise UsageError(f"--weights: {model} has no pretrained weights. Use auto, random or a path.")
        raise _not_installed("its pretrained weights", model)
    return Source("random")


def choose_data(choice: str, model: str, needs: Needs) -> Source:
    dataset = needs.dataset
    readable = needs.tokenizer is None or needs.tokenizer.is_file()
    if choice == "synthetic" or (choice == "auto" and not (dataset and dataset.is_installed() and readable)):
        return Source("synthetic")
    if dataset is None or dataset.medium is None:
        raise UsageError(f"--data: {model} makes its own inputs, and cannot read {choice}.")
    if choice in ("auto", "standard"):
        if not dataset.is_installed():
            raise _not_installed(f"its dataset, {dataset.name}", model)
        source = Source("standard", dataset.name, dataset.path)
    else:
        path = Path(choice).expanduser().absolute()
        find(path, dataset.medium)
        source = Source("custom", str(path), path)
    if not readable:
        raise _not_installed("its tokenizer to read text", model)
    return source


def split_place(weights: Path) -> tuple[Path, str | None]:
    """Splits `last.ckpt:ema` into a checkpoint and a place in it. A file's own name may have a colon too."""
    text = str(weights)
    for end in reversed([index for index, character in enumerate(f"{text}:") if character == ":"]):
        if os.path.exists(text[:end]):  # noqa: PTH110 (Path.exists raises for a name that is too long)
            return Path(text[:end]), text[end + 1 :].strip(".") if end < len(text) else None
    return weights, None


@cache
def find(path: Path, medium: Medium) -> list[Path]:
    """The file itself, or the files of that medium under a folder, in a fixed order. Hidden files are skipped."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise UsageError(f"--data: there is no file or folder {path}. It takes auto, standard, synthetic or a path.")
    found: list[Path] = []
    looked_at = 0
    for folder, subfolders, names in os.walk(path, followlinks=True):
        subfolders[:] = sorted((name for name in subfolders if not name.startswith(".")), key=os.fsencode)
        names.sort(key=os.fsencode)  # The order of the bytes is the same in every locale.
        wanted = (name for name in names[:MAX_NAMES] if name.lower().endswith(SUFFIXES[medium]))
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
    """Picks and reads `count` random files. Damaged files are skipped. If there are too few, files are repeated."""
    files = find(path, medium)
    drawn: list[tuple[Path, _T]] = []
    skipped = []
    for file in random.Random(seed).sample(files, len(files)):
        try:
            if not file.is_file():  # Reading a pipe would wait for ever.
                raise OSError("it is a broken link, or not a regular file")
            drawn.append((file, read(file)))
        except Exception as error:  # Decoders raise many error types for a damaged file.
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
