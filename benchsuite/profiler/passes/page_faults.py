"""Counts the page faults in one step of the time pass on a CPU, and measures what one costs."""

import mmap
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from resource import RUSAGE_SELF, getrusage
from time import perf_counter_ns

from benchsuite.profiler.capture.tracker import Tracker
from benchsuite.profiler.passes.context import Context

PROBED_PAGES = 1024
# Reading the count takes a microsecond or two, which must not show in a layer's time.
MIN_LAYER_MS = 0.1


def _count() -> int:
    return getrusage(RUSAGE_SELF).ru_minflt


def _fault_ns() -> float | None:
    """The time to get a new page and to give it back, on one thread."""
    started_ns, before = perf_counter_ns(), _count()
    with mmap.mmap(-1, PROBED_PAGES * mmap.PAGESIZE, mmap.MAP_PRIVATE) as memory:
        memory[:: mmap.PAGESIZE] = bytes(PROBED_PAGES)
    elapsed_ns, faults = perf_counter_ns() - started_ns, _count() - before
    return elapsed_ns / faults if faults else None


class PageFaults:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        # The scope that began, and the count at that moment.
        self._marks: list[tuple[int, int]] = []
        self._total: int | None = None

    @contextmanager
    def counting(self, step_ms: float) -> Iterator[None]:
        """Around one step, which is expected to take `step_ms`."""
        marks, before = self._marks, _count()
        marks.clear()
        if step_ms >= MIN_LAYER_MS * len(self._tracker.tree):
            self._tracker.set_mark(lambda scope_id: marks.append((scope_id, _count())))
        try:
            yield
        finally:
            self._tracker.set_mark(None)
        self._total = _count() - before

    def add_to(self, context: Context) -> None:
        if self._total is None:
            return
        costs_ns = [cost for _ in range(3) if (cost := _fault_ns())] if self._total else []
        context.fields.update(page_faults=self._total, page_fault_ns=min(costs_ns, default=None))
        by_layer: Counter[int] = Counter()
        for (scope_id, start), (_, end) in pairwise(self._marks):
            by_layer[self._tracker.scopes[scope_id].layer] += end - start
        context.columns["self_page_faults"] = [by_layer.get(layer) for layer in range(len(context.tree))]
