"""The profiler on a CUDA device, real or null."""

import json
import threading
import time
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from layers import Fn, eval_step, indexed, profiled, timed, train_step
from spins import CUDA, CYCLES, MB, in_a_new_process, spinner, spins, x
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import benchsuite
from benchsuite.compat import decorate, torchprof
from benchsuite.profiler.capture.devices import wall_ms
from benchsuite.runner.worker.stopwatch import Stopwatch

pytestmark = pytest.mark.gpu


def activity(profile):
    paths = [layer["path"] for layer in profile["layers"]]
    return {
        paths[row["owner"]] if isinstance(row["owner"], int) else row["owner"]: row
        for row in profile["device_activity"]
    }


@pytest.mark.reads_the_clock
def test_a_step_is_timed_to_the_device_s_end():
    stopwatch = Stopwatch(lambda: torch.cuda._sleep(CYCLES), CUDA)
    torch.cuda._sleep(5 * CYCLES)
    assert stopwatch() == spins(1)
    assert stopwatch.device_ms == [spins(1)]


@pytest.mark.parametrize("profile_with", [profiled, timed])
def test_kernels_go_to_their_layers_with_no_waiting_between_them(profile_with):
    model = nn.Sequential(spinner(forward=1), nn.Linear(4, 4), spinner(backward=2)).to(CUDA)
    profile = profile_with(model, train_step(model, x()), steps=3)
    assert [(profile[path]["forward_ms"], profile[path]["backward_ms"]) for path in "012"] == [
        (spins(1), spins(0)),
        (spins(0), spins(0)),
        (spins(0), spins(2)),
    ]
    assert profile["1"]["forward_ms"] > 0
    assert profile[""]["host_forward_ms"] < profile[""]["forward_ms"] / 2


@pytest.mark.reads_the_clock
def test_idle_time_and_recomputation():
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
    assert profile["1"]["operators"][0]["kernels"]


@pytest.mark.real_gpu
def test_a_large_product_is_bound_by_compute_and_near_the_peak():
    model = nn.Linear(8192, 8192).to(CUDA)
    profile = profiled(model, eval_step(model, x(8192, 8192)), steps=3)
    assert profile[""]["bound"] == "compute"
    assert profile[""]["flops_per_s"] == pytest.approx(profile["limits"]["flops_per_s"], rel=0.2)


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
        (nn.LSTM(16, 32, num_layers=2, proj_size=8), (7, 3, 16)),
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


@pytest.mark.parametrize("backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])
@pytest.mark.parametrize("head_size", [20, 24, 63])
def test_the_padding_of_attention_heads_is_not_counted(backend, head_size):
    def flops(device, dtype):
        model = Fn(lambda _, q: F.scaled_dot_product_attention(q, q, q))
        step = train_step(model, torch.randn(1, 4, 64, head_size, device=device, dtype=dtype, requires_grad=True))
        profile = profiled(model, step, device=device, stacks=True)
        return profile[""]["forward_flops"], profile[""]["backward_flops"], sum(s["flops"] for s in profile["sites"])

    on_cpu = flops("cpu", torch.float32)
    with sdpa_kernel(backend):
        assert flops(CUDA, torch.float16) == on_cpu


@pytest.mark.reads_the_clock
def test_an_idle_gap_goes_to_the_layer_whose_host_code_made_it():
    """The second sleep is hidden behind the kernel before it."""
    sleeper = lambda seconds: Fn(lambda _, t: (time.sleep(seconds), t)[1])  # noqa: E731
    model = nn.Sequential(nn.ReLU(), sleeper(0.03), spinner(forward=2), sleeper(0.01), nn.ReLU())
    rows = activity(profiled(model, eval_step(model, x()), steps=3, device=CUDA))
    assert 29 < rows["1"]["idle_ms"] <= rows["1"]["longest_gap_ms"] < 45
    assert (next(iter(rows)), "3" in rows, "4" in rows) == ("1", False, False)


@pytest.mark.reads_the_clock
def test_synchronisations_and_copies_by_layer():
    fetch = Fn(lambda _, t: (t.sum().item(), t.cpu(), t)[2])
    send = Fn(lambda _, t: t + torch.ones(2, 4).to(CUDA))
    model = nn.Sequential(spinner(forward=1), fetch, send, nn.ReLU())
    profile = benchsuite.profile(model, eval_step(model, x()), 3, device=CUDA)
    rows = activity(indexed(profile))
    counts = {
        name: (row["synchronizations"], row["copies_to_device"], row["copies_to_host"])
        for name, row in rows.items()
        if row["synchronizations"] or row["copy_ms"]
    }
    assert counts == {"1": (2, 0, 2), "2": (1, 1, 0)}
    assert rows["1"]["synchronization_ms"] == spins(1)
    assert "Copies to host" in profile.table()


@pytest.mark.reads_the_clock
def test_no_layer_of_a_busy_device_is_bound_by_overhead():
    """The host takes longer than the device over each small layer, but is so far ahead that the device never waits."""
    small = [Fn(lambda _, t: (time.sleep(0.0005), t + 1)[1]) for _ in range(10)]
    model = nn.Sequential(spinner(forward=3), *small)
    profile = profiled(model, eval_step(model, x()), steps=3, device=CUDA)
    assert all(layer["host_forward_ms"] > layer["forward_ms"] for layer in profile["layers"][2:])
    assert ({layer["bound"] for layer in profile["layers"]}, profile["overhead_ms"]) == ({"memory"}, 0)

    model = nn.Sequential(*small)
    profile = profiled(model, eval_step(model, x()), steps=3, device=CUDA)
    assert {layer["bound"] for layer in profile["layers"]} == {"overhead"}


def test_kernels_on_two_streams_share_their_time():
    side = torch.cuda.Stream()

    def beside(_, t):
        with torch.cuda.stream(side):
            torch.cuda._sleep(2 * CYCLES)
        return t

    model = nn.Sequential(Fn(beside), spinner(forward=2))
    profile = profiled(model, eval_step(model, x()), steps=3, device=CUDA)
    assert profile["0"]["forward_ms"] == pytest.approx(profile["1"]["forward_ms"], rel=0.05)
    assert profile[""]["forward_ms"] <= profile["step_ms"] and profile[""]["forward_ms"] < 1.6 * 2 * spins(1).expected


def test_another_thread_s_kernels_go_to_no_layer():
    def forward(_, t):
        thread = threading.Thread(target=torch.cuda._sleep, args=(CYCLES,))
        thread.start(), thread.join()
        return t + 1

    model = Fn(forward)
    profile = profiled(model, eval_step(model, x()), steps=2, device=CUDA)
    assert (profile[""]["forward_ms"], profile["unattributed_ms"]) == (spins(0), spins(1))


def test_a_graph_s_kernels_and_its_pool_go_to_the_layer_that_replays_it():
    graph, source = torch.cuda.CUDAGraph(), x(16 * MB).detach()
    with torch.cuda.graph(graph):
        torch.cuda._sleep(CYCLES)
        total = (source + 1).sum()
    model = nn.Sequential(nn.ReLU(), Fn(lambda _, t: (graph.replay(), total)[1]))
    profile = profiled(model, eval_step(model, x()), steps=2, device=CUDA)
    assert (profile["0"]["forward_ms"], profile["1"]["forward_ms"]) == (spins(0), spins(1))
    assert 64 * MB <= profile["graph_pool_bytes"] == profile["1"]["peak_bytes"] <= profile["peak_bytes"] < 70 * MB
    assert (profile["0"]["peak_bytes"], profile["1"]["allocated_bytes"]) == (512, None)


def test_layers_that_share_a_pool_have_no_peak_of_their_own():
    graph, source = torch.cuda.CUDAGraph(), x(MB).detach()
    with torch.cuda.graph(graph):
        result = source + 1
    model = nn.Sequential(*(Fn(lambda _, t: (graph.replay(), result)[1]) for _ in range(2)))
    profile = profiled(model, eval_step(model, x()), device=CUDA)
    assert [profile[path]["peak_bytes"] for path in ("", "0", "1")] == [profile["graph_pool_bytes"], None, None]


def test_the_peak_is_measured_in_the_format_that_most_products_use(monkeypatch):
    convolution, linear = nn.Conv2d(4, 4, 3).to(CUDA), nn.Linear(8, 8).to(CUDA)

    def peak_of(model):
        return profiled(model, eval_step(model, x(1, 4, 8, 8)))["limits"]["dtype"]

    assert (peak_of(convolution), peak_of(linear)) == ("tf32", "float32")
    assert not torch.backends.cuda.matmul.allow_tf32
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert peak_of(convolution) == "float32"


@pytest.mark.null_gpu
def test_two_devices(monkeypatch):
    code = """
model, other = nn.Linear(4, 4).to("cuda:1"), nn.Linear(1024, 1024).to("cuda:0")
inputs, large = torch.ones(2, 4, device="cuda:1"), torch.ones(1024, 1024, device="cuda:0")
model.register_forward_hook(lambda *_: (other(large), torch.cuda._sleep(CYCLES), None)[2])
profile = profiled(model, eval_step(model, inputs))
assert (profile["device"], profile["notes"], profile["lost_kernels"]) == ("cuda:1", [], 0), profile["notes"]
# Newer releases of torch allocate cuBLASLt's workspace for each product.
assert 0 < profile[""]["forward_ms"] < 1 and profile["peak_bytes"] in (512, 512 + 2**20), profile[""]

spread = nn.Sequential(other, Fn(lambda _, t: t[:2, :4].to("cuda:1")), model)
[note, *_] = benchsuite.profile(spread, eval_step(spread, large)).to_dict()["notes"]
assert "several devices (cuda:0, cuda:1)" in note, note
"""
    in_a_new_process(code, monkeypatch, NULLGPU_COUNT=2)


def test_fleuret_s_profiler_has_the_device_s_times(capsys):
    model = nn.Sequential(spinner(forward=3), nn.Linear(4, 4), spinner(forward=1)).to(CUDA)
    decorate.decorate(model)
    try:
        for _ in range(2):
            eval_step(model, x())()
            decorate.print(model)
    finally:
        decorate.undecorate(model)
    shares = [float(line.split("[")[1][:-2]) for line in capsys.readouterr().out.splitlines() if "* Fn" in line]
    assert shares == pytest.approx([75, 25, 75, 25], abs=3)


def test_record_a_trace(tmp_path_factory):
    """`benchmarks/gpu.sh` keeps this file, to be replayed on machines without a GPU."""
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 36, 4)).to(CUDA)
    profile = benchsuite.profile(model, train_step(model, x(2, 3, 8, 8)), steps=1, operators=True)
    assert all(layer["operators"] for layer in indexed(profile)["layers"][1:])
    Path(tmp_path_factory.getbasetemp(), "cuda-trace.json").write_text(json.dumps(asdict(profile._timeline)))


def test_lines_have_their_kernels_times():
    def forward(m, x):
        x = m.product(x)
        torch.cuda._sleep(CYCLES)
        return x.sum().item()

    model = Fn(forward, product=nn.Linear(4096, 4096)).cuda()
    profile = benchsuite.profile(model, eval_step(model, x(4096, 4096)), stacks=True, flow=True)
    (line,), (layer,) = (profile.query(view, within="product").rows for view in ("line", "tree"))
    assert line["total_ms"] == pytest.approx(layer["total_ms"], rel=0.2)
    assert (line["flops"], line["peak_bytes"] >= 64 * MB) == (2 * 4096**3, True)
    # The host waits for the product, but the device is busy meanwhile.
    advice = profile.advise()
    assert all(each.saves_ms < advice.step_ms / 4 for each in advice.findings if each.kind == "host_synchronisation")


def test_tiny_layers_leave_the_device_idle():
    model = nn.Sequential(*(Fn(lambda _, x: (time.sleep(0.001), x + 1)[1]) for _ in range(20)))
    advice = benchsuite.profile(model, eval_step(model, x()), device="cuda").advise()
    assert advice.findings[0].kind == "idle_accelerator" and "reduce-overhead" in advice.findings[0].how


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


@pytest.mark.parametrize("warmup", [0, 2])
def test_no_counted_step_autotunes(monkeypatch, warmup):
    """cuDNN has a plan for each shape and thread. The profiler's backward runs in another thread than a plain one."""
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    model, images = nn.Sequential(*(nn.Conv2d(5, 5, 3) for _ in range(3))).to(CUDA), x(2, 5, 17 + warmup, 19)

    def step():
        model.zero_grad()
        model(images).sum().backward()

    def waits_steps_and_notes():
        with benchsuite.Profiler(model, warmup=warmup) as profiler:
            for _ in range(warmup + 2):
                step()
                profiler.step()
        profile = profiler.profile.to_dict()
        return sum(row["synchronizations"] for row in profile["device_activity"]), profile["steps"], profile["notes"]

    step()
    left_out = ["The profile leaves out 1 step(s) in which cuDNN was autotuning."]
    assert waits_steps_and_notes() == ((0, 2, []) if warmup else (0, 1, left_out))
    assert waits_steps_and_notes() == (0, 2, [])
