"""The weights and datasets that a model's install.py declares, and where they are installed."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

PACKAGE = Path(__file__).parents[1]
HUB = "https://huggingface.co"
Medium = Literal["images", "audio", "text"]


def home() -> Path:
    """The folder of the assets. In a checkout it is inside the tree, so a copy of the tree includes them."""
    if chosen := os.environ.get("BENCHSUITE_HOME"):
        return Path(chosen).expanduser().absolute()
    if not (PACKAGE / "models").is_dir():
        return PACKAGE.parent / "assets"
    from platformdirs import user_data_path

    return user_data_path("benchsuite") / "assets"


@dataclass(frozen=True)
class File:
    """`checksum` is `algorithm:digits`. The digits may be a prefix of the digest. `git` means a git blob id."""

    url: str
    checksum: str
    size_bytes: int

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


@dataclass(frozen=True, kw_only=True)
class Asset:
    """`name` changes whenever the content does. With `member`, the file is an archive and only that folder is kept."""

    name: str
    files: tuple[File, ...]
    medium: Medium | None = None
    member: str | None = None

    @property
    def is_dataset(self) -> bool:
        return self.medium is not None

    @property
    def has_tokenizer(self) -> bool:
        return any(file.name == "tokenizer.json" for file in self.files)

    @property
    def folder(self) -> Path:
        return home() / ("datasets" if self.is_dataset else "weights") / self.name.replace("/", "--")

    @property
    def path(self) -> Path:
        """What a model opens: the unpacked folder, or the first file."""
        return self.folder / (Path(self.member).name if self.member else self.files[0].name)

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.files)

    def is_installed(self) -> bool:
        """A file or folder gets its final name only after it is complete and verified."""
        return self.path.is_dir() if self.member else all((self.folder / file.name).is_file() for file in self.files)


def hub(repo: str, revision: str, files: dict[str, tuple[str, int]]) -> Asset:
    """Files of a Hugging Face repository at one commit, each with its SHA-256 and size. The weights come first."""
    base = f"{HUB}/{repo}/resolve/{revision}"
    pinned = tuple(File(f"{base}/{name}", f"sha256:{digest}", size) for name, (digest, size) in files.items())
    return Asset(name=f"{repo}@{revision[:8]}", files=pinned)


def published(url: str, size_bytes: int) -> Asset:
    """A checkpoint that torchvision publishes. Its name ends with the first digits of its SHA-256."""
    stem = Path(url).stem
    return Asset(name=f"torchvision/{stem}", files=(File(url, f"sha256:{stem.rpartition('-')[2]}", size_bytes),))
