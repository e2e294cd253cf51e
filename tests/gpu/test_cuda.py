"""The CUDA paths against the real thing."""

import json
import time
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from commands import QUICK
from layers import Fn, eval_step, indexed, profiled, timed, train_step
from torch import nn
from torch.utils.checkpoint import checkpoint

import benchsuite
from benchsuite.compat import torchprof
from benchsuite.machine import nvidia
from benchsuite.profiler.devices import wall_ms
from benchsuite.runner.stopwatch import Stopwatch

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda")
CYCLES = 40_000_000
MB = 2**20


class Spin(torch.autograd.Function):
    """Keeps the device busy for so many spins, while the host goes on at once."""

    @staticmethod
    def forward(context, x, forward_spins, backward_spins):
        context.spins = backward_spins
        torch.cuda._sleep(forward_spins * CYCLES)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        torch.cuda._sleep(context.spins * CYCLES)
        return gradient, None, None


def spinner(forward=0, backward=0):
    return Fn(lambda _, x: Spin.apply(x, forward, backward))


def x(*shape):
    return torch.randn(*shape or (2, 4), device=CUDA, requires_grad=True)


@pytest.fixture
def spins():
    """So many spins, in milliseconds."""
    spin_ms = min(wall_ms(lambda: torch.cuda._sleep(CYCLES), CUDA) for _ in range(20))
    return lambda count: pytest.approx(count * spin_ms, rel=0.1, abs=0.1 * spin_ms)


def test_a_step_is_timed_to_the_device_s_end(spins):
    stopwatch = Stopwatch(lambda: torch.cuda._sleep(CYCLES), CUDA)
    torch.cuda._sleep(5 * CYCLES)
    assert stopwatch() == spins(1)
    assert stopwatch.device_ms == [spins(1)]


@pytest.mark.parametrize("profile_with", [profiled, timed])
def test_kernels_go_to_their_layers_with_no_waiting_between_them(spins, profile_with):
    model = nn.Sequential(spinner(forward=1), nn.Linear(4, 4), spinner(backward=2)).to(CUDA)
    profile = profile_with(model, train_step(model, x()), steps=3)
    assert [(profile[path]["forward_ms"], profile[path]["backward_ms"]) for path in "012"] == [
        (spins(1), spins(0)),
        (spins(0), spins(0)),
        (spins(0), spins(2)),
    ]
    assert profile["1"]["forward_ms"] > 0
    assert profile[""]["host_forward_ms"] < profile[""]["forward_ms"] / 2


def test_idle_time_and_recomputation(spins):
    block = nn.Sequential(spinner(forward=1), nn.Tanh())
    model = Fn(lambda m, t: (time.sleep(0.05), checkpoint(m.block, t, use_reentrant=True))[1], block=block)
    profile = profiled(model, train_step(model, x()), device=CUDA)
    assert 45 < profile["device_idle_ms"] < 70
    assert profile["block.0"]["recompute_ms"] == spins(1)


def test_the_device_s_time_is_torch_profiler_s():
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(4))).to(CUDA)
    step = train_step(model, x(2048, 2048))
    profile = profiled(model, step, steps=5, operators=True)
    with torch.profiler.profile() as reference:
        wall_ms(step, CUDA)
    kernels_ms = sum(event.device_time for event in reference.events() if event.device_type.name == "CUDA") / 1000
    assert profile["step_ms"] - profile["device_idle_ms"] == pytest.approx(kernels_ms, rel=0.1)
    assert (profile["1"]["bound"], bool(profile["1"]["operators"][0]["kernels"])) == ("compute", True)


def test_device_memory_by_layer():
    model = nn.Sequential(nn.ReLU(), Fn(lambda _, t: (torch.empty(25 * MB, device=CUDA), t)[1]))
    profile = profiled(model, eval_step(model, x(MB)), device=CUDA)
    assert [(profile[path]["peak_bytes"], profile[path]["net_bytes"]) for path in "01"] == [
        (4 * MB, 4 * MB),
        (100 * MB, 0),
    ]


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (nn.LSTM(16, 32, num_layers=2, bidirectional=True), (7, 3, 16)),
        (nn.GRU(16, 32), (7, 3, 16)),
        (nn.Conv2d(8, 8, 3, groups=8), (2, 8, 9, 9)),
        (Fn(lambda _, q: F.scaled_dot_product_attention(q, q, q)), (1, 4, 64, 64)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_flops_are_those_of_the_cpu(model, shape, dtype):
    def flops(device, dtype):
        step = train_step(model.to(device, dtype), torch.randn(shape, device=device, dtype=dtype, requires_grad=True))
        profile = profiled(model, step, device=device)
        return profile[""]["forward_flops"], profile[""]["backward_flops"], profile["uncounted"]

    assert flops(CUDA, dtype) == flops("cpu", torch.float32)


def test_a_sweep_on_the_gpu(shell):
    flags = ["-d", "cuda", "-t", "eval,train", "--precision", "fp32,tf32,amp", "--processes", "2", "--steps", "5"]
    printed = shell("run", "resnet18", *flags).stdout
    assert "GPU Time per batch:" in printed
    assert "GPU 0 Peak Memory:" in printed
    for result in shell.results():
        machine, timing = result["machine"], result["timing"]
        assert 0 < timing["device_median_ms"] <= timing["median_ms"]
        assert result["memory"]["device_peak_bytes"] > 46e6
        assert machine["switches"]["cudnn_tf32"] == (result["spec"]["precision"] == "tf32")
        assert machine["device_uuid"] in [gpu["uuid"] for gpu in machine["gpus"]]
        assert result["profile"]["unattributed_ms"] < 0.05 * result["profile"]["step_ms"]


def test_ab_and_compare_name_a_layer_by_its_kernels(shell):
    (shell.folder / "spin.py").write_text(
        "from toys import Doing, nn, os, torch\n"
        "spin = lambda n: Doing(lambda: torch.cuda._sleep(n * 2_000_000))\n"
        "make = lambda _: (nn.Sequential(*map(spin, (1, 1, int(os.environ['N']), 1, 1))), torch.ones(1, 4))"
    )
    quick = ("spin.py:make", "-d", "cuda", "--warmup", "3", "--steps", "10", "--processes", "3")
    shell("ab", *quick, "--a=--env N=1", "--b=--env N=2", "--json", "ab", expect=3)
    for spins in "12":
        shell("run", *quick, "--json", spins, N=spins)
    shell("compare", "1", "2", "--json", "compare", expect=3)
    for name in ("ab", "compare"):
        [found] = json.loads((shell.folder / name).read_text())
        assert (found["ratio"], found["layers"][0]["path"]) == (pytest.approx(1.2, abs=0.05), "2")


def test_accuracy_in_each_precision(shell):
    flags = "-d", "cuda", "-t", "train", "--accuracy", *QUICK
    shell("run", "resnet18", "--precision", "fp32,tf32,amp,amp_bf16", "--channels-last", *flags)
    shell("run", "toys.py:wrong_in_bf16", "--precision", "bf16", *flags, expect=1)
    assert [result["accuracy"]["passed"] for result in shell.results()] == [True] * 4 + [False]


@pytest.mark.parametrize("flags", ["--compile", "--compile reduce-overhead", "--backend cudagraph"])
def test_compiled_kernels_are_named(shell, flags):
    shell("run", "toys.py:right", "-d", "cuda", *flags.split(), "--accuracy", "--processes", 1, "--steps", 5)
    (result,) = shell.results()
    assert result["compilation"]["graphs"] == 1
    assert any("triton" in name for name in result["operator_samples"]["paths"]) == ("--compile" in flags)


def test_auto_fills_the_device(shell):
    (shell.folder / "big.py").write_text(
        "from toys import Doing, torch\n"
        "make = lambda n: (Doing(lambda: torch.empty(n, 2**30, dtype=torch.uint8, device='cuda')), torch.ones(n, 4))"
    )
    shell("run", "big.py:make", "-d", "cuda", "--bs", "auto", *QUICK)
    (result,) = shell.results()
    assert 0 <= result["batch_search"]["memory_bytes"] / 2**30 - result["spec"]["batch_size"] < 1.1


def test_running_out_of_device_memory(shell):
    (shell.folder / "big.py").write_text(
        "from toys import torch, toy\nmake = toy(lambda: torch.empty(2**42, device='cuda'))"
    )
    shell("run", "big.py:make", "-d", "cuda", *QUICK, expect=1)
    assert shell.statuses() == ["oom"]


def test_record_a_trace(tmp_path_factory):
    """`benchmarks/gpu.sh` keeps this file, to be replayed on machines without a GPU."""
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 36, 4)).to(CUDA)
    profile = benchsuite.profile(model, train_step(model, x(2, 3, 8, 8)), steps=1, operators=True)
    assert all(layer["operators"] for layer in indexed(profile)["layers"][1:])
    Path(tmp_path_factory.getbasetemp(), "cuda-trace.json").write_text(json.dumps(asdict(profile._timeline)))


def test_lines_have_their_kernels_times():
    def forward(m, x):
        x = m.product(x)
        return x.sum().item()

    model = Fn(forward, product=nn.Linear(4096, 4096)).cuda()
    profile = benchsuite.profile(model, eval_step(model, x(4096, 4096)), stacks=True, flow=True)
    (line,), (layer,) = (profile.query(view, within="product").rows for view in ("line", "tree"))
    assert line["total_ms"] == pytest.approx(layer["total_ms"], rel=0.2)
    assert (line["flops"], line["peak_bytes"] >= 64 * MB) == (2 * 4096**3, True)
    assert {finding.kind for finding in profile.advise().findings} & {"host_synchronisation", "idle_accelerator"} == {
        "host_synchronisation"
    }


def test_tiny_layers_leave_the_device_idle():
    model = nn.Sequential(*(Fn(lambda _, x: (time.sleep(0.001), x + 1)[1]) for _ in range(20)))
    advice = benchsuite.profile(model, eval_step(model, x()), device="cuda").advise()
    assert {"idle_accelerator", "python_overhead"} <= {finding.kind for finding in advice.findings}


def test_torchprof_s_cuda_columns():
    model = nn.Sequential(nn.Linear(1024, 1024)).cuda()
    inputs = x(1024, 1024)
    model(inputs)
    with torchprof.Profile(model, use_cuda=True, profile_memory=True) as prof:
        model(inputs)
    cells = [cell.strip() for cell in str(prof).splitlines()[-1].split("|")]
    assert (cells[3] == cells[4] != "0.000us", cells[5:]) == (True, ["0 b", "0 b", "4.00 Mb", "4.00 Mb", "1"])


def test_the_memory_curve_is_the_device_s():
    model = nn.Sequential(nn.ReLU(), nn.ReLU())
    profile = benchsuite.profile(model, eval_step(model, x(4096, 4096)), device="cuda").to_dict()
    assert max(profile["memory_curve"]["held_bytes"]) == profile["peak_bytes"] == 128 * MB


def test_the_doctor_measures_the_gpu_and_sees_this_process_on_it(shell):
    held = x(4096, 4096)
    shell("doctor", "-d", "cuda", "--json", "found")
    found = json.loads((shell.folder / "found").read_text())
    assert any("resnet18 on cuda" in finding["text"] for finding in found if finding["check"] == "noise")
    # In a container, nvidia-smi may list no process at all.
    listed = nvidia._holders(f"GPU-{torch.cuda.get_device_properties(held.device).uuid}")
    assert any("hold the" in finding["text"] for finding in found if finding["level"] == "warning") == bool(listed)
