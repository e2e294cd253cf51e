"""The counting pass: FLOPs, bytes moved and shapes, from one step under a dispatch mode."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from functools import partial
from threading import Condition, Lock, get_ident
from typing import Any

import torch
from torch import nn

from benchsuite.profiler.capture.clock import Clock
from benchsuite.profiler.capture.dispatch import Dispatched, Watcher, size_bytes, tensors_in
from benchsuite.profiler.capture.threads import OtherThreads, handovers_marked
from benchsuite.profiler.capture.torch_private import higher_order, hooks
from benchsuite.profiler.capture.torch_private.hooks import Function, hidden_from_dynamo
from benchsuite.profiler.capture.tracker import Tracker
from benchsuite.profiler.capture.tree import Tree
from benchsuite.profiler.passes.context import Context
from benchsuite.profiler.scopes import FORWARD, UNATTRIBUTED, Scope, column
from benchsuite.profiler.trace.work import Counts

MAX_SHAPES = 16
# How long the pass waits after the step, for calls that other threads have not finished.
THREAD_WAIT_S = 10
# Stands in `uncounted` for any operators that other threads ran outside the call of a module.
OTHER_THREADS = "operators in other threads"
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
    return written + sum(map(size_bytes, inputs)) + call.packed_bytes(output)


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
    _lock = Lock()  # In TorchScript, a fork takes this dispatch mode with it to another thread.

    def watch(self, call: Dispatched) -> Any:
        output, elapsed_ns = call.run()
        tracker, counts = self.tracker, self.tracker.counts
        moved_bytes, flops = _moved_bytes(call, output), call.flops(output)
        if get_ident() != tracker.thread:
            tracker.tree.in_other_threads.update(tracker.scope.chain)
        with self._lock:
            work = counts.work[scope_id := self.scope_id()]
            work.operators += 1
            work.operator_ns += elapsed_ns
            work.moved_bytes += moved_bytes
            if flops is None:
                counts.uncounted[scope_id].add(call.name)
            elif flops:
                work.flops += flops
                counts.flops_by_dtype[call.inputs[0].dtype if call.inputs else torch.float32] += flops
                counts.cudnn_flops += flops if "convolution" in call.name or "rnn" in call.name else 0
        return output


class _CountedThreads(OtherThreads):
    """Each outermost call in another thread runs under a `_Counter` of its own."""

    def __init__(self, tree: Tree) -> None:
        super().__init__(tree)
        self._changed, self._is_open = Condition(), True
        self._unfinished = 0
        self._finished: list[_ShapeTracker] = []

    def follower(self, run: Function, until_return: ExitStack) -> tuple[Clock, Function]:
        with self._changed:
            if not self._is_open:
                return super().follower(run, until_return)
            self._unfinished += 1
        tracker = _ShapeTracker(self._tree)
        until_return.callback(self._finish, tracker)
        until_return.enter_context(_Counter(tracker))
        return tracker, tracker.wrap_call(run)

    def _finish(self, tracker: _ShapeTracker) -> None:
        with self._changed:
            self._unfinished -= 1
            self._finished.append(tracker)
            self._changed.notify()

    def close(self) -> list[_ShapeTracker]:
        """Call this before the step's dispatch mode ends. A mode that ends later leaves torch's global flags set."""
        with self._changed:
            self._is_open = False
            self._changed.wait_for(lambda: not self._unfinished, THREAD_WAIT_S)
            return self._finished.copy()


def _add_counts(tracker: _ShapeTracker, other: Counts) -> None:
    counts = tracker.counts
    for scope_id, work in other.work.items():
        total = counts.work[tracker.id_of(other.scopes[scope_id])]
        for field in fields(work):
            setattr(total, field.name, getattr(total, field.name) + getattr(work, field.name))
    for scope_id, names in other.uncounted.items():
        counts.uncounted[tracker.id_of(other.scopes[scope_id])] |= names
    counts.flops_by_dtype += other.flops_by_dtype
    counts.cudnn_flops += other.cudnn_flops
    counts.shapes = other.shapes | counts.shapes


def count(tree: Tree, step: Callable[[], object]) -> Counts:
    tracker = _ShapeTracker(tree)
    tracker.threads = threads = _CountedThreads(tree)
    compiling: set[int] = set()

    def see_compilation() -> None:
        if get_ident() == tracker.thread and tracker.scope.layer >= 0:
            compiling.add(tracker.scope.layer)

    with _Counter(tracker).watching(), higher_order.compilations_reported(see_compilation):
        try:
            with handovers_marked(tracker, tree):
                step()
        finally:
            followers = threads.close()
    ran_whole = 0 in tracker.called_layers
    for follower in followers:
        if not (ran_whole and 0 in follower.called_layers):
            _add_counts(tracker, follower.counts)
    if compiling:
        called = {layer for clock in (tracker, *followers) for scope in clock.called_scopes for layer in scope.chain}
        for layer in sorted(compiling, reverse=True):
            tree.hide_uncalled(layer, called)
    for layer in tree.in_other_threads.copy():
        tracker.counts.uncounted[tracker.id_of(Scope(layer, "forward", tree.extend((), layer)))].add(OTHER_THREADS)
    tracker.counts.calls = column(tracker.scopes, tracker.calls, len(tree), FORWARD, own=True)
    tracker.counts.saw_backward = tracker.backward.ran
    return tracker.counts


def _flops_beside_model(counts: Counts) -> int:
    """Those outside any layer, in a step that never calls the model itself."""
    outside = (work for scope_id, work in counts.work.items() if counts.scopes[scope_id].layer == UNATTRIBUTED)
    return 0 if counts.calls[0] else sum(work.flops for work in outside)


@contextmanager
def _forward_as_call(model: nn.Module) -> Iterator[None]:
    """Make `model.forward(x)` count as `model(x)`."""
    if "forward" in vars(model) or isinstance(model, torch.jit.ScriptModule):
        yield
        return
    vars(model)["forward"] = partial(hooks.call_as_forward, model, model.forward)
    try:
        yield
    finally:
        del vars(model)["forward"]


def run(context: Context) -> None:
    counts = count(context.tree, context.step)
    if _flops_beside_model(counts) and not context.tree.called_in_parts:
        context.until_end.enter_context(_forward_as_call(context.tree.modules[0]))
        counts = count(context.tree, context.step)
        if flops := _flops_beside_model(counts):
            context.warnings.append(f"The model was not called as a whole, so {flops:,} FLOPs belong to no layer.")
    context.counts = counts
    context.columns |= counts.columns(len(context.tree))
    context.fields["uncounted"] = sorted(set().union(*counts.uncounted.values()))
    context.fields["autotuned"] = bool(
        context.device.type == "cuda" and torch.backends.cudnn.benchmark and counts.cudnn_flops
    )
    context.fields["operator_calls"] = sum(work.operators for work in counts.work.values())
