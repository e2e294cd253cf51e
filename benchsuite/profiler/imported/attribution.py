"""Adds up the time of a trace by layer, operator and region."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from benchsuite.profiler.imported.owners import OUTSIDE, Owners
from benchsuite.profiler.imported.reading import Events, Span, Thread
from benchsuite.profiler.imported.steps import Steps
from benchsuite.profiler.scopes import Scope
from benchsuite.profiler.trace.kernels import shares_of


@dataclass
class OperatorTotals:
    calls: int = 0
    host_ns: int = 0
    device_ns: int = 0
    kernels: set[str] = field(default_factory=set)


def _outermost_operators(spans: list[Span]) -> list[Span]:
    """A trace also has autograd's nodes as operators, and ranges such as that of a compiled graph."""
    outer: list[Span] = []
    for span in spans:
        is_operator = "::" in span.name and not span.name.startswith(("autograd::", "torch::"))
        if (is_operator or span.name.startswith("triton_")) and (not outer or span.start_ns >= outer[-1].end_ns):
            outer.append(span)
    return outer


class Attribution:
    """All values are totals over the trace. Kernels without a launch are in the scope OUTSIDE."""

    def __init__(self, events: Events, owners: Owners, steps: Steps) -> None:
        self.host_ns: Counter[Scope] = Counter()
        self.device_ns: Counter[Scope] = Counter()
        self.operators: dict[tuple[Scope, str], OperatorTotals] = defaultdict(OperatorTotals)
        self.unlaunched = self.unlaunched_ns = 0
        self._events, self._owners = events, owners
        # The time of each kernel's launch, and its share of the device's time.
        self._launched: list[tuple[int, int]] = []
        self._calls = {thread: _outermost_operators(each.operators) for thread, each in events.threads.items()}
        self._add_kernels(steps)
        for thread in events.threads if events.kernels else filter(None, [owners.main]):
            self._add_host(thread, steps)

    def _add_host(self, thread: Thread, steps: Steps) -> None:
        timeline = self._owners.timelines[thread]
        for (start_ns, end_ns), scope in zip(pairwise(timeline.times_ns), timeline.scopes, strict=False):
            self.host_ns[scope] += max(min(end_ns, steps.end_ns) - max(start_ns, steps.start_ns), 0)
        for call in self._calls[thread]:
            totals = self.operators[timeline.at(call.start_ns), call.name]
            totals.calls += 1
            totals.host_ns += call.end_ns - call.start_ns

    def _launches(self) -> Iterator[tuple[Thread, int] | None]:
        """Some traces give a launch another thread id than its operator has. The operator's own id then finds it."""
        events = self._events
        by_id: dict[int, tuple[Thread, int]] = {}
        if any(thread not in events.threads for thread, _ in events.launches.values()):
            by_id = {
                span.operator_id: (thread, span.start_ns)
                for thread, each in events.threads.items()
                for span in each.operators
                if span.operator_id
            }
        for kernel in events.kernels:
            launch = events.launches.get(kernel.launch_id)
            yield by_id.get(kernel.operator_id, launch) if launch and launch[0] not in events.threads else launch

    def _add_kernels(self, steps: Steps) -> None:
        kernels, timelines = self._events.kernels, self._owners.timelines
        first_launch_id = min(self._events.launches, default=0)
        for kernel, share_ns, launch in zip(kernels, shares_of(kernels), self._launches(), strict=True):
            thread, launched_ns = launch or (None, None)
            steps.add_kernel(launched_ns, kernel.end_ns, is_early=not launch and kernel.launch_id < first_launch_id)
            scope, call = OUTSIDE, None
            if launched_ns is None:
                self.unlaunched += 1
                self.unlaunched_ns += share_ns
            else:
                self._launched.append((launched_ns, share_ns))
                if thread is not None and thread in timelines:
                    scope, calls = timelines[thread].at(launched_ns), self._calls[thread]
                    index = bisect_right(calls, launched_ns, key=lambda call: call.start_ns) - 1
                    if index >= 0 and launched_ns <= calls[index].end_ns:
                        call = timelines[thread].at(calls[index].start_ns), calls[index].name
            scope, name = call or (scope, kernel.name)
            self.device_ns[scope] += share_ns
            totals = self.operators[scope, name]
            totals.calls += call is None
            totals.device_ns += share_ns
            totals.kernels.add(kernel.name)
        self._launched.sort()

    def inside(self, spans: list[Span]) -> tuple[int, int]:
        """The host's time in these spans, and the device's time for the kernels that were launched meanwhile."""
        host_ns = device_ns = reached_ns = 0
        for span in sorted(spans):
            start_ns, reached_ns = max(span.start_ns, reached_ns), max(span.end_ns, reached_ns)
            host_ns += reached_ns - start_ns
            first, last = (bisect_right(self._launched, (edge_ns, -1)) for edge_ns in (start_ns, reached_ns))
            device_ns += sum(share_ns for _, share_ns in self._launched[first:last])
        return host_ns, device_ns
