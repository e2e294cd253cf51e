"""Fixed pieces of work whose times show how fast the machine is at this moment."""

from collections.abc import Callable
from statistics import median

import torch

from benchsuite.profiler.capture.devices import wall_ms

# The side of a matrix and the floats of a copy, on a CPU and on an accelerator. Each probe takes under a millisecond.
# Stored results compare these times, so a probe that does other work needs another name.
CPU_SIZES, DEVICE_SIZES = (384, 2**20), (1024, 2**23)
LOOP_LENGTH = 10_000


def _probes(device: torch.device) -> dict[str, Callable[[], object]]:
    side, floats = CPU_SIZES if device.type == "cpu" else DEVICE_SIZES
    matrix, product = (torch.ones(side, side, dtype=torch.float32, device=device) for _ in range(2))
    source, target = (torch.ones(floats, dtype=torch.float32, device=device) for _ in range(2))
    return {
        "copy": lambda: target.copy_(source),
        "matmul": lambda: torch.mm(matrix, matrix, out=product),
        "python": lambda: sum(number % 7 for number in range(LOOP_LENGTH)),
    }


def between_steps(timed_step: Callable[[], float], steps: int, device: torch.device) -> tuple[float, dict[str, float]]:
    probes = _probes(device)
    step_ms, probe_ms = [], {name: list[float]() for name in probes}
    for _ in range(steps):
        step_ms.append(timed_step())
        for name, probe in probes.items():
            probe()  # Otherwise its time would depend on what the model left in the caches.
            probe_ms[name].append(wall_ms(probe, device))
    return median(step_ms), {name: median(times) for name, times in probe_ms.items()}
