"""Follows the ranges that the user's code names with `record_function` or `benchsuite.region`.

A region does not change which layer is running. It gets the work inside it that would otherwise be unattributed.
"""

import sys
from collections import Counter
from types import FrameType
from typing import NamedTuple

from benchsuite.profiler.capture.clock import IN_PROFILER, TOP, Clock
from benchsuite.profiler.scopes import Scope, region_layer

# Limits the memory of a loop that puts the step's number into each name.
MOST_REGIONS = 200


class RegionsOfStep(NamedTuple):
    """By the scope id of each region. `marks` has ranges of the step's marks, with the regions that were open."""

    calls: Counter[int]
    host_ns: Counter[int]
    marks: list[tuple[range, set[int]]]


def _entered_by_torch() -> bool:
    """torch names ranges of its own, such as `DistributedDataParallel.forward`."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("benchsuite.profiler.", "benchsuite.runner.")):
        frame = frame.f_back
    return bool(frame and frame.f_globals.get("__name__", "").startswith("torch."))


class Regions:
    """A region may stay open from one step to the next."""

    def __init__(self, clock: Clock) -> None:
        self.scope_ids: dict[str, int] = {}
        self.too_many = False
        self.step = RegionsOfStep(Counter(), Counter(), [])
        self._clock = clock
        # The scope id of each open range, by its id(). The innermost is the last.
        self._open: dict[int, int] = {}
        self._since_ns = self._top_ns = self._first_mark = 0

    def enter(self, key: int, name: str) -> bool:
        """Return whether the range is a region."""
        if name not in self.scope_ids:
            if _entered_by_torch():
                return False
            if len(self.scope_ids) >= MOST_REGIONS:
                self.too_many = True
                return False
            self.scope_ids[name] = self._clock.id_of(Scope(region_layer(name), "forward", ()))
        self.step.calls[self.scope_ids[name]] += 1
        self._change(self._open | {key: self.scope_ids[name]})
        return True

    def leave(self, key: int) -> bool:
        if key not in self._open:
            return False
        self._change({other: scope_id for other, scope_id in self._open.items() if other != key})
        return True

    def forget_open(self) -> None:
        """Their ends would not be seen."""
        self._open, self._clock.top_id = {}, TOP

    def begin_step(self) -> None:
        self.step = RegionsOfStep(Counter(), Counter(), [])
        self._since_ns, self._top_ns, self._first_mark = self._clock.step_clock_ns, 0, 0

    def count_open(self) -> None:
        """Give the open regions their time so far."""
        if self._open:
            self._change(self._open)

    def _change(self, then_open: dict[int, int]) -> None:
        clock, running = self._clock, self._clock.scope_id
        clock.switch(IN_PROFILER)
        if was_open := set(self._open.values()):
            self.step.host_ns.update(dict.fromkeys(was_open, clock.step_clock_ns - self._since_ns))
            clock.spent_ns[clock.top_id] += clock.spent_ns[TOP] - self._top_ns
            clock.spent_ns[TOP] = self._top_ns
            if clock.marks_in_step:
                self.step.marks.append((range(self._first_mark, clock.marks_in_step), was_open))
        self._since_ns, self._top_ns, self._first_mark = clock.step_clock_ns, clock.spent_ns[TOP], clock.marks_in_step
        self._open, clock.top_id = then_open, next(reversed(then_open.values()), TOP)
        clock.switch(running)
