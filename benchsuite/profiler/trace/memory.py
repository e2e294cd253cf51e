"""Computes each layer's allocations and peaks from a trace, in linear time."""

from collections.abc import Callable, Container, Iterator, Sequence
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from benchsuite.profiler.scopes import DURING_BACKWARD, FORWARD, Columns, Scope, both_columns, column, shared_length
from benchsuite.profiler.trace.events import Trace
from benchsuite.results.memory import Peak, PeakKind
from benchsuite.results.profile import MemoryCurve

# A step is divided into this many equal parts. The curve keeps the lowest, highest and last level of each.
CURVE_PARTS = 100


class StepMemory(NamedTuple):
    """`graph_pool_bytes` is the part of the peak that CUDA graphs hold."""

    columns: Columns
    peak_bytes: int | None = None
    curve: MemoryCurve | None = None
    graph_pool_bytes: int | None = None
    peak: Peak | None = None
    fusable_optimizers: list[str] | None = None


class Interval(NamedTuple):
    """What happened between two marks. `rise` is the highest level, above the level at its start."""

    scope_id: int
    allocated: int
    net: int
    rise: int


def intervals(trace: Trace) -> Iterator[Interval]:
    allocations = iter(trace.allocations)
    allocation = next(allocations, None)
    for mark, following in pairwise(trace.marks):
        allocated = net = rise = 0
        while allocation is not None and allocation.start_ns < following.start_ns:
            allocated += max(allocation.size_bytes, 0)
            net += allocation.size_bytes
            rise = max(rise, net)
            allocation = next(allocations, None)
        yield Interval(mark.scope_id, allocated, net, rise)


def step_peak_bytes(trace: Trace) -> int:
    """The largest rise within the step. It counts from the lowest level, because a step first frees gradients."""
    lowest = peak = 0
    for level in accumulate(allocation.size_bytes for allocation in trace.allocations):
        lowest = min(lowest, level)
        peak = max(peak, level - lowest)
    return peak


def memory_curve(
    trace: Trace, scopes: Sequence[Scope], by_kind: Callable[[list[int]], dict[PeakKind, list[int]]] = lambda _: {}
) -> MemoryCurve:
    """`by_kind` gives the bytes of each kind after each of some numbers of the trace's allocations."""
    start_ns, end_ns = trace.marks[0].start_ns, trace.marks[-1].start_ns
    times_ns = [start_ns, *(min(event.start_ns, end_ns) for event in trace.allocations), end_ns]
    levels = [0, *accumulate([*(event.size_bytes for event in trace.allocations), 0])]
    at = [(time_ns - start_ns) / max(end_ns - start_ns, 1) for time_ns in times_ns]
    kept = [0]
    for _, group in groupby(range(1, len(at)), lambda event: int(CURVE_PARTS * at[event])):
        part = list(group)
        kept += sorted({min(part, key=levels.__getitem__), max(part, key=levels.__getitem__), part[-1]})
    lowest, running = min(levels), [scopes[trace.scope_id_at(times_ns[event])] for event in kept]
    return MemoryCurve(
        bytes_by_kind=by_kind([min(event, len(trace.allocations)) for event in kept]),
        at=[round(at[event], 4) for event in kept],
        held_bytes=[levels[event] - lowest for event in kept],
        owners=[scope.owner for scope in running],
        phases=[scope.phase for scope in running],
    )


def memory_columns(trace: Trace, scopes: Sequence[Scope], layers: int, called: Container[int]) -> Columns:
    allocated, net = [0] * len(scopes), [0] * len(scopes)
    forward_peaks, backward_peaks, self_forward_peaks, self_backward_peaks = ([0] * layers for _ in range(4))
    # The layers that are running, and the level at which each was entered.
    running: list[int] = []
    entered_at: list[int] = []
    level = 0
    was_forward = True
    for interval in intervals(trace):
        layer, phase, chain = scopes[interval.scope_id]
        forward = phase == "forward"
        keep = shared_length(running, chain) if forward == was_forward else 0
        if keep == len(chain) and forward == was_forward:
            # A container that is never called, such as a ModuleList, stays active between its children's calls.
            while keep < len(running) and running[keep] not in called:
                keep += 1
        running[keep:] = chain[keep:]
        entered_at[keep:] = [level] * len(chain[keep:])
        peaks = forward_peaks if forward else backward_peaks
        for member, base in zip(chain, entered_at, strict=False):
            peaks[member] = max(peaks[member], level + interval.rise - base)
        if layer >= 0:
            self_peaks = self_forward_peaks if forward else self_backward_peaks
            self_peaks[layer] = max(self_peaks[layer], interval.rise)
        allocated[interval.scope_id] += interval.allocated
        net[interval.scope_id] += interval.net
        level += interval.net
        was_forward = forward

    columns: Columns = {"peak_bytes": forward_peaks, "self_peak_bytes": self_forward_peaks}
    columns |= both_columns("allocated_bytes", scopes, allocated, layers, FORWARD)
    columns |= both_columns("net_bytes", scopes, net, layers, FORWARD)
    if any(scope.phase == "backward" for scope in scopes):
        columns |= {"backward_peak_bytes": backward_peaks, "self_backward_peak_bytes": self_backward_peaks}
        columns["backward_allocated_bytes"] = column(scopes, allocated, layers, DURING_BACKWARD)
    return columns
