"""The counting pass: FLOPs, bytes moved and shapes, from one step under a dispatch mode."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from threading import get_ident
from time import perf_counter_ns
from typing import Any

import torch
from torch import Tensor, nn

from benchsuite.nests import leaves
from benchsuite.profiler import torch_private
from benchsuite.profiler.flops import FORMULAS, holds_no_products, is_sparse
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


def _tensors_in(value: Any) -> list[Tensor]:
    return list(leaves(value, Tensor))


def _size_bytes(tensor: Tensor) -> int:
    if tensor.is_nested or tensor.layout != torch.strided:
        return 0 if is_sparse(tensor) else tensor.numel() * tensor.element_size()
    size = tensor.element_size()
    for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
        size *= length if stride else min(length, 1)  # A broadcast dimension is read once.
    return size


def _moved_bytes(operator: Any, name: str, inputs: list[Tensor], output: Any) -> int:
    """The least traffic that the operator needs: each input read once, and each output written once."""
    if getattr(operator, "is_view", False) or "empty" in name or name == "aten::_unsafe_view":
        return 0
    if torch.Tag.inplace_view in getattr(operator, "tags", ()):
        return 0
    written = sum(map(_size_bytes, _tensors_in(output)))
    if name in _GATHERS:
        return 2 * written
    if name.startswith("aten::_embedding_bag") and "backward" not in name:
        table, indices = inputs[:2]
        return written + indices.numel() * table.shape[-1] * table.element_size()
    if _SCATTERS.fullmatch(name):
        return 2 * sum(map(_size_bytes, inputs[1:]))
    if name in _OVERWRITERS or name.endswith("_like") or name.startswith("aten::new_"):
        inputs = inputs[1:]
    return written + sum(map(_size_bytes, inputs))


@dataclass
class Counts:
    places: list[Place]
    saw_backward: bool = False
    work: dict[int, Work] = field(default_factory=lambda: defaultdict(Work))
    uncounted: dict[int, set[str]] = field(default_factory=lambda: defaultdict(set))
    flops_by_dtype: Counter[torch.dtype] = field(default_factory=Counter)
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
    return [list(map(int, tensor.shape)) for tensor in _tensors_in(value) if not tensor.is_nested][:MAX_SHAPES]


class _Counter(torch_private.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, tracker: _ShapeTracker) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tracker = tracker

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch_private.FakeTensor in types:  # A library is working out shapes: nothing is computed.
            return operator(*args, **kwargs)
        if any(kind not in (Tensor, nn.Parameter) for kind in types):
            return NotImplemented  # The subclass turns this into plain operators, which come back here.
        name = torch_private.operator_name(operator)
        inputs = _tensors_in((args, kwargs))
        formula = FORMULAS.get(name)
        if not formula and torch_private.is_composite(operator) and not any(t.is_nested for t in inputs):
            with self, torch_private.caller_s_autocast():
                return torch_private.run_composite(operator, args, kwargs)

        with torch_private.caller_s_autocast() if formula else nullcontext():
            started_ns = perf_counter_ns()
            output = operator(*args, **kwargs)
            elapsed_ns = perf_counter_ns() - started_ns
        counts, slot = self._tracker.counts, self._slot()
        work = counts.work[slot]
        work.operators += 1
        work.operator_ns += elapsed_ns
        work.moved_bytes += _moved_bytes(operator, name, inputs, output)
        ragged_product = name == "aten::bmm" and inputs[0].is_nested
        if formula and not ragged_product and not any(map(is_sparse, inputs)):
            flops = formula(torch_private.named_arguments(operator, args, kwargs), output)
            work.flops += flops
            counts.flops_by_dtype[inputs[0].dtype] += flops
        elif formula or not holds_no_products(operator):
            counts.uncounted[slot].add(name)
        return output

    def _slot(self) -> int:
        """Backward runs with gradients off, so an operator with them on is a checkpoint's, though in no module."""
        tracker = self._tracker
        place = tracker.places[tracker.slot]
        if place.phase == "backward" and torch.is_grad_enabled() and not tracker.creating_graph:
            return tracker.slot_of(place._replace(phase="recompute"))
        return tracker.slot


def count(tree: Tree, step: Callable[[], object]) -> Counts:
    tracker = _ShapeTracker(tree)
    with torch_private.run_eagerly(), tracker.attached(), _Counter(tracker):
        tracker.begin_step()
        step()
    tracker.counts.saw_backward = tracker.saw_backward
    return tracker.counts
