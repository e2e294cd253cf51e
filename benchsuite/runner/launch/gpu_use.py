"""Builds the record of a run's GPU use from NVML's readings and the profile."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import fmean

from benchsuite.machine import nvidia, sensors
from benchsuite.machine.sensors import Readings
from benchsuite.results.modes import GpuUse
from benchsuite.results.profile import GRAPH_REPLAY, ProfileRecord
from benchsuite.runner.messages import Timed

# The energy counter is updated periodically. Over a shorter time, this would cause an error of over 10%.
LEAST_ENERGY_S = 10 * sensors.ENERGY_PERIOD_S


def _known(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def _mean(values: Iterable[float | None]) -> float | None:
    known = _known(values)
    return fmean(known) if known else None


def _power_w(processes: Sequence[Readings]) -> float | None:
    """Mean power between the energy counter's first and last update. NVML's power reading can lag by a second."""
    if not any(readings.energy for readings in processes):  # GPUs before Volta have no counter.
        return _mean(reading.power_w for readings in processes for reading in readings.others)
    joules = seconds = 0.0
    for readings in processes:
        updates = [after for before, after in pairwise(readings.energy) if after[1] != before[1]]
        if updates and updates[-1][0] - updates[0][0] >= LEAST_ENERGY_S and updates[-1][1] > updates[0][1]:
            seconds += updates[-1][0] - updates[0][0]
            joules += updates[-1][1] - updates[0][1]
    return joules / seconds if seconds else None


def from_sensors(processes: Sequence[Timed], each: Sequence[Readings], batch_size: int | None) -> GpuUse:
    readings = [reading for one in each for reading in one.others]
    long_enough = [one for one, process in zip(each, processes, strict=True) if _seconds(process) >= LEAST_ENERGY_S]
    power_w = _power_w(long_enough)
    step_s = fmean(ms for process in processes for ms in process.measured_ms) / 1000
    causes = [nvidia.throttle_causes(one.throttle_bits) for one in readings if one.throttle_bits is not None]
    no_power = "NVML reports none for this GPU"
    if not long_enough or any(one.energy for one in each):
        no_power = "the measured steps ended too soon for NVML's sensors. Measure for at least half a second"
    return GpuUse(
        power_w=power_w,
        power_limit_w=each[-1].power_limit_w,
        energy_per_step_j=None if power_w is None else power_w * step_s,
        energy_per_sample_j=None if power_w is None or not batch_size else power_w * step_s / batch_size,
        sm_clock_mhz=_mean(reading.sm_clock_mhz for reading in readings),
        lowest_sm_clock_mhz=min(_known(reading.sm_clock_mhz for reading in readings), default=None),
        memory_clock_mhz=_mean(reading.memory_clock_mhz for reading in readings),
        temperature_c=max(_known(reading.temperature_c for reading in readings), default=None),
        throttled_share=fmean(map(bool, causes)) if causes else None,
        throttled_by=sorted({cause for found in causes for cause in found}) if causes else None,
        no_power=(each[-1].no_power or no_power) if power_w is None else None,
    )


def _seconds(process: Timed) -> float:
    start_s, end_s = process.measured_between_s
    return end_s - start_s


def with_profile(use: GpuUse, profile: ProfileRecord, step_ms: float) -> GpuUse:
    """`step_ms` is the clean median. Kernels take as long in a clean step as in a profiled one."""
    root, limits, activity = profile.layers[0], profile.limits, profile.device_activity
    if any(GRAPH_REPLAY in (layer.uncounted or ()) for layer in profile.layers):
        limits = None
    if limits and root.forward_flops is not None:
        flops = root.forward_flops + (root.backward_flops or 0) + (root.recompute_flops or 0)
        use = replace(use, flops_share=1000 * flops / step_ms / limits.flops_per_s)
    # A compiled layer moves fewer bytes than its eager form, which is the one that was counted.
    if limits and root.moved_bytes is not None and not any(layer.opaque or layer.compiled for layer in profile.layers):
        use = replace(use, bandwidth_share=1000 * root.moved_bytes / step_ms / limits.bytes_per_s)
    if activity is None or profile.device_busy_ms is None:
        return use
    waits = [row.synchronizations for row in activity]
    return replace(
        use,
        busy_ms=profile.device_busy_ms,
        busy_share=min(profile.device_busy_ms / step_ms, 1.0),
        synchronizations=None if None in waits else round(sum(_known(waits)), 6),
        copies_to_device=round(sum(row.copies_to_device for row in activity), 6),
        copies_to_host=round(sum(row.copies_to_host for row in activity), 6),
    )
