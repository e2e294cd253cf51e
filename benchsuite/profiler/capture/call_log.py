"""Traces the operators in the user's own code, and keeps each call separately."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import accumulate

import torch

from benchsuite.profiler.capture.torch_private import kineto
from benchsuite.profiler.capture.tracer import Tracer
from benchsuite.profiler.capture.tracker import Tracker
from benchsuite.profiler.capture.tree import Tree
from benchsuite.profiler.trace.events import OperatorCall, Trace
from benchsuite.profiler.trace.kernels import Charge, charges
from benchsuite.profiler.trace.spans import Span, spans_of


class _Meter:
    """Sums timestamped amounts over any time interval."""

    def __init__(self, amounts: Iterable[tuple[int, int]]) -> None:
        ordered = sorted(amounts)
        self._times = [time_ns for time_ns, _ in ordered]
        self._sums = [0, *accumulate(amount for _, amount in ordered)]

    def within(self, interval: Span | OperatorCall) -> int:
        first, last = bisect_left(self._times, interval.start_ns), bisect_right(self._times, interval.end_ns)
        return self._sums[last] - self._sums[first]


class CallLog:
    """The results are available after `recording` ends. Memory use grows with every operator call."""

    def __init__(self, tree: Tree, device: torch.device, *, memory: bool) -> None:
        self._device, self._memory = device, memory
        self._tracker = Tracker(tree, kineto.leave_mark)
        self._trace = Trace()
        # The reason, if the device times are missing.
        self.failure: str | None = None
        self.calls: dict[int, list[Span]] = defaultdict(list)
        self.kernels: dict[int, list[Charge]] = defaultdict(list)

    @contextmanager
    def recording(self) -> Iterator[None]:
        if kineto.tracer_is_busy():
            raise RuntimeError("torch.profiler is already running, and only one can run at a time")
        tracker = self._tracker
        tracker.backward.ends_round = True
        tracker.modules.prepare_child_scopes()
        tracer = Tracer(self._device, self._read, memory=self._memory)
        with tracker.attached(), closing(tracer):
            tracer.begin()
            tracker.begin_step()
            yield
            tracer.wait()
            tracker.end_step()
            tracer.end()
        self.failure = tracer.failure

    def _read(self, trace: Trace) -> None:
        tracker, self._trace = self._tracker, trace
        # A container such as a ModuleList is never called, but has a span for each call of a child.
        self.called = tracker.called_layers
        for span in spans_of(trace, tracker.scopes):
            if span.phase == "forward" and span.layer >= 0:
                self.calls[span.layer].append(span)
        launched = charges(trace) if trace.is_complete else []
        for charge in launched:
            self.kernels[charge.kernel.operator_id].append(charge)
        on_host = self._device.type == "cpu"
        self.device_ns = _Meter((charge.launched_ns or 0, charge.share_ns) for charge in launched)
        self.host_bytes = _Meter(trace.allocations if on_host else trace.host_allocations)
        self.device_bytes = _Meter([] if on_host else trace.allocations)

    def operators(self, span: Span) -> list[OperatorCall]:
        """The operator calls in `span`, including nested ones."""
        calls = self._trace.calls
        first, last = (
            bisect_left(calls, edge, key=lambda call: call.start_ns) for edge in (span.start_ns, span.end_ns)
        )
        return calls[first:last]
