"""A traced step as plain data, so that attribution needs neither torch nor the device that it ran on."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from operator import itemgetter
from typing import Literal, NamedTuple

from benchsuite.profiler.scopes import PROFILER, UNATTRIBUTED, Scope, shared_length
from benchsuite.results.profile import Phase

MARKER_PREFIX = "benchsuite scope "
LaunchKind = Literal["kernel", "graph", "synchronization", "other"]
# Calls to CUDA's runtime and driver, and to HIP. Kineto names a call INVALID if it does not know it.
_LAUNCH_KINDS: dict[LaunchKind, re.Pattern[str]] = {
    "graph": re.compile(r"(cuda|cu|hip)GraphLaunch\w*"),
    "kernel": re.compile(r"(cuda|cu|hip)\w*Launch\w*Kernel\w*"),
    "synchronization": re.compile(r"(cuda|cu|hip)(\w+Synchronize|Memcpy(WithStream|HtoD|DtoH)?)(_\w+)?"),
    "other": re.compile(r"(cuda|cu|hip)[A-Z]\w*|INVALID"),
}


@lru_cache(4096)
def launch_kind(name: str) -> LaunchKind | None:
    """None if the name is not that of a call to the device's runtime."""
    return next((kind for kind, names in _LAUNCH_KINDS.items() if names.fullmatch(name)), None)


class Mark(NamedTuple):
    """From this moment until the next mark, the host works for this scope."""

    start_ns: int
    scope_id: int


class OperatorCall(NamedTuple):
    start_ns: int
    end_ns: int
    name: str
    operator_id: int


class Launch(NamedTuple):
    """The host's call to the device's runtime. A call of kind "other" may or may not start work on the device."""

    start_ns: int
    end_ns: int
    launch_id: int
    kind: LaunchKind = "kernel"
    thread: int = 0
    name: str = ""


class Kernel(NamedTuple):
    """A kernel, copy or fill on the device. `operator_id` is 0 if the trace links it to no operator."""

    start_ns: int
    end_ns: int
    name: str
    stream: int
    launch_id: int
    operator_id: int
    device: int = 0


class Allocation(NamedTuple):
    """`size_bytes` is negative when memory is freed."""

    start_ns: int
    size_bytes: int
    address: int = 0


@dataclass
class Trace:
    """One step. Its first mark is the step's start, and its last mark is the end."""

    marks: list[Mark] = field(default_factory=list)
    calls: list[OperatorCall] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    allocations: list[Allocation] = field(default_factory=list)
    # When `allocations` has an accelerator's events, this has the host's.
    host_allocations: list[Allocation] = field(default_factory=list)
    # When the step's own code returned, and the profiler began to wait for the device.
    returned_ns: int | None = None
    # The thread that ran the step, if the trace can distinguish its launches from those of other threads.
    thread: int | None = None
    # Launches whose kernels the trace lacks.
    lost: list[Launch] = field(default_factory=list)
    # False if the trace did not record the device from the step's start to its end. Any kernel may then be missing.
    covered: bool = True

    @property
    def is_complete(self) -> bool:
        return self.covered and not self.lost

    def sort(self) -> None:
        """Sort by start time. Events with the same time stay in their recorded order."""
        for events in (self.marks, self.calls, self.launches, self.kernels, self.allocations, self.host_allocations):
            events.sort(key=_START)

    def mark_at(self, time_ns: int) -> int:
        """The index of the last mark at or before `time_ns`."""
        return max(bisect_right(self.marks, time_ns, key=_START) - 1, 0)

    def scope_id_at(self, time_ns: int | None) -> int:
        """For None, return the step's first scope, which is outside the model."""
        return self.marks[0 if time_ns is None else self.mark_at(time_ns)].scope_id

    def scopes_between(self, start_ns: int, end_ns: int) -> Iterator[tuple[int, int]]:
        """Yield each scope that the host was in between the two times, and for how long."""
        marks, index = self.marks, self.mark_at(start_ns)
        while start_ns < end_ns:
            until_ns = min(marks[index + 1].start_ns, end_ns) if index + 1 < len(marks) else end_ns
            yield marks[index].scope_id, until_ns - start_ns
            start_ns, index = until_ns, index + 1


_START = itemgetter(0)


class Span(NamedTuple):
    """In forward, one call of a layer. The loss and the optimizer have spans too."""

    layer: int
    phase: Phase
    callers: tuple[int, ...]
    start_ns: int
    end_ns: int


def spans_of(trace: Trace, scopes: Sequence[Scope]) -> Iterator[Span]:
    """In the order in which they end."""
    running: list[tuple[int, Phase]] = []
    since_ns: list[int] = []
    for now_ns, scope_id in trace.marks:
        layer, phase, chain = scopes[scope_id]
        outside = (layer,) if layer not in (UNATTRIBUTED, PROFILER) else ()
        wanted = [(member, phase) for member in chain or outside]
        keep = shared_length(running, wanted)
        while len(running) > keep:
            yield Span(*running.pop(), tuple(caller for caller, _ in running), since_ns.pop(), now_ns)
        running += wanted[keep:]
        since_ns += [now_ns] * len(wanted[keep:])
