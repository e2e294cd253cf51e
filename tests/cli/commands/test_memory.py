"""`benchsuite memory` on a machine with no GPU, and what `run` says of memory."""

import json

import pytest
from commands import QUICK

MODELS = """
import os, torch
from torch import nn

def blocks(size):
    block = lambda: nn.Sequential(nn.Linear(256, 4096), nn.GELU(), nn.Linear(4096, 256))
    return nn.Sequential(*(block() for _ in range(6))), torch.ones(size, 256)

def giant(size):
    return nn.Sequential(*(nn.Linear(2**16, 2**16, bias=False) for _ in range(16))), torch.ones(size, 2**16)

class Chooses(nn.Linear):
    def forward(self, x):
        return super().forward(x).nonzero().float()

def chooses(size):
    return Chooses(256, 4096), torch.ones(size, 256)

class Hog(nn.Module):
    def forward(self, x):
        return x + torch.ones(len(x), int(os.environ.get("HOG", 2**28)))[0, 0]

def hog(size):
    return nn.Sequential(nn.Linear(256, 256), Hog(), nn.ReLU()), torch.ones(size, 256)

class Leaks(nn.Linear):
    kept = []
    def forward(self, x):
        self.kept.append(torch.ones(2**12))  # LEAK
        __import__("time").sleep(0.01)
        return super().forward(x)

def leaks(size):
    return Leaks(4, 4), torch.ones(size, 4)
"""
SCRIPT = """
import argparse, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int)
size = parser.parse_args().batch_size
model = nn.Sequential(nn.Linear(8, 2**16, bias=False), nn.Tanh(), nn.Linear(2**16, 8, bias=False)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for epoch in range(100):
    for (x,) in DataLoader(TensorDataset(torch.ones(2**15, 8)), batch_size=size, num_workers=2, pin_memory=True):
        optimizer.zero_grad()
        loss = model(x.to("cuda", non_blocking=True)).sum()
        loss.backward()
        optimizer.step()
        torch.save(model.state_dict(), "last.pt")
        print(loss.item())
"""
BLOCK_BYTES = 4 * (2 * 256 * 4096 + 4096 + 256)


@pytest.fixture
def memory(shell):
    (shell.folder / "net.py").write_text(MODELS)

    def predict(*arguments, **env):
        done = shell("memory", "--json", "out.json", *arguments, **env)
        found = json.loads((shell.folder / "out.json").read_text())
        for each in found:
            assert sum(part["bytes"] for part in each["parts"]) == each["allocated_bytes"] <= each["reserved_bytes"]
            assert each["range_bytes"][0] <= each["total_bytes"] <= each["range_bytes"][1]
        return *found, done.stdout

    return predict


def of_kind(peak, kind):
    return sum(part["bytes"] for part in peak["parts"] if part["kind"] == kind)


def test_a_model_larger_than_any_memory_is_predicted_for_each_precision(memory):
    full, half, text = memory("net.py:giant", "-d", "cuda", "-t", "eval", "--bs", "8", "--precision", "fp32,bf16")
    assert (of_kind(full, "parameters"), of_kind(half, "parameters")) == (2**38, 2**37)
    assert (full["batch_size"], full["fits"], full["largest_batch"], full["remedies"]) == (8, None, None, None)
    assert "needs 276 GB" in text


def test_ddp_has_buckets_and_fsdp_has_shards(memory):
    flags = "net.py:blocks", "-d", "cuda", "-t", "train", "--bs", "8192", "--ranks", "4"
    ddp, fsdp, _ = memory(*flags, "--parallel", "ddp,fsdp")
    assert of_kind(ddp, "optimizer") == pytest.approx(2 * 6 * BLOCK_BYTES, rel=0.02)
    assert 6 * BLOCK_BYTES <= of_kind(ddp, "gradients") <= 7.1 * BLOCK_BYTES
    assert of_kind(fsdp, "optimizer") == pytest.approx(2 * 6 * BLOCK_BYTES / 4, rel=0.02)


def test_the_largest_batch_fits_and_each_remedy_is_within_the_limit(memory):
    flags = "net.py:blocks", "-d", "cuda", "-t", "train"
    found, text = memory(*flags, "--bs", "16384", "--limit", "4GB")
    assert found["fits"] is False and found["limit_bytes"] == 4 * 10**9
    accumulate, checkpoint, *_ = remedies = found["remedies"]
    assert all(remedy["total_bytes"] <= 4 * 10**9 for remedy in remedies)
    assert (accumulate["extra_flops"], accumulate["same_gradients"]) == (0, True)
    assert 0 < checkpoint["extra_flops"] < found["flops"] / 3 and "use_reentrant=False" in text
    best = found["largest_batch"]
    fitting, larger, _ = memory(*flags, "--bs", f"{best},{round(1.03 * best)}")
    assert fitting["total_bytes"] <= 4 * 10**9 < larger["total_bytes"]


def test_an_unchanged_cuda_script_is_predicted_and_writes_nothing(memory, shell):
    (shell.folder / "train.py").write_text(SCRIPT)
    found, text = memory("train.py", "-d", "cuda", "--limit", "8GB", "--", "--batch-size", "1024")
    wide_bytes = 4 * 1024 * 2**16
    assert found["batch_size"] == 1024 and of_kind(found, "activations") == pytest.approx(wide_bytes, rel=0.01)
    assert found["allocated_bytes"] == pytest.approx(3 * wide_bytes, rel=0.04)
    # Three wide tensors are alive at once, and fragmentation may cost a fourth.
    assert (
        found["fits"]
        and 3 <= (8e9 - found["total_bytes"] + found["reserved_bytes"]) / found["largest_batch"] / 2**18 < 4.1
    )
    assert "train.py:18" in text and not (shell.folder / "last.pt").exists()


def test_work_that_depends_on_values_is_refused_with_its_operator(memory, shell):
    error = shell("memory", "net.py:chooses", "-d", "cuda", "--json", "out.json", expect=1).stderr
    assert "aten::nonzero" in error and "net.py:14" in error and not (shell.folder / "out.json").exists()


@pytest.mark.parametrize("flags", [("--limit", "much"), ("--limit", "0GB"), ("--bs", "auto")])
def test_bad_flags_are_named(cli, flags):
    assert flags[0] in cli("memory", "resnet18", *flags, expect=2)


def test_the_prediction_for_a_cpu_is_what_a_run_finds(memory, shell):
    flags = "net.py:blocks", "-t", "train", "--bs", "512"
    predicted, _ = memory(*flags)
    assert "At the peak:" in shell("run", *flags, *QUICK[:-1]).stdout
    [result] = shell.results()
    assert result["peak"]["bytes"] == pytest.approx(predicted["allocated_bytes"], rel=0.01)
    assert of_kind(result["peak"], "other") < 0.01 * result["peak"]["bytes"]


@pytest.mark.usefixtures("memory")
def test_a_run_that_runs_out_of_memory_names_the_layer_and_a_batch_that_fits(shell):
    text = shell("run", "net.py:hog", "--bs", "4096", *QUICK, expect=1).stderr
    [result] = shell.results()
    failure, peak = result["failed_allocation"], result["peak"]
    assert (result["status"], failure["requested_bytes"], peak["layer"]) == ("oom", 2**42, "1")
    assert failure["where"].endswith("net.py:21") and of_kind(peak, "activations") == 4 * 4096 * 256
    assert failure["largest_batch"] == pytest.approx(failure["capacity_bytes"] / 2**30, abs=1.1)
    assert "in the forward of 1" in text and "Would fit" in text


@pytest.mark.usefixtures("memory")
def test_stress_names_a_leak_s_bytes_and_line(shell):
    text = shell("run", "net.py:leaks", "--stress", "1", *QUICK).stdout
    growth = shell.results()[0]["stress"]["growth"]
    line = 1 + next(number for number, each in enumerate(MODELS.splitlines()) if "# LEAK" in each)
    assert growth["bytes_per_step"] == 2**14 and growth["where"].endswith(f"net.py:{line}")
    assert f"net.py:{line}" in text


@pytest.mark.usefixtures("memory")
def test_a_comparison_names_the_part_that_grew(shell):
    for name, floats in (("old", 2**20), ("new", 2**24)):
        shell("run", "net.py:hog", "--bs", "2", *QUICK[:-1], "--json", f"{name}.json", HOG=str(floats))
    text = shell("compare", "old.json", "new.json", "--fail-on", "broken").stdout
    assert "temporary in 1" in text


def test_a_mixture_of_experts_is_predicted(memory):
    found, _ = memory("hf_Mixtral_small", "-d", "cuda", "-t", "train", "--bs", "1", "--seq-len", "32")
    assert of_kind(found, "optimizer") == pytest.approx(2 * of_kind(found, "parameters"), rel=0.02)


def test_a_local_config_is_read_from_its_folder_or_its_file(shell):
    config = {"architectures": ["GPT2LMHeadModel"], "n_embd": 64, "n_head": 2, "n_layer": 1, "vocab_size": 100}
    for folder, text in (("my run", json.dumps(config)), ("cut", "{"), ("empty", None)):
        (shell.folder / folder).mkdir()
        if text:
            (shell.folder / folder / "config.json").write_text(text, encoding="utf-8-sig")
    names = "hf:./my run", f"hf:{shell.folder}/my run/config.json"
    shell("memory", *names, "--json", "out")
    parameters = (100 + 1024 + 2) * 64 + 12 * 64**2 + 13 * 64
    for name, found in zip(names, json.loads((shell.folder / "out").read_text()), strict=True):
        stored = sum(part["bytes"] for part in found["parts"] if part["kind"] == "parameters")
        assert (found["model"], stored) == (name, 4 * parameters)
    assert "config.json is not JSON" in shell("memory", "hf:cut", expect=1).stderr
    assert "there is no config.json in ./empty" in shell("memory", "hf:./empty", expect=2).stderr
    for command in ("run", "install"):
        assert "Only `benchsuite memory` takes" in shell(command, names[0], expect=2).stderr


LOOP = """
import sys, torch
from torch import nn
from torch.utils.data import DataLoader

def main(lengths, accumulated, size):
    model = nn.Linear(1024, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for number, batch in enumerate(DataLoader(range(size * len(lengths)), size)):
        x = torch.ones(len(batch), lengths[number], 1024)
        model(x).sum().backward()
        del batch
        if number % accumulated == accumulated - 1:
            optimizer.step()

main(eval(sys.argv[1]), int(sys.argv[2]), int(sys.argv[4]))
"""


def looping(shell, lengths, accumulated=1):
    (shell.folder / "loop.py").write_text(LOOP)
    return "--", lengths, str(accumulated), "--batch", "16"


def test_a_late_long_sample_is_in_the_prediction(memory, shell):
    found, text = memory("loop.py", *looping(shell, "[*range(1, 12), 256, 1]"))
    assert found["allocated_bytes"] > 16 * 256 * 4096 and "the highest in all 13 steps" in text
    assert "needs more" in shell("memory", "loop.py", *looping(shell, "[1, 1]"), expect=1).stderr


def test_a_script_that_keeps_its_outputs_is_not_said_to_fit(memory, shell):
    keeping = LOOP.replace("del batch", "kept.append(x)").replace("def main", "kept = []\ndef main")
    arguments = looping(shell, "[1024] * 10**6")
    (shell.folder / "loop.py").write_text(keeping.replace("range(size * len(lengths))", "range(10**7)"))
    found, text = memory("loop.py", "--limit", "10000GB", *arguments)
    assert (found["fits"], found["largest_batch"]) == (None, None) and "Each step keeps 67.1 MB more" in text


def test_outputs_that_each_epoch_frees_are_no_leak(shell):
    freeing = LOOP.replace("del batch", "kept.append(x); time.sleep(0.004); number % 150 or kept.clear()")
    arguments = looping(shell, "[2] * 10**5")
    (shell.folder / "loop.py").write_text(freeing.replace("def main", "import time\nkept = []\ndef main"))
    shell("run", "loop.py", "--stress", "5", *QUICK, *arguments)
    assert shell.results()[0]["stress"]["growth"] is None


def test_a_script_that_accumulates_has_the_batch_size_of_its_loader(memory, shell):
    found, text = memory("loop.py", "--limit", "2GB", *looping(shell, "[1024] * 30", accumulated=3))
    assert found["batch_size"] == 16 and "A step has 3 batches" in text
    free_bytes = 2e9 - found["total_bytes"] + found["reserved_bytes"]
    assert found["largest_batch"] == pytest.approx(free_bytes / 2 / 2**22, rel=0.02)  # A new batch joins the old one.


def test_following_a_loop_in_a_function_keeps_no_batch_alive(shell):
    shell("run", "loop.py", "--processes", "1", "--steps", "3", *looping(shell, "[64] * 60"))
    [result] = shell.results()
    assert result["peak"]["bytes"] == pytest.approx(2 * 16 * 64 * 4096, rel=0.01)
