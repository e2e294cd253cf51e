"""--each-node: repeats the runs of a plan on every node, and on each of its GPUs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from benchsuite.errors import UsageError, did_you_mean
from benchsuite.sweep.plan import MAX_ENTRIES, Entry, Plan, SlurmOptions
from benchsuite.sweep.slurm import client
from benchsuite.sweep.slurm.nodes import Node, partition_nodes
from benchsuite.sweep.slurm.requests import fits


def _chosen(options: SlurmOptions) -> list[Node]:
    nodes: dict[str, Node] = {}
    for node in partition_nodes(options):
        if node.name not in nodes or node.takes_jobs:
            nodes[node.name] = node
    if len({node.cluster for node in nodes.values()}) > 1:
        raise UsageError("--each-node is for one cluster at a time.")
    if nodelist := options.nodelist or options.sbatch.get("nodelist"):
        if not (names := client.host_names(nodelist)):
            raise UsageError(f"--nodelist: {nodelist!r} is not a list of nodes, such as gpu[01-16].")
        if unknown := [name for name in names if name not in nodes]:
            name = unknown[0]
            raise UsageError(f"The partition has no node {name!r}.{did_you_mean(name, nodes)} Check --partition.")
        nodes = {name: nodes[name] for name in names}
    excluded = client.host_names(options.sbatch["exclude"]) if options.sbatch.get("exclude") else []
    wanted = {"constraint": options.sbatch.get("constraint") or options.constraint or ""}
    if chosen := [node for node in nodes.values() if node.name not in excluded and fits(wanted, node)]:
        return chosen
    raise UsageError("--each-node finds no node. Check --partition and --constraint.")


def _obstacle(entry: Entry, node: Node) -> str | None:
    spec = entry.spec
    if not node.takes_jobs:
        return f"{node.name} was not reached: Slurm shows it as {node.state}, in partition {node.partition}"
    gpus = max(spec.ranks_per_node, int(spec.device.partition(":")[2] or 0) + 1)
    if spec.device_type == "cuda" and node.gpus < gpus:
        return f"{node.name} was not reached: it has {node.gpus} GPU(s), and the run needs {gpus}"
    if node.cpus < (threads := spec.ranks_per_node * (spec.threads or 1)):
        return f"{node.name} was not reached: it has {node.cpus} CPU(s), and the run needs {threads}"
    return None


def _copies(entry: Entry, nodes: Sequence[Node]) -> Iterator[Entry]:
    """Copy an entry for each node. A run on several nodes takes those that follow, so every node is in several."""
    spec, usable = entry.spec, []
    for node in nodes:
        if cause := _obstacle(entry, node):
            yield replace(entry, spec=replace(spec, node=node.name), unsupported=cause)
        else:
            usable.append(node)
    if len(usable) < spec.nodes:
        for node in usable:
            cause = f"{node.name} was not reached: the run needs {spec.nodes} nodes, and only {len(usable)} can take it"
            yield replace(entry, spec=replace(spec, node=node.name), unsupported=cause)
        return
    for first, node in enumerate(usable[:1] if len(usable) == spec.nodes else usable):
        names = ",".join(usable[(first + offset) % len(usable)].name for offset in range(spec.nodes))
        if spec.device == "cuda" and not spec.ranks:
            for index in range(node.gpus):
                yield replace(entry, spec=replace(spec, node=names, device=f"cuda:{index}"), gpus=node.gpus)
        else:
            yield replace(entry, spec=replace(spec, node=names))


def on_each_node(plan: Plan) -> Plan:
    assert plan.slurm is not None
    if plan.slurm.gpus:
        raise UsageError("--each-node asks for each node's own GPUs, so it cannot go with --gpus. Use --constraint.")
    nodes, entries = _chosen(plan.slurm), list[Entry]()
    for entry in plan.entries:
        entries += _copies(entry, nodes) if entry.runs else [entry]
        if len(entries) > MAX_ENTRIES:
            raise UsageError(f"On {len(nodes):,} nodes, that is over {MAX_ENTRIES:,} runs, the limit of a sweep.")
    return replace(plan, entries=entries)
