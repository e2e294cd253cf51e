"""Ranks on CUDA devices. A real machine may have only one."""

import pytest
import torch
from parallel import write_files

pytestmark = pytest.mark.gpu
FEW = ("-d", "cuda", "--processes", "1", "--warmup", "2", "--steps", "5")


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_one_rank_on_nccl(shell, parallel):
    write_files(shell)
    shell("run", "net.py:make", "--ranks", "1", "--parallel", parallel, *FEW)
    [result] = shell.results()
    [rank] = result["distributed"]["ranks"]
    assert (result["distributed"]["backend"], result["distributed"]["parallel"]) == ("nccl", parallel)
    assert rank["device_uuid"] == result["machine"]["device_uuid"] and rank["peak_bytes"] > 0
    assert rank["compute_ms"] > 45 and result["profile"]["layers"][0]["backward_ms"] > 0


@pytest.mark.null_gpu
@pytest.mark.parametrize(("parallel", "rows"), [("ddp", {"all_reduce"}), ("fsdp", {"all_gather", "reduce_scatter"})])
def test_each_rank_has_its_own_gpu_and_nccl_s_kernels_are_communication(shell, parallel, rows):
    write_files(shell)
    shell("run", "net.py:make", "--ranks", "2", "--parallel", parallel, *FEW, NULLGPU_COUNT="2")
    [result] = shell.results()
    first, second = result["distributed"]["ranks"]
    assert first["device_uuid"] != second["device_uuid"] and first["communication_ms"] > 0
    profile = result["profile"]
    assert profile["communication_ms"].keys() == rows
    assert (
        sum(profile["communication_ms"].values()) >= sum(row["collective_ms"] for row in profile["device_activity"]) > 0
    )


@pytest.mark.null_gpu
def test_the_collectives_run_at_each_size(shell):
    shell("run", "collectives", *FEW, "--budget", "0.1", NULLGPU_COUNT="2")
    assert len(shell.results()[0]["collectives"]) == 30


def test_more_ranks_than_gpus_are_refused(shell):
    ranks = torch.cuda.device_count() + 1
    assert "need as many GPUs" in shell("run", "resnet18", "--ranks", ranks, *FEW, expect=2).stderr


@pytest.mark.real_gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_name_their_straggler_and_time_their_collectives(shell):
    write_files(shell)
    shell("run", "net.py:make", "collectives", "--ranks", "2", *FEW, "--env", "FAULT=slow")
    model, links = shell.results()
    first, second = model["distributed"]["ranks"]
    assert first["device_uuid"] != second["device_uuid"] and model["distributed"]["straggler"] == 1
    assert first["waiting_ms"] == pytest.approx(50, rel=0.2) and model["profile"]["communication_ms"]["all_reduce"] > 40
    assert links["collectives"][-1]["bus_bytes_per_s"] > 1e9


LOSES_KERNELS = """
import os, torch
from toys import Doing

steps = []

def lose_in_every_third_step():
    steps.append(None)
    loses = os.environ["RANK"] == os.environ["LOSER"] and len(steps) % 3 == 0
    os.environ["NULLGPU_DROP"] = "spin" if loses else "nothing"
    torch.cuda._sleep(1000)
    os.environ["NULLGPU_DROP"] = "nothing"

def make(size):
    return torch.nn.Sequential(torch.nn.Linear(4, 4), Doing(lose_in_every_third_step)), torch.ones(size, 4)
"""


@pytest.mark.null_gpu
@pytest.mark.parametrize("loser", "01")
def test_ranks_repeat_a_step_together_if_one_loses_a_kernel(shell, loser):
    (shell.folder / "net.py").write_text(LOSES_KERNELS)
    shell("run", "net.py:make", "--ranks", "2", "--profile", "--timeout", "60", *FEW, NULLGPU_COUNT="2", LOSER=loser)
    [result] = shell.results()
    assert result["profile"]["layers"][1]["operators"] and result["probes"]


@pytest.mark.null_gpu
def test_a_collective_waits_for_the_slow_rank_and_nccl_is_recorded(shell):
    write_files(shell)
    shell("run", "net.py:make", "--ranks", "2", *FEW, "--env", "FAULT=slow", NULLGPU_COUNT="2", NCCL_ALGO="Ring")
    [result] = shell.results()
    assert result["distributed"]["ranks"][0]["waiting_ms"] > 25 and result["distributed"]["straggler"] == 1
    machine = result["machine"]
    assert machine["env"]["NCCL_ALGO"] == "Ring" and machine["torch_build"]["cudnn"] and machine["torch_build"]["nccl"]


@pytest.mark.null_gpu
def test_each_rank_s_part_of_a_collective_is_aligned(shell):
    shell("run", "collectives", "--ranks", "3", *FEW, "--budget", "0.1", NULLGPU_COUNT="3")
    assert {each["size_bytes"] % (3 * 16) for each in shell.results()[0]["collectives"]} == {0}
