"""Installs assets atomically, so installs may run at the same time or be interrupted."""

import shutil
import tarfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from filelock import FileLock

from benchsuite.zoo.assets import Asset, File
from benchsuite.zoo.loading.download import Downloader, DownloadError, UnreachableError, matches_checksum, sources_of

State = Literal["installed", "already installed", "not installed", "damaged", "unreachable", "failed"]


class Outcome(NamedTuple):
    state: State
    cause: str = ""

    @property
    def usable(self) -> bool:
        return self.state in ("installed", "already installed")


def check(asset: Asset) -> Outcome:
    """Verifies the checksums of the installed files. An archive is verified earlier, before it is unpacked."""
    if not asset.is_installed():
        return Outcome("not installed")
    damaged = [] if asset.member else [file.name for file in asset.files if not _is_intact(asset, file)]
    return Outcome("damaged", f"wrong checksum: {', '.join(damaged)}") if damaged else Outcome("already installed")


def _is_intact(asset: Asset, file: File) -> bool:
    path = asset.folder / file.name
    return path.is_file() and matches_checksum(path, file)


def install(asset: Asset, downloader: Downloader, progress: Callable[[File, int], None]) -> Outcome:
    try:
        # Check before taking the lock, so that this works in a read-only folder.
        if check(asset).usable:
            return Outcome("already installed")
        asset.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(asset.folder / ".lock"):
            if check(asset).usable:
                return Outcome("already installed")
            for file in asset.files:
                if not _is_intact(asset, file):
                    target = asset.folder / file.name
                    target.unlink(missing_ok=True)  # Do not keep a damaged file, even if the download fails.
                    downloader.fetch(sources_of(asset, file), file, target, partial(progress, file))
            if asset.member:
                _unpack(asset.folder / asset.files[0].name, asset.member, asset.path)
    except UnreachableError as error:
        return Outcome("unreachable", str(error))
    except (DownloadError, tarfile.TarError) as error:
        return Outcome("failed", str(error))
    except OSError as error:
        return Outcome("failed", f"{error.strerror or error}: {asset.folder}")
    return Outcome("installed")


def _unpack(archive: Path, member: str, target: Path) -> None:
    staging = archive.with_name(".unpacking")
    shutil.rmtree(staging, ignore_errors=True)
    try:
        with tarfile.open(archive) as tar:
            for entry in tar:
                name = Path(entry.name)
                # Regular files only, with default permissions. The archive's permissions may lock other users out.
                if name.is_relative_to(member) and ".." not in name.parts and entry.isfile():
                    (staging / name).parent.mkdir(parents=True, exist_ok=True)
                    tar.makefile(entry, str(staging / name))
        (staging / member).rename(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    archive.unlink()
