"""The roofline pass: how far each layer is from the machine's limits, and what its bottleneck is."""

from collections.abc import Sequence
from typing import Any

import torch

from benchsuite.profiler.passes.context import Context
from benchsuite.profiler.passes.limits import limits_of
from benchsuite.profiler.scopes import Scope
from benchsuite.profiler.trace.work import Counts, Work
from benchsuite.results.profile import Bound, Limits, ProfileRecord
from benchsuite.results.units import NS_PER_MS

# A layer that spends less than this share of its time inside operators is overhead-bound.
MIN_SHARE_IN_OPERATORS = 0.5
# A GPU's int8 and fp8 are many times as fast as its fp32. With fewer of the FLOPs in wider dtypes, no peak applies.
MIN_SHARE_FLOATING = 0.95


def _bound(own_ms: float, idle_ms: float | None, work: Work, limits: Limits) -> tuple[Bound, float]:
    """Return the bottleneck of a layer's own work, and the minimum time for its FLOPs and memory traffic.

    `idle_ms` is how long the layer's host code keeps the accelerator idle. Host time costs nothing while the host is
    ahead of the device.
    """
    compute_ms = 1000 * work.flops / limits.flops_per_s
    memory_ms = 1000 * work.moved_bytes / limits.bytes_per_s
    floor_ms = max(compute_ms, memory_ms)
    if idle_ms is None:
        between_operators = work.operator_ns / NS_PER_MS < MIN_SHARE_IN_OPERATORS * own_ms
        overhead = between_operators or work.operators * limits.operator_ms >= floor_ms
    else:
        overhead = idle_ms > own_ms
    return "overhead" if overhead else "compute" if compute_ms >= memory_ms else "memory", floor_ms


def add_roofline(profile: ProfileRecord, scopes: Sequence[Scope], work: Sequence[Work], limits: Limits) -> float:
    """Fill in each layer's rates, bound and headroom. They stay None if one of its operators was not counted.

    Returns the headroom of the layers whose own work is bound by overhead.
    """
    layers, idle_ms = profile.layers, profile.clean_idle_ms_by_owner()
    own_work = [Work() for _ in layers]
    ancestors: list[tuple[int, ...]] = [(index,) for index in range(len(layers))]
    for scope, item in reversed(list(zip(scopes, work, strict=True))):
        if scope.layer >= 0:
            ancestors[scope.layer] = scope.chain
            total = own_work[scope.layer]
            total.flops += item.flops
            total.moved_bytes += item.moved_bytes
            total.operators += item.operators
            total.operator_ns += item.operator_ns

    time_by_bound: list[dict[Bound, float]] = [{} for _ in layers]
    headroom_ms = [0.0] * len(layers)
    overhead_ms = 0.0
    for index, (layer, total, chain) in enumerate(zip(layers, own_work, ancestors, strict=True)):
        if layer.self_ms is None or layer.uncounted or layer.other_threads or layer.fused:
            continue
        bound, floor_ms = _bound(layer.self_ms, None if idle_ms is None else idle_ms.get(index, 0.0), total, limits)
        layer.self_headroom_ms = max(layer.self_ms - floor_ms, 0.0)
        if 2 * (layer.self_page_faults or 0) * (profile.page_fault_ns or 0) > layer.self_ms * NS_PER_MS:
            bound = "page faults"
        overhead_ms += layer.self_headroom_ms if bound == "overhead" else 0.0
        for parent in chain:
            headroom_ms[parent] += layer.self_headroom_ms
            time_by_bound[parent][bound] = time_by_bound[parent].get(bound, 0.0) + layer.self_ms

    # A layer's FLOPs and its time are of different work if a kernel that it shares counts for its parent.
    shared = {
        member
        for group in profile.fused
        for layer in group.layers
        for member in ancestors[layer]
        if member not in ancestors[group.owner]
    }
    for index, (layer, times, headroom) in enumerate(zip(layers, time_by_bound, headroom_ms, strict=True)):
        if index in shared:
            continue
        if not layer.total_ms or layer.other_threads or layer.forward_flops is None or layer.moved_bytes is None:
            continue
        layer.bytes_per_s = 1000 * layer.moved_bytes / layer.total_ms
        if not layer.uncounted:
            flops = layer.forward_flops + (layer.backward_flops or 0) + (layer.recompute_flops or 0)
            layer.flops_per_s = 1000 * flops / layer.total_ms
            layer.headroom_ms = min(headroom, layer.total_ms)
            layer.bound = max(times, key=times.__getitem__, default=None)
    return overhead_ms


def run(context: Context) -> None:
    record, counts, device = context.record, context.counts, context.device
    if record is None or counts is None or record.outside_ms is None:
        return
    by_dtype = counts.flops_by_dtype
    floating = [dtype for dtype, _ in by_dtype.most_common() if dtype.is_floating_point and dtype.itemsize > 1]
    if device.type != "cpu" and sum(by_dtype[dtype] for dtype in floating) < MIN_SHARE_FLOATING * by_dtype.total():
        record.notes.append("There is no utilisation and no bound, because the peak of int8 and fp8 is not measured.")
        return
    dtype = floating[0] if floating else torch.float32
    try:
        record.limits = limits_of(device, dtype, tf32=dtype == torch.float32 and _is_mostly_tf32(counts, device))
    except torch.OutOfMemoryError:
        context.warnings.append("The device had too little free memory to measure its limits.")
    else:
        record.overhead_ms = add_roofline(record, counts.scopes, counts.work_by_scope(), record.limits)


def _is_mostly_tf32(counts: Counts, device: torch.device) -> bool:
    """torch has one TF32 switch for cuDNN, which is on by default, and another for matrix products."""
    if device.type != "cuda" or not torch.cuda.is_tf32_supported():
        return False
    in_cudnn = 2 * counts.cudnn_flops > counts.flops_by_dtype.total()
    switch: Any = torch.backends.cudnn.conv if in_cudnn else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return bool(switch.fp32_precision == "tf32")
