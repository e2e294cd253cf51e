"""What else used the machine while a worker was timing."""

import time

import psutil

from benchsuite.machine import cgroup
from benchsuite.machine.host import affinity

# The kernel counts CPU time in ticks of 10 ms, so a shorter watch says nothing.
LEAST_WATCH_S = 0.5
# Other work matters once it takes this share of the cores that the run may use.
BUSY_SHARE = 0.15
STOLEN_SHARE = 0.05


class Watch:
    """Adds up over any number of `start` and `stop` pairs."""

    def __init__(self) -> None:
        self._cores = affinity() or range(psutil.cpu_count() or 1)
        self._totals = [0.0] * 4

    def _read(self) -> list[float]:
        every_core = psutil.cpu_times(percpu=True)
        cores = [every_core[core] for core in self._cores if core < len(every_core)]
        busy_s = sum(core.user + core.nice + core.system for core in cores)
        stolen_s = sum(getattr(core, "steal", 0.0) for core in cores)
        return [time.monotonic(), busy_s, stolen_s, cgroup.throttled_periods()]

    def start(self) -> None:
        self._started = self._read()

    def stop(self, own_cpu_s: float) -> None:
        changes = (after - before for after, before in zip(self._read(), self._started, strict=True))
        self._totals = [total + change for total, change in zip(self._totals, changes, strict=True)]
        self._totals[1] -= own_cpu_s

    def warnings(self) -> list[str]:
        wall_s, others_s, stolen_s, throttled = self._totals
        if wall_s < LEAST_WATCH_S:
            return []
        cores = len(self._cores)
        warnings = []
        if others_s > BUSY_SHARE * cores * wall_s:
            warnings.append(f"Other processes kept {others_s / wall_s:.1f} of {cores} cores busy. Stop them and rerun.")
        if stolen_s > STOLEN_SHARE * cores * wall_s:
            warnings.append(f"The hypervisor gave {stolen_s / wall_s / cores:.0%} of the CPU's time to other guests.")
        if throttled:
            warnings.append("The container's CPU quota throttled the run. Use fewer --threads, or raise the quota.")
        return warnings
