"""A file at a plain URL, downloaded by pooch. No token of the hub is ever sent from here."""

import io
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from benchsuite.errors import UsageError
from benchsuite.zoo.loading.download.errors import (
    DownloadError,
    NotThereError,
    TemporaryError,
    explanation,
    is_of_the_disk,
)
from benchsuite.zoo.loading.download.hosts import CONNECT_TIMEOUT_S, Hosts

READ_TIMEOUT_S = 15
LONGEST_PAUSE_S = 600
CHUNK_BYTES = 2**16


def valid_url(url: str, origin: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    raise UsageError(f"{origin} is not a valid URL. Write one like https://host:port/folder.")


def require_host(url: str, hosts: Hosts) -> None:
    import requests

    hosts.require(url, lambda page: requests.head(page, timeout=(CONNECT_TIMEOUT_S, READ_TIMEOUT_S)))


class _Output(io.BufferedWriter):
    """Appends to what an interrupted attempt has left, and reports the size after each write."""

    def __init__(self, path: Path, progress: Callable[[int], None]) -> None:
        super().__init__(io.FileIO(path, "a"))
        self._progress = progress

    def write(self, chunk: Any) -> int:
        written = super().write(chunk)
        self._progress(self.tell())
        return written

    def on_response(self, response: Any, **_: object) -> None:
        """A server that cannot resume sends the whole file again."""
        if response.status_code == 200:
            self.seek(0)
            self.truncate()


def download(url: str, target: Path, progress: Callable[[int], None]) -> None:
    """One attempt. It continues from the end of `target`, if that exists."""
    import pooch
    import requests

    with _Output(target, progress) as output:
        downloader = pooch.HTTPDownloader(
            chunk_size=CHUNK_BYTES,
            timeout=(CONNECT_TIMEOUT_S, READ_TIMEOUT_S),
            headers={"Accept-Encoding": "identity", "Range": f"bytes={output.tell()}-" if output.tell() else None},
            hooks={"response": output.on_response},
        )
        try:
            downloader(url, output, None)
        except requests.HTTPError as error:
            if error.response.status_code != 416:  # That one says that nothing was left to send.
                raise _refusal(explanation(error, url), error.response) from None
        except (OSError, ValueError) as error:
            if is_of_the_disk(error):
                raise
            raise TemporaryError(explanation(error, url)) from None


def _refusal(message: str, response: Any) -> DownloadError:
    from urllib3 import Retry
    from urllib3.exceptions import InvalidHeader

    if response.status_code < 500 and response.status_code not in (408, 429):
        return NotThereError(message)
    try:
        pause_s = Retry().get_retry_after(response.raw) or 1
    except InvalidHeader:
        pause_s = 1
    if pause_s > LONGEST_PAUSE_S:
        return DownloadError(f"{message}, and asks to wait for over {LONGEST_PAUSE_S} s. Try again later")
    return TemporaryError(message, pause_s)
