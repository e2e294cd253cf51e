"""A traced step as plain data, so that attribution needs neither torch nor the device that it ran on."""

from bisect import bisect_right
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

MARKER_PREFIX = "benchsuite slot "


class Mark(NamedTuple):
    """From this moment until the next mark, the host works for this slot."""

    start_ns: int
    slot: int


class OperatorCall(NamedTuple):
    start_ns: int
    end_ns: int
    name: str
    operator_id: int


class Launch(NamedTuple):
    """The host's call to the device's runtime."""

    start_ns: int
    launch_id: int


class Kernel(NamedTuple):
    """A kernel, copy or fill on the device. `operator_id` is 0 if no operator launched it."""

    start_ns: int
    end_ns: int
    name: str
    stream: int
    launch_id: int
    operator_id: int


class Allocation(NamedTuple):
    """Negative for a release."""

    start_ns: int
    size_bytes: int


@dataclass
class Trace:
    """One step. Its first and last marks are the step's ends."""

    marks: list[Mark] = field(default_factory=list)
    calls: list[OperatorCall] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    allocations: list[Allocation] = field(default_factory=list)
    # Beside an accelerator's.
    host_allocations: list[Allocation] = field(default_factory=list)

    def sort(self) -> None:
        """By time alone: events at one instant stay in the order in which they were recorded."""
        for events in (self.marks, self.calls, self.launches, self.kernels, self.allocations, self.host_allocations):
            events.sort(key=_START)

    def slot_at(self, time_ns: int) -> int:
        return self.marks[max(bisect_right(self.marks, time_ns, key=_START) - 1, 0)].slot


_START = itemgetter(0)
