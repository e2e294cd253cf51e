"""Separates the loss from other work between the model's return and backward, such as fetching the next batch.

Python's profile function is called at each call and return. A call that gets a tensor of the autograd graph belongs to
the loss, apart from any `next(...)` in it. Elsewhere, the time between two events belongs to the loss if an autograd
node was made in it, or inside a custom autograd function or a `no_grad` block. Any other long stretch is unattributed.
"""

import sys
from inspect import CO_GENERATOR, getargs
from itertools import islice
from math import inf
from types import FrameType
from typing import Any

import torch

from benchsuite.profiler.capture.clock import IN_LOSS, IN_PROFILER, TOP, Clock
from benchsuite.profiler.capture.torch_private.hooks import hidden_from_dynamo, in_autograd_function, next_node_number

# A shorter stretch stays with the loss.
LONG_NS = 1_000_000
# A profile function slows Python. It is removed after a stretch of this many events, and the rest is unattributed.
MAX_EVENTS = 5000
# It is also removed if that many events of the loss come within this time. The rest then stays with the loss.
BUSY_NS = 10_000_000
# A loss that takes this many times as long as the quickest one may contain other work.
SLOWER = 1.5
# The most watches in a first step without other work. That step may be a whole loop.
FIRST_WATCHES = 8
# How far an argument is searched for tensors. It may be a whole dataset.
MAX_DEPTH, MAX_ITEMS = 4, 8
_SWITCH = Clock.switch.__code__


def _is_in_graph(value: Any, depth: int = MAX_DEPTH) -> bool:
    if issubclass(type(value), torch.Tensor):
        return value.grad_fn is not None
    if not depth or not issubclass(type(value), dict | list | tuple):
        return False
    items = value.values() if isinstance(value, dict) else value
    return any(_is_in_graph(item, depth - 1) for item in islice(items, MAX_ITEMS))


def _is_loss_function(frame: FrameType) -> bool:
    """A function that also calls backward is the rest of the step."""
    code = frame.f_code
    if code.co_flags & CO_GENERATOR or "backward" in code.co_names:
        return False
    names, *packed = getargs(code)
    values = frame.f_locals
    return any(_is_in_graph(values.get(name)) for name in (*names, *packed) if name)


class LossWatch:
    """Watches the loss in the first step. Later steps are watched only after a sign of other work in it."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._expects_other_work, self._first_watches = clock, False, FIRST_WATCHES
        self._is_watching = self._in_no_grad = False
        self._quickest_ns = inf
        self._node_number = self._stretch_events = self._stretch_ns = self._total_ns = 0
        self._loss_events = self._counted_since_ns = 0
        # The running loss function, the outermost other function, and the function that is waiting for `next`.
        self._loss_call: FrameType | None = None
        self._other_call: FrameType | None = None
        self._fetcher: FrameType | None = None

    @hidden_from_dynamo(callees=True)
    def start(self) -> None:
        """The watch ends when the clock leaves the loss."""
        if (self._first_watches > 0 or self._expects_other_work) and sys.getprofile() is None:
            self._first_watches -= 1
            self._node_number = next_node_number()
            self._stretch_events = self._stretch_ns = self._total_ns = self._loss_events = self._counted_since_ns = 0
            self._loss_call = self._other_call = self._fetcher = None
            self._is_watching, self._in_no_grad = True, False
            sys.setprofile(self._see)

    def stop(self) -> None:
        self._is_watching, self._loss_call, self._other_call, self._fetcher = False, None, None, None
        if sys.getprofile() == self._see:
            sys.setprofile(None)

    def end_step(self, loss_ns: int) -> None:
        self.stop()
        self._first_watches = 0
        self._quickest_ns = min(self._quickest_ns, loss_ns)
        self._expects_other_work |= loss_ns >= max(self._quickest_ns + LONG_NS, self._quickest_ns * SLOWER)

    @hidden_from_dynamo(callees=True)
    def _see(self, frame: FrameType, event: str, function: Any) -> None:
        if self._loss_call and not self._fetcher and self._loss_events < MAX_EVENTS:
            self._loss_events += 1
            if frame is not self._loss_call and function is not next and frame.f_code is not _SWITCH:
                return  # Most events of a heavy loss end here.
        clock = self._clock
        if not self._is_watching:  # Another profiler replaced this function, and has now put it back.
            self.stop()
        elif clock.scope_id == IN_LOSS:  # Otherwise the clock is still switching to it.
            self._add_lap()
            self._follow_calls(frame, event, function)
            self._move(clock.lap(), IN_PROFILER)
            switches = event == "call" and frame.f_code is _SWITCH
            is_other_work = self._stretch_events > MAX_EVENTS
            if switches or is_other_work or self._loss_is_busy():
                self._end_stretch()
                self.stop()
                if is_other_work and not switches:
                    self._expects_other_work = True
                    clock.switch(TOP)

    def _add_lap(self) -> None:
        """The time since the last event either ends the stretch, or makes it longer."""
        elapsed_ns, number = self._clock.lap(), next_node_number()
        self._total_ns += elapsed_ns
        in_loss_code = (self._loss_call is not None or self._in_no_grad) and self._fetcher is None
        if in_loss_code or number != self._node_number or in_autograd_function():
            self._node_number = number
            self._loss_events += 1
            self._end_stretch()
        else:
            self._stretch_events += 1
            self._stretch_ns += elapsed_ns

    def _follow_calls(self, frame: FrameType, event: str, function: Any) -> None:
        if function is next and self._fetcher in (None, frame):
            self._fetcher = frame if event == "c_call" else None
        elif event == "return" and frame is self._loss_call:
            self._loss_call = None
        elif event == "return" and frame is self._other_call:
            self._other_call = None
        if not (self._loss_call or self._other_call or self._fetcher):
            self._in_no_grad = not torch.is_grad_enabled()
        if event == "call" and not (self._loss_call or self._fetcher):
            if _is_loss_function(frame):
                self._loss_call = frame
            elif not self._other_call and "backward" not in frame.f_code.co_names:
                self._other_call = frame

    def _loss_is_busy(self) -> bool:
        if self._loss_events < MAX_EVENTS:
            return False
        since_ns, self._counted_since_ns, self._loss_events = self._counted_since_ns, self._total_ns, 0
        return self._total_ns - since_ns < BUSY_NS

    def _end_stretch(self) -> None:
        if self._stretch_ns >= LONG_NS:
            self._move(self._stretch_ns, TOP)
            self._expects_other_work = True
        self._stretch_events = self._stretch_ns = 0

    def _move(self, elapsed_ns: int, scope_id: int) -> None:
        self._clock.spent_ns[IN_LOSS] -= elapsed_ns
        self._clock.spent_ns[scope_id] += elapsed_ns
