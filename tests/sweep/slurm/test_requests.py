"""The default requests, for partitions with several kinds of node."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from reported import make_plan

from benchsuite.machine import host
from benchsuite.results.spec import RunSpec
from benchsuite.sweep.plan import Axes, SlurmOptions
from benchsuite.sweep.slurm import requests
from benchsuite.sweep.slurm.nodes import Node, cpus_per_core

NODE = Node("n", "main", True, True, 64, 1, 2**20, None, 0, frozenset(), frozenset())
PLAN = make_plan(Axes(models=["hf_Bert"], tests=["train"], batch_sizes=[64]), RunSpec(model=""), SlurmOptions())
nodes = st.builds(
    NODE._replace,
    cpus=st.sampled_from([2, 4, 64]),
    cpus_per_core=st.sampled_from([1, 2]),
    memory_mb=st.integers(500, 2**20),
    minutes=st.none() | st.integers(1, 600),
)


def request(nodes, **given):
    (only,) = requests.requests_for(replace(PLAN, slurm=SlurmOptions(**given)), [0], nodes)
    return only.options


@given(st.lists(nodes, min_size=1, max_size=4))
def test_one_node_meets_the_whole_request(nodes):
    options = request(nodes)
    cpus, memory_mb, minutes = int(options["cpus-per-task"]), int(options["mem"][:-1]), int(options["time"])
    assert any(
        cpus <= node.cpus and memory_mb <= node.memory_mb and minutes <= (node.minutes or minutes) for node in nodes
    )


@pytest.mark.parametrize(
    "given", [{"constraint": "small"}, {"constraint": "small|tiny"}, {"gpus": "t4:1"}, {"time_s": 3600}]
)
def test_only_nodes_that_meet_the_flags_count(given):
    small = NODE._replace(memory_mb=3000, features=frozenset(["small"]), gpus=1, gpu_types=frozenset(["t4"]))
    large = NODE._replace(gpus=8, gpu_types=frozenset(["h100"]), minutes=30)
    assert request([large, small], **given)["mem"] == "3000M"


def test_a_model_gets_whole_cores():
    smt = [NODE._replace(cpus_per_core=2)]
    asked = [request(smt), request([NODE]), request(smt, sbatch={"hint": "nomultithread"}), request(smt, cpus=3)]
    assert [options["cpus-per-task"] for options in asked] == ["8", "4", "4", "3"]


@pytest.mark.parametrize(("cpus", "expected"), [("32", 2), ("16", 1)])
def test_a_cpu_is_a_hardware_thread_or_a_core_as_the_site_chose(cpus, expected):
    assert cpus_per_core({"CPUTot": cpus, "Sockets": "2", "CoresPerSocket": "8", "ThreadsPerCore": "2"}) == expected


def test_hardware_threads_of_one_core_count_once(tmp_path, monkeypatch):
    for cpu, siblings in enumerate(["0,2", "1,3", "0,2", "1,3"]):
        (tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text(siblings)
    monkeypatch.setattr(host, "CPUS", tmp_path)
    for cpus, cores in (([0, 2], 1), ([0, 1], 2), ([0, 9], None)):
        monkeypatch.setattr(host, "affinity", cpus.copy)
        assert host.usable_physical_cores() == cores


def test_the_last_job_is_small_and_keeps_the_place_of_the_runs():
    options = request([NODE], partition="gpu", account="a", gpus="2", exclusive=True, sbatch={"hold": "", "nodes": "2"})
    small, _ = requests.last_job_options([requests.Request(options, [0])])
    assert small == {"partition": "gpu", "account": "a", "cpus-per-task": "1", "time": "15", "mem": "2048M"}


@pytest.mark.parametrize(("size", "least_gib"), [(7000, 4.6), (30_000, 17), ("auto", 24)])
def test_the_host_has_room_to_build_a_gpu_s_batch(size, least_gib):
    axes = Axes(models=["resnet18"], tests=["eval"], devices=["cuda"], batch_sizes=[size])
    plan = make_plan(axes, RunSpec(model=""), SlurmOptions())
    (only,) = requests.requests_for(plan, [0], [NODE._replace(gpus=1)])
    assert int(only.options["mem"][:-1]) > least_gib * 1024
