"""Divides a trace into steps, and times them."""

from bisect import bisect_left, bisect_right
from itertools import pairwise

from benchsuite.profiler.imported.reading import STEP_PREFIX, Events, Thread
from benchsuite.results.units import NS_PER_MS


class Steps:
    """`stated` is the number of steps in a trace that does not mark them."""

    def __init__(self, events: Events, main: Thread | None, stated: int | None) -> None:
        spans = [span for each in events.threads.values() for span in (*each.operators, *each.modules)]
        work_ns = sorted(span.start_ns for span in spans) or sorted(ns for _, ns in events.launches.values())
        marked = [
            span
            for span in (events.threads[main].ranges if main else ())
            # A step that began just before the profiler stopped has no work.
            if span.name.startswith(STEP_PREFIX)
            and bisect_left(work_ns, span.start_ns) < bisect_left(work_ns, span.end_ns)
        ]
        self.are_marked = bool(marked)
        self.count = len(marked) or stated or 1
        first_kernel_ns = [kernel.start_ns for kernel in events.kernels[:1]]
        self._host_ns = [span.start_ns for span in marked] or work_ns[:1] or first_kernel_ns
        self._ends_ns = [*self._host_ns[1:], max((span.end_ns for span in marked or spans), default=0)]
        self._first_ns = self._host_ns[0]
        self.start_ns = min(self._first_ns, *first_kernel_ns, *work_ns[:1])

    def add_kernel(self, launched_ns: int | None, end_ns: int, *, is_early: bool) -> None:
        """A step is over when its last kernel is. The first starts once the work from before the trace is done."""
        if is_early:
            self._first_ns = max(self._first_ns, end_ns)
        else:
            step = self.index_at(end_ns if launched_ns is None else launched_ns)
            self._ends_ns[step] = max(self._ends_ns[step], end_ns)

    def index_at(self, host_ns: int) -> int:
        return max(bisect_right(self._host_ns, host_ns) - 1, 0)

    @property
    def end_ns(self) -> int:
        return max(self._first_ns, *self._ends_ns)

    def times_ms(self) -> list[float]:
        edges_ns = [self._first_ns, *self._ends_ns]
        if any(later <= earlier for earlier, later in pairwise(edges_ns)):  # The steps overlap on several streams.
            edges_ns = [self._host_ns[0], self.end_ns]
        each = self.count / (len(edges_ns) - 1)
        return [max(later - earlier, 1) / each / NS_PER_MS for earlier, later in pairwise(edges_ns)]
