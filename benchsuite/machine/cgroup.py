"""The limits and counters of this process's control group (version 2), as containers and Slurm set them."""

import os
from contextlib import suppress
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text()
    return ""


def _each(name: str) -> list[str]:
    """The file of that name in this group and in each that holds it."""
    own = next((line[4:] for line in _read(MEMBERSHIP).splitlines() if line.startswith("0::/")), "")
    return [text for group in (Path(own), *Path(own).parents) if (text := _read(ROOT / group / name))]


def _counter(text: str, name: str) -> int:
    return next((int(line.split()[1]) for line in text.splitlines() if line.startswith(f"{name} ")), 0)


def cpu_quota_cores() -> float | None:
    quotas = [text.split() for text in _each("cpu.max")]
    return min((int(quota) / int(period) for quota, period in quotas if quota != "max"), default=None)


def usable_cores() -> float:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, cpu_quota_cores() or cores)


def memory_limit_bytes() -> int | None:
    return min((int(text) for text in _each("memory.max") if text.strip() != "max"), default=None)


def throttled_periods() -> int:
    return sum(_counter(text, "nr_throttled") for text in _each("cpu.stat"))


def oom_kills() -> int:
    """Processes killed for memory: in the nearest group that counts them, or else on the whole machine."""
    return _counter(next(iter(_each("memory.events")), _read(Path("/proc/vmstat"))), "oom_kill")
