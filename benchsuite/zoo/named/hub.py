"""Looks up the current files of a repository on the Hugging Face hub."""

import json
import os
from typing import Any

import requests
from huggingface_hub import get_hf_file_metadata, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError

from benchsuite.errors import BenchsuiteError
from benchsuite.zoo.assets import HUB, Asset, File

TIMEOUT_S = 15
SHA256_DIGITS = 64
INDEX = "model.safetensors.index.json"


class Repository:
    """The first request fixes the commit. All later requests use the same one."""

    def __init__(self, repo: str) -> None:
        self._repo, self._revision = repo, "main"

    def file(self, name: str) -> File | None:
        try:
            about = get_hf_file_metadata(self._url(name), token=False, timeout=TIMEOUT_S)
        except HfHubHTTPError as error:
            if error.response.status_code == 404:
                return None
            status = error.response.status_code
            cause = "it does not exist, or needs a token" if status in (401, 403) else f"the hub answered {status}"
            raise BenchsuiteError(f"{self._repo} cannot be read: {cause}.") from None
        if not (about.commit_hash and about.etag and about.size is not None):
            raise BenchsuiteError(f"The hub gave no commit, checksum or size for {name} of {self._repo}.")
        self._revision = about.commit_hash
        checksum = f"{'sha256' if len(about.etag) == SHA256_DIGITS else 'git'}:{about.etag}"
        return File(f"{HUB}/{self._repo}/resolve/{self._revision}/{name}", checksum, about.size)

    def read_json(self, name: str) -> Any:
        response = requests.get(self._url(name), timeout=TIMEOUT_S)
        response.raise_for_status()
        return json.loads(response.content)

    def weights(self, *others: File | None) -> Asset:
        """The safetensors file or its shards, or else pytorch_model.bin."""
        first = self.file("model.safetensors") or self.file(INDEX) or self.file("pytorch_model.bin")
        if first is None:
            raise BenchsuiteError(f"The hub has no {self._repo} with a model.safetensors or a pytorch_model.bin.")
        names = sorted(set(self.read_json(INDEX)["weight_map"].values())) if first.name == INDEX else []
        shards = [self.file(name) if name.endswith(".safetensors") and "/" not in name else None for name in names]
        if not all(shards):
            raise BenchsuiteError(f"{self._repo} is missing some of the files listed in its {INDEX}.")
        return Asset(name=f"{self._repo}@{self._revision[:8]}", files=tuple(filter(None, (first, *shards, *others))))

    def _url(self, name: str) -> str:
        return hf_hub_url(
            self._repo, name, revision=self._revision, endpoint=os.environ.get("HF_ENDPOINT", HUB).rstrip("/")
        )
