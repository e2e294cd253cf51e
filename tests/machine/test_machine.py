import os
import subprocess

import pytest

from benchsuite.machine import cgroup, host, nvidia, processor, remedies
from benchsuite.machine.finding import warnings_in
from benchsuite.machine.libraries import LIBRARIES
from benchsuite.runner.worker.server import PACKAGES
from benchsuite.zoo import registry
from benchsuite.zoo.backends import EXTRAS


def test_the_tightest_quota_of_nested_groups_and_the_nearest_kill_count(tmp_path, monkeypatch):
    (tmp_path / "job" / "step").mkdir(parents=True)
    for name, content in {
        "self": "1:name=systemd:/x\n0::/job/step\n",
        "job/cpu.max": "150000 100000\n",
        "job/memory.events": "oom 9\noom_kill 2\n",
        "job/step/cpu.max": "max 100000\n",
    }.items():
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(cgroup, "ROOT", tmp_path)
    monkeypatch.setattr(cgroup, "MEMBERSHIP", tmp_path / "self")
    assert (cgroup.cpu_quota_cores(), cgroup.oom_kills()) == (1.5, 2)


def test_the_output_of_nvidia_smi_is_parsed(tmp_path, monkeypatch):
    script = tmp_path / "nvidia-smi"
    script.write_text(
        "#!/bin/sh\ncase $1 in\n"
        "*memory.total*) echo 'GPU-a, 580.1, 81559, NVIDIA H100, PCIe'; echo 'GPU-b, 580.1, [N/A], GB10';;\n"
        "*compute-apps*) echo 'GPU-a, 1'; echo 'GPU-a, 2'; echo 'GPU-b, 3';;\nesac\n"
    )
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    found = [(gpu.name, gpu.driver, gpu.memory_bytes) for gpu in nvidia.gpus.__wrapped__()]
    assert found == [("NVIDIA H100, PCIe", "580.1", 81559 * 2**20), ("GB10", "580.1", None)]
    (shared,) = warnings_in(nvidia.at_work("GPU-a"))
    assert (shared.text.startswith("1 other"), [*nvidia.at_work("GPU-b")]) == (True, [])


def test_the_commit_is_only_that_of_a_checkout_that_tracks_the_code(tmp_path):
    def git(*arguments):
        command = ["git", "-C", tmp_path, "-c", "user.name=a", "-c", "user.email=a@example.com", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    (tmp_path / "venv").mkdir()
    (tmp_path / "code").write_text("1")
    git("init"), git("add", "code"), git("commit", "-m", "first"), git("tag", "-a", "v1", "-m", "v1")
    assert (host.git_commit(tmp_path), host.git_commit(tmp_path / "venv")) == (git("rev-parse", "HEAD"), None)
    (tmp_path / "code").write_text("22")
    assert host.git_commit(tmp_path) == git("rev-parse", "HEAD") + "-dirty"


def test_each_library_that_does_a_run_s_work_has_its_version_recorded():
    of_models = {registry.metadata_of(name).library for name in registry.names()}
    assert of_models == set(LIBRARIES)
    assert of_models | set(EXTRAS) <= set(PACKAGES)


@pytest.mark.parametrize(
    ("each", "ranks", "remedy"), [(16, 1, "--threads 8"), (8, 4, "--threads 2"), (1, 9, "fewer ranks")]
)
def test_the_remedy_for_too_many_threads_counts_the_ranks(monkeypatch, each, ranks, remedy):
    monkeypatch.setattr(cgroup, "usable_cores", lambda: 8)
    assert remedy in processor.threads(each, ranks).remedy


@pytest.mark.parametrize(
    ("message", "name"),
    [
        (
            "/venv/site-packages/torchaudio/lib/libtorchaudio.so: undefined symbol: torch_exception_get_what",
            "torchaudio",
        ),
        ("operator torchvision::nms does not exist", "torchvision"),
    ],
)
def test_a_library_for_another_torch_is_named(message, name):
    assert remedies.remedy_for(message, None).startswith(f"This {name} is built for another version of torch.")
