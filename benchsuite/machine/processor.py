"""Checks that the CPU can run at a constant speed: its settings, the load from other processes, and throttling."""

import time
from collections.abc import Iterator

import psutil

from benchsuite.machine import cgroup
from benchsuite.machine.finding import Finding
from benchsuite.machine.host import affinity, of_each_core

# `userspace` keeps a fixed frequency that an administrator set.
STEADY_GOVERNORS = {"performance", "userspace"}
# The kernel counts CPU time in ticks of 10 ms, so a shorter period is too imprecise.
MIN_WATCH_S = 0.5
# Other work matters once it takes this share of the cores that the run may use.
BUSY_SHARE = 0.15
STOLEN_SHARE = 0.05


def governor() -> Finding:
    names = set(of_each_core("cpufreq/scaling_governor"))
    if not names:
        text = "The kernel shows no frequency governor, as is usual in a virtual machine."
        return Finding("governor", "unchecked", text, "Ask the host's owner whether its clock is fixed.")
    if changing := sorted(names - STEADY_GOVERNORS):
        text = f"The CPU's frequency governor is {' and '.join(changing)}, so its clock changes with the load."
        return Finding("governor", "warning", text, "As root, run `cpupower frequency-set -g performance`.")
    return Finding("governor", "ok", f"The frequency governor is {' and '.join(sorted(names))}.")


def thermal_throttle_count() -> int | None:
    """How often the usable cores were throttled by heat since boot. Only Intel's drivers count this."""
    counts = [
        count for part in ("core", "package") for count in of_each_core(f"thermal_throttle/{part}_throttle_count")
    ]
    return sum(map(int, counts)) if counts else None


def threads(each: int, ranks: int = 1) -> Finding:
    count = each * ranks
    cores, quota = cgroup.usable_cores(), cgroup.cpu_quota_cores()
    limit = "" if quota is None else f", under a CPU quota of {quota:g}"
    if count > cores:
        too_few = "Raise the quota to a whole core." if cores < 1 else "Use fewer ranks on each node."
        remedy = f"Use --threads {int(cores // ranks)}." if cores >= ranks else too_few
        return Finding("threads", "warning", f"{count} threads share {cores:g} cores{limit}.", remedy)
    return Finding("threads", "ok", f"torch uses {count} thread(s) on {cores:g} usable core(s){limit}.")


class Watch:
    """Sums the counters over all periods between `start` and `stop`."""

    def __init__(self) -> None:
        self._cores = affinity() or range(psutil.cpu_count() or 1)
        self._totals = [0.0] * 5

    def _read(self) -> list[float]:
        every_core = psutil.cpu_times(percpu=True)
        cores = [every_core[core] for core in self._cores if core < len(every_core)]
        busy_s = sum(core.user + core.nice + core.system for core in cores)
        stolen_s = sum(getattr(core, "steal", 0.0) for core in cores)
        return [time.monotonic(), busy_s, stolen_s, cgroup.throttled_periods(), thermal_throttle_count() or 0]

    def start(self) -> None:
        self._started = self._read()

    def stop(self, own_cpu_s: float) -> None:
        changes = (after - before for after, before in zip(self._read(), self._started, strict=True))
        self._totals = [total + change for total, change in zip(self._totals, changes, strict=True)]
        self._totals[1] -= own_cpu_s

    def findings(self) -> list[Finding]:
        return [*self.load(), *self.throttling()] if self._totals[0] >= MIN_WATCH_S else []

    def load(self) -> Iterator[Finding]:
        wall_s, others_s, *_ = self._totals
        cores = len(self._cores)
        text = f"Other processes kept {max(others_s, 0) / wall_s:.1f} of {cores} cores busy."
        busy = others_s > BUSY_SHARE * cores * wall_s
        yield Finding("load", "warning", text, "Stop them and rerun.") if busy else Finding("load", "ok", text)

    def throttling(self) -> Iterator[Finding]:
        """Use this under load. A hypervisor steals time only from cores that are busy."""
        wall_s, _, stolen_s, throttled, overheated = self._totals
        if stolen := stolen_s > STOLEN_SHARE * len(self._cores) * wall_s:
            text = f"The hypervisor gave {stolen_s / wall_s / len(self._cores):.0%} of the CPU's time to other guests."
            yield Finding("throttling", "warning", text, "Use a machine with dedicated cores.")
        if throttled:
            remedy = "Use fewer --threads, or raise the quota."
            yield Finding("throttling", "warning", "The container's CPU quota throttled the run.", remedy)
        if overheated:
            yield Finding("throttling", "warning", "The CPU overheated.", "Check its cooling, or use fewer --threads.")
        if not (stolen or throttled or overheated):
            counted = thermal_throttle_count() is not None
            heat = "It did not overheat." if counted else "The kernel does not report overheating."
            yield Finding("throttling", "ok", f"No quota or hypervisor throttled the CPU. {heat}")
