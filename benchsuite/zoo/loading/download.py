"""Gets one file from a folder, the Hugging Face hub or a URL, and verifies its checksum.

huggingface_hub downloads the hub's files, and requests all others, so the hub's token reaches no other host. Both are
imported only when they are needed.
"""

import hashlib
import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin, urlsplit
from urllib.request import url2pathname

from benchsuite.errors import BenchsuiteError, UsageError, one_line
from benchsuite.machine import libraries
from benchsuite.zoo.assets import HUB, Asset, File

# Compared by name, because requests and each release of huggingface_hub have their own classes.
_INTERRUPTIONS = ("ChunkedEncodingError", "ConnectionResetError", "RemoteProtocolError")
CONNECT_TIMEOUT_S, READ_TIMEOUT_S = 4, 15
# An attempt that gets further than all earlier ones is not counted.
MAX_ATTEMPTS = 3
# Between two attempts, unless the server asks for another pause.
PAUSE_S, MAX_PAUSE_S = 1, 600
CHUNK_BYTES = 2**16
# A download of this many times the declared size, and one more MiB, must be the wrong file.
OVERSIZE_FACTOR = 2
# Release 1.33 sends the token to another host when it resumes a download, and 1.3 cannot resume.
HUB_NEEDS = "huggingface_hub>=2.4"
_HUB_URL = re.compile(rf"{re.escape(HUB)}/(?:(dataset|space)s/)?(.+?)/resolve/([^/]+)/([^?]+)")
_NO_ACCESS = (
    "The repository does not exist, or needs a token that may read it. Check HF_TOKEN, or run `hf auth login`."
    " For a gated repository, also accept its terms on its page"
)


class DownloadError(BenchsuiteError):
    """The file did not arrive, although its host can be reached. With `retry_after_s`, another attempt may succeed."""

    def __init__(self, message: str, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class NotThereError(DownloadError):
    """The host does not have the file, or refuses to give it."""


class UnreachableError(DownloadError):
    """The host answers no request at all."""


def shown(text: str) -> str:
    """Remove the user name and password that a mirror's URL may contain."""
    return re.sub(r"(?<=://)[^/]*@", "", text)


def host_of(url: str) -> str:
    return urlsplit(shown(url)).netloc


def _with_causes(error: BaseException) -> list[BaseException]:
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    return causes


def _part_of(error: BaseException, name: str) -> Any:
    """Find the request or the response of an error, or of the error that caused it."""
    for cause in _with_causes(error):
        with suppress(RuntimeError):  # httpx raises it for an error that has no request.
            if (part := getattr(cause, name, None)) is not None:
                return part
    return None


def status_of(error: BaseException) -> int | None:
    response = _part_of(error, "response")
    return None if response is None else int(response.status_code)


def what_happened(error: BaseException) -> str:
    """Describe a library's error, as the end of a sentence that starts with a host."""
    if status := status_of(error):
        return f"answered {status}"
    causes = _with_causes(error)
    for cause in causes:
        if isinstance(cause, TimeoutError):
            return "did not answer in time"
        if type(cause).__name__ in _INTERRUPTIONS:
            return "closed the connection, so the download was interrupted"
        if isinstance(cause, OSError) and isinstance(cause.strerror, str):
            return f"cannot be reached ({cause.strerror})"
    return shown(f"did not send the file ({one_line(causes[-1])})")


def explanation(error: Exception, url: str, advice: str = "") -> str:
    request = _part_of(error, "request")
    host = host_of(str(request.url) if request else url)
    if host.lower() != host_of(url).lower():
        advice = "If a firewall or a proxy blocks that host, allow it"
        message = f"{shown(url)} redirects to {host}, which {what_happened(error)}"
    else:
        message = f"{shown(url)}: the server {what_happened(error)}"
    return f"{message}. {advice}" if advice else message


class HubFile(NamedTuple):
    repo: str
    revision: str
    name: str
    repo_type: str | None = None

    def __str__(self) -> str:
        kind = f"{self.repo_type}s/" if self.repo_type else ""
        return f"{endpoint()}/{kind}{self.repo}/resolve/{self.revision}/{self.name}"

    def cached(self) -> Path | None:
        """Find the file in huggingface_hub's own cache, which benchsuite only reads."""
        from huggingface_hub import try_to_load_from_cache

        try:
            path = try_to_load_from_cache(self.repo, self.name, revision=self.revision, repo_type=self.repo_type)
        except PermissionError:  # Another user's files in a shared cache.
            return None
        return Path(path) if isinstance(path, str) and os.access(path, os.R_OK) else None

    def explanation(self, error: Exception) -> str:
        return explanation(error, str(self), _NO_ACCESS if status_of(error) in (401, 403) else "")


# A string is a plain URL.
Source = HubFile | Path | str


def endpoint() -> str:
    return _valid_url(os.environ.get("HF_ENDPOINT") or HUB, "HF_ENDPOINT").rstrip("/")


def sources_of(asset: Asset, file: File) -> list[Source]:
    """List the locations to try, in order. A mirror may have a dataset's file in its root or in a subfolder."""
    if asset.is_dataset and (mirror := os.environ.get("BENCHSUITE_MIRROR")):
        root = _located(mirror, "BENCHSUITE_MIRROR")
        places = (file.name, f"{asset.name}/{file.name}")
        return [root / place if isinstance(root, Path) else f"{root.rstrip('/')}/{place}" for place in places]
    if found := _HUB_URL.fullmatch(file.url):
        return [HubFile(found[2], unquote(found[3]), unquote(found[4]), found[1])]
    return [_located(file.url, f"The location of {file.name}")]


def _located(location: str, origin: str) -> Path | str:
    if found := re.fullmatch("file:(?://[^/]*)?(.*)", location):
        return Path(url2pathname(found[1]))
    return _valid_url(location, origin) if "://" in location else Path(location).expanduser()


def _valid_url(url: str, origin: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    raise UsageError(f"{origin} is not a valid URL. Write one like https://host:port/folder.")


def matches_checksum(path: Path, file: File) -> bool:
    algorithm, _, digits = file.checksum.partition(":")
    algorithm, start = ("sha1", b"blob %d\0" % path.stat().st_size) if algorithm == "git" else (algorithm, b"")
    with path.open("rb") as content:
        digest = hashlib.file_digest(content, lambda: hashlib.new(algorithm, start, usedforsecurity=False))
    return digest.hexdigest().startswith(digits)


class Downloader:
    """Remembers the hosts that cannot be reached. Without a network, the retries of each file would take minutes."""

    def __init__(self) -> None:
        self._problems: dict[str, str | None] = {}

    def require_host(self, source: HubFile | str) -> None:
        """Raise UnreachableError unless the host answers. Any answer is enough, even an error."""
        host, send_head = host_of(str(source)), _head_request(source)
        if host not in self._problems:
            # Two different pages, so that one slow or lost answer does not count against the whole host.
            problem = _problem_of(send_head, urljoin(str(source), "/"))
            if problem:
                time.sleep(PAUSE_S / 2)
                problem = _problem_of(send_head, str(source))
            self._problems[host] = problem
        if problem := self._problems[host]:
            raise UnreachableError(f"{host} {problem}")

    def fetch(self, sources: Sequence[Source], file: File, target: Path, progress: Callable[[int], None]) -> None:
        """Write `target`, never as a link, and only after the whole file has arrived and matches its checksum."""
        staging = target.with_name(".downloading")
        for source in sources:
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            try:
                self._get(source, file, staging / file.name, progress).replace(target)
                return
            except NotThereError:
                if source is sources[-1]:
                    raise
            finally:
                shutil.rmtree(staging, ignore_errors=True)

    def _get(self, source: Source, file: File, partial: Path, progress: Callable[[int], None]) -> Path:
        if isinstance(source, Path):
            if not source.is_file():
                raise NotThereError(f"the mirror has no file {source}")
            return _checked(shutil.copyfile(source, partial), source, file)
        if isinstance(source, HubFile) and (cached := source.cached()):
            with suppress(DownloadError):
                return _checked(shutil.copyfile(cached, partial), source, file)
        self.require_host(source)
        failures = max_bytes = 0
        while True:
            try:
                if isinstance(source, HubFile):
                    return _checked(_download_from_hub(source, partial.parent), source, file)
                return _checked(_download_url(source, file, partial, progress), source, file)
            except DownloadError as error:
                done_bytes = partial.stat().st_size if partial.exists() else 0
                if done_bytes <= max_bytes:
                    failures += 1
                max_bytes = max(max_bytes, done_bytes)
                if error.retry_after_s is None or failures == MAX_ATTEMPTS:
                    del self._problems[host_of(str(source))]  # The host may have stopped since it answered.
                    raise
                time.sleep(error.retry_after_s)


def _head_request(source: HubFile | str) -> Callable[[str], object]:
    """Use the library that will download, because each has its own settings for proxies and certificates."""
    if isinstance(source, str):
        import requests

        return lambda url: requests.head(url, timeout=(CONNECT_TIMEOUT_S, READ_TIMEOUT_S))
    from huggingface_hub import constants, get_session

    if constants.HF_HUB_OFFLINE:
        raise UnreachableError(f"HF_HUB_OFFLINE is set, and {constants.HF_HUB_CACHE} has no intact {source.name}")
    if too_old := next(libraries.unmet("A download from the hub", [HUB_NEEDS]), None):
        raise UnreachableError(too_old.text.removesuffix("."))
    for handler in logging.getLogger("huggingface_hub").handlers:
        handler.addFilter(_hide_passwords)
    timeout = (CONNECT_TIMEOUT_S, constants.HF_HUB_ETAG_TIMEOUT, None, None)
    return lambda url: get_session().head(url, timeout=timeout, follow_redirects=False)


def _hide_passwords(record: logging.LogRecord) -> bool:
    """The library's warnings contain the URL."""
    record.msg, record.args = shown(record.getMessage()), None
    return True


def _problem_of(send_head: Callable[[str], object], url: str) -> str | None:
    try:
        send_head(url)
    except Exception as error:
        return what_happened(error)
    return None


def _checked(path: Path, source: Source, file: File) -> Path:
    if not matches_checksum(path, file):
        path.unlink()
        raise DownloadError(f"{shown(str(source))} has the wrong checksum; expected {file.checksum}", PAUSE_S)
    return path


def _download_from_hub(source: HubFile, folder: Path) -> Path:
    """huggingface_hub handles tokens, retries and resuming, and shows the progress."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import HfHubHTTPError

    try:
        path = hf_hub_download(
            source.repo,
            source.name,
            revision=source.revision,
            repo_type=source.repo_type,
            endpoint=endpoint(),
            local_dir=folder,
            cache_dir=folder / ".cache",  # The user's cache has no intact copy, and a damaged one must not be used.
        )
    except Exception as error:
        # An error of the disk. The library's network errors are OSErrors too, but have no error number.
        if isinstance(error, OSError) and isinstance(error.errno, int):
            raise
        # The library has retried all else, but not a server's error in the download itself.
        is_temporary = isinstance(error, HfHubHTTPError) and error.response.is_server_error
        raise DownloadError(source.explanation(error), PAUSE_S if is_temporary else None) from None
    return Path(path)


def _download_url(url: str, file: File, target: Path, progress: Callable[[int], None]) -> Path:
    """Make one attempt. It continues from the end of `target`, if that exists."""
    import requests

    headers = {"Accept-Encoding": "identity"}
    if target.exists() and (done_bytes := target.stat().st_size):
        headers["Range"] = f"bytes={done_bytes}-"
    try:
        with requests.get(url, headers=headers, stream=True, timeout=(CONNECT_TIMEOUT_S, READ_TIMEOUT_S)) as response:
            if response.status_code == 416 and "Range" in headers:  # Nothing was left to send.
                return target
            response.raise_for_status()
            # A server that cannot resume sends the whole file again.
            with target.open("ab" if response.status_code == 206 else "wb") as output:
                for chunk in response.iter_content(CHUNK_BYTES):
                    output.write(chunk)
                    if output.tell() > OVERSIZE_FACTOR * file.size_bytes + 2**20:
                        raise DownloadError(f"{shown(url)} is far over {file.size_bytes:,} bytes")
                    progress(output.tell())
    except requests.HTTPError as error:
        raise _refusal(explanation(error, url), error.response) from None
    except (requests.RequestException, ValueError) as error:
        raise DownloadError(explanation(error, url), PAUSE_S) from None
    return target


def _refusal(message: str, response: Any) -> DownloadError:
    from urllib3 import Retry
    from urllib3.exceptions import InvalidHeader

    if response.status_code < 500 and response.status_code not in (408, 429):
        return NotThereError(message)
    pause_s: float = PAUSE_S
    with suppress(InvalidHeader):
        pause_s = Retry().get_retry_after(response.raw) or PAUSE_S
    if pause_s > MAX_PAUSE_S:
        return DownloadError(f"{message}, and asks to wait for over {MAX_PAUSE_S} s. Try again later")
    return DownloadError(message, pause_s)
