"""Checks that the CPU's settings let it run at a constant speed."""

from benchsuite.machine import cgroup
from benchsuite.machine.finding import Finding
from benchsuite.machine.host import of_each_core

# `userspace` keeps a fixed frequency that an administrator set.
STEADY_GOVERNORS = {"performance", "userspace"}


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
