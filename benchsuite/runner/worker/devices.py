"""A worker's accelerator: which one it is, and the memory on it."""

import os
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import nn

from benchsuite.profiler.capture.devices import pool_sizes
from benchsuite.runner.messages import DeviceIdentity

# Devices whose allocators keep statistics.
COUNTING_DEVICES = ("cuda", "xpu")


def identity(device: torch.device) -> DeviceIdentity:
    if device.type not in ("cuda", "xpu"):
        return DeviceIdentity()
    properties = torch.get_device_module(device.type).get_device_properties(device)
    is_instance = " MIG " in properties.name or os.environ.get("CUDA_VISIBLE_DEVICES", "").startswith("MIG-")
    index = torch.accelerator.current_device_index() if device.index is None else device.index
    return DeviceIdentity(properties.name, f"{'MIG' if is_instance else 'GPU'}-{properties.uuid}", index)


def library_versions() -> dict[str, str]:
    """The versions that are loaded, which need not be those that torch was built with."""
    versions = {}
    if torch.cuda.is_initialized():
        with suppress(RuntimeError):
            versions["cudnn"] = str(torch.backends.cudnn.version())
        with suppress(AttributeError):
            versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return versions


def make_cublas_workspaces(module: nn.Module, device: torch.device, *, backward: bool) -> None:
    """Allocate cuBLAS's workspaces before the first step, if the module has a 2-D parameter.

    torch allocates a workspace at a thread's first matmul, and keeps it. During a step, that would split a large free
    block permanently, and a batch that should fit could run out of memory.
    """
    if device.type == "cuda" and any(parameter.dim() == 2 for parameter in module.parameters()):
        matrix = torch.ones(16, 16, device=device, requires_grad=backward)
        product = nn.functional.linear(matrix @ matrix, matrix, matrix[0])
        if backward:
            product.sum().backward()


def reset_peaks(device: torch.device) -> None:
    if device.type in COUNTING_DEVICES:
        torch.accelerator.reset_peak_memory_stats(device)


def peaks(device: torch.device, step: Callable[[], object]) -> dict[str, int | None]:
    """Peak memory since `reset_peaks`. With CUDA graphs, this runs two more steps to see which graphs are in use."""
    if device.type not in COUNTING_DEVICES:
        return {}
    peak_bytes, pool_bytes = torch.accelerator.max_memory_allocated(device), None
    reserved_bytes = torch.accelerator.max_memory_reserved(device)
    if device.type == "cuda" and pool_sizes():
        from benchsuite.profiler.capture.graph_pools import (
            watch_replays,  # It needs private interfaces of torch.
        )

        step()  # A step that captures a graph allocates in its pool, which would then count twice.
        reset_peaks(device)
        with watch_replays() as replays:
            step()
        sizes, free = pool_sizes(), pool_sizes(free_only=True)
        if replays:
            peak_bytes = torch.accelerator.max_memory_allocated(device) + sum(free[pool] for pool in replays)
            pool_bytes = sum(sizes[pool] for pool in replays)
    return {
        "device_peak_bytes": peak_bytes or None,
        "device_reserved_bytes": max(reserved_bytes, torch.accelerator.max_memory_reserved(device)) or None,
        "graph_pool_bytes": pool_bytes,
    }
