"""Each operator's typical time in one process. Comparisons use it when compiling has fused the layers."""

import re
from collections import Counter
from collections.abc import Callable

import torch

from benchsuite.profiler.capture.torch_private import compiler, kineto
from benchsuite.profiler.capture.tracer import trace_steps
from benchsuite.profiler.layer_samples import Sampler
from benchsuite.profiler.step_table import Part
from benchsuite.profiler.trace.events import OperatorCall, Trace
from benchsuite.profiler.trace.kernels import charges

BETWEEN = "(between operators)"
# Inductor numbers its kernels, so one added kernel would rename all later ones.
_SERIAL_NUMBER = re.compile(r"^((?:inductor::cpp|triton)_\w*?)_\d+$")


def _plain(name: str) -> str:
    return _SERIAL_NUMBER.sub(r"\1", name)


def own_times(trace: Trace, *, on_host: bool) -> Counter[str]:
    """Nanoseconds by name: the time of each kernel on a device, or the own time of each operator on the host."""
    spent: Counter[str] = Counter()
    if not on_host:
        for kernel, _, share_ns in charges(trace):
            spent[_plain(kernel.name)] += share_ns
        return spent
    spent[BETWEEN] = trace.marks[-1].start_ns - trace.marks[0].start_ns
    running: list[OperatorCall] = []
    for call in trace.calls:
        while running and running[-1].end_ns <= call.start_ns:
            running.pop()
        if running and call.end_ns > running[-1].end_ns:
            continue  # It runs on another thread, in parallel with a call that is already counted.
        spent[_plain(call.name)] += call.end_ns - call.start_ns
        spent[_plain(running[-1].name) if running else BETWEEN] -= call.end_ns - call.start_ns
        running.append(call)
    return +spent


class OperatorSampler(Sampler):
    """An operator's kind is its name."""

    def __init__(self, step: Callable[[], object], device: torch.device) -> None:
        self._step, self._device = step, device
        self._steps: list[Counter[str]] = []

    def sample(self, steps: int) -> None:
        def marked_step(wait: Callable[[], None]) -> None:
            kineto.leave_mark(0)
            self._step()
            wait()
            kineto.leave_mark(0)

        with compiler.compiled_kernels_named():
            done, self.failure = trace_steps(marked_step, self._device, steps)
        self._steps += (own_times(trace, on_host=self._device.type == "cpu") for trace, _ in done if trace.is_complete)

    def parts_by_step(self) -> list[Counter[Part]]:
        return [Counter({(name, name): ns for name, ns in step.items()}) for step in self._steps]
