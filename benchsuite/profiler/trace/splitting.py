"""Splits a CUDA trace of several steps into one trace for each step, and finds the lost kernels.

Kineto drops any kernel whose timestamp is outside the trace, and CUPTI's timestamps can be wrong by milliseconds
(pytorch issue 192021). So an empty kernel is launched before the first step and after the last. If the trace has both,
no kernel between them was dropped for that reason.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from math import inf
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

from benchsuite.profiler.trace.events import Kernel, Launch, Trace

# Marks that are not scope ids. A step runs from STEP_START to STEP_END, and its own code returns at RETURNED.
STEP_START, RETURNED, STEP_END = -2, -3, -4
_E = TypeVar("_E", bound=tuple[Any, ...])


class EmptyKernel(NamedTuple):
    """Each is None if the trace lacks it."""

    launch: Launch | None
    kernel: Kernel | None


def empty_kernels(whole: Trace) -> tuple[EmptyKernel, EmptyKernel]:
    """The empty kernels at the start and at the end of the trace."""
    launches = [launch for launch in whole.launches if launch.kind == "kernel"]
    opened_ns = next((mark.start_ns for mark in whole.marks if mark.scope_id == STEP_START), inf)
    closed_ns = next((mark.start_ns for mark in reversed(whole.marks) if mark.scope_id == STEP_END), -inf)
    found = {kernel.launch_id: kernel for kernel in whole.kernels if "spin_kernel" in kernel.name}

    def among(candidates: list[Launch]) -> EmptyKernel:
        """Other threads may launch at the same time."""
        launch = next((each for each in candidates if each.launch_id in found), candidates[0] if candidates else None)
        return EmptyKernel(launch, found.get(launch.launch_id) if launch else None)

    before = [launch for launch in launches if launch.start_ns < opened_ns]
    after = [launch for launch in reversed(launches) if launch.start_ns > closed_ns]
    if opened_ns == inf:
        before, after = before[:1], after[: len(after) > 1]
    return among(before), among(after)


def _between(events: Sequence[_E], start_ns: int, end_ns: int) -> list[_E]:
    start = itemgetter(0)
    return list(events[bisect_left(events, start_ns, key=start) : bisect_right(events, end_ns, key=start)])


def _steps(whole: Trace) -> Iterator[Trace]:
    """Yield each step's trace, without its kernels. A step that did not end is left out."""
    step = Trace()
    for mark in whole.marks:
        if mark.scope_id == STEP_START:
            step, start_ns = Trace(), mark.start_ns
        elif mark.scope_id == RETURNED:
            step.returned_ns = step.returned_ns or mark.start_ns
        elif mark.scope_id == STEP_END:
            for name in ("calls", "launches", "allocations", "host_allocations"):
                setattr(step, name, _between(getattr(whole, name), start_ns, mark.start_ns))
            yield step
            step = Trace()
        else:
            step.marks.append(mark)


def _lost(launches: Sequence[Launch], kernels: dict[int, list[Kernel]]) -> list[Launch]:
    """Launches whose kernels are missing. A copy or fill of 0 bytes has no kernel, and neither has an empty graph."""
    graphs_are_traced = any(launch.kind == "graph" and launch.launch_id in kernels for launch in launches)
    expected = ("kernel",) if graphs_are_traced else ("kernel", "graph")
    return [launch for launch in launches if launch.kind in expected and launch.launch_id not in kernels]


def split(whole: Trace) -> list[Trace]:
    """Shift kernels to the host's clock: in each step, the kernel with the smallest delay starts at its launch."""
    first, last = empty_kernels(whole)
    kernels: dict[int, list[Kernel]] = {}
    for kernel in whole.kernels:
        kernels.setdefault(kernel.launch_id, []).append(kernel)
    # If an empty kernel is lost, the nearest launch that has a kernel may still have lost others, as a graph can.
    recorded_ns = [launch.start_ns for launch in whole.launches if launch.launch_id in kernels]
    from_ns, until_ns = min(recorded_ns, default=inf), max(recorded_ns, default=-inf)
    own = first if first.kernel else last
    launched = {launch.launch_id for launch in whole.launches}
    unlaunched = [kernel for kernel in whole.kernels if kernel.launch_id not in launched]

    steps = list(_steps(whole))
    for step in steps:
        step.thread = own.launch.thread if own.launch and own.kernel else None
        step.covered = from_ns < step.marks[0].start_ns and step.marks[-1].start_ns < until_ns
        step.lost = _lost(step.launches, kernels)
        pairs = [
            (launch, kernel)
            for launch in step.launches
            for kernel in kernels.get(launch.launch_id, ())
            if not own.kernel or kernel.device == own.kernel.device
        ]
        skew_ns = min((kernel.start_ns - launch.start_ns for launch, kernel in pairs), default=0)
        others = _between(unlaunched, step.marks[0].start_ns + skew_ns, step.marks[-1].start_ns + skew_ns)
        step.kernels = sorted(
            Kernel(start_ns - skew_ns, end_ns - skew_ns, *rest)  # type: ignore[arg-type]
            for start_ns, end_ns, *rest in (*(kernel for _, kernel in pairs), *others)
        )
    return steps
