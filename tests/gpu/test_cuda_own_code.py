"""Scripts, regions, pauses, imported traces and compiled layers on a CUDA device, real or null."""

import json
import time

import pytest
import torch
from commands import QUICK
from layers import indexed, profiled, train_step
from spins import CUDA, CYCLES, spinner, spins, x
from torch import nn
from training_scripts import HEAD, training

import benchsuite

pytestmark = pytest.mark.gpu
SCRIPT = f"""{HEAD}
class Spinning(Net):
    def forward(self, x):
        torch.cuda._sleep({CYCLES})
        return super().forward(x)

model = Spinning().cuda()
optimizer = torch.optim.SGD(model.parameters())
x, y = x.cuda(), y.cuda()

def step(number):
    criterion(model(x), y).backward()
    optimizer.step()
    if number % 5 == 4:
        with torch.no_grad():
            model(x)
"""


@pytest.mark.reads_the_clock
def test_a_scripts_loading_overlaps_its_kernels_as_it_does_alone(shell):
    loop = f"for number, _ in enumerate(DataLoader(Samples({0.6 * spins(1).expected}))): step(number)"
    (shell.folder / "train.py").write_text(SCRIPT + loop)
    shell("run", "train.py", "-d", "cuda", "--processes", "1", "--warmup", "2", "--steps", "10")
    [result] = shell.results()
    profile = result["profile"]
    assert result["timing"]["median_ms"] == spins(1) and result["memory"]["device_peak_bytes"] > 0
    assert (profile["layers"][0]["calls"], profile["layers"][0]["forward_ms"]) == (1, spins(1))
    assert profile["data_ms"] == spins(0.6) and result["script"]["slow_steps"] is not None
    assert (result["spec"]["device"], result["spec"]["precision"]) == ("cuda", "torch_default")


def test_the_device_is_the_one_that_the_script_uses(shell):
    (shell.folder / "gpu.py").write_text(SCRIPT + "while True: step(0)")
    (shell.folder / "cpu.py").write_text(f"{HEAD}model = Net()\nwhile True: model(x)")
    assert "Add -d cuda" in shell("run", "gpu.py", *QUICK).stdout
    assert shell.results()[0]["machine"]["device_name"] == torch.cuda.get_device_name()
    assert "keeps its model on cpu" in shell("run", "cpu.py", "-d", "cuda", *QUICK, expect=1).stderr


@pytest.mark.reads_the_clock
def test_a_region_has_the_kernels_launched_in_it_and_a_pause_has_none():
    model = nn.Sequential(spinner(forward=1), nn.Linear(4, 4)).to(CUDA)
    with benchsuite.Profiler(model, warmup=1) as profiler, torch.no_grad():
        for _ in range(4):
            with benchsuite.region("both"):
                torch.cuda._sleep(2 * CYCLES)
                model(x())
            with profiler.paused():
                model(x())
                time.sleep(0.05)
            with benchsuite.region("later"):
                torch.cuda._sleep(CYCLES)
            profiler.step()
    profile = indexed(profiler.profile)
    regions = [(each["ms"], each["self_ms"]) for each in profile["regions"]]
    assert regions == [(spins(3), spins(2)), (spins(1), spins(1))]
    assert (profile["0"]["calls"], profile["0"]["forward_ms"], profile["step_ms"]) == (1, spins(1), spins(4))


def test_a_trace_of_torch_profiler_imports(cli, tmp_path):
    model = nn.Sequential(spinner(forward=1), nn.Linear(4, 4), spinner(backward=2)).to(CUDA)
    model(x()).sum().backward()
    torch.cuda.synchronize()
    with torch.profiler.profile(with_stack=True) as profiler:
        time.sleep(0.05)
        model(x()).sum().backward()
        torch.cuda.synchronize()
        time.sleep(0.05)
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    cli("import", "trace.json", "--json", "result.json")
    _, first, _, last = benchsuite.load_profile(tmp_path / "result.json").to_dict()["layers"]
    assert (first["forward_ms"], last["backward_ms"]) == (spins(1), spins(2))


def test_triton_kernels_have_their_layers_in_forward_and_backward():
    torch.compiler.reset()
    model = nn.Sequential(
        nn.Linear(64, 64), nn.Sequential(nn.LayerNorm(64), nn.GELU()), nn.Linear(64, 64), nn.Softmax(1)
    )
    model = torch.compile(model.to(CUDA))
    profile = profiled(model, train_step(model, x(256, 64)), 3, operators=True)
    assert min(profile[path][f"{phase}_ms"] for path in ("0", "1", "2") for phase in ("forward", "backward")) > 0
    assert any("triton" in name for each in profile["1"]["operators"] for name in each["kernels"])
    assert any(profile["layers"][group["owner"]]["path"] == "1" and group["ms"] > 0 for group in profile["fused"])


@pytest.mark.real_gpu
def test_quantising_and_aotinductor(shell):
    pytest.importorskip("torchao")
    (shell.folder / "net.py").write_text(
        "import torch\nmake = lambda n: (torch.nn.Linear(1024, 1024), torch.randn(n, 1024))"
    )
    modes = "none,int8-dynamic,int8-weight-only,int4-weight-only,fp8-dynamic"
    flags = ("-d", "cuda", "--bs", "32", "--precision", "bf16", "--accuracy", *QUICK)
    shell("run", "net.py:make", "--quantize", modes, *flags)
    shell("run", "net.py:make", "--backend", "aoti", *flags)
    assert shell.statuses().count("ok") >= 5


ON_OTHER_GPU = f"""{HEAD}
model = Net().to(sys.argv[1])
optimizer, x = torch.optim.SGD(model.parameters()), x.to(sys.argv[1])
while True:
    model(x).sum().backward()
    with torch.cuda.device(sys.argv[2]):
        torch.cuda._sleep({4 * CYCLES})
    optimizer.step()
"""


@pytest.mark.null_gpu
@pytest.mark.reads_the_clock
@pytest.mark.parametrize("devices", [("cuda:1", "cuda:1"), ("cuda:0", "cuda:1")])
def test_a_script_s_step_has_the_work_on_every_gpu(shell, devices):
    (shell.folder / "train.py").write_text(ON_OTHER_GPU)
    shell("run", "train.py", "-d", "cuda", *QUICK, "--steps", "5", "--", *devices, NULLGPU_COUNT="2")
    result = shell.results()[-1]
    assert result["timing"]["median_ms"] == spins(4) and result["machine"]["device_index"] == int(devices[0][-1])


@pytest.mark.null_gpu
def test_weights_on_another_gpu_than_the_named_one_are_refused(shell):
    (shell.folder / "train.py").write_text(ON_OTHER_GPU)
    (shell.folder / "net.py").write_text(
        f"{HEAD}def make(_):\n    model = Net().to('cuda:0')\n    return model, lambda: model(x.to('cuda:0'))\n"
        "def elsewhere(_, device):\n    def step():\n        with torch.cuda.device(0):\n"
        f"            torch.cuda._sleep({4 * CYCLES})\n    return Net().to(device), step"
    )
    flags, env = ("-d", "cuda:1", *QUICK), {"NULLGPU_COUNT": "2"}
    assert "keeps its weights on cuda:0" in shell("run", "net.py:make", *flags, expect=1, **env).stderr
    assert (
        "keeps its model on cuda:0"
        in shell("run", "train.py", *flags, "--", "cuda:0", "cuda:0", expect=1, **env).stderr
    )
    assert "also used cuda:0" in shell("run", "net.py:elsewhere", *flags, "--json", "out", **env).stdout
    timing = json.loads((shell.folder / "out").read_text())[0]["timing"]
    assert timing["median_ms"] > 3 * spins(1).expected and timing["device_median_ms"] is None


IN_HOOKS = """
by_parameter = {}
for parameter in model.parameters():
    by_parameter[parameter] = own = torch.optim.SGD([parameter])
    parameter.register_post_accumulate_grad_hook(lambda _, own=own: own.step() or own.zero_grad())
del optimizer
while True:
    criterion(model(x), y).backward()
"""
IN_A_GRAPH = """
for _ in range({}):
    step(0)
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    step(0)
while True:
    graph.replay()
"""


@pytest.mark.reads_the_clock
@pytest.mark.parametrize(
    "loop", [IN_HOOKS, IN_A_GRAPH.format(3), IN_A_GRAPH.format(1)], ids=["hooks", "graph", "early"]
)
def test_optimizers_in_hooks_and_replayed_graphs_end_steps(shell, loop):
    (shell.folder / "train.py").write_text(SCRIPT + loop)
    shell("run", "train.py", "-d", "cuda", "--processes", "1", "--warmup", "3", "--steps", "5")
    result = shell.results()[-1]
    assert result["timing"]["median_ms"] == spins(1)
    assert (result["spec"]["test"], result["spec"]["batch_size"]) == ("train", 4)
    assert ("replays a CUDA graph" in str(result["warnings"])) == ("graph" in loop)
    assert (result["gpu"]["flops_share"] is None) == ("graph" in loop)


@pytest.mark.null_gpu
@pytest.mark.parametrize("mode", ["int8-dynamic", "fp8-dynamic"])
def test_quantised_work_is_not_set_against_the_peak_of_fp32(shell, mode):
    (shell.folder / "net.py").write_text("import torch\nmake = lambda n: (torch.nn.Linear(64, 64), torch.ones(32, 64))")
    shell("run", "net.py:make", "-d", "cuda", "--quantize", mode, *QUICK[:-1], NULLGPU_SM="9")
    [result] = shell.results()
    assert result["profile"]["layers"][0]["forward_flops"] and result["gpu"]["flops_share"] is None


@pytest.mark.null_gpu
def test_a_script_s_own_gpu_is_the_one_that_is_recorded(shell):
    (shell.folder / "train.py").write_text(
        "import time, torch\nmodel, x = torch.nn.Linear(4, 4).to('cuda:1'), torch.ones(2, 4, device='cuda:1')\n"
        "while True: model(x), time.sleep(0.01)"
    )
    printed = shell("run", "train.py", "-d", "cuda", *QUICK[:-1], NULLGPU_COUNT="2").stdout
    assert shell.results()[0]["machine"]["device_index"] == 1
    assert "Add -d cuda:1" in printed and "also used" not in printed


SERVES = f"""{HEAD}
model, graphs = Net().cuda(), {{}}
for size in (32, 16, 8, 4, 2):
    x = torch.ones(size, 8, device="cuda")
    model(x), model(x)
    with torch.cuda.graph(graphs.setdefault(size, torch.cuda.CUDAGraph())):
        torch.cuda._sleep({CYCLES}), model(x)
while True:
    graphs[16].replay()
"""


@pytest.mark.reads_the_clock
def test_the_steps_between_a_script_s_captures_are_not_measured(shell):
    (shell.folder / "serve.py").write_text(SERVES)
    shell("run", "serve.py", "-d", "cuda", *QUICK, "--steps", "5")
    [result] = shell.results()
    assert (result["timing"]["median_ms"], result["spec"]["batch_size"]) == (spins(1), 16)


def test_a_model_s_own_choice_of_tf32_holds(shell):
    (shell.folder / "net.py").write_text(
        "import torch\ntorch.backends.fp32_precision = 'tf32'\nmake = lambda _: (torch.nn.ReLU(), torch.ones(1, 4))"
    )
    shell("run", "net.py:make", "-d", "cuda", *QUICK)
    assert shell.results()[0]["machine"]["switches"]["matmul_tf32"]


@pytest.mark.null_gpu
def test_a_script_is_on_the_gpu_that_trains_whatever_it_called_before(shell):
    before = "other, x, y = Net().to('cuda:1'), x.cuda(), y.cuda()\n"
    before += "model = torch.cuda.make_graphed_callables(model.cuda(), (x,), num_warmup_iters=5)"
    (shell.folder / "train.py").write_text(training(before, "other(x.to('cuda:1'))"))
    shell("run", "train.py", "-d", "cuda", *QUICK, NULLGPU_COUNT="2")
    [result] = shell.results()
    assert (result["spec"]["test"], result["machine"]["device_index"]) == ("train", 0)
