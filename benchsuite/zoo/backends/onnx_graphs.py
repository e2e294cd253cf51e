"""Exports a model to ONNX, and follows its layers into a graph that a runtime has optimised."""

import ast
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchsuite.zoo.backends.exporting import Flat, layer_path

MODEL, NODES = "model.onnx", "nodes.json"
# These only change how a tensor is seen.
_NO_WORK = frozenset(["Reshape", "Identity", "Squeeze", "Unsqueeze", "Flatten", "Constant", "Shape"])


class Node(NamedTuple):
    name: str
    operator: str
    inputs: list[str]
    outputs: list[str]
    paths: list[str]


def _own_paths(node: Any, modules: set[str]) -> list[str]:
    """The exporter folds a batch norm into its convolution, which then has the norm's scope but its own weight."""
    scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
    paths = [scope for scope in scopes if scope in modules and scope][-1:]
    if node.op_type in ("Conv", "ConvTranspose") or not paths:
        owners = (value.name.rpartition(".")[0] for value in node.inputs if value is not None)
        paths += (owner for owner in owners if owner in modules and owner)
    return list(dict.fromkeys(map(layer_path, paths)))


def _paths(nodes: list[Node]) -> tuple[str, ...]:
    working = [node for node in nodes if node.operator not in _NO_WORK] or nodes
    return tuple(sorted({path for node in working for path in node.paths}))


def write_onnx(model: Flat, folder: Path) -> None:
    program = torch.onnx.export(model.exported(), dynamo=True, verbose=False)
    assert program is not None
    graph, modules = program.model.graph, {path for path, _ in model.named_modules(remove_duplicate=False)}
    nodes = [
        Node(
            node.name or "",
            node.op_type,
            [value.name or "" for value in node.inputs if value is not None],
            [value.name or "" for value in node.outputs],
            _own_paths(node, modules),
        )
        for node in graph
    ]
    program.save(folder / MODEL, external_data=True)
    (folder / NODES).write_text(json.dumps({"inputs": [value.name for value in graph.inputs], "nodes": nodes}))


class Exported:
    """The graph as it was exported. Runtimes and quantisers keep the names of the tensors that they do not remove."""

    def __init__(self, folder: Path) -> None:
        stored = json.loads((folder / NODES).read_text())
        self.inputs: list[str] = stored["inputs"]
        self.nodes = [Node(*node) for node in stored["nodes"]]
        self._makers = {name: node for node in self.nodes for name in node.outputs}
        self._named = {node.name: node for node in self.nodes} | self._makers
        # Tensors that depend on an input. The others are constants, which a runtime computes once.
        self._live = set(self.inputs)
        for node in self.nodes:
            if self._live.intersection(node.inputs):
                self._live.update(node.outputs)

    def find(self, name: str) -> Node | None:
        """A runtime names a new node or tensor by adding to an old name, as in `relu_3_nchwc`."""
        for cut in [len(name), *reversed([found.start() for found in re.finditer(r"[_/:]", name)])]:
            if node := self._named.get(name[:cut]):
                return node
        return None

    def first_outputs(self, kept: set[str]) -> dict[str, str]:
        """For each layer without children, the last tensor of its first call, if that is among `kept`."""
        outputs: dict[str, str] = {}
        parents = {path.rpartition(".")[0] for node in self.nodes for path in node.paths}
        running = None
        for node in (node for node in self.nodes if node.paths and node.outputs[0] in self._live):
            path = node.paths[0]
            if path not in parents and (path not in outputs or path == running):
                outputs[path] = node.outputs[0]
            running = path if outputs.get(path) == node.outputs[0] else None
        return {path: name for path, name in outputs.items() if name in kept}

    def paths_of(self, optimised: Sequence[tuple[Node, Sequence[str]]]) -> dict[str, tuple[str, ...]]:
        """The layers of each optimised node, by its name. Each node comes with the old names that it has kept.

        A node does the work of the old nodes that it names, and of their neighbours that no other node names.
        """
        named = {new.name: [old for old in map(self.find, names) if old] for new, names in optimised}
        claimed = {old.name for olds in named.values() for old in olds}
        done = {name: self._up_to(olds, claimed) for name, olds in named.items()}
        readers: dict[str, list[str]] = defaultdict(list)
        for new, _ in optimised:
            for name in new.inputs:
                readers[name].append(new.name)
        # A node that has lost its name, as OpenVINO's layer norm does, has the work that its readers wait for.
        claimed = {old.name for olds in done.values() for old in olds}
        for new in (new for new, names in reversed(optimised) if names and not done[new.name]):
            wanted = {
                name for out in new.outputs for reader in readers[out] for old in done[reader] for name in old.inputs
            }
            makers = [self._makers[name] for name in sorted(wanted & self._live & self._makers.keys())]
            done[new.name] = self._up_to([node for node in makers if node.name not in claimed], claimed)
            claimed.update(old.name for old in done[new.name])
        self._add_following(done)
        paths = {name: _paths(olds) for name, olds in done.items()}
        # A node that the runtime added, such as a change of layout, works for the node after it, or else before it.
        for new, _ in reversed(optimised):
            after = (paths[reader] for name in new.outputs for reader in readers[name])
            paths[new.name] = paths[new.name] or next(filter(None, after), ())
        writers = {name: new.name for new, _ in optimised for name in new.outputs}
        for new, _ in optimised:
            before = (paths[writers[name]] for name in new.inputs if name in writers)
            paths[new.name] = paths[new.name] or next(filter(None, before), ())
        return paths

    def _up_to(self, last: list[Node], claimed: set[str]) -> list[Node]:
        """A runtime fuses what follows a product into it, but never what comes before it."""
        pending, seen = list(last), {node.name: node for node in last}
        while pending:
            reader = pending.pop()
            for name in () if reader.operator in ("Conv", "Gemm", "MatMul") else self._live.intersection(reader.inputs):
                if (node := self._makers.get(name)) and node.name not in claimed and node.name not in seen:
                    seen[node.name] = node
                    pending.append(node)
        return list(seen.values())

    def _add_following(self, done: dict[str, list[Node]]) -> None:
        """An old node that is left, such as a residual's sum, was fused into the last node that it waits for."""
        groups = list(done.values())
        group_of = {name: at for at, olds in enumerate(groups) for old in olds for name in old.outputs}
        for node in self.nodes:
            earlier = [group_of[name] for name in node.inputs if name in group_of and name in self._live]
            if earlier and node.outputs[0] not in group_of:
                groups[max(earlier)].append(node)
                group_of |= dict.fromkeys(node.outputs, max(earlier))
