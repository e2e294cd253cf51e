"""Waiting for a device, whatever its kind."""

from collections.abc import Callable
from functools import partial
from time import perf_counter

import torch


def synchronizer(device: torch.device) -> Callable[[], None]:
    """A function that returns once the device has done all that was asked of it."""
    if device.type in ("cpu", "meta"):
        return lambda: None
    return partial(torch.accelerator.synchronize, device)


def wall_ms(work: Callable[[], object], device: torch.device) -> float:
    synchronize = synchronizer(device)
    synchronize()
    started = perf_counter()
    work()
    synchronize()
    return 1000 * (perf_counter() - started)
