"""Separates the loss from other work between the model's return and backward, such as fetching the next batch.

Python's trace function sees each line of the loop there. A line belongs to the loss if it adds to the autograd graph,
or if it is in a `no_grad` block. Any other line is unattributed.
"""

import sys
from types import FrameType
from typing import Any

import torch

from benchsuite.profiler.capture.clock import IN_LOSS, TOP, Clock
from benchsuite.profiler.capture.torch_private.hooks import hidden_from_dynamo, next_node_number


class LossWatch:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._is_watching = self._in_no_grad = False
        self._node_number = 0

    @hidden_from_dynamo(callees=True)
    def start(self) -> None:
        """Watch until the clock leaves the loss. A debugger's own trace function stays."""
        if sys.gettrace() is None:
            self._is_watching, self._in_no_grad, self._node_number = True, False, next_node_number()
            sys._getframe().f_trace = self._see_line
            sys.settrace(self._see_call)

    def stop(self) -> None:
        self._is_watching = False
        if sys.gettrace() == self._see_call:
            sys.settrace(None)

    @hidden_from_dynamo(callees=True)
    def _see_call(self, frame: FrameType, _event: str, _: object) -> Any:
        """A function of the user's that calls backward is the rest of the loop, so its lines are followed too."""
        if not self._is_watching:  # Another tool replaced this function, and has now put it back.
            self.stop()
        elif frame.f_code is Clock.switch.__code__ and self._clock.scope_id == IN_LOSS:
            self._end_line()
            self.stop()
        elif "backward" in frame.f_code.co_names and not frame.f_globals.get("__name__", "").startswith("torch."):
            return self._see_line
        return None

    @hidden_from_dynamo(callees=True)
    def _see_line(self, frame: FrameType, event: str, _: object) -> Any:
        if not self._is_watching:
            frame.f_trace = None
            return None
        if event == "return" and frame.f_back:
            frame.f_back.f_trace = self._see_line
        if self._clock.scope_id == IN_LOSS:  # Otherwise the clock is still switching to it.
            self._end_line()
        return self._see_line

    def _end_line(self) -> None:
        elapsed_ns, node_number = self._clock.lap(), next_node_number()
        if node_number == self._node_number and not self._in_no_grad:
            self._clock.spent_ns[IN_LOSS] -= elapsed_ns
            self._clock.spent_ns[TOP] += elapsed_ns
        self._node_number, self._in_no_grad = node_number, not torch.is_grad_enabled()
