"""The stacks pass: which Python line called each operator, with the operator's time, FLOPs and memory."""

import linecache
import re
import sys
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from benchsuite.masking import masked_source
from benchsuite.profiler.capture.devices import synchronizer
from benchsuite.profiler.capture.dispatch import Dispatched, Watcher, size_bytes, tensors_in
from benchsuite.profiler.capture.torch_private import dispatcher, hooks, kineto
from benchsuite.profiler.capture.tracer import trace_steps
from benchsuite.profiler.capture.tracker import Tracker
from benchsuite.profiler.capture.tree import Tree
from benchsuite.profiler.passes.context import Context
from benchsuite.profiler.scopes import OPTIMIZER, Scope
from benchsuite.profiler.trace.sites import BETWEEN, OperatorRecord, RecordedStep, sites_of
from benchsuite.results.profile import Frame, Site

_SKIPPED_MODULES = re.compile(
    r"benchsuite\.(profiler|runner)\..*|contextlib|runpy"
    r"|torch(\.(_.*|autograd.*|amp\..*|functional|overrides|optim\.optimizer|nn\.functional|nn\.modules\.module|utils\._.*))?"
)
_READ_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_COPIES = ("aten::clone", "aten::_to_copy")
_BATCHED_PRODUCTS = ("aten::bmm", "aten::baddbmm")
_SOFTMAXES = ("aten::_softmax", "aten::_safe_softmax")


class Frames:
    """Gives each Python line a number. Stacks start below the frame that runs `outermost`."""

    def __init__(self, outermost: CodeType) -> None:
        self.frames: list[Frame] = []
        self._outermost = outermost
        # The key includes the file, because identical code objects from two files compare equal.
        self._numbers: dict[tuple[str, str, int], int | None] = {}

    def stack(self) -> tuple[int, ...]:
        """Outermost first."""
        numbers = []
        frame: FrameType | None = sys._getframe()
        while frame is not None and (code := frame.f_code) is not self._outermost:
            key = code.co_filename, code.co_qualname, frame.f_lineno or 0
            if key not in self._numbers:
                self._numbers[key] = self._add(*key, module=str(frame.f_globals.get("__name__")))
            if (number := self._numbers[key]) is not None:
                numbers.append(number)
            frame = frame.f_back
        return tuple(reversed(numbers))

    def _add(self, file: str, function: str, line: int, module: str) -> int | None:
        if _SKIPPED_MODULES.fullmatch(module):
            return None
        path = PurePath(file)
        short_file = "/".join(path.parts[-module.count(".") - 1 - (path.stem == "__init__") :])
        self.frames.append(
            Frame(file, short_file, line, function, masked_source(linecache.getline(file, line).strip()))
        )
        return len(self.frames) - 1


def waits(call: Dispatched, output: Any, device: torch.device) -> bool:
    """Whether the host needs values from the device before it can go on."""
    on_device = [tensor for tensor in call.inputs if tensor.device.type == device.type]
    if not on_device:
        return False
    if call.name in ("aten::_to_copy", "aten::copy_") and device.type != "cpu":
        return bool(output.is_cpu) and not (call.kwargs.get("non_blocking") or any(arg is True for arg in call.args))
    if "index_put" in call.name and call.args[2].numel() == 1:
        return False  # Filling a mask with one value needs no synchronisation.
    if call.name == "aten::index" or "index_put" in call.name:  # Only a mask makes a size depend on values.
        return any(
            index is not None and index.dtype == torch.bool and index.device.type == device.type
            for index in call.args[1]
        )
    return not _READ_VALUES.isdisjoint(getattr(call.operator, "tags", ())) and call.kwargs.get("output_size") is None


def changes_layout(call: Dispatched, output: Any) -> bool:
    """Whether it is a copy that changes nothing but the order of the elements in memory."""
    if call.name not in _COPIES or output.is_nested or output.layout != torch.strided:
        return False
    source: Tensor = call.inputs[0]
    if (source.dtype, source.device, source.layout) != (output.dtype, output.device, output.layout):
        return False
    return any(size > 1 and a != b for size, a, b in zip(source.shape, source.stride(), output.stride(), strict=True))


@dataclass
class _Scores:
    """The output of a batched product, and the operators that have been applied to it."""

    size: int
    records: list[OperatorRecord]
    after_softmax: bool = False


class AttentionFinder:
    """Finds unfused attention: a batched product, then a softmax, then another batched product."""

    def __init__(self) -> None:
        self._by_storage = WeakIdKeyDictionary()

    def see(self, call: Dispatched, output: Any, record: OperatorRecord) -> None:
        storages = (tensor.untyped_storage() for tensor in call.inputs if tensor.layout == torch.strided)
        read: list[_Scores] = [self._by_storage[storage] for storage in storages if storage in self._by_storage]
        scores = max(read, key=lambda each: each.after_softmax, default=None)
        if call.name in _BATCHED_PRODUCTS and scores and scores.after_softmax:
            for member in (*scores.records, record):
                member.remark = member.remark or "attention"
            return
        if call.name in _BATCHED_PRODUCTS:
            scores = _Scores(output.numel(), [])
        written = [t for t in tensors_in(output) if scores and t.layout == torch.strided and t.numel() == scores.size]
        if scores and written:
            scores.records.append(record)
            scores.after_softmax |= call.name in _SOFTMAXES
            self._by_storage[written[0].untyped_storage()] = scores


class _Recorder(Watcher):
    def __init__(self, tree: Tree, frames: Frames, device: torch.device, *, timed: bool) -> None:
        super().__init__(Tracker(tree))
        self.records: list[OperatorRecord] = []
        self._frames, self._device, self._timed = frames, device, timed
        self._attention = AttentionFinder()
        self._first_node = hooks.next_node_number()
        # For each record, the number of the next autograd node. An operator's node is created before it is dispatched.
        self._next_nodes: list[int] = []

    def watch(self, call: Dispatched) -> Any:
        if call.name == "aten::detach":  # It does no work, and most are there only because of this watcher.
            return call.run()[0]
        scope = self.tracker.scopes[self.scope_id()]
        maker = self._maker(scope)
        record = OperatorRecord(call.name, scope, maker.stack if maker else self._frames.stack())
        kineto.leave_mark(len(self.records))
        self.records.append(record)
        self._next_nodes.append(hooks.next_node_number())
        try:
            output, _ = call.run()
        finally:
            kineto.leave_mark(BETWEEN)
        if not self._timed:  # Some formulas wait for the device.
            record.flops = call.flops(output)
        record.output_bytes = 0 if call.is_view else sum(map(size_bytes, tensors_in(output)))
        record.changes_layout = changes_layout(call, output)
        # An optimizer keeps its counters on the host, whatever the device.
        if waits(call, output, self._device) and (scope.layer, self._device.type) != (OPTIMIZER, "cpu"):
            record.remark = "wait"
        elif maker and maker.remark == "attention":
            record.remark = "attention"
        if scope.phase != "backward":
            self._attention.see(call, output, record)
        return output

    def _maker(self, scope: Scope) -> OperatorRecord | None:
        """In backward, the forward operator whose gradient is being computed."""
        running = dispatcher.running_node() if scope.phase == "backward" else None
        if running is None or running[0] < self._first_node:
            return None
        index = bisect_right(self._next_nodes, running[0]) - running[1]
        maker = self.records[index] if 0 <= index < len(self.records) else None
        return maker if maker and maker.scope.owner == scope.owner else None


def _record_step(
    tree: Tree,
    step: Callable[[], object],
    device: torch.device,
    frames: Frames,
    wait: Callable[[], None],
    *,
    timed: bool = True,
) -> list[OperatorRecord]:
    recorder = _Recorder(tree, frames, device, timed=timed)
    kineto.leave_mark(BETWEEN)
    with recorder.watching():
        step()
    wait()
    return recorder.records


def trace_stacks(
    tree: Tree, step: Callable[[], object], device: torch.device, steps: int
) -> tuple[list[Frame], list[Site], str | None]:
    """Return the frames, the sites, and the reason if kernel times are missing."""
    frames = Frames(_record_step.__code__)
    record_step = partial(_record_step, tree, step, device, frames)
    with kineto.traced(device, memory=True) as trace:
        memory_step = RecordedStep(trace, record_step(synchronizer(device), timed=False))
    done, failure = trace_steps(record_step, device, steps)
    timed = list(starmap(RecordedStep, done))
    sites = sites_of(timed, memory_step, on_host=device.type == "cpu")
    for site in sites:
        # These layers ran eagerly here, so their times do not describe the compiled code.
        if isinstance(site.owner, int) and (
            site.owner in tree.compiled or "compiled" in tree.opaque.get(site.owner, "")
        ):
            site.ms = site.host_ms = site.layout_ms = site.samples = site.remark = None
    return frames.frames, sites, failure


def run(context: Context) -> None:
    frames, sites, failure = trace_stacks(context.tree, context.step, context.device, context.recorded_steps())
    context.fields.update(frames=frames, sites=sites)
    context.warnings += [f"Python lines have no kernel times. {failure}"] if failure else []
