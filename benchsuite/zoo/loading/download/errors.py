"""Says why a download failed, and at which host."""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from benchsuite.errors import BenchsuiteError, one_line

# Compared by name, because requests and each release of huggingface_hub have their own classes.
_INTERRUPTIONS = ("ChunkedEncodingError", "ConnectionResetError", "RemoteProtocolError")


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
