"""A file of the Hugging Face hub. huggingface_hub handles tokens, retries and resuming, and shows the progress."""

import logging
import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from benchsuite.zoo.assets import HUB
from benchsuite.zoo.loading.download.errors import (
    DownloadError,
    TemporaryError,
    UnreachableError,
    explanation,
    is_of_the_disk,
    shown,
    status_of,
)
from benchsuite.zoo.loading.download.hosts import CONNECT_TIMEOUT_S, Hosts
from benchsuite.zoo.loading.download.url import valid_url

_URL = re.compile(rf"{re.escape(HUB)}/(?:(dataset|space)s/)?(.+?)/resolve/([^/]+)/([^?]+)")
_ACCESS = (
    "The repository does not exist, or needs a token that may read it. Check HF_TOKEN, or run `hf auth login`."
    " For a gated repository, also accept its terms on its page"
)


def endpoint() -> str:
    return valid_url(os.environ.get("HF_ENDPOINT") or HUB, "HF_ENDPOINT").rstrip("/")


class HubFile(NamedTuple):
    repo: str
    revision: str
    name: str
    repo_type: str | None = None

    @classmethod
    def at(cls, url: str) -> "HubFile | None":
        """None for a URL that is not a file of a repository on the hub."""
        found = _URL.fullmatch(url)
        return cls(found[2], unquote(found[3]), unquote(found[4]), found[1]) if found else None

    def __str__(self) -> str:
        kind = f"{self.repo_type}s/" if self.repo_type else ""
        return f"{endpoint()}/{kind}{self.repo}/resolve/{self.revision}/{self.name}"

    def cached(self) -> Path | None:
        """The file in huggingface_hub's own cache, which benchsuite only reads."""
        from huggingface_hub import try_to_load_from_cache

        try:
            path = try_to_load_from_cache(self.repo, self.name, revision=self.revision, repo_type=self.repo_type)
        except PermissionError:  # Another user's files in a shared cache.
            return None
        return Path(path) if isinstance(path, str) and os.access(path, os.R_OK) else None

    def require_hub(self, hosts: Hosts) -> None:
        from huggingface_hub import constants, get_session

        if constants.HF_HUB_OFFLINE:
            raise UnreachableError(f"HF_HUB_OFFLINE is set, and {constants.HF_HUB_CACHE} has no intact {self.name}")
        for handler in logging.getLogger("huggingface_hub").handlers:
            handler.addFilter(_hide_passwords)
        timeout = (CONNECT_TIMEOUT_S, constants.HF_HUB_ETAG_TIMEOUT, None, None)
        hosts.require(str(self), lambda url: get_session().head(url, timeout=timeout, follow_redirects=False))

    def download(self, folder: Path) -> Path:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import HfHubHTTPError

        try:
            path = hf_hub_download(
                self.repo,
                self.name,
                revision=self.revision,
                repo_type=self.repo_type,
                endpoint=endpoint(),
                local_dir=folder,
                # The user's cache has no intact copy, and a damaged one must not be used.
                cache_dir=folder / ".cache",
            )
        except Exception as error:
            if is_of_the_disk(error):
                raise
            # The library has retried all else, but not a server's error in the download itself.
            temporary = isinstance(error, HfHubHTTPError) and error.response.is_server_error
            raise (TemporaryError if temporary else DownloadError)(self.explanation(error)) from None
        return Path(path)

    def explanation(self, error: Exception) -> str:
        return explanation(error, str(self), _ACCESS if status_of(error) in (401, 403) else "")


def _hide_passwords(record: logging.LogRecord) -> bool:
    """The library's warnings contain the URL."""
    record.msg, record.args = shown(record.getMessage()), None
    return True
