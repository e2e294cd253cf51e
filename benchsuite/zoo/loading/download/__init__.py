"""Gets one file from a cache, a mirror, the hub or a URL, and verifies its checksum.

The libraries that download are imported only when they are needed.
"""

import hashlib
import os
import re
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.request import url2pathname

from benchsuite.zoo.assets import Asset, File
from benchsuite.zoo.loading.download import url
from benchsuite.zoo.loading.download.errors import DownloadError, NotThereError, TemporaryError, shown
from benchsuite.zoo.loading.download.hosts import Hosts
from benchsuite.zoo.loading.download.hub import HubFile

# An attempt that gets further than all earlier ones is not counted.
ATTEMPTS = 3
# A download of this many times the declared size, and one more MiB, must be the wrong file.
OVERSIZE_FACTOR = 2

# A string is a plain URL.
Source = HubFile | Path | str


def sources_of(asset: Asset, file: File) -> list[Source]:
    """The locations to try, in order. A mirror may have a dataset's file in its root or in a subfolder."""
    mirror = os.environ.get("BENCHSUITE_MIRROR", "")
    if not (asset.is_dataset and mirror):
        return [HubFile.at(file.url) or _located(file.url, f"The location of {file.name}")]
    root = _located(mirror, "BENCHSUITE_MIRROR")
    places = (file.name, f"{asset.name}/{file.name}")
    return [root / place if isinstance(root, Path) else f"{root.rstrip('/')}/{place}" for place in places]


def _located(location: str, origin: str) -> Path | str:
    if found := re.fullmatch("file:(?://[^/]*)?(.*)", location):
        return Path(url2pathname(found[1]))
    return url.valid_url(location, origin) if "://" in location else Path(location).expanduser()


def matches_checksum(path: Path, file: File) -> bool:
    algorithm, _, digits = file.checksum.partition(":")
    algorithm, start = ("sha1", b"blob %d\0" % path.stat().st_size) if algorithm == "git" else (algorithm, b"")
    with path.open("rb") as content:
        digest = hashlib.file_digest(content, lambda: hashlib.new(algorithm, start, usedforsecurity=False))
    return digest.hexdigest().startswith(digits)


class Downloader:
    """Remembers the hosts that cannot be reached, so that it waits for each of them only once."""

    def __init__(self) -> None:
        self.hosts = Hosts()

    def fetch(self, sources: Sequence[Source], file: File, target: Path, progress: Callable[[int], None]) -> None:
        """Writes `target`, never as a link, and only after the whole file has arrived and matches its checksum."""
        staging = target.with_name(".downloading")
        for source in sources:
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            try:
                self._verified(source, file, staging / file.name, progress).replace(target)
                return
            except NotThereError:
                if source is sources[-1]:
                    raise
            finally:
                shutil.rmtree(staging, ignore_errors=True)

    def _verified(self, source: Source, file: File, partial: Path, progress: Callable[[int], None]) -> Path:
        if isinstance(source, Path):
            if not source.is_file():
                raise NotThereError(f"the mirror has no file {source}")
            return _checked(shutil.copyfile(source, partial), source, file)
        if isinstance(source, HubFile):
            if (cached := source.cached()) and matches_checksum(shutil.copyfile(cached, partial), file):
                return partial
            partial.unlink(missing_ok=True)
            source.require_hub(self.hosts)
        else:
            url.require_host(source, self.hosts)
        try:
            return _downloaded(source, file, partial, progress)
        except DownloadError:
            self.hosts.check_again(str(source))
            raise


def _checked(path: Path, source: Source, file: File) -> Path:
    if not matches_checksum(path, file):
        path.unlink()
        raise TemporaryError(f"{shown(str(source))} has the wrong checksum; expected {file.checksum}")
    return path


def _downloaded(source: HubFile | str, file: File, partial: Path, progress: Callable[[int], None]) -> Path:
    def advance(done_bytes: int) -> None:
        if done_bytes > OVERSIZE_FACTOR * file.size_bytes + 2**20:
            raise DownloadError(f"{shown(str(source))} is far over {file.size_bytes:,} bytes")
        progress(done_bytes)

    failures = most_bytes = 0
    while True:
        try:
            if isinstance(source, HubFile):
                return _checked(source.download(partial.parent), source, file)
            url.download(source, partial, advance)
            return _checked(partial, source, file)
        except TemporaryError as error:
            done_bytes = partial.stat().st_size if partial.exists() else 0
            failures += done_bytes <= most_bytes
            most_bytes = max(most_bytes, done_bytes)
            if failures == ATTEMPTS:
                raise
            time.sleep(error.pause_s)
