"""install.py against a loopback server. The zoo here is a copy whose one model declares small files of our own."""

import hashlib
import io
import json
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from commands import QUICK, ROOT, finish, until
from safetensors.torch import save

from benchsuite.zoo.assets import File
from benchsuite.zoo.loading import download

pytestmark = pytest.mark.slow

WEIGHTS_PATH = "/us/tiny/resolve/0123456789/model.safetensors"
DATA_PATH = "/photos.tgz"
MODEL = """
from torch import nn
from benchsuite.zoo.inputs.images import ImageClassifier

class Model(ImageClassifier):
    def build(self):
        return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 1000))
"""
HOOK = """
from benchsuite.zoo.assets import Asset, File, hub

WEIGHTS = hub("us/tiny", "0123456789", {{"model.safetensors": ({0!r}, {1})}})
DATASET = Asset(name="photos", medium="images", member="photos/val",
                files=(File("http://127.0.0.1:9/photos.tgz", "sha256:" + {2!r}, {3}),))
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        faults = self.server.faults.get(self.path, [])
        fault = faults.pop(0) if faults else None
        content = self.server.files.get(self.path)
        if content is None or isinstance(fault, int):
            return self.send_error(fault or 404)
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if fault == "corrupt":
            content = content[::-1]
        self.wfile.write(content[:100])
        if fault == "stall":
            self.server.release.wait(60)
        if fault != "cut":
            self.wfile.write(content[100:])
        return None

    def log_message(self, *_):
        pass


@pytest.fixture
def server(photographs):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        tar.add(photographs / "chelsea.png", "photos/val/cats/1.png")
        tar.add(photographs / "coins.png", "photos/train/coins/1.png")
    weights = save({"2.weight": torch.ones(1000, 3), "2.bias": torch.ones(1000)})
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {WEIGHTS_PATH: weights, DATA_PATH: archive.getvalue()}
        server.requests, server.faults, server.release = [], {}, threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.release.set()
        server.shutdown()


@pytest.fixture
def tree(shell, server):
    """A checkout, which keeps its assets inside itself."""
    tree = shell.root = shell.folder / "checkout"
    shutil.copytree(ROOT / "benchsuite", tree / "benchsuite")
    model = tree / "models" / "tiny"
    model.mkdir(parents=True)
    shutil.copy(ROOT / "run.py", tree)
    shutil.copy(ROOT / "models" / "resnet18" / "metadata.toml", model)
    (model / "__init__.py").write_text(MODEL)
    pins = [part for content in server.files.values() for part in (hashlib.sha256(content).hexdigest(), len(content))]
    (model / "install.py").write_text(HOOK.format(*pins))
    shell.env |= {"BENCHSUITE_HOME": "", "BENCHSUITE_MIRROR": server.url, "HF_ENDPOINT": server.url}
    return tree


def files_in(tree):
    return sorted(path.name for path in (tree / "assets").rglob("*") if path.is_file() and path.name != ".lock")


def closed_port_url():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        return f"http://127.0.0.1:{unused.getsockname()[1]}"


def test_installs_once_and_then_uses_no_network(shell, tree, server):
    assert "kB to download" in shell("install", "--dry-run").stdout
    assert (server.requests, (tree / "assets").exists()) == ([], False)
    verbose = shell("install", "--verbose", "--continue_on_fail").stdout
    assert f"{server.url}{WEIGHTS_PATH} (16.2 kB) -> {tree}/assets/weights/" in verbose
    assert files_in(tree) == ["1.png", "model.safetensors"]
    assert shell("install", "tiny", "--strict").stdout.count("already installed") == 2
    assert server.requests == [WEIGHTS_PATH, DATA_PATH]


@pytest.mark.parametrize("fault", [503, "cut", "corrupt"])
def test_a_temporary_fault_is_retried(shell, tree, server, fault):
    server.faults[DATA_PATH] = [fault]
    shell("install")
    assert server.requests.count(DATA_PATH) == 2


@pytest.mark.parametrize(
    ("fault", "cause"), [(404, "404"), (503, "503"), ("cut", "was interrupted"), ("corrupt", "checksum")]
)
def test_a_permanent_fault_fails_but_everything_else_is_tried(shell, tree, server, fault, cause):
    server.faults[WEIGHTS_PATH] = [fault] * 9
    assert cause in shell("install", expect=1).stderr
    assert files_in(tree) == ["1.png"]


def test_an_unreachable_host_is_a_warning_unless_strict_or_nothing_is_left(shell, tree):
    nowhere = closed_port_url()
    assert "Nothing that" in shell("install", expect=1, BENCHSUITE_MIRROR=nowhere, HF_ENDPOINT=nowhere).stderr
    warned = shell("install", BENCHSUITE_MIRROR=nowhere.replace("//", "//me:hunter2@")).stderr
    assert "Warning: photos" in warned
    assert "Runs of tiny will use synthetic data" in warned
    assert "hunter2" not in warned
    shell("install", "--strict", expect=1, BENCHSUITE_MIRROR=nowhere)


def test_a_silent_host_is_waited_for_once(tmp_path, monkeypatch):
    monkeypatch.setattr(download, "READ_TIMEOUT_S", 0.2)
    downloader = download.Downloader()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for name in "ab":
            url = f"http://127.0.0.1:{silent.getsockname()[1]}/{name}"
            with pytest.raises(download.UnreachableError, match="did not answer"):
                downloader.fetch([url], File(url, "md5:0", 1), tmp_path / name, print)
        silent.setblocking(False)
        silent.accept()[0].close()
        with pytest.raises(BlockingIOError):
            silent.accept()


@pytest.mark.parametrize("place", ["photos.tgz", "photos/photos.tgz"])
def test_a_folder_as_the_mirror(shell, tree, server, place):
    (shell.folder / "mirror" / "photos").mkdir(parents=True)
    (shell.folder / "mirror" / place).write_bytes(server.files[DATA_PATH])
    shell("install", "--strict", BENCHSUITE_MIRROR="mirror/")
    assert server.requests == [WEIGHTS_PATH]


def test_two_installs_at_once_download_each_file_once(shell, tree, server):
    server.faults[WEIGHTS_PATH] = ["stall"]
    first = shell.start("install")
    until(lambda: server.requests)
    second = shell.start("install", "--verbose")
    assert "us/tiny" in second.stdout.readline()
    server.release.set()
    finish(first), finish(second)
    assert sorted(server.requests) == [DATA_PATH, WEIGHTS_PATH]


def test_a_killed_install_leaves_nothing_that_counts_as_installed(shell, tree, server):
    server.faults[WEIGHTS_PATH] = ["stall"]
    killed = shell.start("install")
    until(lambda: server.requests)
    killed.kill()
    assert shell("run", "--list").stdout.count("not installed") == 2
    shell("install")
    assert files_in(tree) == ["1.png", "model.safetensors"]


def test_a_damaged_file_is_found_and_replaced(shell, tree, server):
    shell("install")
    (weights,) = tree.rglob("model.safetensors")
    weights.write_bytes(bytes(weights.stat().st_size))
    assert "wrong checksum" in shell("install", "--check-only", expect=1).stderr
    shell("install")
    assert weights.read_bytes() == server.files[WEIGHTS_PATH]
    shell("install", "--check-only")


def test_a_full_disk(shell, tree, small_disk):
    assert "No space left" in shell("install", expect=1, BENCHSUITE_HOME=str(small_disk(64))).stderr
    assert "not installed" in shell("run", "--list", BENCHSUITE_HOME=str(shell.folder / "disk")).stdout


def test_a_moved_and_read_only_copy_runs_on_its_weights(shell, tree, server, small_disk):
    shell("install")
    server.shutdown()
    prefix = small_disk(20_000)
    shutil.move(tree, prefix)
    subprocess.run(["mount", "-o", "remount,ro", prefix], check=True)
    env = {**os.environ, **shell.env, "XDG_DATA_HOME": str(shell.folder / "data")}
    subprocess.run([sys.executable, "run.py", "tiny", *QUICK], cwd=prefix / "checkout", env=env, check=True)
    (stored,) = (shell.folder / "data").rglob("*.json")
    assert [json.loads(stored.read_text())[key] for key in ("weights", "data")] == ["pretrained", "standard"]


def test_a_misspelt_name(cli):
    assert "Did you mean resnet50" in cli("install", "resnet-50", expect=2)
    assert "Did you mean hf_Bert" in cli("install", "--skip", "hf_bert", "--dry-run", expect=2)


def test_the_datasets_are_those_that_torchvision_and_torchaudio_pin():
    from torchaudio.datasets.librispeech import _CHECKSUMS
    from torchvision.datasets import Imagenette

    from benchsuite.zoo.datasets import IMAGENETTE, LIBRISPEECH

    (images,), (speech,) = IMAGENETTE.files, LIBRISPEECH.files
    assert (images.url, images.checksum.removeprefix("md5:")) == Imagenette._ARCHIVES["320px"]
    assert speech.checksum.removeprefix("sha256:") == _CHECKSUMS[speech.url.replace("https", "http")]
