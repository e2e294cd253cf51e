"""Times single steps on the host and on the device, and the probes that show how fast the machine is meanwhile."""

from collections.abc import Callable
from functools import partial
from statistics import median
from time import perf_counter_ns

import torch

from benchsuite.profiler.capture.devices import devices_in_use, synchronizer, wall_ms
from benchsuite.results.warnings import RunWarning

# Devices whose events can be timed.
EVENT_DEVICES = ("cuda", "xpu")
# The side of a matrix and the floats of a copy, on a CPU and on an accelerator. Each probe takes under a millisecond.
# Stored results compare these times, so a probe that does other work needs another name.
CPU_SIZES, DEVICE_SIZES = (384, 2**20), (1024, 2**23)
LOOP_LENGTH = 10_000
EXCHANGES, EXCHANGED_FLOATS = 10, 2**16


def recorded(device: torch.device, event: torch.Event | None = None) -> torch.Event:
    """Without a stream, torch would record it on the current device, which may be another one."""
    event = event or torch.Event(device, enable_timing=True)
    event.record(torch.accelerator.current_stream(device))
    return event


class Stopwatch:
    """A step starts on idle devices, and ends when they have all finished it."""

    def __init__(self, step: Callable[[], object], device: torch.device) -> None:
        self.device_ms: list[float] = []
        self._step, self._device = step, device
        self._events = (recorded(device), recorded(device)) if device.type in EVENT_DEVICES else None

    def __call__(self) -> float:
        """One step. Returns its milliseconds on the wall clock."""
        synchronize = synchronizer(self._device)
        synchronize()
        started_ns = perf_counter_ns()
        if self._events:
            recorded(self._device, self._events[0])
        self._step()
        if self._events:
            recorded(self._device, self._events[1])
        synchronize()
        elapsed_ns = perf_counter_ns() - started_ns
        if self._events:
            self.device_ms.append(self._events[0].elapsed_time(self._events[1]))
        return elapsed_ns / 1e6


def _probes(device: torch.device) -> dict[str, Callable[[], object]]:
    side, floats = CPU_SIZES if device.type == "cpu" else DEVICE_SIZES
    matrix, product = (torch.ones(side, side, dtype=torch.float32, device=device) for _ in range(2))
    source, target = (torch.ones(floats, dtype=torch.float32, device=device) for _ in range(2))
    probes: dict[str, Callable[[], object]] = {
        "copy": lambda: target.copy_(source),
        "matmul": lambda: torch.mm(matrix, matrix, out=product),
        "python": lambda: sum(number % 7 for number in range(LOOP_LENGTH)),
    }
    if device.type == "cpu" and (threads := torch.get_num_threads()) > 1:
        probes["exchange"] = partial(_exchange, torch.ones(threads, EXCHANGED_FLOATS, dtype=torch.float32))
    return probes


def _exchange(rows: torch.Tensor) -> None:
    """Each thread reads the row that another one wrote. That is several times slower if their cores share no cache."""
    for _ in range(EXCHANGES):
        rows = rows.flip(0)


def probe_between_steps(
    timed_step: Callable[[], float], steps: int, device: torch.device
) -> tuple[float, dict[str, float]]:
    probes = _probes(device)
    step_ms, probe_ms = [], {name: list[float]() for name in probes}
    for _ in range(steps):
        step_ms.append(timed_step())
        for name, probe in probes.items():
            probe()  # Otherwise its time would depend on what the model left in the caches.
            probe_ms[name].append(wall_ms(probe, device))
    return median(step_ms), {name: median(times) for name, times in probe_ms.items()}


def other_device_warnings(device: torch.device) -> list[RunWarning]:
    # The worker itself has started the current GPU, which a script may have left for another.
    used = (
        gpu
        for gpu in devices_in_use(device)[1:]
        if device.type == "cpu" or gpu.index != torch.cuda.current_device() or torch.cuda.memory_reserved(gpu)
    )
    if not (others := ", ".join(map(str, used))):
        return []
    text = f"The process also used {others}. The step's time includes work there, but all other values are of {device}."
    return [RunWarning("not_measured", text)]
