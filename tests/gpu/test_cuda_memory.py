"""Predictions beside CUDA's own allocator, and runs that fill a GPU."""

import json

import pytest
from commands import QUICK

pytestmark = pytest.mark.gpu
ON_GPU = ("-d", "cuda", *QUICK[:-1])
MODELS = """
import os, time, torch
from torch import nn

def limited():
    if os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info()[1])

def transformer(size):
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    return nn.TransformerEncoder(layer, 3), torch.ones(size, 256, 256)

def residual(size):
    import torchvision
    return torchvision.models.resnet18(), torch.ones(size, 3, 224, 224)

class Grouped(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        return nn.functional.scaled_dot_product_attention(x, x[:, :2], x[:, :2], enable_gqa=True)

def grouped(size):
    return Grouped(64, 64), torch.ones(size, 8, 512, 64)

class Ranks(nn.Linear):
    def forward(self, x):
        return super().forward(x).sort().values

def ranks(size):
    return Ranks(8, 30000), torch.ones(8 * size, 8)

def deep(size):
    limited()
    block = lambda: nn.Sequential(nn.Linear(64, 4096), nn.Tanh(), nn.Linear(4096, 64))
    return nn.Sequential(*(block() for _ in range(8))), torch.ones(size, 64)

class Leaks(nn.Linear):
    kept = []
    def forward(self, x):
        self.kept.append(torch.empty(2**23, dtype=torch.uint8, device="cuda"))
        time.sleep(0.01)
        return super().forward(x)

def leaks(size):
    limited()
    return Leaks(4, 4), torch.ones(size, 4)
"""


@pytest.fixture(autouse=True)
def models(shell):
    (shell.folder / "net.py").write_text(MODELS)


def share_of(peak, kind):
    return sum(part["bytes"] for part in peak["parts"] if part["kind"] == kind) / peak["bytes"]


@pytest.mark.null_gpu  # A real GPU also has cuDNN's workspaces, and may have another size of cuBLAS's.
@pytest.mark.parametrize(
    "flags",
    [
        ("net.py:transformer", "--precision", "fp32,amp_bf16"),
        ("net.py:residual", "--precision", "amp_bf16", "--channels-last"),
        ("net.py:grouped",),
        ("net.py:ranks",),
    ],
    ids=["transformer", "residual", "grouped", "sorting"],
)
def test_the_prediction_is_what_the_allocator_counts(shell, flags):
    flags = *flags, "-t", "train", "--bs", "32"
    shell("memory", *flags, "-d", "cuda", "--json", "out.json")
    shell("run", *flags, *ON_GPU)
    for predicted, result in zip(json.loads((shell.folder / "out.json").read_text()), shell.results(), strict=True):
        assert predicted["allocated_bytes"] == pytest.approx(result["memory"]["device_peak_bytes"], rel=0.02)
        assert predicted["reserved_bytes"] == pytest.approx(result["memory"]["device_reserved_bytes"], rel=0.1)
        assert result["peak"]["bytes"] == pytest.approx(result["memory"]["device_peak_bytes"], rel=0.02)
        assert share_of(result["peak"], "other") < 0.01


@pytest.mark.null_gpu
def test_each_of_fsdp_s_streams_reserves_its_own_memory(shell):
    flags = "net.py:transformer", "-t", "train", "--bs", "1", "--ranks", "2", "--parallel", "fsdp"
    shell("memory", *flags, "-d", "cuda", "--json", "out.json")
    shell("run", *flags, *ON_GPU, "--no-profile", NULLGPU_COUNT="2")
    [predicted], [result] = json.loads((shell.folder / "out.json").read_text()), shell.results()
    assert predicted["reserved_bytes"] == pytest.approx(result["memory"]["device_reserved_bytes"], rel=0.05)


def test_a_full_gpu_is_explained_and_the_batch_that_is_named_fits(shell):
    flags = "net.py:deep", "-t", "train", *ON_GPU, "--no-profile"
    assert "Fragmented" in shell("run", *flags, "--bs", "16384", expect=1).stderr
    [result] = shell.results()
    failure, peak = result["failed_allocation"], result["peak"]
    assert (result["status"], failure["requested_bytes"], peak["stage"]) == ("oom", 4 * 16384 * 4096, "forward")
    assert failure["capacity_bytes"] == pytest.approx(2**30) and share_of(peak, "activations") > 0.8
    assert peak["bytes"] + failure["fragmented_bytes"] + failure["requested_bytes"] > failure["capacity_bytes"]
    assert 4000 < failure["largest_batch"] < 8192
    shell("run", *flags, "--bs", round(0.93 * failure["largest_batch"]))


def test_a_leak_that_fills_the_gpu_keeps_its_times_and_has_its_line(shell):
    shell("run", "net.py:leaks", "--stress", "6", *ON_GPU, "--no-profile", expect=1)
    [result] = shell.results()
    assert result["status"] == "oom" and result["partial_timing"]["median_ms"] > 10 and result["stress"]["stretches"]
    growth = result["stress"]["growth"]
    assert growth["bytes_per_step"] == 2**23 and growth["where"].endswith("net.py:40")
