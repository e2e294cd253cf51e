"""The counting pass: FLOPs, bytes moved and shapes, from one step under a dispatch mode."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from threading import get_ident
from typing import Any

import torch
from torch import nn

from benchsuite.profiler.dispatch import Dispatched, Watcher, size_bytes, tensors_in
from benchsuite.profiler.places import BACKWARD, EVERY_PHASE, FORWARD, RECOMPUTE, Columns, Place, both_columns
from benchsuite.profiler.roofline import Work
from benchsuite.profiler.torch_private import Function, hidden_from_dynamo
from benchsuite.profiler.tracker import Tracker
from benchsuite.profiler.tree import Tree

MAX_SHAPES = 16
# These read only the elements that they return.
_GATHERS = {"aten::embedding", "aten::index", "aten::index_select", "aten::gather", "aten::take"}
# These touch only as much of their first argument as the others describe.
_SCATTERS = re.compile(r"aten::_?(index_(copy|put|put_impl|add|fill|reduce)|scatter(_add|_reduce)?|put)_")
# These do not read their first argument.
_OVERWRITERS = {"aten::copy_", "aten::fill_", "aten::zero_", "aten::bernoulli_", "aten::normal_", "aten::uniform_"}


def _moved_bytes(call: Dispatched, output: Any) -> int:
    """The least traffic that the operator needs: each input read once, and each output written once."""
    name, inputs = call.name, call.inputs
    if call.is_view or "empty" in name or torch.Tag.inplace_view in getattr(call.operator, "tags", ()):
        return 0
    written = sum(map(size_bytes, tensors_in(output)))
    if name in _GATHERS:
        return 2 * written
    if name.startswith("aten::_embedding_bag") and "backward" not in name:
        table, indices = inputs[:2]
        return written + indices.numel() * table.shape[-1] * table.element_size()
    if _SCATTERS.fullmatch(name):
        return 2 * sum(map(size_bytes, inputs[1:]))
    if name in _OVERWRITERS or call.takes_only_a_shape:
        inputs = inputs[1:]
    return written + sum(map(size_bytes, inputs))


@dataclass
class Counts:
    places: list[Place]
    saw_backward: bool = False
    work: dict[int, Work] = field(default_factory=lambda: defaultdict(Work))
    uncounted: dict[int, set[str]] = field(default_factory=lambda: defaultdict(set))
    flops_by_dtype: Counter[torch.dtype] = field(default_factory=Counter)
    # Of convolutions and recurrent layers.
    cudnn_flops: int = 0
    shapes: dict[int, tuple[list[list[int]], list[list[int]]]] = field(default_factory=dict)

    def work_by_slot(self) -> list[Work]:
        return [self.work[slot] for slot in range(len(self.places))]

    def columns(self, layers: int) -> Columns:
        work = self.work_by_slot()
        flops = [item.flops for item in work]
        columns = both_columns("forward_flops", self.places, flops, layers, FORWARD)
        if self.saw_backward:
            columns |= both_columns("backward_flops", self.places, flops, layers, BACKWARD)
            columns |= both_columns("recompute_flops", self.places, flops, layers, RECOMPUTE)
        columns |= both_columns("moved_bytes", self.places, [item.moved_bytes for item in work], layers, EVERY_PHASE)
        uncounted: list[set[str]] = [set() for _ in range(layers)]
        for slot, names in self.uncounted.items():
            for layer in self.places[slot].chain:
                uncounted[layer] |= names
        columns["uncounted"] = [sorted(names) for names in uncounted]
        shapes = [self.shapes.get(layer, (None, None)) for layer in range(layers)]
        columns["input_shapes"] = [inputs for inputs, _ in shapes]
        columns["output_shapes"] = [outputs for _, outputs in shapes]
        return columns


class _ShapeTracker(Tracker):
    """Also notes the shapes of each layer's first call."""

    def __init__(self, tree: Tree) -> None:
        super().__init__(tree)
        self.counts = Counts(self.places)

    def wrap_call(self, run: Function) -> Function:
        thread = get_ident()

        @hidden_from_dynamo(callees=False)
        def run_and_note(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            layer = self.places[self.slot].layer
            if layer < 0 or layer in self.counts.shapes or get_ident() != thread:
                return run(module, *args, **kwargs)
            inputs = _shapes((args, kwargs))
            self.counts.shapes[layer] = inputs, []
            output = run(module, *args, **kwargs)
            self.counts.shapes[layer] = inputs, _shapes(output)
            return output

        return super().wrap_call(run_and_note)


@hidden_from_dynamo(callees=True)
def _shapes(value: Any) -> list[list[int]]:
    return [list(map(int, tensor.shape)) for tensor in tensors_in(value) if not tensor.is_nested][:MAX_SHAPES]


class _Counter(Watcher):
    tracker: _ShapeTracker

    def watch(self, call: Dispatched) -> Any:
        output, elapsed_ns = call.run()
        counts, slot = self.tracker.counts, self.slot()
        work = counts.work[slot]
        work.operators += 1
        work.operator_ns += elapsed_ns
        work.moved_bytes += _moved_bytes(call, output)
        flops = call.flops(output)
        if flops is None:
            counts.uncounted[slot].add(call.name)
        elif flops:
            work.flops += flops
            counts.flops_by_dtype[call.inputs[0].dtype] += flops
            counts.cudnn_flops += flops if "convolution" in call.name or "rnn" in call.name else 0
        return output


def count(tree: Tree, step: Callable[[], object]) -> Counts:
    tracker = _ShapeTracker(tree)
    with _Counter(tracker).watching():
        step()
    tracker.counts.saw_backward = tracker.saw_backward
    return tracker.counts
