"""Pinning a repository's files: with a token, under a rate limit, and from huggingface_hub's cache."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download
from zoo.loopback import COMMIT

from benchsuite.errors import BenchsuiteError
from benchsuite.zoo.loading import installer
from benchsuite.zoo.loading.download import Downloader
from benchsuite.zoo.named.hub import INDEX, Repository

BASE = f"/us/tiny/resolve/{COMMIT}"
FILES = {
    INDEX: json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}).encode(),
    "1.safetensors": b"first",
    "2.safetensors": b"second",
}


@pytest.fixture(autouse=True)
def pauses(hub, tmp_path, monkeypatch):
    hub.files = {f"{BASE}/{name}": content for name, content in FILES.items()}
    monkeypatch.setenv("BENCHSUITE_HOME", str(tmp_path / "assets"))
    monkeypatch.setattr("time.sleep", (pauses := []).append)
    return pauses


def installed_files():
    weights = Repository("us/tiny").weights()
    assert weights.name == f"us/tiny@{COMMIT[:8]}"
    assert installer.install(weights, Downloader(), lambda *_: None).state == "installed"
    return {file.name: (weights.folder / file.name).read_bytes() for file in weights.files}


def fill_the_cache(hub, names=FILES):
    paths = [Path(hf_hub_download("us/tiny", name, endpoint=hub.url)) for name in names]
    hub.requests.clear()
    return paths


def test_a_private_repository(hub, monkeypatch):
    hub.token = "hf_secret"
    with pytest.raises(BenchsuiteError, match="Check HF_TOKEN"):
        installed_files()
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert installed_files() == FILES


def test_a_rate_limit(hub, pauses):
    hub.head_faults[f"{BASE}/2.safetensors"], hub.faults[f"{BASE}/{INDEX}"] = [429], [429]
    assert installed_files() == FILES
    assert sum(pause >= 7 for pause in pauses) == 2


def test_a_server_s_error_is_not_taken_for_a_missing_file(hub):
    hub.head_faults[f"{BASE}/model.safetensors"] = [503] * 99
    with pytest.raises(BenchsuiteError, match="answered 503"):
        installed_files()


def test_offline_the_cache_gives_the_same_pin(hub, monkeypatch):
    online = Repository("us/tiny").weights()
    fill_the_cache(hub)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (Repository("us/tiny").weights(), installed_files(), hub.requests) == (online, FILES, [])


def test_an_unreachable_hub_and_a_cache_that_was_copied_without_its_links(hub, nowhere, tmp_path, monkeypatch):
    fill_the_cache(hub)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(shutil.copytree(constants.HF_HUB_CACHE, tmp_path / "copy")))
    monkeypatch.setenv("HF_ENDPOINT", nowhere)
    assert installed_files() == FILES


def test_a_damaged_file_in_the_cache_is_not_pinned_as_the_right_one(hub, monkeypatch):
    fill_the_cache(hub)[-1].write_bytes(b"damaged")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    outcome = installer.install(Repository("us/tiny").weights(), Downloader(), lambda *_: None)
    assert (outcome.usable, "no intact 2.safetensors" in outcome.cause) == (False, True)


@pytest.mark.parametrize("cached", [[], [INDEX, "1.safetensors"]])
def test_offline_mode_is_named_if_the_cache_lacks_a_file(hub, monkeypatch, cached):
    fill_the_cache(hub, cached)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(BenchsuiteError, match=r"HF_HUB_OFFLINE is set, and .* has no us/tiny"):
        installed_files()
