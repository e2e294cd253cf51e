"""Records steps with Kineto, and gives a trace for each. With CUDA, many steps share one of Kineto's traces."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import TypeVar

import torch

from benchsuite import lockstep
from benchsuite.profiler.capture.devices import synchronizer
from benchsuite.profiler.capture.torch_private import kineto, table
from benchsuite.profiler.trace.events import Mark, Trace
from benchsuite.profiler.trace.splitting import RETURNED, STEP_END, STEP_START, empty_kernels, split

_T = TypeVar("_T")
# A CUDA trace is closed after the step that passes this time. Kineto's buffers hold only a few seconds of launches.
TRACE_S = 0.5
# The waits before a CUDA trace's first kernel and after its last. They are tried in order until no kernel is lost.
MARGINS_S = (0.001, 0.03, 0.5)
CPU_FIRST = (
    "Kineto records no CUDA activity. That happens if the process's first trace was for the CPU only, whether from"
    " torch.profiler or benchsuite. Add ProfilerActivity.CUDA to that trace, or profile in a new process."
)
REFUSED = (
    "CUPTI refuses to trace the GPU ({}). Stop any other profiler, such as Nsight or DCGM's, or ask the machine's owner"
    " to allow profiling."
)
LOST = (
    "Kineto drops kernels when CUPTI gives them wrong time stamps, and when a step has too many for its buffers. Try a"
    " shorter step, or a newer CUDA."
)


@dataclass
class _Abilities:
    """What tracing can do on one GPU in this process.

    `same_clock` means that launch timestamps use the same clock as Python. Marks then need no CPU trace.
    """

    margin_s: float = MARGINS_S[0]
    same_clock: bool = False
    keeps_kernels: bool = False
    failure: str | None = None

    def learn(self, whole: Trace) -> bool:
        """Return whether the trace has both empty kernels. If so, set the next margin from their timestamp error."""
        errors_ns = [
            abs(kernel.start_ns - launch.start_ns) for launch, kernel in empty_kernels(whole) if launch and kernel
        ]
        if len(errors_ns) == 2:
            self.margin_s = min(MARGINS_S[0] + 2 * max(errors_ns) / 1e9, 2 * MARGINS_S[-1])
        return len(errors_ns) == 2


_abilities: dict[torch.device, _Abilities] = {}


def _launch_empty_kernel(device: torch.device) -> tuple[int, int]:
    """Returns the times just before and just after its launch."""
    with torch.cuda.device(device):
        before_ns = time.time_ns()
        kineto.launch_empty_kernel()
        after_ns = time.time_ns()
    torch.cuda.synchronize(device)
    return before_ns, after_ns


def _try_tracing(device: torch.device) -> _Abilities:
    """Find out what tracing can do, from short traces without a step."""
    if not table.KERNEL_TRACES.is_available:
        return _Abilities(failure=table.KERNEL_TRACES.describe_loss())
    abilities = _Abilities()
    _launch_empty_kernel(device)  # The first launch loads the kernel.
    for margin_s in MARGINS_S:
        with kineto.traced(device, kernels=True, operators=False) as whole:
            time.sleep(margin_s)
            _, (before_ns, after_ns) = _launch_empty_kernel(device), _launch_empty_kernel(device)
            time.sleep(margin_s)
        _, (launch, _) = empty_kernels(whole)
        if launch is None:
            error = kineto.cupti_error()
            return _Abilities(failure=REFUSED.format(error) if error else CPU_FIRST)
        abilities.same_clock = before_ns <= launch.start_ns <= launch.end_ns <= after_ns
        if abilities.learn(whole):
            abilities.keeps_kernels = True
            break
    return abilities


def unsupported(device: torch.device) -> str | None:
    return None if device.type in ("cpu", "cuda") else f"Kernels are traced only on CUDA, not on {device.type}."


class Tracer:
    """Call `begin` before each step, and `wait` and then `end` after it. `close` ends the trace.

    `deliver` receives each step's trace, in order, at the latest during `close`. Without `operators`, a CUDA trace has
    only the device's activity and the marks, and its overhead is about a third.
    """

    def __init__(
        self, device: torch.device, deliver: Callable[[Trace], None], *, operators: bool = True, memory: bool = False
    ) -> None:
        table.TRACING.require()
        self.lost_kernels = 0
        self._device, self._deliver, self._operators, self._memory = device, deliver, operators, memory
        self._on_cuda, self._synchronize = device.type == "cuda", synchronizer(device)
        self._open = ExitStack()
        self._whole: Trace | None = None
        self._host_marks: list[Mark] | None = None
        self._opened_s = 0.0
        self._incomplete = False
        self._refusal = unsupported(device)

    @property
    def failure(self) -> str | None:
        """Why some of the traces are not complete."""
        if self._refusal or not self._incomplete:
            return self._refusal
        return f"The trace lost {f'{self.lost_kernels:,}' if self.lost_kernels else 'some'} kernel(s). {LOST}"

    def mark(self, scope_id: int) -> None:
        if self._host_marks is None:
            kineto.leave_mark(scope_id)
        else:
            self._host_marks.append(Mark(time.time_ns(), scope_id))

    def begin(self) -> None:
        self._synchronize()
        if self._whole is None and self._on_cuda:
            self._open_for_cuda()
        elif self._whole is None:
            self._whole = self._open.enter_context(kineto.traced(self._device, memory=self._memory))
        if self._on_cuda:
            self.mark(STEP_START)

    def wait(self) -> None:
        if self._on_cuda:
            self.mark(RETURNED)
        self._synchronize()

    def end(self) -> None:
        if self._on_cuda:
            self.mark(STEP_END)
        if not self._on_cuda or time.monotonic() - self._opened_s > TRACE_S:
            self.close()

    def _open_for_cuda(self) -> None:
        if self._device not in _abilities:
            _abilities[self._device] = _try_tracing(self._device)
        self._abilities = abilities = _abilities[self._device]
        self._refusal = abilities.failure
        operators = self._operators or not abilities.same_clock
        self._host_marks = None if operators else []
        tracing = kineto.traced(self._device, kernels=True, operators=operators, memory=self._memory)
        self._whole = self._open.enter_context(tracing)
        time.sleep(abilities.margin_s)
        _launch_empty_kernel(self._device)
        self._opened_s = time.monotonic()

    def close(self) -> None:
        whole, self._whole = self._whole, None
        if whole is None:
            return
        with self._open:
            if self._on_cuda:
                self._synchronize()
                _launch_empty_kernel(self._device)
                time.sleep(self._abilities.margin_s)
        if not self._on_cuda:
            whole.covered = self._device.type == "cpu"
            self._deliver(whole)
            return
        whole.marks = whole.marks if self._host_marks is None else self._host_marks
        if not self._abilities.learn(whole) and self._abilities.keeps_kernels:
            _abilities.pop(self._device, None)  # The next trace may need a wider margin.
        for trace in split(whole):
            self.lost_kernels += len(trace.lost)
            self._incomplete |= not trace.is_complete
            self._deliver(trace)


def trace_steps(
    step: Callable[[Callable[[], None]], _T], device: torch.device, steps: int
) -> tuple[list[tuple[Trace, _T]], str | None]:
    """Trace `steps` steps. Return each trace with its step's result, and the reason if some traces are incomplete.

    `step` writes the marks. Its argument is a function that waits for the device. If some but not all steps lose
    kernels, those steps are retried once.
    """
    traces: list[Trace] = []
    tracer, returned = Tracer(device, traces.append), []

    def run(count: int) -> int:
        with closing(tracer):
            for _ in range(count):
                tracer.begin()
                returned.append(step(tracer.wait))
                tracer.end()
        return sum(trace.is_complete for trace in traces)

    complete = run(steps)
    if again := lockstep.of_first_rank(steps - complete if complete else 0):
        complete = run(again)
    done = sorted(zip(traces, returned, strict=True), key=lambda pair: not pair[0].is_complete)[:steps]
    return done, tracer.failure if complete < steps else None
