"""The record of a per-layer profile. docs/profiler.md defines each field."""

from dataclasses import dataclass, field
from typing import Literal

Bound = Literal["compute", "memory", "overhead"]
Opaque = Literal["compiled", "partly compiled", "script"]


@dataclass(kw_only=True, slots=True)
class Operator:
    """The outermost calls of one operator in one layer and phase, per step."""

    name: str
    phase: Literal["forward", "backward", "recompute"]
    calls: float
    ms: float | None
    host_ms: float | None = None
    kernels: list[str] = field(default_factory=list)


@dataclass(slots=True)
class Layer:
    """One module. A `self_` figure is its own, and the plain one includes all that it called. Null is not measured."""

    path: str
    type: str
    params: int
    self_params: int
    opaque: Opaque | None = None
    calls: int | float | None = None
    input_shapes: list[list[int]] | None = None
    output_shapes: list[list[int]] | None = None

    forward_ms: float | None = None
    backward_ms: float | None = None
    recompute_ms: float | None = None
    self_forward_ms: float | None = None
    self_backward_ms: float | None = None
    self_recompute_ms: float | None = None
    forward_sd_ms: float | None = None
    backward_sd_ms: float | None = None
    self_forward_sd_ms: float | None = None
    self_backward_sd_ms: float | None = None
    host_forward_ms: float | None = None
    host_backward_ms: float | None = None
    host_self_forward_ms: float | None = None
    host_self_backward_ms: float | None = None

    forward_flops: int | None = None
    backward_flops: int | None = None
    recompute_flops: int | None = None
    self_forward_flops: int | None = None
    self_backward_flops: int | None = None
    self_recompute_flops: int | None = None
    uncounted: list[str] | None = None

    allocated_bytes: int | None = None
    net_bytes: int | None = None
    peak_bytes: int | None = None
    saved_bytes: int | None = None
    self_allocated_bytes: int | None = None
    self_net_bytes: int | None = None
    self_peak_bytes: int | None = None
    self_saved_bytes: int | None = None
    backward_allocated_bytes: int | None = None
    backward_peak_bytes: int | None = None

    moved_bytes: int | None = None
    self_moved_bytes: int | None = None
    flops_per_s: float | None = None
    bytes_per_s: float | None = None
    bound: Bound | None = None
    headroom_ms: float | None = None
    self_headroom_ms: float | None = None

    operators: list[Operator] | None = None

    @property
    def total_ms(self) -> float | None:
        return None if self.forward_ms is None else self.forward_ms + (self.backward_ms or 0.0)

    @property
    def self_ms(self) -> float | None:
        return None if self.self_forward_ms is None else self.self_forward_ms + (self.self_backward_ms or 0.0)


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The best rates that the device reached on a large matrix product and a large copy, and one operator's cost."""

    dtype: str
    flops_per_s: float
    bytes_per_s: float
    operator_ms: float


@dataclass(kw_only=True)
class ProfileRecord:
    """Means per step. The layers' self times and `outside_ms` add up to `step_ms`."""

    device: str
    steps: int
    step_ms: float
    step_sd_ms: float | None = None
    clean_step_ms: float | None = None
    slowdown: float | None = None
    outside_ms: float | None = None
    loss_ms: float | None = None
    optimizer_ms: float | None = None
    device_idle_ms: float | None = None
    unattributed_ms: float | None = None
    host_outside_ms: float | None = None
    peak_bytes: int | None = None
    uncounted: list[str] | None = None
    limits: Limits | None = None
    outside_operators: dict[str, list[Operator]] | None = None
    notes: list[str] = field(default_factory=list)
    layers: list[Layer]
