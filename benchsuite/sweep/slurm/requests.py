"""Builds sbatch options from the user's flags, or else from each model's needs, limited to what the partition has."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import ceil

from benchsuite.errors import UsageError, did_you_mean
from benchsuite.settings.durations import seconds_in
from benchsuite.sweep.memory import shortfall
from benchsuite.sweep.plan import Entry, Plan, SlurmOptions
from benchsuite.sweep.slurm import client
from benchsuite.sweep.slurm.client import Node

# benchsuite needs these sbatch options to monitor its jobs.
RESERVED = ("array", "job-name", "output", "error", "wrap", "wait", "parsable", "quiet", "test-only")
_GPU_OPTIONS = ("gres", "gpus", "gpus-per-node", "gpus-per-task")
# What sinfo reports as a node's memory on a cluster that does not schedule memory.
UNSCHEDULED_MB = 1


@dataclass(frozen=True)
class Request:
    """Entries with the same sbatch options, which can share a job array. An empty value is a flag without a value."""

    options: dict[str, str]
    entries: list[int]


def partition_nodes(options: SlurmOptions) -> list[Node]:
    client.require_slurm()
    nodes = client.nodes()
    wanted = options.sbatch.get("partition") or options.partition or os.environ.get("SBATCH_PARTITION")
    if not wanted:
        return [node for node in nodes if node.is_default]
    known = sorted({node.partition for node in nodes})
    for name in wanted.split(","):
        if name not in known:
            raise UsageError(
                f"There is no partition {name!r}.{did_you_mean(name, known)} Slurm has {', '.join(known)}."
            )
    return [node for node in nodes if node.partition in wanted.split(",")]


def within_memory(plan: Plan, nodes: Sequence[Node]) -> Plan:
    """Mark each CPU run as unsupported if no node has enough memory for it."""
    most_mb = max((node.memory_mb for node in nodes), default=0)

    def checked(entry: Entry) -> Entry:
        if entry.unsupported or entry.spec.device_type != "cpu":
            return entry
        return replace(entry, unsupported=shortfall(entry.spec, entry.need_gb, most_mb * 2**20, "the largest node"))

    return replace(plan, entries=list(map(checked, plan.entries))) if most_mb > UNSCHEDULED_MB else plan


def requests_for(plan: Plan, indices: Iterable[int], nodes: Sequence[Node]) -> list[Request]:
    assert plan.slurm is not None
    groups: dict[tuple[tuple[str, str], ...], list[int]] = defaultdict(list)
    for index in indices:
        if not plan.entries[index].unsupported:
            groups[tuple(_options(plan.entries[index], plan.slurm, nodes).items())].append(index)
    return [Request(dict(options), entries) for options, entries in groups.items()]


def _minutes(entry: Entry, given: SlurmOptions, nodes: Sequence[Node]) -> int:
    limits = [seconds_in(node.time_limit) for node in nodes]
    most = None if None in limits else max((limit // 60 for limit in limits if limit), default=None)
    if given.time_s is None:
        return min(entry.minutes, most or entry.minutes)
    minutes = ceil(given.time_s / 60)
    # Slurm would accept this, even with --test-only, and never start it. A QoS may lift the partition's limit.
    if most and minutes > most and not given.qos:
        raise UsageError(f"--time: {minutes} minutes is over the partition's time limit of {most}.")
    return minutes


def _options(entry: Entry, given: SlurmOptions, nodes: Sequence[Node]) -> dict[str, str]:
    on_gpu = entry.spec.device_type == "cuda"
    fitting = [node for node in nodes if node.has_gpus or not on_gpu]
    cpus = given.cpus or entry.spec.threads or min(entry.cpus, max((node.cpus for node in fitting), default=entry.cpus))
    memory_mb = 1024 * entry.memory_gb
    memory_mb = min(memory_mb, max((node.memory_mb for node in fitting), default=memory_mb))
    minutes = _minutes(entry, given, fitting)

    named = {"partition": given.partition, "account": given.account, "qos": given.qos, "constraint": given.constraint}
    options = {key: value for key, value in named.items() if value}
    options |= {"cpus-per-task": str(cpus), "time": str(minutes)}
    if given.mem or (memory_mb > UNSCHEDULED_MB and not any(key.startswith("mem-per-") for key in given.sbatch)):
        options["mem"] = given.mem or f"{memory_mb}M"
    gpus = given.gpus or (str(int(entry.spec.device.partition(":")[2] or 0) + 1) if on_gpu else "0")
    if gpus == "0" and on_gpu:
        raise UsageError(f"-d {entry.spec.device} needs a GPU, but --gpus is 0.")
    if gpus != "0" and not any(key in given.sbatch for key in _GPU_OPTIONS):
        options["gres"] = f"gpu:{gpus}"
    if given.exclusive:
        options["exclusive"] = ""
    return options | given.sbatch


def idle_gpu_hint(plan: Plan, nodes: Sequence[Node]) -> str | None:
    with_gpus = next((node.partition for node in nodes if node.has_gpus), None)
    if with_gpus and all(entry.spec.device == "cpu" for entry in plan.entries):
        return f"Hint: these runs use the CPU, although partition {with_gpus} has GPUs. Add -d cuda to use them."
    return None
