"""Counts each layer's page faults in one step on a CPU, and measures what one costs."""

import mmap
from collections import Counter
from itertools import pairwise
from resource import RUSAGE_SELF, getrusage
from time import perf_counter_ns

from benchsuite.profiler.capture.tracker import Tracker
from benchsuite.profiler.passes.context import Context

PROBED_PAGES = 2048


def _count() -> int:
    return getrusage(RUSAGE_SELF).ru_minflt


def fault_ns() -> float | None:
    """The time to get a new page and to give it back, on one thread."""
    started_ns, before = perf_counter_ns(), _count()
    with mmap.mmap(-1, PROBED_PAGES * mmap.PAGESIZE, mmap.MAP_PRIVATE) as memory:
        memory[:: mmap.PAGESIZE] = bytes(PROBED_PAGES)
    elapsed_ns, faults = perf_counter_ns() - started_ns, _count() - before
    return elapsed_ns / faults if faults else None


def run(context: Context) -> None:
    if context.device.type != "cpu":
        return
    marks: list[tuple[int, int]] = []
    tracker = Tracker(context.tree, lambda scope_id: marks.append((scope_id, _count())))
    with tracker.attached():
        tracker.begin_step()
        context.step()
        tracker.end_step()
    by_layer: Counter[int] = Counter()
    for (scope_id, start), (_, end) in pairwise(marks):
        by_layer[tracker.scopes[scope_id].layer] += end - start
    called = tracker.called_layers
    context.columns["self_page_faults"] = [by_layer[at] if at in called else None for at in range(len(context.tree))]
    costs_ns = [cost for _ in range(3) if (cost := fault_ns())]
    context.fields.update(page_faults=by_layer.total(), page_fault_ns=min(costs_ns, default=None))
