"""Looks up the current files of a repository on the Hugging Face hub, or in its cache if the hub cannot be reached."""

import hashlib
import json
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import constants, get_hf_file_metadata

from benchsuite.errors import BenchsuiteError
from benchsuite.zoo.assets import HUB, Asset, File
from benchsuite.zoo.loading.download import Downloader, HubFile, UnreachableError, endpoint, status_of

SHA256_DIGITS = 64
INDEX = "model.safetensors.index.json"


class Repository:
    """The first file that is found fixes the commit. All later files come from the same one."""

    def __init__(self, repo: str) -> None:
        self._repo, self._revision = repo, "main"
        self._downloader = Downloader()
        self._unreachable = ""

    def file(self, name: str) -> File | None:
        source = HubFile(self._repo, self._revision, name)
        try:
            self._downloader.require_host(source)
        except UnreachableError as error:
            self._unreachable = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else str(error)
        found = _in_the_cache(source) if self._unreachable else _on_the_hub(source)
        if found is None:
            return None
        self._revision, digits, size_bytes = found
        checksum = f"{'sha256' if len(digits) == SHA256_DIGITS else 'git'}:{digits}"
        return File(f"{HUB}/{self._repo}/resolve/{self._revision}/{name}", checksum, size_bytes)

    def lacks(self, what: str) -> BenchsuiteError:
        place = f"{self._unreachable}, and {constants.HF_HUB_CACHE}" if self._unreachable else "The hub"
        return BenchsuiteError(f"{place} has no {self._repo} with {what}.")

    def fetch(self, name: str, folder: Path) -> Path:
        file = self.file(name)
        if file is None:
            raise self.lacks(f"a {name}")
        self._downloader.fetch([HubFile(self._repo, self._revision, name)], file, folder / file.name, lambda _: None)
        return folder / file.name

    def read_json(self, name: str) -> Any:
        with TemporaryDirectory() as folder:
            return json.loads(self.fetch(name, Path(folder)).read_bytes())

    def weights(self, *others: File | None) -> Asset:
        """The safetensors file or its shards, or else pytorch_model.bin."""
        first = self.file("model.safetensors") or self.file(INDEX) or self.file("pytorch_model.bin")
        if first is None:
            raise self.lacks("a model.safetensors or a pytorch_model.bin")
        names = sorted(set(self.read_json(INDEX)["weight_map"].values())) if first.name == INDEX else []
        shards = [self.file(name) if name.endswith(".safetensors") and "/" not in name else None for name in names]
        if not all(shards):
            if self._unreachable:
                raise self.lacks(f"all the files listed in its {INDEX}")
            raise BenchsuiteError(f"{self._repo} is missing some of the files listed in its {INDEX}.")
        return Asset(name=f"{self._repo}@{self._revision[:8]}", files=tuple(filter(None, (first, *shards, *others))))


def _on_the_hub(source: HubFile) -> tuple[str, str, int] | None:
    """The file's commit, the digits of its checksum, and its size."""
    try:
        about = get_hf_file_metadata(str(source), endpoint=endpoint(), retry_on_errors=True)
    except Exception as error:
        if status_of(error) == 404:
            return None
        raise BenchsuiteError(f"{source.explanation(error)}.") from None
    if not (about.commit_hash and about.etag and about.size is not None):
        raise BenchsuiteError(f"The hub gave no commit, checksum or size for {source.name} of {source.repo}.")
    return about.commit_hash, about.etag, about.size


def _in_the_cache(source: HubFile) -> tuple[str, str, int] | None:
    """The cache has a folder for each commit. A file there links to its content, which is named by its checksum."""
    path = source.cached()
    if path is None:
        return None
    digits = path.readlink().name if path.is_symlink() else ""
    if not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", digits):  # A cache that was copied without its links.
        with path.open("rb") as content:
            digits = hashlib.file_digest(content, "sha256").hexdigest()
    return path.parents[source.name.count("/")].name, digits, path.stat().st_size
