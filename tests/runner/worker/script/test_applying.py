"""Settings that reach an unchanged script from outside. The scripts assert what they really get."""

import pytest
from commands import QUICK
from training_scripts import training

IMAGES = """
import copy, io, torch
torch.set_num_threads(3)
from torch import nn
from torch.utils.data import DataLoader, get_worker_info

class Samples:
    def __len__(self):
        return 10**6

    def __getitem__(self, _):
        return torch.ones(3, 8, 8), get_worker_info().num_workers

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 3, padding=1)

    def forward(self, x):
        x = self.conv(x)
        assert torch.compiler.is_compiling() and x.dtype == torch.bfloat16 and x.stride(1) == 1
        return x

net = nn.Sequential(Block(), Block())
optimizer = torch.optim.AdamW(net.parameters(), foreach=True)
for x, workers in DataLoader(Samples(), 2):
    output = net(x)
    assert output.dtype == torch.float32 and workers[0] == 2 and optimizer.param_groups[0]["fused"]
    output.sum().backward()
    optimizer.step()
    torch.save(net, io.BytesIO())
    assert (other := copy.deepcopy(net)).forward.__self__ is other
"""
STREAM = "type('Stream', (torch.utils.data.IterableDataset,), {'__iter__': lambda _: iter(lambda: (x[0], 1), None)})()"


@pytest.mark.parametrize("how", [(), ("--compile-blocks",)])
def test_all_settings_take_effect_together(shell, how):
    (shell.folder / "train.py").write_text(IMAGES)
    flags = "--backend", "aot_eager", "--amp", "--channels-last", "--fused-optimizer", "--loader-workers", "2"
    flags += "--threads", "1"
    shell("run", "train.py", *flags, *how, *QUICK)
    [result] = shell.results()
    assert result["spec"]["precision"] == "amp_bf16" and result["compilation"]["graphs"] >= 1
    assert result["script"]["models"] == ["net"] and result["machine"]["threads"] == 1


@pytest.mark.parametrize(
    ("flags", "script", "reason"),
    [
        ("--channels-last", training(), "no 2-D convolution"),
        ("--compile", training("model = torch.compile(model, backend='eager')"), "compiles its model itself"),
        ("--freeze", training(), "torch.no_grad()"),
        ("--amp", training("torch.autocast('cpu').__enter__()"), "uses autocast itself"),
        ("--precision amp_fp16", training(), "GradScaler"),
        ("--loader-workers 1", training(), "no DataLoader"),
        ("--loader-workers 1", training(batches=f"DataLoader({STREAM}, 4)"), "IterableDataset"),
        ("--amp", training("model.forward = torch.autocast('cpu', enabled=False)(model.forward)"), "no layer"),
        ("--fused-optimizer", training("unused = torch.optim.Adam([x])").replace("SGD", "RMSprop"), "steps no Adam"),
    ],
    ids=lambda value: value if value.startswith("--") else "",
)
def test_a_setting_without_effect_is_an_error_and_never_same(shell, flags, script, reason):
    (shell.folder / "train.py").write_text(script)
    error = shell("ab", "train.py", f"--b={flags}", "--processes", "1", expect=1).stderr
    assert "has no effect on train.py" in error and reason in error


def test_the_zoo_fuses_its_optimizer_in_train_and_has_none_in_eval(shell):
    shell("run", "gin", "-t", "eval,train", "--fused-optimizer", *QUICK[:-1])
    in_eval, in_train = shell.results()
    assert in_eval["status"] == "unsupported" and in_train["profile"]["fusable_optimizers"] == []
