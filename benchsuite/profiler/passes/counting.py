"""The counting pass: FLOPs, bytes moved and shapes, from one step under a dispatch mode."""

import re
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch
from torch import nn

from benchsuite.profiler.capture.dispatch import Dispatched, Watcher, size_bytes, tensors_in
from benchsuite.profiler.capture.torch_private.hooks import Function, hidden_from_dynamo
from benchsuite.profiler.capture.tracker import Tracker
from benchsuite.profiler.capture.tree import Tree
from benchsuite.profiler.passes.context import Context
from benchsuite.profiler.trace.work import Counts

MAX_SHAPES = 16
# These read only the elements that they return.
_GATHERS = {"aten::embedding", "aten::index", "aten::index_select", "aten::gather", "aten::take"}
# These access only the part of their first argument that the other arguments select.
_SCATTERS = re.compile(r"aten::_?(index_(copy|put|put_impl|add|fill|reduce)|scatter(_add|_reduce)?|put)_")
# These do not read their first argument.
_OVERWRITERS = {"aten::copy_", "aten::fill_", "aten::zero_", "aten::bernoulli_", "aten::normal_", "aten::uniform_"}


def _moved_bytes(call: Dispatched, output: Any) -> int:
    """The minimum memory traffic: each input is read once, and each output is written once."""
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


class _ShapeTracker(Tracker):
    """Also records the shapes of each layer's first call."""

    def __init__(self, tree: Tree) -> None:
        super().__init__(tree)
        self.counts = Counts(self.scopes)

    def wrap_call(self, run: Function) -> Function:
        thread = get_ident()

        @hidden_from_dynamo(callees=False)
        def run_and_record(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            layer = self.scope.layer
            if layer < 0 or layer in self.counts.shapes or get_ident() != thread:
                return run(module, *args, **kwargs)
            inputs = _shapes((args, kwargs))
            self.counts.shapes[layer] = inputs, []
            output = run(module, *args, **kwargs)
            self.counts.shapes[layer] = inputs, _shapes(output)
            return output

        return super().wrap_call(run_and_record)


@hidden_from_dynamo(callees=True)
def _shapes(value: Any) -> list[list[int]]:
    return [list(map(int, tensor.shape)) for tensor in tensors_in(value) if not tensor.is_nested][:MAX_SHAPES]


class _Counter(Watcher):
    tracker: _ShapeTracker

    def watch(self, call: Dispatched) -> Any:
        output, elapsed_ns = call.run()
        counts, scope_id = self.tracker.counts, self.scope_id()
        work = counts.work[scope_id]
        work.operators += 1
        work.operator_ns += elapsed_ns
        work.moved_bytes += _moved_bytes(call, output)
        flops = call.flops(output)
        if flops is None:
            counts.uncounted[scope_id].add(call.name)
        elif flops:
            work.flops += flops
            counts.flops_by_dtype[call.inputs[0].dtype] += flops
            counts.cudnn_flops += flops if "convolution" in call.name or "rnn" in call.name else 0
        return output


def count(tree: Tree, step: Callable[[], object]) -> Counts:
    tracker = _ShapeTracker(tree)
    with _Counter(tracker).watching():
        step()
    tracker.counts.saw_backward = tracker.backward.ran
    return tracker.counts


def run(context: Context) -> None:
    context.counts = counts = count(context.tree, context.step)
    context.columns |= counts.columns(len(context.tree))
    context.fields["uncounted"] = sorted(set().union(*counts.uncounted.values()))
