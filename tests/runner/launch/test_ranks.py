"""Real ranks on gloo."""

import json
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
from commands import WRITES, finish
from parallel import TWO, write_files
from pytest import approx
from reported import make_plan

from benchsuite import load_profile
from benchsuite.errors import UsageError
from benchsuite.results.spec import RunSpec
from benchsuite.runner.launch import ranks
from benchsuite.sweep import planning
from benchsuite.sweep.plan import Axes


@pytest.fixture
def shell(shell):
    write_files(shell)
    shell.env["PAUSE_MS"] = "5"
    return shell


@pytest.fixture
def slow_steps(shell):
    """Ranks really wait for each other, so their time cannot be simulated. Noise cannot hide this delay."""
    shell.env["PAUSE_MS"] = "120"


def assert_waits_for_rank_1(result, delay_ms, layer):
    found = result["distributed"]
    assert (found["straggler"], found["delay"]["layer"], found["backend"]) == (1, layer, "gloo")
    first, second = found["ranks"]
    assert first["waiting_ms"] == approx(delay_ms, rel=0.25) and second["waiting_ms"] == 0
    assert second["compute_ms"] - first["compute_ms"] == approx(first["waiting_ms"], abs=1e-3)
    assert first["communication_ms"] > 0


@pytest.mark.parametrize(("parallel", "rows"), [("ddp", {"all_reduce"}), ("fsdp", {"all_gather", "reduce_scatter"})])
def test_a_slow_rank_is_named_with_its_layer(shell, slow_steps, parallel, rows):
    flags = ("--parallel", parallel, "--bs", "3", "--env", "FAULT=slow", "--profile")
    printed = shell("run", "net.py:make", *TWO, *flags).stdout
    [result] = shell.results()
    assert_waits_for_rank_1(result, 120, "pause")
    host, timing = result["machine"]["hostname"], result["timing"]
    assert f"Straggler:    rank 1 on {host} holds the others up" in printed
    assert (result["distributed"]["parallel"], result["spec"]["test"]) == (parallel, "train")
    assert all(rank["hostname"] == host and rank["peak_bytes"] > 0 for rank in result["distributed"]["ranks"])
    assert timing["median_ms"] > 240 and timing["samples_per_s"] == approx(6000 / timing["median_ms"])

    profile = result["profile"]
    assert rows <= profile["communication_ms"].keys() and all(f"(communication {row})" in printed for row in rows)
    layers = {layer["path"]: layer for layer in profile["layers"]}
    assert layers["blocks.0.0"]["forward_flops"] == 2 * 3 * 128 * 128
    # Rank 0 waits for rank 1, and no layer gets that time.
    assert layers["pause"]["forward_ms"] == approx(120, rel=0.2) and sum(profile["communication_ms"].values()) > 85
    assert layers[""]["forward_ms"] + layers[""]["backward_ms"] + profile["outside_ms"] == approx(profile["step_ms"])
    assert profile["unattributed_ms"] < 0.05 * profile["step_ms"]
    [file] = (path for path in shell.folder.glob("results/*/*.json") if ".trace" not in path.suffixes)
    assert "(communication" in load_profile(file).query(step=2).text()


def test_a_script_runs_as_under_torchrun_and_its_slow_loader_is_named(shell, slow_steps):
    printed = shell("run", "train.py", *TWO, "--env", "FAULT=loader").stdout
    [result] = shell.results()
    assert_waits_for_rank_1(result, 120, "(data)")
    assert "in its DataLoader" in printed and result["distributed"]["parallel"] == "ddp"
    assert result["timing"]["samples_per_s"] == approx(8000 / result["timing"]["mean_ms"])
    assert result["profile"]["communication_ms"]["all_reduce"] > 75


def test_ranks_agree_on_their_steps_even_in_a_short_script_and_under_stress(shell):
    shell("run", "train.py", "--ranks", "2", "--processes", "1", "--", "40")
    shell("run", "net.py:with_unused", "--ranks", "2", "--processes", "2", "--budget", "0.3", "--stress", "0.5")
    script, model = shell.results()
    assert any("ended after 40 step(s)" in text for text in script["warnings"]) and script["profile"]
    assert model["stress"]["stretches"] and len(model["timing"]["samples_ms"]) == 2


@pytest.mark.parametrize("function", ["own_step", "own_ddp"])
def test_an_own_step_averages_its_gradients(shell, function):
    shell("run", f"net.py:{function}", *TWO, *WRITES, "--no-profile")
    assert (shell.folder / "gradient0").read_text() == (shell.folder / "gradient1").read_text()


def test_code_that_does_not_fit_its_flags_says_so(shell):
    (shell.folder / "alone.py").write_text("from net import *\nnet = Net()\nwhile True: net(torch.ones(128))")
    assert "does not call init_process_group" in shell("run", "alone.py", *TWO, expect=1).stderr
    assert "Add --ranks N." in shell("run", "train.py", expect=1).stderr
    printed = shell("run", "net.py:own_step", "net.py:own_ddp", *TWO, "--parallel", "fsdp", expect=1).stdout
    assert "Call fully_shard in its code" in printed and "communicates by itself" in printed


@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [
        ("raises", "failed", ": IndexError: list index out of range"),
        ("killed", "crashed", " was killed by SIGKILL"),
        ("exits", "crashed", " exited with status 3"),
        ("oom", "oom", ": RuntimeError"),
        ("hangs", "timeout", " was at net.py:"),
        ("stopped", "timeout", " did not answer"),
    ],
)
def test_the_first_rank_to_fail_is_named(shell, fault, status, cause):
    process = shell.start("run", "net.py:make", *TWO, *WRITES, "--timeout", "12", "--env", f"FAULT={fault}")
    shell.reached("reached")
    since = time.monotonic()
    finish(process, 1)
    assert time.monotonic() - since < 25
    [result] = shell.results()
    assert (result["status"], result["timing"], result["distributed"]) == (status, None, None)
    assert f"rank 1 on {result['machine']['hostname']}{cause}" in result["error"] and "rank 0" not in result["error"]


def test_a_script_that_closes_its_group_as_it_fails_does_not_blame_its_peer(shell):
    shell("run", "train.py", *TWO, "--env", "FAULT=raises", expect=1)
    assert shell.results()[0]["error"].startswith("rank 1 on ") and "IndexError" in shell.results()[0]["error"]


def test_two_jobs_listen_on_loopback_and_on_ports_of_their_own_and_end_with_their_controllers(shell):
    ports, processes = [], []
    for name in ("a", "b"):
        (shell.folder / name).mkdir()  # Its own locks, so that it does not wait for the other.
        flags = ("--env", "FAULT=hangs", "--results-dir", name, *WRITES)
        processes.append(shell.start("run", "net.py:make", *TWO, *flags, TMPDIR=str(shell.folder / name)))
        shell.reached("reached")
        (shell.folder / "reached").unlink()
        tree = [controller := psutil.Process(processes[-1].pid), *controller.children(recursive=True)]
        listening = {each.laddr for one in tree for each in one.net_connections() if each.status == "LISTEN"}
        assert len(listening) >= 3 and {address.ip for address in listening} <= {"127.0.0.1", "::1"}
        ports.append({address.port for address in listening})
    assert ports[0].isdisjoint(ports[1])
    processes[0].send_signal(signal.SIGINT)
    processes[1].kill()
    finish(processes[0], 130)
    shell.assert_nothing_left()


def test_scaling_and_comparisons(shell):
    flags = ("net.py:make", "--processes", "2", "--warmup", "1", "--steps", "3", "--no-profile")
    printed = shell("run", *flags, "--ranks", "1,2").stdout
    one, two = shell.results()
    efficiency = two["timing"]["samples_per_s"] / one["timing"]["samples_per_s"] / 2
    assert "Scaling of net.py:make train cpu" in printed and f" {efficiency:.0%} " in printed
    again = finish(shell.start("run", *flags, "--ranks", "2", "--baseline", "latest", "--threshold", "50%")).stdout
    assert "had no baseline" not in again and shell.results()[2]["baseline"]["id"] == two["id"]
    assert "ranks=2" in shell("history", "results").stdout + shell("compare", "results", "latest").stdout


def test_ab_pairs_two_jobs(shell, slow_steps):
    flags = (
        "--ranks",
        "2",
        "--b=--env FAULT=slow",
        "--processes",
        "3",
        "--warmup",
        "1",
        "--steps",
        "2",
        "--json",
        "ab.json",
    )
    shell("ab", "net.py:make", *flags, expect=3)
    [found] = json.loads((shell.folder / "ab.json").read_text())
    assert found["ratio"] == approx(1.9, rel=0.15) and found["layers"][0]["path"] == "(communication all_reduce)"


def test_the_collectives_have_the_bandwidths_of_nccl_tests(shell):
    printed = shell("run", "collectives", "--ranks", "3", "--processes", "1", "--budget", "0.1").stdout
    [result] = shell.results()
    factors = {"all_reduce": 4 / 3, "all_gather": 2 / 3, "reduce_scatter": 2 / 3, "all_to_all": 2 / 3, "broadcast": 1}
    assert {each["name"] for each in result["collectives"]} == factors.keys() and "Bus bandwidth" in printed
    for each in result["collectives"]:
        assert each["bus_bytes_per_s"] == approx(each["size_bytes"] / each["ms"] * 1000 * factors[each["name"]])
    timing = result["timing"]
    assert timing["throughput"] == approx(2**23 * 4 / 3 / timing["median_ms"] / 1e6, rel=1e-4)


def test_a_folder_of_traces_from_torchrun(shell, cli):
    shutil.rmtree(traces := shell.folder / "traces", ignore_errors=True)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [
        "env",
        "FAULT=slow",
        "PAUSE_MS=120",
        "GLOO_SOCKET_IFNAME=lo",
        *torchrun,
        "--nproc-per-node=2",
        "train.py",
        "8",
        traces,
    ]
    subprocess.run(command, cwd=shell.folder, check=True, capture_output=True)
    (traces / "config.json").write_text("{}")
    cli("import", traces, "--bs", "4")
    [result] = shell.results()
    assert_waits_for_rank_1(result, 120, "Net_0.Pause_0")
    assert result["timing"]["samples_per_s"] == approx(8000 / result["timing"]["mean_ms"])

    first, second = traces.glob("*.trace.json")
    shutil.copy(first, traces / "again.json")
    assert "Keep one trace for each rank" in cli("import", traces, expect=2)
    first.unlink(), second.unlink()
    assert "Only 1 of 2 ranks have a trace" in cli("import", traces)
    (traces / "again.json").unlink()
    assert "has no trace of a rank" in cli("import", traces, expect=2)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("resnet18 --ranks 2 -t eval", "--ranks is for -t train"),
        ("resnet18 --ranks 65536", "ranks are too many"),
        ("resnet18 --ranks 2 -d cuda --env CUDA_VISIBLE_DEVICES=", "2 rank(s) need as many GPUs"),
        ("resnet18 --ranks 2 -d cuda:1", "Ranks need -d cpu or -d cuda"),
        ("resnet18 --ranks 2 --nodes 2", "needs a Slurm cluster"),
        ("resnet18 --ranks 3 --nodes 2", "cannot be divided equally"),
        ("resnet18 --ranks 2 --bs auto", "--bs auto cannot go with ranks"),
        ("resnet18 --ranks 2 --accuracy", "--accuracy cannot go with ranks"),
        ("resnet18 --parallel fsdp", "Add --ranks N"),
        ("resnet18 --each-node", "Add --slurm"),
        ("resnet18 --slurm --nodelist a", "--nodelist is for --each-node"),
        ("collectives --ranks 1", "at least 2 ranks"),
        ("train.py --ranks 2 --parallel ddp", "--parallel is not for a script"),
    ],
)
def test_what_cannot_work_is_refused_before_it_starts(cli, tmp_path, flags, cause):
    assert cause in cli("run", *flags.split(), expect=2)
    assert not (tmp_path / "results").exists()


def test_a_node_s_name_becomes_one_address(monkeypatch):
    monkeypatch.setattr(ranks, "answer_of", lambda *words: "NodeAddr=localhost" if "node" in words else "")
    assert ranks.node_address() == "127.0.0.1"


def test_nvidia_smi_does_not_count_the_gpus_of_rocm(monkeypatch):
    monkeypatch.setattr("benchsuite.machine.nvidia.visible", lambda *_: [])
    entries = make_plan(
        Axes(models=["resnet18"], tests=["train"], devices=["cuda"]), RunSpec(model="", ranks=2)
    ).entries
    with pytest.raises(UsageError, match="need as many GPUs"):
        planning.check_ranks(entries, on_slurm=False)
    monkeypatch.setattr(planning, "version_of", lambda _: "2.11.0+rocm7.1")
    planning.check_ranks(entries, on_slurm=False)
