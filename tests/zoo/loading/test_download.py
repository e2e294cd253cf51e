"""Downloads from a hub and a plain server on loopback, with each fault that a network has."""

import errno
import hashlib
import logging
import random
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download
from zoo.loopback import COMMIT, CUT_BYTES, serving

from benchsuite.errors import UsageError
from benchsuite.zoo import assets
from benchsuite.zoo.assets import Asset, File
from benchsuite.zoo.loading import download, installer
from benchsuite.zoo.loading.download import Downloader

CONTENT = random.Random(0).randbytes(8 * CUT_BYTES)
DIGEST = hashlib.sha256(CONTENT).hexdigest()
TOKEN = "hf_secret"


@pytest.fixture(autouse=True)
def pauses(tmp_path, monkeypatch):
    """Each pause is recorded, and takes no time."""
    monkeypatch.setenv("BENCHSUITE_HOME", str(tmp_path / "assets"))
    monkeypatch.setattr("time.sleep", (pauses := []).append)
    return pauses


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(download, "READ_TIMEOUT_S", 0.3)
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        monkeypatch.setattr(constants, name, 0.3)


def on_the_hub(server, name="model.safetensors", repo="us/tiny"):
    path = f"/{repo}/resolve/{COMMIT}/{name}"
    server.files[path] = CONTENT
    return assets.hub(repo, COMMIT, {name: (DIGEST, len(CONTENT))}), path


def at_a_url(server, name="model.pth", repo="us/plain"):
    path = f"/{repo}/{name}"
    server.files[path] = CONTENT
    return Asset(name=repo, files=(File(server.url + path, f"sha256:{DIGEST[:8]}", len(CONTENT)),)), path


both = pytest.mark.parametrize("publish", [on_the_hub, at_a_url])


def install(asset, downloader=None):
    """An install leaves the whole file or nothing, and never a link."""
    outcome = installer.install(asset, downloader or Downloader(), lambda *_: None)
    left = [path for path in asset.folder.rglob("*") if path.name != ".lock"]
    assert left == ([asset.path] if outcome.usable else [])
    if outcome.usable:
        assert asset.path.read_bytes() == CONTENT
        assert (asset.path.is_symlink(), asset.path.stat().st_nlink) == (False, 1)
    return outcome


def cache(hub):
    return Path(hf_hub_download("us/tiny", "model.safetensors", endpoint=hub.url))


def test_a_private_repository_needs_the_token(hub, monkeypatch):
    asset, _ = on_the_hub(hub)
    hub.token = TOKEN
    state, cause = install(asset)
    assert (state, "answered 401" in cause, "HF_TOKEN" in cause) == ("failed", True, True)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert install(asset).state == "installed"


def test_the_token_of_a_login_is_used(hub):
    hub.token = TOKEN
    Path(constants.HF_TOKEN_PATH).write_text(TOKEN)
    assert install(on_the_hub(hub)[0]).state == "installed"


def test_the_token_goes_to_no_other_host(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    weights, path = on_the_hub(hub)
    with serving() as other:
        other.files = {"/blob": CONTENT, "/data.txt": CONTENT, path: CONTENT}
        other.faults["/blob"] = ["cut", 503, "corrupt"]
        hub.redirects[path] = f"{other.url}/blob"
        monkeypatch.setenv("BENCHSUITE_MIRROR", other.url)
        dataset = Asset(name="data", medium="text", files=assets.hub("a/b", COMMIT, {"data.txt": (DIGEST, 1)}).files)
        like_the_hub = Asset(name="like", files=(File(other.url + path, f"sha256:{DIGEST}", len(CONTENT)),))
        assert [install(asset).state for asset in (weights, dataset, like_the_hub)] == ["installed"] * 3
    assert set(other.downloads) == set(other.files)
    assert (TOKEN in str(hub.requests), TOKEN in str(other.requests)) == (True, False)


@pytest.mark.parametrize("offline", [False, True])
def test_a_file_in_the_hub_s_cache_is_copied_without_a_request(hub, monkeypatch, offline):
    asset, _ = on_the_hub(hub)
    cache(hub)
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    assert (install(asset).state, hub.requests) == ("installed", [])


def test_a_damaged_file_in_the_hub_s_cache_is_neither_used_nor_changed(hub):
    asset, _ = on_the_hub(hub)
    (cached := cache(hub)).write_bytes(b"damaged")
    assert (install(asset).state, cached.read_bytes()) == ("installed", b"damaged")


def test_an_old_huggingface_hub_is_named_and_sends_nothing(hub, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "1.33.0")
    _, cause = install(on_the_hub(hub)[0])
    assert "needs huggingface_hub>=2.4, but 1.33.0 is installed" in cause and hub.requests == []
    assert install(at_a_url(hub)[0]).state == "installed"


def test_offline_mode_is_named_and_applies_only_to_the_hub(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    state, cause = install(on_the_hub(hub)[0])
    assert (state, "HF_HUB_OFFLINE is set" in cause, hub.requests) == ("unreachable", True, [])
    assert install(at_a_url(hub)[0]).state == "installed"


@both
def test_a_429_is_waited_for_as_long_as_it_asks(hub, publish, pauses):
    asset, path = publish(hub)
    hub.faults[path], hub.head_faults[path] = [429], [429, 429]
    assert install(asset).state == "installed"
    assert 7 <= max(pauses) <= 8


@pytest.mark.parametrize(("header", "state"), [("soon", "installed"), ("86400", "failed")])
def test_a_retry_after_that_cannot_be_followed(hub, pauses, header, state):
    asset, path = at_a_url(hub)
    hub.faults[path], hub.retry_after = [429], header
    assert (install(asset).state, max(pauses, default=0) <= 1) == (state, True)


@both
def test_a_download_that_is_cut_again_and_again_is_resumed(hub, publish, monkeypatch):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", CUT_BYTES)  # The library keeps only whole chunks.
    asset, path = publish(hub)
    hub.faults[path] = ["cut"] * 7
    assert install(asset).state == "installed"
    ranges = [request.headers.get("range") for request in hub.requests if request.method == "GET"]
    assert ranges == [None, *(f"bytes={part * CUT_BYTES}-" for part in range(1, 8))]


@both
@pytest.mark.parametrize("fault", [503, "cut", "corrupt", "silent", "stall"])
def test_one_fault_is_retried_also_if_the_server_cannot_resume(hub, publish, fault, impatient):
    asset, path = publish(hub)
    hub.faults[path], hub.resumes = [fault], False
    assert install(asset).state == "installed"


@both
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (404, "answered 404"),
        (429, "answered 429"),
        (503, "answered 503"),
        ("cut", "was interrupted"),
        ("corrupt", "wrong checksum"),
        pytest.param("silent", "did not answer in time", marks=pytest.mark.slow),
    ],
)
def test_a_lasting_fault_fails_only_its_own_file(hub, publish, fault, cause, impatient):
    asset, path = publish(hub)
    hub.faults[path], hub.resumes = [fault] * 99, False
    downloader = Downloader()
    outcome = install(asset, downloader)
    assert (outcome.state, cause in outcome.cause) == ("failed", True), outcome
    assert install(publish(hub, repo="us/next")[0], downloader).state == "installed"


@both
def test_a_slow_first_answer_does_not_make_a_host_unreachable(hub, publish, impatient):
    hub.head_faults["/"] = ["silent"]
    assert install(publish(hub)[0]).state == "installed"


@both
def test_a_blocked_redirect_names_the_blocked_host(hub, publish, nowhere):
    asset, path = publish(hub)
    hub.redirects[path] = f"{nowhere}/blob?signature=abc"
    downloader = Downloader()
    state, cause = install(asset, downloader)
    assert state == "failed"
    assert f"redirects to {nowhere.removeprefix('http://')}, which cannot be reached (Connection refused)" in cause
    assert install(publish(hub, repo="us/next")[0], downloader).state == "installed"


@both
def test_a_silent_host_is_waited_for_once(hub, publish, impatient, monkeypatch):
    downloader = Downloader()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hub.url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        for repo in ("us/a", "us/b", "us/c"):
            state, cause = install(publish(hub, repo=repo)[0], downloader)
            assert (state, cause) == ("unreachable", f"{hub.url.removeprefix('http://')} did not answer in time")
        silent.setblocking(False)
        for _ in ("its front page", "the first file"):
            silent.accept()[0].close()
        with pytest.raises(BlockingIOError):
            silent.accept()


@both
def test_a_host_that_stops_during_an_install_is_a_failure(hub, publish, monkeypatch):
    downloader = Downloader()
    with serving() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        first, *later = (publish(server, repo=repo)[0] for repo in ("us/a", "us/b", "us/c"))
        assert install(first, downloader).state == "installed"
    assert [install(asset, downloader).state for asset in later] == ["failed", "unreachable"]


@both
def test_a_password_in_a_url_is_never_shown(hub, publish, monkeypatch):
    hub.url = hub.url.replace("//", "//me:hunter2@")
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    asset, path = publish(hub)
    hub.faults[path] = [429] * 99
    logged = []
    handler = logging.Handler()
    handler.emit = lambda record: logged.append(record.getMessage())
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "handlers", [handler])
    text = " ".join([install(asset).cause, *logged])
    assert (hub.host in text, "hunter2" in text, bool(logged)) == (True, False, publish is on_the_hub)


@pytest.mark.parametrize(("repo", "name"), [("gpt2", "a.bin"), ("us/tiny", "unet/a.bin"), ("datasets/us/set", "a.bin")])
def test_other_forms_of_a_hub_s_url(hub, repo, name, monkeypatch):
    hub.token = TOKEN
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert install(on_the_hub(hub, name, repo)[0]).state == "installed"


def test_a_file_far_over_its_size_is_not_downloaded_to_its_end(hub):
    asset, path = at_a_url(hub)
    hub.files[path] = CONTENT * 8
    assert ("is far over" in install(asset).cause, hub.downloads) == (True, [path])


def test_an_error_of_the_disk_is_not_blamed_on_the_server(hub):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    asset, path = at_a_url(hub)
    assert installer.install(asset, Downloader(), full) == ("failed", f"No space left on device: {asset.folder}")
    assert hub.downloads == [path]


@pytest.mark.parametrize("form", ["{}", "{}/", "file://{}", "file://localhost{}"])
def test_each_way_to_name_a_folder_as_the_mirror(hub, tmp_path, monkeypatch, form):
    (tmp_path / "model.pth").write_bytes(CONTENT)
    monkeypatch.setenv("BENCHSUITE_MIRROR", form.format(tmp_path))
    assert install(Asset(name="a", medium="text", files=at_a_url(hub)[0].files)).state == "installed"
    assert hub.requests == []


@pytest.mark.parametrize("variable", ["HF_ENDPOINT", "BENCHSUITE_MIRROR"])
@pytest.mark.parametrize("value", ["http://[", "http://127.0.0.1:port", "gopher://127.0.0.1", "http://"])
def test_an_invalid_url_is_named(hub, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    files = on_the_hub(hub)[0].files
    with pytest.raises(UsageError, match=variable):
        install(Asset(name="a", files=files, medium="text" if variable == "BENCHSUITE_MIRROR" else None))


def test_the_libraries_are_imported_only_to_download():
    script = """
import sys, benchsuite.cli.commands.install
sys.exit(", ".join({"huggingface_hub", "requests", "urllib3"} & set(sys.modules)) or None)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
