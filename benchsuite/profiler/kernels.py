"""Charges a device's time to the slots that launched its kernels. A pure function of the trace."""

from collections import defaultdict
from typing import NamedTuple

from benchsuite.profiler.events import Kernel, Trace


class Charge(NamedTuple):
    """`launched_ns` is None if the trace does not say who launched the kernel."""

    kernel: Kernel
    launched_ns: int | None
    share_ns: int


def charges(trace: Trace) -> list[Charge]:
    launches = {launch.launch_id: launch.start_ns for launch in trace.launches}
    calls = {call.operator_id: call for call in trace.calls}
    result = []
    for kernel, share_ns in zip(trace.kernels, _shares(trace.kernels), strict=True):
        launched_ns = launches.get(kernel.launch_id)
        if kernel.operator_id and (call := calls.get(kernel.operator_id)):
            # The operator is stamped by the same clock as the marks; the launch, by the driver's.
            launched_ns = call.start_ns
        result.append(Charge(kernel, launched_ns, share_ns))
    return result


def _shares(kernels: list[Kernel]) -> list[int]:
    """Kernels that run at once split that time evenly, so that the shares add up to the time the device was busy."""
    edges: dict[int, list[int]] = defaultdict(list)
    for index, kernel in enumerate(kernels):
        if kernel.end_ns > kernel.start_ns:
            edges[kernel.start_ns].append(index)
            edges[kernel.end_ns].append(index)
    shares = [0] * len(kernels)
    running: set[int] = set()
    previous_ns = 0
    for now_ns in sorted(edges):
        if running:
            each, spare = divmod(now_ns - previous_ns, len(running))
            for index in running:
                shares[index] += each
            shares[min(running)] += spare
        running.symmetric_difference_update(edges[now_ns])
        previous_ns = now_ns
    return shares


def device_time(trace: Trace, slots: int) -> tuple[list[int], int]:
    """The device's nanoseconds for each slot, and the nanoseconds of the step in which it sat idle."""
    spent_ns = [0] * slots
    for _, launched_ns, share_ns in charges(trace):
        spent_ns[trace.marks[0].slot if launched_ns is None else trace.slot_at(launched_ns)] += share_ns
    # The step ends with a synchronisation, so the host's span holds every kernel; only its length is trusted, since
    # the two clocks may be offset.
    span_ns = trace.marks[-1].start_ns - trace.marks[0].start_ns
    return spent_ns, max(span_ns - sum(spent_ns), 0)
