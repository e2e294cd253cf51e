"""The record of how a run used its GPU. docs/profiling/gpu.md defines each field."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class GpuUse:
    """Per clean step. The fields up to `copies_to_host` come from the profile, and the rest from NVML."""

    busy_ms: float | None = None
    busy_share: float | None = None
    flops_share: float | None = None
    bandwidth_share: float | None = None
    synchronizations: float | None = None
    copies_to_device: float | None = None
    copies_to_host: float | None = None

    power_w: float | None = None
    power_limit_w: float | None = None
    energy_per_step_j: float | None = None
    energy_per_sample_j: float | None = None
    sm_clock_mhz: float | None = None
    lowest_sm_clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    temperature_c: float | None = None
    throttled_share: float | None = None
    throttled_by: list[str] | None = None
    # Why the power is null, if it is.
    no_power: str | None = None
