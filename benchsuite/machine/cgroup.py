"""The limits and counters of this process's control group, as containers and Slurm set them."""

import os
from contextlib import suppress
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text()
    return ""


def _each(name: str, controller: str = "") -> list[str]:
    """The text of that file in this group and in each parent group. cgroup v1 has one tree per `controller`."""
    lines = (line.split(":", 2) for line in _read(MEMBERSHIP).splitlines())
    own = Path(next((path for _, controllers, path in lines if controller in controllers.split(",")), "").lstrip("/"))
    return [text for group in (own, *own.parents) if (text := _read(ROOT / controller / group / name))]


def _counter(text: str, name: str) -> int:
    return next((int(line.split()[1]) for line in text.splitlines() if line.startswith(f"{name} ")), 0)


def cpu_quota_cores() -> float | None:
    quotas = [text.split() for text in _each("cpu.max")]
    quotas += map(list, zip(_each("cpu.cfs_quota_us", "cpu"), _each("cpu.cfs_period_us", "cpu"), strict=False))
    return min((int(quota) / int(period) for quota, period in quotas if quota.strip().isdigit()), default=None)


def usable_cores() -> float:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, cpu_quota_cores() or cores)


def memory_limit_bytes() -> int | None:
    limits = _each("memory.max") + _each("memory.limit_in_bytes", "memory")
    return min((int(text) for text in limits if text.strip() != "max"), default=None)


def throttled_periods() -> int:
    return sum(_counter(text, "nr_throttled") for text in _each("cpu.stat") + _each("cpu.stat", "cpu"))


def oom_kills() -> int:
    """The number of out-of-memory kills in the nearest group that counts them, or else on the whole machine."""
    return _counter(next(iter(_each("memory.events")), _read(Path("/proc/vmstat"))), "oom_kill")
