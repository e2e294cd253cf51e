"""Separates the loss from other work between the model's return and backward, such as fetching the next batch.

Python's profile function is called at each call and return. The time between two such events belongs to the loss if an
autograd node was made in it, or if a custom autograd function was running. A long stretch with neither is unattributed.
"""

import sys
from types import FrameType
from typing import Any

from benchsuite.profiler.capture.clock import IN_LOSS, TOP, Clock
from benchsuite.profiler.capture.torch_private.hooks import hidden_from_dynamo, in_autograd_function, next_node_number

# A shorter stretch stays with the loss.
LONG_NS = 1_000_000
# A profile function slows Python. It is removed after a stretch of this many events, and the rest is unattributed.
MAX_EVENTS = 5000
# The most watches in a first step with a short loss. That step may be a whole loop.
FIRST_WATCHES = 8
_SWITCH = Clock.switch.__code__


class LossWatch:
    """Watches the loss in the first step, and in every step after one with a long loss."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._saw_long_loss, self._first_watches = clock, False, FIRST_WATCHES
        self._node_number = self._events = self._stretch_ns = self._total_ns = 0

    @hidden_from_dynamo(callees=True)
    def start(self) -> None:
        """The watch ends when the clock leaves the loss."""
        if (self._first_watches > 0 or self._saw_long_loss) and sys.getprofile() is None:
            self._first_watches -= 1
            self._node_number = next_node_number()
            self._events = self._stretch_ns = self._total_ns = 0
            sys.setprofile(self._see)

    def stop(self) -> None:
        if sys.getprofile() == self._see:
            sys.setprofile(None)
            self._saw_long_loss |= self._total_ns >= LONG_NS

    def end_step(self, loss_ns: int) -> None:
        self._first_watches = 0
        self._saw_long_loss |= loss_ns >= LONG_NS

    @hidden_from_dynamo(callees=True)
    def _see(self, frame: FrameType, event: str, _: Any) -> None:
        clock = self._clock
        if clock.scope_id != IN_LOSS:  # The clock is still switching to it.
            return
        elapsed_ns, number = clock.lap(), next_node_number()
        self._total_ns += elapsed_ns
        if number != self._node_number or in_autograd_function():
            self._node_number = number
            self._end_stretch()
        else:
            self._events += 1
            self._stretch_ns += elapsed_ns
        switches = event == "call" and frame.f_code is _SWITCH
        if switches or self._events > MAX_EVENTS:
            self._end_stretch()
            self.stop()
            if not switches:
                clock.switch(TOP)

    def _end_stretch(self) -> None:
        if self._stretch_ns >= LONG_NS:
            self._clock.spent_ns[IN_LOSS] -= self._stretch_ns
            self._clock.spent_ns[TOP] += self._stretch_ns
        self._events = self._stretch_ns = 0
