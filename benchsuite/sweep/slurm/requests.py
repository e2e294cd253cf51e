"""Builds sbatch options from the user's flags, or else from each model's needs, limited to what one node has."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil

from benchsuite.errors import UsageError
from benchsuite.settings.values import seconds_in
from benchsuite.sweep.memory import shortfall
from benchsuite.sweep.plan import Entry, Plan, SlurmOptions
from benchsuite.sweep.slurm.nodes import Node, clusters_of

# benchsuite needs these sbatch options to monitor its jobs.
RESERVED = ("array", "job-name", "output", "error", "wrap", "wait", "parsable", "quiet", "test-only")
_GPU_OPTIONS = ("gres", "gpus", "gpus-per-node", "gpus-per-task")
# What Slurm reports as a node's memory on a cluster that does not schedule memory.
UNSCHEDULED_MB = 1
LAST_JOB_MINUTES, LAST_JOB_MB = 15, 2048
# The last job measures nothing, so it needs none of the runs' resources, and it has its own start time.
_ONLY_FOR_RUNS = re.compile(
    r"(gres|gpu|cpus|mem|ntasks|tres|node|time|core|sockets|threads|mincpus|licenses|exclusive|tmp|bb).*"
    r"|hold|begin|dependency|deadline"
)


@dataclass(frozen=True)
class Request:
    """Entries with the same sbatch options, which can share a job array. An empty value is a flag without a value."""

    options: dict[str, str]
    entries: list[int]


def within_memory(plan: Plan, nodes: Sequence[Node]) -> Plan:
    """Mark each CPU run as unsupported if no node has enough memory for it."""
    most_mb = max((node.memory_mb for node in nodes), default=0)

    def checked(entry: Entry) -> Entry:
        if not entry.runs or entry.spec.device_type != "cpu":
            return entry
        return replace(entry, unsupported=shortfall(entry.spec, entry.need_gb, most_mb * 2**20, "the largest node"))

    return replace(plan, entries=list(map(checked, plan.entries))) if most_mb > UNSCHEDULED_MB else plan


def requests_for(plan: Plan, indices: Iterable[int], nodes: Sequence[Node]) -> list[Request]:
    assert plan.slurm is not None
    kinds = list(dict.fromkeys(node._replace(name="", state="") for node in nodes))
    by_name = {node.name: node for node in nodes}
    groups: dict[tuple[tuple[str, str], ...], list[int]] = defaultdict(list)
    for index in indices:
        if (entry := plan.entries[index]).runs:
            own = [by_name[name] for name in (entry.spec.node or "").split(",") if name in by_name]
            groups[tuple(_options(entry, plan.slurm, own or kinds).items())].append(index)
    return [Request(dict(options), entries) for options, entries in groups.items()]


def _megabytes(size: str) -> float:
    found = re.match(r"(\d+)([KMGT]?)", size.upper())
    return int(found[1]) * 1024.0 ** ("KMGT".index(found[2] or "M") - 1) if found else 0


def fits(options: Mapping[str, str], node: Node) -> bool:
    """False only if the node certainly cannot run the job. Slurm judges the options that are not read here."""
    gpus = next(filter(None, map(options.get, _GPU_OPTIONS)), "")
    gpu = re.fullmatch(r"(?:gpu:)?(?:([^:,]+):)?(\d+)", gpus) if "gres" not in options or gpus[:4] == "gpu:" else None
    cpus, constraint = options.get("cpus-per-task", ""), options.get("constraint", "")
    has_features = all if "&" in constraint else any
    return not (
        (cpus.isdecimal() and int(cpus) > node.cpus)
        or (UNSCHEDULED_MB < node.memory_mb < _megabytes(options.get("mem", "")))
        or (gpu and (int(gpu[2]) > node.gpus or (gpu[1] and gpu[1] not in node.gpu_types)))
        or (
            re.fullmatch(r"[\w.&-]+|[\w.|-]+", constraint)
            and not has_features(name in node.features for name in re.split(r"[&|]", constraint))
        )
    )


def _given_options(entry: Entry, given: SlurmOptions) -> dict[str, str]:
    on_gpu = entry.spec.device_type == "cuda"
    spec = entry.spec
    needed = max(int(spec.device.partition(":")[2] or 0) + 1, spec.ranks_per_node, entry.gpus)
    gpus = given.gpus or (str(needed) if on_gpu else "0")
    if on_gpu and spec.ranks and 0 < int(gpus.rpartition(":")[2]) < needed:
        raise UsageError(f"{needed} ranks on each node need as many GPUs, but --gpus is {gpus}.")
    if gpus == "0" and on_gpu:
        raise UsageError(f"-d {entry.spec.device} needs a GPU, but --gpus is 0.")
    named = {
        "clusters": clusters_of(given),
        "partition": given.partition,
        "account": given.account,
        "qos": given.qos,
        "constraint": given.constraint,
        "cpus-per-task": given.cpus,
        "time": given.time_s and ceil(given.time_s / 60),
        "mem": given.mem,
        "gres": gpus != "0" and not any(key in given.sbatch for key in _GPU_OPTIONS) and f"gpu:{gpus}",
    }
    options = {key: str(value) for key, value in named.items() if value}
    if given.exclusive:
        options["exclusive"] = ""
    options |= {key: value for key, value in given.sbatch.items() if key != "cluster"}
    if spec.nodes > 1:  # Each node's one task starts its ranks.
        options |= {"nodes": str(spec.nodes), "ntasks-per-node": "1"}
    return options | ({"nodelist": spec.node} if spec.node else {})


def _with_enough_time(nodes: Sequence[Node], given: SlurmOptions) -> Sequence[Node]:
    minutes = ceil((given.time_s or 0) / 60)
    enough = [node for node in nodes if node.minutes is None or node.minutes >= minutes]
    # Slurm would accept this, even with --test-only, and never start it. A QoS may lift the partition's limit.
    if nodes and not enough and not given.qos:
        most = max(node.minutes or 0 for node in nodes)
        raise UsageError(f"--time: {minutes} minutes is over the partition's time limit of {most}.")
    return enough or nodes


def _options(entry: Entry, given: SlurmOptions, nodes: Sequence[Node]) -> dict[str, str]:
    """The defaults are cut down to the one node that meets them best. Limits of several nodes might fit none."""
    options = _given_options(entry, given)
    if "clusters" in options and nodes:  # Only those that answer and have the partition.
        options["clusters"] = ",".join(dict.fromkeys(node.cluster for node in nodes))
    memory_mb, minutes, cores = 1024 * entry.memory_gb, entry.minutes, entry.cpus
    threads = (entry.spec.threads or 1) * entry.spec.ranks_per_node
    cores = threads if entry.spec.threads else cores
    counts_cores = options.get("hint") in ("nomultithread", "compute_bound") or options.get("threads-per-core") == "1"

    def offer(node: Node) -> tuple[int, int, int]:
        return (
            memory_mb if "mem" in options else min(memory_mb, node.memory_mb),
            minutes if "time" in options else min(minutes, node.minutes or minutes),
            min(cores, max(node.cpus // node.cpus_per_core, 1)),
        )

    if usable := _with_enough_time([node for node in nodes if fits(options, node)] or nodes, given):
        best = max(usable, key=lambda node: (offer(node), node.cpus_per_core))
        memory_mb, minutes, cores = offer(best)
        cpus_per_core = 1 if counts_cores else best.cpus_per_core
        # More threads than cores can still have a hardware thread each. Slurm refuses a request beyond that.
        cpus = max(min(cores * cpus_per_core, best.cpus), threads)
    else:
        cpus = cores
    defaults = {"cpus-per-task": str(cpus), "time": str(minutes)}
    if memory_mb > UNSCHEDULED_MB and not any(key.startswith("mem-per-") for key in options):
        defaults["mem"] = f"{memory_mb}M"
    return defaults | options


def minutes_of(options: Mapping[str, str]) -> int:
    """0 for a job without a time limit."""
    return ceil((seconds_in(options["time"]) or 0) / 60)


def last_job_options(requests: Sequence[Request]) -> list[dict[str, str]]:
    """The options to try for the job that writes the report. The second is for a site that refuses small jobs."""
    longest = max((request.options for request in requests), key=minutes_of)
    small = {key: value for key, value in longest.items() if not _ONLY_FOR_RUNS.fullmatch(key)}
    small |= {"cpus-per-task": "1", "time": str(min(minutes_of(longest) or LAST_JOB_MINUTES, LAST_JOB_MINUTES))}
    if "mem" in longest:
        small["mem"] = f"{ceil(min(_megabytes(longest['mem']) or LAST_JOB_MB, LAST_JOB_MB))}M"
    return [small, {key: value for key, value in longest.items() if key not in ("hold", "dependency")}]
