"""The stacks pass: which Python line called each operator, with the operator's time, FLOPs and memory."""

from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from itertools import starmap
from typing import Any

import torch

from benchsuite.profiler.capture.devices import synchronizer
from benchsuite.profiler.capture.dispatch import Dispatched, Watcher, size_bytes, tensors_in
from benchsuite.profiler.capture.python_stack import Frames
from benchsuite.profiler.capture.torch_private import dispatcher, hooks, kineto
from benchsuite.profiler.capture.tracer import trace_steps
from benchsuite.profiler.capture.tracker import Tracker
from benchsuite.profiler.capture.tree import Tree
from benchsuite.profiler.passes import operator_traits
from benchsuite.profiler.passes.context import Context
from benchsuite.profiler.scopes import OPTIMIZER, Scope
from benchsuite.profiler.trace.sites import BETWEEN, OperatorRecord, RecordedStep, sites_of
from benchsuite.results.profile import Frame, Site


class _Recorder(Watcher):
    def __init__(self, tree: Tree, frames: Frames, device: torch.device, *, timed: bool) -> None:
        super().__init__(Tracker(tree))
        self.records: list[OperatorRecord] = []
        self._frames, self._device, self._timed = frames, device, timed
        self._attention = operator_traits.AttentionFinder()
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
        record.changes_layout = operator_traits.changes_layout(call, output)
        # An optimizer keeps its counters on the host, whatever the device.
        if operator_traits.waits(call, output, self._device) and (scope.layer, self._device.type) != (OPTIMIZER, "cpu"):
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
