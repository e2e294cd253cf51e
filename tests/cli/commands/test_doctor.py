"""`doctor`, and the checks that runs share with it."""

import json
import subprocess
import sys
from importlib.metadata import version
from statistics import median
from threading import Event

import pytest
from commands import QUICK, ROOT, finish
from simulated import NOISY, QUIET, Network

from benchsuite.analysis.verdict import compare
from benchsuite.doctor import checks, noise, software
from benchsuite.machine import cgroup, host, nvidia, processor
from benchsuite.machine.finding import warnings_in
from benchsuite.machine.host import affinity
from benchsuite.machine.processor import Watch
from benchsuite.results.result import Gpu
from benchsuite.results.spec import RunSpec
from benchsuite.runner.launch import locks
from benchsuite.runner.launch.measure import RunContext, measure
from benchsuite.runner.launch.pool import Pool
from benchsuite.runner.messages import Setup
from benchsuite.zoo import registry

CHECKS = ["load", "governor", "gpu", "libraries", "threads", "assets", "slurm", "noise", "throttling"]


def findings_of(shell, *flags, **env):
    printed = shell("doctor", "--json", "found", *flags, **env).stdout
    found = json.loads((shell.folder / "found").read_text())
    assert list(dict.fromkeys(finding["check"] for finding in found)) == CHECKS
    for finding in found:
        assert finding["text"] in printed and (finding["level"] == "ok" or finding["remedy"] in printed)
    return {check: [(one["level"], one["text"]) for one in found if one["check"] == check] for check in CHECKS}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


def library(folder, name, version, code="", requires=()):
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {each}" for each in requires)]
    write(folder, {f"{name}/__init__.py": code, f"{name}-{version}.dist-info/METADATA": "\n".join(lines)})


def empty_libraries(folder, *names):
    """Stand-ins for libraries that a test does not need, and that take seconds to import."""
    for name in names:
        library(folder, name, version(name), "PreTrainedModel = None")


def test_it_measures_with_no_other_program_and_leaves_nothing(shell):
    home, temporary = shell.folder / "home", shell.folder / "tmp"
    home.mkdir(), temporary.mkdir()
    found = findings_of(shell, PATH="", HOME=str(home), XDG_CACHE_HOME=str(home), TMPDIR=str(temporary))
    assert [found[check][0][0] for check in ("gpu", "slurm", "libraries", "assets")] == [
        *("unchecked", "unchecked", "ok", "warning")
    ]
    assert found["libraries"][1][0] == "ok" and "private or patched names" in found["libraries"][1][1]
    assert "12 processes took" in found["noise"][0][1] and "in one layer" in found["noise"][0][1]
    left = [path.name for path in shell.folder.rglob("*") if path.suffix != ".lock"]
    assert sorted(left) == ["found", "home", "tmp", "toys.py"]


def test_broken_libraries_and_a_busy_machine_are_findings(shell):
    libraries = shell.folder / "site"
    library(
        libraries, "torchvision", "0.1", "raise RuntimeError('no nms\\x1b')", ["torch==1.0", "a @", "b; extra == 'c'"]
    )
    library(libraries, "torchaudio", "2.11.1", "import ctypes; print('noise'); ctypes.string_at(0)")
    empty_libraries(libraries, "timm", "transformers", "diffusers")
    # torch keeps working without this alias, but benchsuite patches it.
    write(libraries, {"torchtext/__init__.py": "import torch; del torch.nn.utils.get_total_norm"})
    hogs = [subprocess.Popen([sys.executable, "-c", "while 1: pass"]) for _ in affinity()]
    try:
        env = {"PYTHONPATH": f"{libraries}:{shell.root}", "PYTHONUNBUFFERED": "1"}
        doctor = shell.start("doctor", "--threads", "4096", "--json", "found", **env)
        assert doctor.stdout.readline().startswith("load")
    finally:
        for hog in hogs:
            hog.kill(), hog.wait()
    finish(doctor, 0)
    found = json.loads((shell.folder / "found").read_text())
    warnings = "\n".join(finding["text"] for finding in found if finding["level"] == "warning")
    for part in (
        "Other processes kept",
        "torchvision 0.1 needs torch==1.0, but 2.",
        "benchsuite needs torchvision>=",
        "torchvision 0.1 fails to import: RuntimeError: no nms",
        "torchaudio 2.11.1 fails to import: the interpreter died with status -11",
        "has no torch.nn.utils.get_total_norm. Without it, the optimizer is unattributed.",
        "4096 threads share",
    ):
        assert part in warnings
    assert "torchtext" not in warnings
    assert [(one["level"], "no nms" in one["text"]) for one in found if one["check"] == "noise"] == [
        ("unchecked", True)
    ]


@pytest.mark.parametrize(
    "code",
    [
        "raise RuntimeError('Detected that PyTorch and TorchAudio were compiled with different CUDA versions.')",
        "raise OSError('Could not load this library: torchaudio/a.so') from OSError('libcudart.so.13: cannot open')",
    ],
)
def test_a_library_for_another_cuda_gets_the_command_that_fixes_it(shell, code):
    library(shell.folder / "site", "torchaudio", "2.11.1", code)
    empty_libraries(shell.folder / "site", "torchvision", "timm", "transformers", "diffusers")
    env = {"PYTHONPATH": f"{shell.folder / 'site'}:{shell.root}"}
    found, failed = shell("doctor", "--quick", **env), shell("run", "conformer", *QUICK, expect=1, **env)
    for printed in (found.stdout, failed.stderr):
        assert "--no-deps torchaudio --index-url https://download.pytorch.org/whl/" in " ".join(printed.split())


def test_it_does_not_disturb_a_run_that_is_measuring(shell, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(shell.folder))
    library(shell.folder / "site", "timm", "9", "open('imported', 'w')")
    with locks.device_lock("other cores", "cpu", Event(), print):
        found = findings_of(shell, TMPDIR=str(shell.folder), PATH="", PYTHONPATH=f"{shell.folder}/site:{shell.root}")
    assert found["noise"] == [("unchecked", "Another benchsuite run is measuring.")]
    assert found["libraries"][-1] == ("unchecked", "torch was not imported to check its private names.")
    assert not (shell.folder / "imported").exists()


def test_a_run_warns_of_the_same_conflict(shell):
    library(shell.folder / "site", "timm", "9", requires=["torch<2"])
    printed = shell("run", "toys.py:fine", *QUICK, PYTHONPATH=f"{shell.folder}/site:{shell.root}").stdout
    assert "Warning: timm 9 needs torch<2, but 2." in printed


def test_the_governor_and_the_quota_warn_the_doctor_and_a_run_alike(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "CPUS", tmp_path)
    assert processor.governor().level == "unchecked"
    write(tmp_path, {f"cpu{core}/cpufreq/scaling_governor": "performance\n" for core in affinity()})
    write(tmp_path, {"cpu9999/cpufreq/scaling_governor": "ondemand\n"})
    assert processor.governor().level == "ok"
    write(tmp_path, {f"cpu{affinity()[0]}/cpufreq/scaling_governor": "powersave\n"})
    version_1 = {"cpu/job/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_quota_us": "-1\n", "self": "2:cpu,cpuacct:/job\n"}
    write(tmp_path, version_1 | {f"cpu/{group}/cpu.cfs_period_us": "100000\n" for group in (".", "job")})
    monkeypatch.setattr(cgroup, "ROOT", tmp_path)
    monkeypatch.setattr(cgroup, "MEMBERSHIP", tmp_path / "self")
    expected = warnings_in([processor.governor(), processor.threads(2)])
    assert (
        "is powersave" in expected[0].text and "2 threads share 0.5 cores, under a CPU quota of 0.5" in expected[1].text
    )
    spec = RunSpec(model="toys.py:fine", processes=1, warmup=0, steps=1, threads=2, profile="none")
    toys = str(ROOT / "tests" / "toys.py")
    with Pool() as pool:
        result = measure(
            spec, RunContext(log=tmp_path / "log", trace=tmp_path / "trace", setup=Setup(model_file=toys)), pool
        )
    assert set(expected) <= set(zip(result.warning_codes, result.warnings, strict=True))


def test_throttling_counts_only_what_happened_during_the_watch(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "CPUS", tmp_path)
    monkeypatch.setattr(cgroup, "ROOT", tmp_path)
    monkeypatch.setattr("benchsuite.machine.processor.STOLEN_SHARE", 1e9)
    texts = []
    for count in (7, 7, 9):
        watch = Watch()
        watch.start()
        heat = f"cpu{affinity()[0]}/thermal_throttle/core_throttle_count"
        write(tmp_path, {heat: f"{count}\n", "cpu.stat": f"nr_throttled {count}\n"})
        watch.stop(0)
        texts.append([finding.text for finding in watch.throttling()])
    assert texts[1:] == [
        ["No quota or hypervisor throttled the CPU. It did not overheat."],
        ["The container's CPU quota throttled the run.", "The CPU overheated."],
    ]


@pytest.mark.parametrize(
    ("apps", "percent", "level", "text"),
    [
        ("echo 'GPU-a, 7'; echo 'GPU-b, 8'", "0", "warning", "1 other process(es) are using the H100"),
        ("echo 'GPU-b, 8'", "80", "warning", "80% busy"),
        ("exit 3", "[N/A]", "unchecked", "cannot list processes"),
        ("true", "0", "ok", "No process is using"),
    ],
)
def test_other_processes_on_a_gpu(tmp_path, monkeypatch, apps, percent, level, text):
    script = f"#!/bin/sh\ncase $1 in *compute-apps*) {apps};; *) echo 'GPU-a, {percent}';; esac\n"
    write(tmp_path, {"nvidia-smi": script})
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    [finding] = nvidia.at_rest(Gpu(name="H100", uuid="GPU-a", driver="580", memory_bytes=None))
    assert (finding.level, text in finding.text) == (level, True)


def test_a_gpu_that_torch_cannot_use(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(nvidia, "gpus", lambda: [Gpu(name="H100", uuid="GPU-a", driver="470", memory_bytes=None)])
    [finding] = software._gpu_support({"gpu": False, "cuda": "13.0"})
    assert finding.text == "torch, built for CUDA 13.0, cannot use the H100 with driver 470."
    assert list(software._gpu_support({"gpu": True, "cuda": "13.0"})) == []
    for chosen, count in {"": 0, "1": 0, "1, 0": 1, "GPU-a": 1}.items():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", chosen)
        assert len(list(software._gpu_support({"gpu": False, "cuda": None}))) == count


def test_assets_are_counted_until_all_are_there(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCHSUITE_HOME", str(tmp_path))
    every = {asset for name in registry.installed_by_default() for asset in registry.needs_of(name).assets}
    assert checks.assets(None).text.startswith(f"{len(every)} of {len(every)} sets")
    for asset in every:
        write(asset.path if asset.member else asset.folder, {file.name: "" for file in asset.files})
    assert checks.assets(None).level == "ok"


@pytest.mark.parametrize(("machine", "level"), [(QUIET, "ok"), (NOISY, "warning")])
def test_the_smallest_change_is_one_that_compare_then_finds(machine, level):
    network = Network()
    trials = [[network.result(machine) for _ in range(noise.RUNS)] for _ in range(9)]
    assert {next(noise.judged(runs)).level for runs in trials} == {level}
    largest = network.paths[network.ms.argmax()]
    for slowed, change in (
        (noise.in_every_layer, lambda share: {"*": 1 + share}),
        (noise.in_one_layer, lambda share: network.adding(largest, share)),
    ):
        size = median(noise.smallest_found(runs, slowed) for runs in trials)

        def found(share, change=change):
            pairs = ((network.result(machine), network.result(machine, change(share))) for _ in range(40))
            return sum(compare([pair], 0.02)[0].verdict == "slower" for pair in pairs) / 40

        assert found(size / 3) < 0.5 and found(1.5 * size) >= 0.8
