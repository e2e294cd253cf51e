"""What one job can get on the nodes of a sweep's partitions."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from benchsuite.errors import UsageError, did_you_mean
from benchsuite.settings.values import seconds_in
from benchsuite.sweep.plan import SlurmOptions
from benchsuite.sweep.slurm import client

_WORKING = {"IDLE", "ALLOCATED", "MIXED", "COMPLETING", "PLANNED", "CLOUD", "DYNAMIC_NORM", "POWERED_DOWN"}


class Node(NamedTuple):
    """A node in one partition. `minutes` is None if the partition has no time limit."""

    name: str
    partition: str
    is_default: bool
    takes_jobs: bool
    cpus: int
    cpus_per_core: int
    memory_mb: int
    minutes: int | None
    gpus: int
    gpu_types: frozenset[str]
    features: frozenset[str]
    cluster: str = ""
    state: str = ""


def clusters_of(options: SlurmOptions) -> str:
    """The value of --clusters that sbatch would use. It is empty for the local cluster."""
    variables = os.environ.get("SLURM_CLUSTERS") or os.environ.get("SBATCH_CLUSTERS", "")
    return options.sbatch.get("clusters") or options.sbatch.get("cluster") or variables


def partition_nodes(options: SlurmOptions) -> list[Node]:
    client.require_slurm()
    nodes: list[Node] = []
    known: set[str] = set()
    errors = []
    for cluster in client.each_cluster(clusters_of(options)):
        try:
            listed, records = client.show("partitions", cluster=cluster), client.show("nodes", cluster=cluster)
        except client.SlurmError as error:  # One cluster of several is enough, as it is for sbatch.
            errors.append(error)
            continue
        partitions = {record["PartitionName"]: record for record in listed if "PartitionName" in record}
        known.update(partitions)
        for record in records:
            names = record.get("Partitions", "").split(",") if "NodeName" in record else []
            nodes += [_node(record, partitions[name], cluster) for name in names if name in partitions]
    if errors and not known:
        raise errors[0]
    wanted = options.sbatch.get("partition") or options.partition or os.environ.get("SBATCH_PARTITION")
    if not wanted:
        return [node for node in nodes if node.is_default]
    for name in wanted.split(","):
        if name not in known:
            raise UsageError(
                f"There is no partition {name!r}.{did_you_mean(name, known)} Slurm has {', '.join(sorted(known))}."
            )
    return [node for node in nodes if node.partition in wanted.split(",")]


def _number(record: Mapping[str, str], key: str, otherwise: int) -> int:
    """Slurm leaves out a limit that is not set, or prints 0 or UNLIMITED."""
    value = record.get(key, "")
    return int(value) or otherwise if value.isdecimal() else otherwise


def cpus_per_core(node: Mapping[str, str]) -> int:
    """A site with SMT decides whether a CPU is a hardware thread or a core, so ThreadsPerCore does not tell."""
    cores = _number(node, "Sockets", 1) * _number(node, "CoresPerSocket", 1)
    return max(min(_number(node, "CPUTot", 1) // cores, _number(node, "ThreadsPerCore", 1)), 1)


def _node(node: Mapping[str, str], partition: Mapping[str, str], cluster: str) -> Node:
    """Jobs cannot have the cores and the memory that are kept for the system."""
    per_core = cpus_per_core(node)
    cpus = _number(node, "CPUEfctv", _number(node, "CPUTot", 1) - per_core * _number(node, "CoreSpecCount", 0))
    memory_mb = _number(node, "RealMemory", 1) - _number(node, "MemSpecLimit", 0)
    gpus = re.findall(r"(?:^|,)gpu:(?:([^:,(]+):)?(?:no_consume:)?(\d+)(?=$|[,(])", node.get("Gres", ""))
    limit_s = seconds_in(partition.get("MaxTime", ""))
    return Node(
        name=node["NodeName"],
        partition=partition["PartitionName"],
        is_default=partition.get("Default") == "YES",
        takes_jobs=partition.get("State") == "UP" and set(node.get("State", "").split("+")) <= _WORKING,
        cpus=min(cpus, _number(partition, "MaxCPUsPerNode", cpus)),
        cpus_per_core=per_core,
        memory_mb=min(memory_mb, _number(partition, "MaxMemPerNode", memory_mb)),
        minutes=limit_s // 60 if limit_s else None,
        gpus=sum(int(count) for _, count in gpus),
        gpu_types=frozenset(kind for kind, _ in gpus),
        features=frozenset(node.get("AvailableFeatures", "").split(",")),
        cluster=cluster,
        state=node.get("State", ""),
    )
