"""install.py against a loopback server. The zoo here is a copy whose one model declares small files of our own."""

import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile

import pytest
import torch
from commands import QUICK, ROOT, finish, until
from safetensors.torch import save
from zoo.loopback import COMMIT

pytestmark = pytest.mark.slow

WEIGHTS_PATH = f"/us/tiny/resolve/{COMMIT}/model.safetensors"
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

WEIGHTS = hub("us/tiny", "0123456789" * 4, {{"model.safetensors": ({0!r}, {1})}})
DATASET = Asset(name="photos", medium="images", member="photos/val",
                files=(File("http://127.0.0.1:9/photos.tgz", "sha256:" + {2!r}, {3}),))
"""


@pytest.fixture
def server(hub, photographs):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        tar.add(photographs / "chelsea.png", "photos/val/cats/1.png")
        tar.add(photographs / "coins.png", "photos/train/coins/1.png")
    weights = save({"2.weight": torch.ones(1000, 3), "2.bias": torch.ones(1000)})
    hub.files = {WEIGHTS_PATH: weights, DATA_PATH: archive.getvalue()}
    return hub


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
    shell.env |= {"BENCHSUITE_HOME": "", "BENCHSUITE_MIRROR": server.url}
    return tree


def files_in(tree):
    return sorted(path.name for path in (tree / "assets").rglob("*") if path.is_file() and path.name != ".lock")


def test_installs_once_and_then_uses_no_network(shell, tree, server):
    assert "kB to download" in shell("install", "--dry-run").stdout
    assert (server.requests, (tree / "assets").exists()) == ([], False)
    done = shell("install", "--verbose", "--continue_on_fail")
    assert "kB to download" in done.stderr.partition("Installed")[0]
    verbose = done.stdout
    assert f"{server.url}{WEIGHTS_PATH} (16.2 kB) -> {tree}/assets/weights/" in verbose
    assert files_in(tree) == ["1.png", "model.safetensors"]
    assert shell("install", "tiny", "--strict").stdout.count("already installed") == 2
    assert server.downloads == [WEIGHTS_PATH, DATA_PATH]


@pytest.mark.parametrize(("fault", "cause"), [(404, "404"), ("corrupt", "checksum")])
def test_a_permanent_fault_fails_but_everything_else_is_tried(shell, tree, server, fault, cause):
    server.faults[WEIGHTS_PATH] = [fault] * 9
    assert cause in shell("install", expect=1).stderr
    assert files_in(tree) == ["1.png"]


def test_an_unreachable_host_is_a_warning_unless_strict_or_nothing_is_left(shell, tree, nowhere):
    assert "Nothing that" in shell("install", expect=1, BENCHSUITE_MIRROR=nowhere, HF_ENDPOINT=nowhere).stderr
    warned = shell("install", BENCHSUITE_MIRROR=nowhere.replace("//", "//me:hunter2@")).stderr
    assert "Warning: photos" in warned
    assert "Runs of tiny will use synthetic data" in warned
    assert "hunter2" not in warned
    shell("install", "--strict", expect=1, BENCHSUITE_MIRROR=nowhere)


def test_the_hub_s_variables_are_read(shell, tree, server, nowhere):
    offline = {"HF_HUB_OFFLINE": "1", "BENCHSUITE_MIRROR": nowhere}
    assert "HF_HUB_OFFLINE is set" in shell("install", expect=1, **offline).stderr
    assert server.requests == []
    cached = shell.folder / "hf" / "models--us--tiny" / "snapshots" / COMMIT / "model.safetensors"
    cached.parent.mkdir(parents=True)
    cached.write_bytes(server.files[WEIGHTS_PATH])
    shell("install", **offline, HF_HUB_CACHE=str(shell.folder / "hf"))
    shutil.rmtree(shell.folder / "hf")
    assert (files_in(tree), server.requests) == (["model.safetensors"], [])
    assert "already installed" in shell("install", "--check-only").stdout


def test_what_the_first_release_installed_stays_valid(shell, tree, server):
    """These are the files that it left, for this model and for a pinned repository."""
    weights = server.files[WEIGHTS_PATH]
    file = {
        "url": f"https://huggingface.co{WEIGHTS_PATH}",
        "checksum": f"sha256:{hashlib.sha256(weights).hexdigest()}",
        "size_bytes": len(weights),
    }
    pin = {"weights": {"name": "us/tiny@01234567", "files": [file]}, "medium": None}
    for name, content in {
        "weights/us--tiny@01234567/.lock": b"",
        "weights/us--tiny@01234567/model.safetensors": weights,
        "datasets/photos/.lock": b"",
        "datasets/photos/val/cats/1.png": b"a photograph",
        "pins/hf%3Aus%2Ftiny.json": json.dumps(pin).encode(),
    }.items():
        (tree / "assets" / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / "assets" / name).write_bytes(content)
    for flag in ("--check-only", "--strict"):
        printed = shell("install", "tiny", "hf:us/tiny", flag).stdout
        assert (printed.count("already installed"), "tiny, hf:us/tiny" in printed) == (2, True)
    assert server.requests == []


@pytest.mark.parametrize("place", ["photos.tgz", "photos/photos.tgz"])
def test_a_folder_as_the_mirror(shell, tree, server, place):
    (shell.folder / "mirror" / "photos").mkdir(parents=True)
    (shell.folder / "mirror" / place).write_bytes(server.files[DATA_PATH])
    shell("install", "--strict", BENCHSUITE_MIRROR="mirror/")
    assert server.downloads == [WEIGHTS_PATH]


def test_two_installs_at_once_download_each_file_once(shell, tree, server):
    server.faults[WEIGHTS_PATH] = ["stall"]
    first = shell.start("install")
    until(lambda: server.downloads)
    second = shell.start("install", "--verbose")
    assert "us/tiny" in second.stdout.readline()
    server.release.set()
    finish(first), finish(second)
    assert sorted(server.downloads) == [DATA_PATH, WEIGHTS_PATH]


def test_a_killed_install_leaves_nothing_that_counts_as_installed(shell, tree, server):
    server.faults[WEIGHTS_PATH] = ["stall"]
    killed = shell.start("install")
    until(lambda: server.downloads)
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
