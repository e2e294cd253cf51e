"""The commands with -d cuda, on a real GPU or on the null GPU."""

import csv
import json
import re
from pathlib import Path

import pytest
import torch
from cluster import Cluster, why_not
from commands import QUICK, WRITES
from readers import browser_page
from spins import MB, x

from benchsuite.machine import nvidia

pytestmark = pytest.mark.gpu
ON_GPU = ("-d", "cuda", *QUICK[:-1])
HALF_A_SECOND = ("-d", "cuda", "--processes", "2", "--warmup", "3", "--steps", "40", "--no-profile")
MODELS = """
import os, time, torch
from pathlib import Path
from torch import nn
from toys import Doing, toy

def spin(millions):
    return Doing(lambda: torch.cuda._sleep(int(millions * 1e6)))

def spins(_):
    return nn.Sequential(*map(spin, (2, 2, 2 * int(os.environ["N"]), 2, 2))), torch.ones(1, 4)

def stalls(_):
    stall = lambda: os.environ["N"] == "2" and (torch.ones(1, device="cuda").item(), time.sleep(0.01))
    return nn.Sequential(spin(4), Doing(stall), spin(4)), torch.ones(1, 4)

def wide(size):
    return nn.Sequential(nn.Linear(256, 8192), nn.ReLU(), nn.Linear(8192, 4)), torch.randn(size, 256)

def gigabytes(size):
    return Doing(lambda: torch.empty(size, 2**30, dtype=torch.uint8, device="cuda")), torch.ones(size, 4)

too_large = toy(lambda: torch.empty(2**42, device="cuda"))
outer_product = toy(lambda: torch.bmm(*(torch.ones(shape, device="cuda") for shape in ((2, 3, 1), (2, 1, 3)))))
steps = []

@toy
def steady():
    steps.append(None)
    torch.cuda._sleep(40_000_000)
    if hot := os.environ.get("HOT"):
        first, last = map(int, hot.split("-"))
        file = Path(os.environ["NULLGPU_THROTTLE_FILE"])
        file.touch() if first <= len(steps) <= last else file.unlink(missing_ok=True)
"""


@pytest.fixture(autouse=True)
def models(shell):
    (shell.folder / "net.py").write_text(MODELS)


def stored(shell, name):
    return json.loads((shell.folder / name).read_text())


def assert_adds_up(profile):
    own_ms = sum((layer["self_forward_ms"] or 0) + (layer["self_backward_ms"] or 0) for layer in profile["layers"])
    assert own_ms > 0 and own_ms + profile["outside_ms"] == pytest.approx(profile["step_ms"])
    assert profile["unattributed_ms"] < 0.05 * (profile["step_ms"] - profile["device_idle_ms"])


def test_resnet50_has_its_layers_times_in_eval_and_train(shell):
    shell("run", "resnet50", "-t", "eval,train", *ON_GPU)
    printed = shell("show", "latest").stdout
    for line in (
        "GPU Time per batch:",
        r"GPU \d Peak Memory:",
        "GPU busy:",
        "Utilisation:",
        "GPU memory:",
        "Layers whose host",
    ):
        assert len(re.findall(f"^{line}", printed, re.MULTILINE)) == 2
    assert re.search(r"layer1 \(Sequential\) +1 +\d+\.\d+", printed) and "and precision torch_default." in printed
    for result in shell.results():
        profile, timing, memory, gpu = (result[part] for part in ("profile", "timing", "memory", "gpu"))
        assert_adds_up(profile)
        convolutions = [layer for layer in profile["layers"] if layer["type"] == "Conv2d"]
        times = ["forward_ms", "backward_ms"][: 1 + (result["spec"]["test"] == "train")]
        assert len(convolutions) == 53 and all(layer[name] > 0 for layer in convolutions for name in times)
        assert "conv1" in result["layer_samples"]["paths"] and profile["lost_kernels"] == 0
        assert 0 < timing["device_median_ms"] <= timing["median_ms"]
        assert 102e6 < memory["device_peak_bytes"] <= memory["device_reserved_bytes"]
        assert gpu["busy_ms"] == pytest.approx(profile["step_ms"] - profile["device_idle_ms"])
        assert gpu["busy_share"] == pytest.approx(min(gpu["busy_ms"] / timing["median_ms"], 1))
        flops = profile["layers"][0]["forward_flops"] + (profile["layers"][0]["backward_flops"] or 0)
        assert gpu["flops_share"] == pytest.approx(
            1000 * flops / timing["median_ms"] / profile["limits"]["flops_per_s"]
        )
        assert result["machine"]["device_uuid"] in [each["uuid"] for each in result["machine"]["gpus"]]


def test_each_precision(shell):
    expected = {
        "fp32": (False, False, "float32"),
        "tf32": (True, True, "tf32"),
        "torch_default": (False, True, "tf32"),
        "fp16": (False, False, "float16"),
        "bf16": (False, False, "bfloat16"),
        "amp": (False, False, "float16"),
        "amp_bf16": (False, False, "bfloat16"),
    }
    shell("run", "resnet18", "-t", "train", "--bs", 8, "--precision", ",".join(expected), "--channels-last", *ON_GPU)
    for result in shell.results():
        switches = result["machine"]["switches"]
        found = switches["matmul_tf32"], switches["cudnn_tf32"], result["profile"]["limits"]["dtype"]
        assert found == expected.pop(result["spec"]["precision"])
        assert_adds_up(result["profile"])
    assert expected == {}
    assert (torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32) == (False, True)


@pytest.mark.real_gpu
def test_accuracy_in_each_precision(shell):
    flags = "-d", "cuda", "-t", "train", "--accuracy", *QUICK
    shell("run", "resnet18", "--precision", "fp32,tf32,torch_default,amp,amp_bf16", "--channels-last", *flags)
    shell("run", "toys.py:wrong_in_bf16", "--precision", "bf16", *flags, expect=1)
    assert [result["accuracy"]["passed"] for result in shell.results()] == [True] * 5 + [False]


@pytest.mark.real_gpu
@pytest.mark.parametrize("flags", ["--compile", "--compile reduce-overhead", "--backend cudagraph"])
def test_accuracy_when_compiled(shell, flags):
    shell("run", "toys.py:right", "-d", "cuda", *flags.split(), "--accuracy", *QUICK)
    assert shell.results()[0]["accuracy"]["passed"]


@pytest.mark.parametrize("flags", ["--compile", "--compile reduce-overhead", "--backend cudagraph"])
def test_compiled_kernels_are_named_and_a_graph_s_pool_counts(shell, flags):
    """One warm-up step is too few: the graph is captured in a measured one, and must not count twice."""
    shell("run", "net.py:wide", "--bs", 4096, *flags.split(), *ON_GPU)
    (result,) = shell.results()
    memory, profile = result["memory"], result["profile"]
    assert result["compilation"]["graphs"] == 1
    if flags == "--compile":
        assert [layer["forward_ms"] is not None for layer in profile["layers"]].count(True) >= 3
        assert {"0", "2"} <= set(result["layer_samples"]["paths"]) and profile["layers"][0]["compiled"]
    else:
        assert any("triton" in name for name in result["operator_samples"]["paths"]) == ("--compile" in flags)
    assert (memory["graph_pool_bytes"] is None) == (profile["graph_pool_bytes"] is None) == (flags == "--compile")
    assert 128 * MB <= profile["layers"][0]["peak_bytes"] <= profile["peak_bytes"] < memory["device_peak_bytes"]
    assert memory["device_peak_bytes"] <= memory["device_reserved_bytes"]
    assert_adds_up(profile)


def test_a_graph_that_torch_skipped_is_a_warning(shell):
    (shell.folder / "skips.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x): return super().forward(x).cpu() + 1\n"
        "make = lambda _: (Net(4, 4), torch.ones(1, 4))"
    )
    printed = shell("run", "skips.py:make", "--backend", "cudagraph", "-d", "cuda", *QUICK).stdout
    assert "Warning: No CUDA graph was replayed" in printed


@pytest.mark.parametrize("test", ["eval", "train"])
def test_auto_fills_the_device(shell, test):
    flags = "run", "net.py:gigabytes", "-d", "cuda", "-t", test, *QUICK
    shell(*flags, "--bs", "auto", NULLGPU_MB="6144")
    (result,) = shell.results()
    assert 0 <= result["batch_search"]["memory_bytes"] / 2**30 - result["spec"]["batch_size"] < 1.2
    shell(*flags, "--bs", result["spec"]["batch_size"], NULLGPU_MB="6144")


def test_running_out_of_device_memory(shell):
    shell("run", "net.py:too_large", "-d", "cuda", *QUICK, expect=1)
    assert shell.statuses() == ["oom"]


@pytest.mark.null_gpu
def test_two_devices_work_side_by_side_and_each_run_names_its_own(shell):
    shell("run", "net.py:steady", "--bs", "1,2", *HALF_A_SECOND, NULLGPU_COUNT="2")
    printed = shell("show", "latest").stdout
    by_index = {result["machine"]["device_index"]: result for result in shell.results()}
    assert sorted(re.findall(r"GPU (\d) Peak Memory", printed)) == ["0", "1"]
    for index, result in by_index.items():
        assert result["machine"]["device_uuid"].endswith(str(index + 1))
        assert result["gpu"]["power_w"] == pytest.approx(250 + 100 * index, rel=0.1)
    refused = shell("run", "toys.py:fine", "-d", "cuda:2", *QUICK, expect=1, NULLGPU_COUNT="2")
    assert "There is no cuda:2" in refused.stderr


def test_power_energy_clocks_and_temperature(shell):
    printed = shell("run", "net.py:steady", "--bs", 4, *HALF_A_SECOND).stdout
    (result,) = shell.results()
    gpu, steps_ms = result["gpu"], [ms for process in result["timing"]["samples_ms"] for ms in process]
    assert 20 < gpu["power_w"] < 1.2 * gpu["power_limit_w"] and 10 < gpu["temperature_c"] < 100
    assert gpu["energy_per_step_j"] == pytest.approx(gpu["power_w"] * sum(steps_ms) / len(steps_ms) / 1000)
    assert gpu["energy_per_sample_j"] == pytest.approx(gpu["energy_per_step_j"] / 4)
    assert 200 < gpu["lowest_sm_clock_mhz"] <= gpu["sm_clock_mhz"] and gpu["memory_clock_mhz"] > 200
    assert all(f"\n{label}:" in printed for label in ("Power", "Clocks", "Temperature", "Throttled"))
    shell("report", "latest", "-o", "runs.csv")
    (row,) = csv.DictReader((shell.folder / "runs.csv").read_text(encoding="utf-8-sig").splitlines())
    assert float(row["gpu_energy_per_step_j"]) == gpu["energy_per_step_j"]


@pytest.mark.null_gpu
@pytest.mark.parametrize(("hot_steps", "throttled"), [("25-45", True), ("1-15", False)])
def test_throttling_counts_only_during_the_measured_steps(shell, hot_steps, throttled):
    """The first 20 steps are the warm-up. Either way the GPU is no longer throttled when the loop ends."""
    env = {"HOT": hot_steps, "NULLGPU_THROTTLE_FILE": str(shell.folder / "hot")}
    printed = shell("run", "net.py:steady", *HALF_A_SECOND, *WRITES, "--warmup", 20, **env).stdout
    gpu = shell.results()[0]["gpu"]
    assert ("Warning: The GPU was throttled by its power cap" in printed) == throttled
    assert (gpu["throttled_by"], gpu["lowest_sm_clock_mhz"]) == ((["its power cap"], 900) if throttled else ([], 1410))
    assert 0.2 < gpu["throttled_share"] < 0.8 if throttled else gpu["throttled_share"] == 0


@pytest.mark.null_gpu
def test_without_nvml_its_metrics_are_null(shell):
    printed = shell("run", "net.py:steady", *HALF_A_SECOND, NULLGPU_NO_NVML="1").stdout
    gpu = shell.results()[0]["gpu"]
    assert [name for name, value in gpu.items() if value is not None] == ["no_power"]
    assert "not measured: NVML cannot read this GPU (DriverNotLoaded)" in printed


@pytest.mark.null_gpu
def test_a_mig_instance_is_seen_and_has_no_power_of_its_own(shell):
    uuid = "MIG-00000000-0000-0000-0000-000000000002"
    env = {"CUDA_VISIBLE_DEVICES": uuid, "NULLGPU_COUNT": "2"}
    assert "The Null GPU MIG 7g.80gb (MIG-00000000) shares" in shell("doctor", "--quick", **env).stdout
    assert "not measured: a MIG instance shares" in shell("run", "net.py:steady", *HALF_A_SECOND, **env).stdout
    (result,) = shell.results()
    assert (result["machine"]["device_uuid"], result["gpu"]["power_w"], result["gpu"]["temperature_c"]) == (
        uuid,
        None,
        55,
    )


def compared(shell, model):
    """By `ab` and by `compare`: what each printed, and its record."""
    flags = (model, "-d", "cuda", "--warmup", "3", "--steps", "10", "--processes", "4")
    printed = [shell("ab", *flags, "--a=--env N=1", "--b=--env N=2", "--json", "ab", expect=3).stdout]
    for number in "12":
        shell("run", *flags, "--json", number, N=number)
    printed.append(shell("compare", "1", "2", "--json", "compare", expect=3).stdout)
    return zip(printed, (stored(shell, name)[0] for name in ("ab", "compare")), strict=True)


def test_ab_and_compare_name_a_layer_by_its_kernels(shell):
    for printed, found in compared(shell, "net.py:spins"):
        assert (found["ratio"], found["layers"][0]["path"]) == (pytest.approx(1.2, abs=0.05), "2")
        (busy,) = (change for change in found["metrics"] if change["name"] == "busy_ms")
        assert busy["new"] / busy["old"] == pytest.approx(1.2, abs=0.05) and "GPU busy time" in printed


def test_ab_and_compare_name_a_layer_that_stalls_the_gpu(shell):
    for printed, found in compared(shell, "net.py:stalls"):
        of_layers = {(change["name"], change["layer"]): change for change in found["metrics"] if change["layer"]}
        assert set(of_layers) == {("idle_ms", "1"), ("synchronizations", "1"), ("copies_to_host", "1")}
        assert 8 < of_layers["idle_ms", "1"]["new"] < 15 and "Synchronisations in 1" in printed
    shell("report", "2", "--baseline", "1", "-o", "change.html")
    assert "GPU idle time in 1" in (shell.folder / "change.html").read_text()


def test_a_commit_is_paired_with_its_baseline_and_found_by_bisect(shell, repository):
    def commit(kernels):
        text = MODELS + f"def make(_):\n    return nn.Sequential(*map(spin, [4] * {kernels})), torch.ones(1, 4)\n"
        return repository.commit({"net.py": text, "toys.py": (shell.folder / "toys.py").read_text()})

    flags = (repository.model, "-d", "cuda", "--warmup", "3", "--steps", "10", "--threshold", "10%")
    commit(4)
    shell("run", *flags, "--processes", "2", "--baseline", "latest")
    bad = commit(10)
    text = shell("run", *flags, "--processes", "2", "--baseline", "latest", "--json", "night", expect=3).stdout
    assert "slower (paired)" in text and "Kernel launches: " in text
    assert set(stored(shell, "night")[0]["probes"]["probe_ms"]) == {"copy", "matmul", "python"}
    assert f"First bad: {bad}" in shell("bisect", *flags, "--good", "HEAD~1", "--bad", "HEAD").stdout


def test_the_doctor_measures_the_gpu_and_sees_this_process_on_it(shell):
    held = x(4096, 4096)
    shell("doctor", "-d", "cuda", "--json", "found")
    found = stored(shell, "found")
    assert any("resnet18 on cuda" in finding["text"] for finding in found if finding["check"] == "noise")
    assert "C compiler" not in str(found)
    # In a container, nvidia-smi may list no process at all.
    listed = nvidia._process_count(f"GPU-{torch.cuda.get_device_properties(held.device).uuid}")
    assert any("are using the" in finding["text"] for finding in found if finding["level"] == "warning") == bool(listed)


def test_with_no_c_compiler_the_doctor_and_the_error_say_what_to_do(shell, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    env = {"PATH": "", "TRITON_CACHE_DIR": str(shell.folder / "triton")}
    assert "There is no C compiler (gcc or clang)" in shell("doctor", "--quick", **env).stdout
    # Only some releases of torch need Triton for this in eager mode.
    eager = Path(torch.__path__[0], "_native/ops/bmm_outer_product").exists() and torch.__version__ < "2.16"
    model = ["net.py:outer_product"] if eager else ["net.py:wide", "--compile"]
    env["TORCHINDUCTOR_CACHE_DIR"] = str(shell.folder / "inductor")
    printed = shell("run", *model, "-d", "cuda", *QUICK, expect=1, **env).stderr
    assert "Triton needs a C compiler. Install gcc" in printed
    shell("run", "net.py:outer_product", "-d", "cuda", *QUICK, "--env", "TORCH_DISABLE_NATIVE_JIT=1", **env)


@pytest.mark.null_gpu
@pytest.mark.slurm
@pytest.mark.skipif(bool(why_not()), reason=why_not() or "")
def test_a_slurm_sweep_ends_with_a_page_that_shows_the_device_s_times(shell):
    with Cluster(port=16837) as cluster:
        flags = "--suite", "smoke", "--slurm", "--cpus", "2", *ON_GPU
        printed = shell("run", *flags, SLURM_CONF=cluster.conf, NULLGPU_COUNT="2").stdout
    results = shell.results()
    assert shell.statuses() == ["ok"] * 4 and "GPU busy" in printed
    (report,) = shell.folder.glob("results/*/report.html")
    with browser_page() as page:
        trouble = []
        for event in ("console", "pageerror"):
            page.on(event, lambda what: trouble.append(what))  # noqa: PLW0108 - playwright tags its handlers
        page.goto(report.as_uri())
        assert page.locator("th:visible", has_text="GPU busy").count() == 1
        links = page.locator("[aria-label=Benchmarks] .name a").evaluate_all("links => links.map(link => link.href)")
        for link, result in zip(links, results, strict=True):
            assert_adds_up(result["profile"])
            page.goto(link)
            page.wait_for_selector(f"h1:visible:has-text('{result['spec']['model']} {result['spec']['test']}')")
            root = page.locator("[aria-label=Layers]:visible tbody tr").first.inner_text()
            assert f"{result['profile']['layers'][0]['forward_ms']:,.3f}" in root
            assert f"{result['gpu']['busy_share']:.1%}" in page.locator(".tiles:visible").inner_text()
            assert page.locator("[aria-label^='Idle time']:visible tbody tr").count() > 1
    assert trouble == []


def test_the_default_on_cuda_is_what_a_plain_script_gets_and_autotuning_changes_no_count(shell):
    flags = "run", "dcgan", *ON_GPU
    shell(*flags, "--json", "plain", CUDA_VISIBLE_DEVICES="0")
    shell(*flags, "--precision", "fp32", "--json", "tuned")
    [plain], [tuned] = stored(shell, "plain"), stored(shell, "tuned")
    cudnn, switches = torch.backends.cudnn, plain["machine"]["switches"]
    own = torch.backends.cuda.matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark
    assert (switches["matmul_tf32"], switches["cudnn_tf32"], switches["cudnn_benchmark"]) == own
    for name, result, counters in (("plain", plain, ["kernels"]), ("tuned", tuned, [])):
        result["profile"]["kernel_launches"] += 1
        result["machine"]["env"]["CUDA_VISIBLE_DEVICES"] = "3"
        (shell.folder / "later").write_text(json.dumps(result))
        shell("compare", name, "later", "--json", "found")
        [found] = stored(shell, "found")
        assert ([counter["name"] for counter in found["counters"]], found["differences"]) == (counters, [])
