"""Folders in TorchBench's form, and functions that return their own step."""

import pytest
from commands import QUICK

COMMON = """
import torch
from torch import nn
from torchbenchmark.tasks import COMPUTER_VISION
from ...util.model import BenchmarkModel

class Base(BenchmarkModel):
    task = COMPUTER_VISION.GENERATION
    DEFAULT_TRAIN_BSIZE, DEFAULT_EVAL_BSIZE = 6, 10

    def __init__(self, test, device, batch_size=None, extra_args=[]):
        super().__init__(test=test, device=device, batch_size=batch_size, extra_args=extra_args)
        self.model = nn.Linear(4, 4).to(self.device)
        self.inputs = torch.ones(self.batch_size, 4)
        self.opt = torch.optim.SGD(self.model.parameters())

    def get_module(self):
        return self.model, (self.inputs,)

    def eval(self):
        assert not torch.is_grad_enabled()
        return (self.model(self.inputs),)
"""
FOLDERS = {
    "dcgan": """
from .networks import generator
class Model(Base):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.generator = generator()
    def train(self):
        self.model(self.generator(self.inputs)).sum().backward()
        self.opt.step()
""",
    "staged": """
class Model(Base):
    def forward(self): return self.model(self.inputs).sum()
    def backward(self, loss): loss.backward()
    def optimizer_step(self): self.opt.step()
""",
    "eval_only": "class Model(Base): ALLOW_CUSTOMIZE_BSIZE = False",
    "shared_code": "from torchbenchmark.util.framework.vision import Model",
}


@pytest.fixture
def folders(shell):
    for name, text in FOLDERS.items():
        (folder := shell.folder / "ours" / name).mkdir(parents=True)
        (folder / "__init__.py").write_text(COMMON + text)
        (folder / "install.py").write_text("raise SystemExit('it must not run')")
    (shell.folder / "ours/dcgan/networks.py").write_text("import torch\ngenerator = lambda: torch.nn.Linear(4, 4)")
    (shell.folder / "ours/staged/metadata.yaml").write_text("devices:\n  cpu:\n    eval_batch_size: 3\n")


def by_name(shell):
    return {(result["spec"]["model"], result["spec"]["test"]): result for result in shell.results()}


def test_folders_run_as_they_are(shell, folders):
    shell("run", *FOLDERS, "--models-dir", "ours", "-t", "eval,train", *QUICK[:-1], expect=1)
    results = by_name(shell)
    sizes = {key: result["spec"]["batch_size"] for key, result in results.items() if result["status"] == "ok"}
    assert list(sizes.values()) == [10, 6, 3, 6, 10]
    layers = {layer["path"]: layer for layer in results["dcgan", "train"]["profile"]["layers"]}
    assert layers["generator"]["forward_flops"] == layers["model"]["forward_flops"] == 2 * 6 * 16
    assert results["staged", "train"]["profile"]["optimizer_ms"] > 0 and results["dcgan", "eval"]["weights"] == "custom"
    assert results["eval_only", "train"]["status"] == "unsupported"
    assert "TorchBench's own code" in results["shared_code", "eval"]["error"]


def test_options_apply_or_are_unsupported(shell, folders):
    shell("run", "staged", "eval_only", "--models-dir", "ours", "--bs", "2", "--precision", "bf16", *QUICK[:-1])
    results = by_name(shell)
    assert results["staged", "eval"]["profile"]["limits"]["dtype"] == "bfloat16"
    assert "its own batch size, 10" in results["eval_only", "eval"]["error"]


OWN = """
import torch
from project.layers import linear

def stepping(batch_size, device):
    module, x = linear().to(device), torch.ones(batch_size, 4, device=device)
    optimizer = torch.optim.SGD(module.parameters())

    def step():
        module(x).abs().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return module, step

def plain(batch_size):
    return linear(), torch.ones(batch_size, 4)
"""


def test_a_function_may_return_its_own_step_and_import_from_the_working_folder(shell):
    for name, text in {
        "project/layers.py": "import torch\nlinear = lambda: torch.nn.Linear(4, 4)",
        "bench/net.py": OWN,
    }.items():
        (shell.folder / name).parent.mkdir()
        (shell.folder / name).write_text(text)
    shell("run", "bench/net.py:stepping", "bench/net.py:plain", "-t", "train", *QUICK[:-1], "--profile")
    text = shell("show", "latest").stdout
    own, plain = shell.results()
    assert own["supplied"] is None and "aten::abs" in {op["name"] for op in own["profile"]["outside_operators"]["loss"]}
    assert "Adam" in plain["supplied"] and "mean square" in plain["supplied"] and plain["supplied"] in text
    text = shell("run", "bench/net.py:stepping", "--precision", "fp32,bf16", *QUICK).stdout
    text += shell("show", "latest").stdout
    assert "Running train method" in text and "Its step runs backward" in text and "Use amp_bf16" in text
