"""The candidates for CUDA. The null GPU's times and values mean nothing, so this only shows that each runs."""

import json

import pytest
from commands import QUICK

pytestmark = pytest.mark.gpu
SCRIPT = """
import os, torch
from torch import nn

model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 6 * 6, 8)).cuda()
optimizer = torch.optim.Adam(model.parameters())
loader = torch.utils.data.DataLoader(torch.ones(1, 8, 8, 8).expand(10**6, -1, -1, -1), 4)
for x in loader:
    optimizer.zero_grad()
    model(x.cuda(non_blocking=True)).sum().backward()
    optimizer.step()
    if "ALL" in os.environ:
        assert loader.pin_memory and torch.backends.cudnn.benchmark and torch.backends.cuda.matmul.allow_tf32
"""


@pytest.fixture(autouse=True)
def script(shell):
    (shell.folder / "train.py").write_text(SCRIPT)


def test_cuda_s_settings_reach_a_script(shell):
    flags = "--pin-memory", "--cudnn-benchmark", "--precision", "tf32", "--fused-optimizer", "--env", "ALL=1"
    shell("run", "train.py", "-d", "cuda", *flags, "--compile", "reduce-overhead", *QUICK)
    [result] = shell.results()
    assert result["spec"]["precision"] == "tf32" and result["memory"]["graph_pool_bytes"]


def test_tune_measures_each_candidate_for_cuda(shell):
    tuning = shell.start("tune", "train.py", "-d", "cuda", "--json", "out.json")
    printed = tuning.communicate(timeout=720)  # Its budget is ten minutes.
    assert tuning.returncode == 0, printed
    measured = {
        each["name"] for each in json.loads((shell.folder / "out.json").read_text())["tried"] if each["speedup"]
    }
    assert {"pinned memory", "cudnn.benchmark", "compile", "CUDA graphs", "TF32", "autocast to bf16"} <= measured
