"""Makes one reply of the job from the replies of its ranks."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from statistics import median

from benchsuite.results.modes import Rank
from benchsuite.runner.messages import Built, DeviceIdentity, Labels, Timed


def _labels(each: Sequence[Labels]) -> Labels:
    """The global batch is known only if all ranks have the same."""
    is_equal = len({one.batch_size for one in each}) == 1
    return each[0] if is_equal else replace(each[0], batch_size=None)


def steps_ms(each: Sequence[Sequence[float]]) -> list[float]:
    """A step of the job ends when its last rank ends it. The ranks start together."""
    if len(each) == 1:
        return list(each[0])
    ends_ms = map(max, zip(*map(accumulate, each), strict=True))
    return [later - earlier for earlier, later in pairwise([0.0, *ends_ms])]


def built(each: Sequence[Built]) -> Built:
    first = replace(each[0], labels=_labels([one.labels for one in each]))
    warnings = list(dict.fromkeys(warning for one in each for warning in one.warnings))
    return replace(first, build_ms=max(one.build_ms for one in each), warnings=warnings)


def timed(each: Sequence[Timed], hosts: Sequence[str], devices: Sequence[DeviceIdentity]) -> Timed:
    """Each metric other than the step has the highest value of any rank."""
    measured_ms = steps_ms([one.measured_ms for one in each])
    metrics = {
        name: max((value for one in each if (value := one.metrics.get(name)) is not None), default=None)
        for name in each[0].metrics
    }
    ranks = []
    for rank, (one, host, device) in enumerate(zip(each, hosts, devices, strict=True)):
        peak = one.metrics.get("device_peak_bytes" if device.device_name else "cpu_peak_bytes")
        identity = {"device_name": device.device_name, "device_uuid": device.device_uuid}
        ranks.append(Rank(rank=rank, hostname=host, peak_bytes=None if peak is None else int(peak), **identity))  # type: ignore[arg-type]
    return replace(
        each[0],
        warmup_ms=steps_ms([one.warmup_ms for one in each]),
        measured_ms=measured_ms,
        metrics=metrics | {"median_ms": median(measured_ms)},
        labels=_labels([one.labels for one in each]),
        cpu_s=sum(one.cpu_s for one, host in zip(each, hosts, strict=True) if host == hosts[0]),
        warnings=list(dict.fromkeys(warning for one in each for warning in one.warnings)),
        ranks=ranks,
    )
