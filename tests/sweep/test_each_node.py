"""Ranks on two nodes, and --each-node, on a real, private Slurm cluster."""

import pytest
from cluster import Cluster, why_not
from parallel import TWO, write_files

pytestmark = [pytest.mark.slurm, pytest.mark.skipif(bool(why_not()), reason=why_not() or "")]

SLURM = ("--slurm", "--mem", "2G")
# Its step takes far longer on node2 than any stall of the machine. test_nodes.py has small differences, simulated.
SLOW_ON_NODE2 = """
import os, time, torch

class Net(torch.nn.Linear):
    def forward(self, x):
        time.sleep(0.3 if os.environ.get("SLURMD_NODENAME") == "node2" else 0.03)
        return super().forward(x)

def make(batch_size):
    return Net(4, 4), torch.ones(batch_size, 4)
"""


@pytest.fixture(scope="module")
def cluster():
    with Cluster(port=16917) as cluster:
        yield cluster


@pytest.fixture
def slurm(cluster, shell):
    write_files(shell)
    with cluster.used_by(shell):
        yield cluster


def test_a_straggler_is_named_with_its_node(shell, slurm):
    (shell.folder / "slow.py").write_text(SLOW_ON_NODE2)
    printed = shell("run", "slow.py:make", *TWO, "--nodes", "2", *SLURM).stdout
    [result] = shell.results()
    assert [rank["hostname"] for rank in result["distributed"]["ranks"]] == ["node1", "node2"]
    assert "rank 1 on node2 holds the others up" in printed and "--nodes=2 --ntasks-per-node=1" in printed
    assert result["profile"] and result["machine"]["threads"] == 1


@pytest.mark.parametrize(("fault", "cause"), [("killed", "was killed by SIGKILL"), ("hangs", "was at net.py")])
def test_a_fault_on_the_other_node_ends_the_job(shell, slurm, fault, cause):
    flags = ("--nodes", "2", *SLURM, "--timeout", "35", "--env", f"FAULT={fault}")
    shell("run", "net.py:make", *TWO, *flags, expect=1)
    assert f"rank 1 on node2 {cause}" in shell.results()[0]["error"]
    shell.assert_nothing_left()


def test_a_slow_node_is_found(shell, slurm):
    (shell.folder / "slow.py").write_text(SLOW_ON_NODE2)
    flags = ("--each-node", "--threads", "1", "--warmup", "1", "--steps", "3", "--no-profile")
    printed = shell("run", "slow.py:make", *SLURM, *flags).stdout
    assert [result["machine"]["slurm"]["node"] for result in shell.results()] == ["node1", "node2"]
    assert "node2 is slow: its step takes" in printed and "node1 is" not in printed
    assert (
        "node2 computes slowly"
        in shell("report", "latest", "-o", "page.html").stdout + (shell.folder / "page.html").read_text()
    )


def test_a_drained_node_is_listed(shell, slurm):
    slurm("scontrol", "update", "nodename=node1", "state=drain", "reason=test")
    try:
        printed = shell("run", "collectives", *SLURM, "--each-node", "--processes", "1", "--budget", "0.1").stdout
    finally:
        slurm.resume("node1")
    assert (
        shell.statuses() == ["unsupported", "ok"] and "node1 was not reached: Slurm shows it as IDLE+DRAIN" in printed
    )


def test_the_requests(shell, slurm):
    def plan(*flags, expect=0):
        done = shell("run", "resnet18", "--slurm", "--dry-run", *flags, expect=expect)
        return done.stdout + done.stderr

    each_gpu = plan("--each-node", "-d", "cuda")
    assert "Plan: 4 run(s)" in each_gpu and each_gpu.count("2 job(s) with") == each_gpu.count("--gres=gpu:2") == 2
    assert "Plan: 1 run(s)" in plan("--each-node", "--nodelist", "node[2]")
    assert "has no node 'node3'" in plan("--each-node", "--nodelist", "node[1-3]", expect=2)
    scaling = plan("-d", "cuda", "--ranks", "1,2,4", "--nodes", "2")
    assert scaling.count("--gres=gpu:2") == 2 and scaling.count("--nodes=2") == 1
    assert "Slurm refuses" in plan("-d", "cuda", "--ranks", "3", expect=1)
    assert "Slurm refuses" in plan("--ranks", "3", "--nodes", "3", expect=1)


def test_ranks_on_two_nodes_share_their_writes_and_keep_none(shell, slurm):
    (shell.folder / "best").write_text("trained")
    saving = (
        "rank or open('best', 'w').write('new'); dist.barrier(); assert open('best').read() == 'new'\nclass Samples"
    )
    script = shell.folder / "train.py"
    script.write_text(script.read_text().replace("class Samples", saving))
    shell("run", "train.py", *TWO, "--nodes", "2", *SLURM, "--no-profile")
    assert (shell.folder / "best").read_text() == "trained" and not list(shell.folder.rglob(".benchsuite-*"))
