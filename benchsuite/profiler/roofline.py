"""How far each layer is from what the machine can do, and what holds it back."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchsuite.profiler.places import Place
from benchsuite.profiler.tally import NS_PER_MS
from benchsuite.results.profile import Bound, Limits, ProfileRecord

# A layer that spends less than this share of its time inside operators is bound by what lies between them.
LEAST_SHARE_IN_OPERATORS = 0.5


@dataclass(slots=True)
class Work:
    """What one slot did in the counting pass."""

    flops: int = 0
    moved_bytes: int = 0
    operators: int = 0
    operator_ns: int = 0


def _bound(own_ms: float, idle_ms: float | None, work: Work, limits: Limits) -> tuple[Bound, float]:
    """What binds a layer's own work, and the least time that its arithmetic and traffic allow.

    `idle_ms` is for how long the layer's host code keeps an accelerator idle. While the host is ahead of the device,
    what it spends costs nothing.
    """
    compute_ms = 1000 * work.flops / limits.flops_per_s
    memory_ms = 1000 * work.moved_bytes / limits.bytes_per_s
    floor_ms = max(compute_ms, memory_ms)
    if idle_ms is None:
        between_operators = work.operator_ns / NS_PER_MS < LEAST_SHARE_IN_OPERATORS * own_ms
        overhead = between_operators or work.operators * limits.operator_ms >= floor_ms
    else:
        overhead = idle_ms > own_ms
    return "overhead" if overhead else "compute" if compute_ms >= memory_ms else "memory", floor_ms


def add_roofline(profile: ProfileRecord, places: Sequence[Place], work: Sequence[Work], limits: Limits) -> float:
    """Fill in rates, bound and headroom, which stay null where an operator went uncounted.

    Returns the headroom of the layers whose own work is bound by overhead.
    """
    layers, idle_ms = profile.layers, profile.clean_idle_ms_by_owner()
    own_work = [Work() for _ in layers]
    holders: list[tuple[int, ...]] = [(index,) for index in range(len(layers))]
    for place, item in reversed(list(zip(places, work, strict=True))):
        if place.layer >= 0:
            holders[place.layer] = place.chain
            total = own_work[place.layer]
            total.flops += item.flops
            total.moved_bytes += item.moved_bytes
            total.operators += item.operators
            total.operator_ns += item.operator_ns

    time_by_bound: list[dict[Bound, float]] = [{} for _ in layers]
    headroom_ms = [0.0] * len(layers)
    overhead_ms = 0.0
    for index, (layer, total, chain) in enumerate(zip(layers, own_work, holders, strict=True)):
        if layer.self_ms is None or layer.uncounted:
            continue
        bound, floor_ms = _bound(layer.self_ms, None if idle_ms is None else idle_ms.get(index, 0.0), total, limits)
        layer.self_headroom_ms = max(layer.self_ms - floor_ms, 0.0)
        overhead_ms += layer.self_headroom_ms if bound == "overhead" else 0.0
        for holder in chain:
            headroom_ms[holder] += layer.self_headroom_ms
            time_by_bound[holder][bound] = time_by_bound[holder].get(bound, 0.0) + layer.self_ms

    for layer, times, headroom in zip(layers, time_by_bound, headroom_ms, strict=True):
        if not layer.total_ms or layer.forward_flops is None or layer.moved_bytes is None:
            continue
        layer.bytes_per_s = 1000 * layer.moved_bytes / layer.total_ms
        if not layer.uncounted:
            flops = layer.forward_flops + (layer.backward_flops or 0) + (layer.recompute_flops or 0)
            layer.flops_per_s = 1000 * flops / layer.total_ms
            layer.headroom_ms = min(headroom, layer.total_ms)
            layer.bound = max(times, key=times.__getitem__, default=None)
    return overhead_ms
