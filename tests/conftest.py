import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from commands import Shell
from fake_clock import FakeClock
from hypothesis import HealthCheck, settings
from repositories import Repository
from zoo.loopback import serving
from zoo_models import SPREAD

from benchsuite.cli import main
from benchsuite.runner.launch.pool import Pool
from benchsuite.zoo import registry
from benchsuite.zoo.loading import installer
from benchsuite.zoo.loading.download import Downloader

# They start workers, a browser or a download, or build the zoo's models. `make check` leaves such tests out.
SLOW_FIXTURES = {"shell", "pool", "browser", "page", "installed", "zoo_name"}

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# A test run in a shell's background ignores Ctrl-C, and its commands would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# huggingface_hub reads this when it is imported. Without it, the library makes requests of its own.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    """No test reads or writes the user's cache, or waits for the user's own benchmarks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TMPDIR", str(tmp_path_factory.mktemp("tmp")))
        for name in ("BENCHSUITE_MIRROR", "BENCHSUITE_CACHE", "GITHUB_STEP_SUMMARY"):
            patch.delenv(name, raising=False)
        yield


def pytest_addoption(parser):
    parser.addoption("--whole-zoo", action="store_true", help="test every model, and not only a spread of them")


def pytest_generate_tests(metafunc):
    if "zoo_name" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("models")
        only = marker.kwargs if marker else {}
        names = registry.names() if metafunc.config.getoption("whole_zoo") else only.get("usually", SPREAD)
        metafunc.parametrize("zoo_name", list(filter(only.get("that"), names)))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames) or any(map(item.get_closest_marker, ("gpu", "slurm", "hub"))):
            item.add_marker(pytest.mark.slow)
        # A stall of the machine can lengthen a known sleep. A wrong time fails every try.
        if item.get_closest_marker("reads_the_clock"):
            item.add_marker(pytest.mark.flaky(reruns=2))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device, or the null GPU: tests/null_gpu/README.md")
    if item.get_closest_marker("real_gpu") and "NULLGPU" in os.environ:
        pytest.skip("needs real arithmetic or real times, which the null GPU lacks")
    if item.get_closest_marker("null_gpu") and "NULLGPU" not in os.environ:
        pytest.skip("needs the null GPU's settings")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """With BENCHSUITE_NO_SKIPS set, as in CI, only the lack of a real GPU is a reason to skip."""
    report = yield
    if report.skipped and os.environ.get("BENCHSUITE_NO_SKIPS") and not item.get_closest_marker("real_gpu"):
        report.outcome = "failed"
        report.longrepr = f"skipped, although BENCHSUITE_NO_SKIPS is set: {report.longrepr}"
    return report


@pytest.fixture
def shell(tmp_path):
    """The command line. No test may leave a process behind."""
    shell = Shell(tmp_path)
    yield shell
    for process in shell.started:
        process.kill()
        process.wait()
    shell.assert_nothing_left()


@pytest.fixture(scope="module")
def pool():
    with Pool() as pool:
        yield pool


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """The command line inside this process, for commands that start no worker. Returns all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BENCHSUITE_HOME", str(tmp_path / "assets"))
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*arguments, expect=0):
        status = main(list(map(str, arguments)))
        output = "".join(capsys.readouterr())
        assert status == expect, output
        return output

    return run


@pytest.fixture
def fake_clock():
    with FakeClock().installed() as clock:
        yield clock


@pytest.fixture
def repository(tmp_path):
    return Repository(tmp_path / "my repo")


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """An empty cache of versions, for this process and its children."""
    monkeypatch.setenv("BENCHSUITE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "versions"


@pytest.fixture(scope="session")
def photographs():
    import skimage.data

    return Path(skimage.data.__file__).parent


@pytest.fixture
def installed():
    """Installs a model's weights where a user's would go, so that later test runs need no network."""

    def install(name):
        outcome = installer.install(registry.needs_of(name).weights, Downloader(), lambda *_: None)
        if outcome.state == "unreachable":
            pytest.skip(outcome.cause)
        assert outcome.usable, outcome

    return install


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """A hub on loopback, for this process and its children. The user's token and cache are not used."""
    from huggingface_hub import constants

    home = tmp_path_factory.mktemp("hf")
    for name, value in {"HF_HOME": home, "HF_HUB_CACHE": home / "hub", "HF_TOKEN_PATH": home / "token"}.items():
        monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(constants, name, str(value))
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with serving() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server


@pytest.fixture
def nowhere():
    """A URL that refuses connections. No other program can take its port during the test."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture
def small_disk(tmp_path):
    """Mounts a real file system of so many kilobytes, which can fill up or be made read-only even for root."""
    disk = tmp_path / "disk"
    disk.mkdir()

    def mount(kilobytes):
        if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={kilobytes}k", "none", disk], check=False).returncode:
            pytest.skip("needs the right to mount a tmpfs")
        return disk

    yield mount
    if disk.is_mount():
        subprocess.run(["umount", "--lazy", disk], check=True)
