"""Times single steps, on the host and on the device."""

from collections.abc import Callable
from time import perf_counter_ns

import torch

from benchsuite.profiler.capture.devices import synchronizer

# Devices whose events can be timed.
EVENT_DEVICES = ("cuda", "xpu")


class Stopwatch:
    """A step starts on an idle device and ends when the device has finished it."""

    def __init__(self, step: Callable[[], object], device: torch.device) -> None:
        self.device_ms: list[float] = []
        self._step, self._synchronize = step, synchronizer(device)
        self._events = None
        if device.type in EVENT_DEVICES:
            backend = torch.get_device_module(device.type)
            self._events = backend.Event(enable_timing=True), backend.Event(enable_timing=True)

    def __call__(self) -> float:
        """One step. Returns its milliseconds on the wall clock."""
        self._synchronize()
        started_ns = perf_counter_ns()
        if self._events:
            self._events[0].record()
        self._step()
        if self._events:
            self._events[1].record()
        self._synchronize()
        elapsed_ns = perf_counter_ns() - started_ns
        if self._events:
            self.device_ms.append(self._events[0].elapsed_time(self._events[1]))
        return elapsed_ns / 1e6
