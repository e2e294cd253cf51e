"""The views whose rows are layers, or groups of them: by tree, by type and by data flow."""

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Any

from benchsuite.errors import UsageError
from benchsuite.profiler.query.options import COLUMNS
from benchsuite.profiler.render.columns import LAYER_COLUMNS
from benchsuite.profiler.render.nodes import Node, name_of, own_part, parents_of
from benchsuite.results.profile import Flow, Layer, ProfileRecord

INPUT = "(input)"


def own_values(layers: Sequence[Layer]) -> dict[str, Any]:
    """Sum the layers' own values, without their children, so that the groups add up to the step."""
    return {"layers": len(layers)} | {
        column.name: column.own_value(layers) for column in LAYER_COLUMNS if column.own_fields
    }


def _total_values(layer: Layer) -> dict[str, Any]:
    fields = {name: getattr(layer, name, None) for name in COLUMNS["tree"]}
    return fields | {column.name: column.value([layer]) for column in LAYER_COLUMNS}


def called_from_elsewhere(profile: ProfileRecord) -> list[str]:
    """The layers that were called by a module that is not an ancestor in their path."""
    layers = profile.layers
    names = (
        layers[scope.owner].path
        for scope in (profile.samples.places if profile.samples else ())
        if isinstance(scope.owner, int)
        and not all(f"{layers[scope.owner].path}.".startswith(f"{layers[caller].path}.") for caller in scope.chain[1:])
    )
    return list(dict.fromkeys(names))


def _group(name: str, layers: Sequence[Layer]) -> Node:
    values = own_values(layers)
    return Node(name, values, own_part(values))


def outside_rows(profile: ProfileRecord) -> list[Node]:
    return [
        Node(f"({name})", {"total_ms": ms, "self_ms": ms}, own_part({"total_ms": ms}))
        for name, ms in profile.outside_parts.items()
    ]


def by_tree(profile: ProfileRecord, chosen: Container[object]) -> list[Node]:
    nodes: dict[str, Node] = {}
    parents = parents_of(profile.layers)
    for index, layer in enumerate(profile.layers):
        own = own_part(own_values([layer]))
        nodes[layer.path] = Node(name_of(layer), _total_values(layer), own, wanted=index in chosen)
        if index:
            nodes[parents[layer.path]].children.append(nodes[layer.path])
    return [nodes[""]]


def by_type(profile: ProfileRecord, chosen: Container[object]) -> list[Node]:
    groups = defaultdict(list)
    for index, layer in enumerate(profile.layers):
        if index in chosen:
            groups[layer.type].append(layer)
    return [_group(name, layers) for name, layers in groups.items()]


def flow_of(profile: ProfileRecord) -> list[Flow]:
    if profile.flow is None:
        raise UsageError("This profile has no data flow. Make it with flow=True, or run with --flow.")
    return profile.flow


def by_flow(profile: ProfileRecord, chosen: Container[object], depth: int | None) -> list[Node]:
    """Rows are in execution order. A layer at `depth` includes all layers below it."""
    layers = profile.layers
    by_path = {layer.path: index for index, layer in enumerate(layers)}
    block = [by_path.get(".".join(layer.path.split(".")[:depth]), index) for index, layer in enumerate(layers)]
    members: dict[int, list[Layer]] = defaultdict(list)
    partly_chosen: set[int] = set()
    for index, layer in enumerate(layers):
        if index in chosen:
            members[block[index]].append(layer)
        else:
            partly_chosen.add(block[index])
    inputs: dict[int, dict[str, None]] = defaultdict(dict)
    for flow in flow_of(profile):
        names = [name_of(layers[block[source]]) for source in flow.inputs if block[source] != block[flow.layer]]
        inputs[block[flow.layer]] |= dict.fromkeys([INPUT, *names] if flow.reads_input else names)

    def row_of(index: int) -> Node:
        layer = layers[index]
        at_depth = depth == (len(layer.path.split(".")) if layer.path else 0)
        values = own_values(members[index]) | (_total_values(layer) if at_depth and index not in partly_chosen else {})
        values |= {"type": layer.type, "calls": layer.calls, "inputs": list(inputs[index])}
        return Node(name_of(layer), values, own_part(values))

    return [row_of(index) for index in inputs if members[index]]
