"""Downloads one file and verifies its checksum."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import requests

from benchsuite.errors import BenchsuiteError, UsageError
from benchsuite.zoo.assets import HUB, Asset, File

CONNECT_TIMEOUT_S = 4
READ_TIMEOUT_S = 15
ATTEMPTS = 3
RETRY_PAUSE_S = 0.5
CHUNK_BYTES = 2**20
# A download of this many times the declared size must be the wrong file.
OVERSIZE_FACTOR = 2


class DownloadError(BenchsuiteError):
    """The host answered, but not with the file."""

    def __init__(self, message: str, *, retry: bool = True) -> None:
        super().__init__(message)
        self.retry = retry


class NotThereError(DownloadError):
    def __init__(self, message: str) -> None:
        super().__init__(message, retry=False)


class UnreachableError(DownloadError):
    """The host never answered."""


def sources_of(asset: Asset, file: File) -> list[str]:
    """The locations to try, in order. A mirror may have a dataset's file in its root or in a subfolder."""
    if asset.is_dataset and (mirror := os.environ.get("BENCHSUITE_MIRROR", "").rstrip("/")):
        try:
            parts = urlsplit(mirror)
        except ValueError as error:
            raise UsageError(f"BENCHSUITE_MIRROR is neither a URL nor a folder: {error}") from None
        if parts.scheme == "file":
            mirror = url2pathname(parts.path)
        return [f"{mirror}/{file.name}", f"{mirror}/{asset.name}/{file.name}"]
    if file.url.startswith(HUB) and (endpoint := os.environ.get("HF_ENDPOINT")):
        return [endpoint.rstrip("/") + file.url.removeprefix(HUB)]
    return [file.url]


def shown(source: str) -> str:
    """The source without the user name and password that a mirror's URL may contain."""
    credentials, at, _ = urlsplit(source).netloc.rpartition("@")
    return source.replace(credentials + at, "", 1) if at else source


def matches_checksum(path: Path, file: File) -> bool:
    algorithm, _, digits = file.checksum.partition(":")
    algorithm, start = ("sha1", b"blob %d\0" % path.stat().st_size) if algorithm == "git" else (algorithm, b"")
    with path.open("rb") as content:
        digest = hashlib.file_digest(content, lambda: hashlib.new(algorithm, start, usedforsecurity=False))
    return digest.hexdigest().startswith(digits)


class Downloader:
    """Remembers the hosts that did not answer, so that it waits for each of them only once."""

    def __init__(self) -> None:
        self._unreachable: dict[str, UnreachableError] = {}

    def fetch(self, sources: list[str], file: File, target: Path, progress: Callable[[int], None]) -> None:
        """Writes `target` only after the whole file has arrived and matches its checksum."""
        host = urlsplit(sources[0]).netloc
        if host in self._unreachable:
            raise self._unreachable[host]
        partial = target.with_name(f".{target.name}.part")
        try:
            for source in sources[:-1]:
                try:
                    self._fetch_with_retries(source, file, partial, progress)
                    break
                except NotThereError:
                    continue
            else:
                self._fetch_with_retries(sources[-1], file, partial, progress)
            partial.replace(target)
        except UnreachableError as error:
            self._unreachable[host] = error
            raise
        finally:
            partial.unlink(missing_ok=True)

    def _fetch_with_retries(self, source: str, file: File, target: Path, progress: Callable[[int], None]) -> None:
        broken: DownloadError | None = None
        for attempt in range(ATTEMPTS):
            time.sleep(attempt * RETRY_PAUSE_S)
            try:
                return _fetch_once(source, file, target, progress)
            except DownloadError as error:
                # If the host sent a bad download and then stopped answering, report the bad download.
                if broken is None or not isinstance(error, UnreachableError):
                    broken = error
                if not error.retry:
                    break
        assert broken is not None
        raise broken


def _fetch_once(source: str, file: File, target: Path, progress: Callable[[int], None]) -> None:
    with target.open("wb") as output:
        for chunk in _from_web(source) if "://" in source else _from_disk(source):
            output.write(chunk)
            progress(output.tell())
            if output.tell() > OVERSIZE_FACTOR * file.size_bytes + CHUNK_BYTES:
                raise DownloadError(f"{shown(source)} is far over {file.size_bytes:,} bytes", retry=False)
    if not matches_checksum(target, file):
        raise DownloadError(f"{shown(source)} has the wrong checksum; expected {file.checksum}")


def _from_disk(source: str) -> Iterator[bytes]:
    path = Path(source).expanduser()
    if not path.is_file():
        raise NotThereError(f"the mirror has no file {path}")
    with path.open("rb") as content:
        while chunk := content.read(CHUNK_BYTES):
            yield chunk


def _from_web(url: str) -> Iterator[bytes]:
    host = shown(url).split("/")[2]
    read_timeout_s = READ_TIMEOUT_S
    if url.startswith(os.environ.get("HF_ENDPOINT", HUB)):
        read_timeout_s = int(os.environ.get("HF_HUB_DOWNLOAD_TIMEOUT", READ_TIMEOUT_S))
    try:
        response = requests.get(url, stream=True, timeout=(CONNECT_TIMEOUT_S, read_timeout_s))
    except requests.Timeout:
        raise UnreachableError(f"{host} did not answer in time", retry=False) from None
    except requests.exceptions.SSLError:
        raise UnreachableError(f"{host} cannot be reached: no trusted TLS connection", retry=False) from None
    except requests.ConnectionError:
        raise UnreachableError(f"{host} cannot be reached") from None
    except requests.RequestException as error:
        raise DownloadError(f"{shown(url)} cannot be fetched: {type(error).__name__}", retry=False) from None
    with response:
        if not response.ok:
            message = f"{shown(url)} answered {response.status_code} {response.reason}"
            temporary = response.status_code in (408, 429) or response.status_code >= 500
            raise DownloadError(message) if temporary else NotThereError(message)
        try:
            yield from response.iter_content(CHUNK_BYTES)
        except requests.RequestException:
            raise DownloadError(f"the download of {shown(url)} was interrupted") from None
