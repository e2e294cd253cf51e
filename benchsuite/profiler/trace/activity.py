"""Finds where the host delays the device: the idle gaps, synchronisations and copies of each scope."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from benchsuite.profiler.scopes import PROFILER, Scope
from benchsuite.profiler.trace.events import Launch, Trace
from benchsuite.profiler.trace.kernels import Charge, transfer_of
from benchsuite.results.profile import DeviceActivity, Owner
from benchsuite.results.units import NS_PER_MS


def idle_gaps(trace: Trace, launches: dict[int, Launch], returned_ns: int) -> Iterator[tuple[int, int]]:
    """The times in which the device had nothing to do, because the host had not yet launched its next kernel.

    A gap before a kernel that was already launched is not caused by the host, and is left out.
    """
    busy_until_ns = trace.marks[0].start_ns
    for kernel in trace.kernels:
        if kernel.start_ns > busy_until_ns and (launch := launches.get(kernel.launch_id)):
            yield busy_until_ns, min(kernel.start_ns, launch.end_ns)
        busy_until_ns = max(busy_until_ns, kernel.end_ns)
    yield busy_until_ns, returned_ns


def has_autotuning(trace: Trace) -> bool:
    """To time its algorithms, cuDNN waits for the whole device and then for events, all inside one operator."""
    waits: dict[int, set[str]] = defaultdict(set)
    for launch in trace.launches:
        if launch.kind == "synchronization":
            waits[trace.mark_at(launch.start_ns)].add(launch.name)
    return any(names >= {"cudaDeviceSynchronize", "cudaEventSynchronize"} for names in waits.values())


def _scopes_between(trace: Trace, start_ns: int, end_ns: int) -> Iterator[tuple[int, int]]:
    """Yield each scope that the host was in between the two times, and for how long."""
    marks, index = trace.marks, trace.mark_at(start_ns)
    while start_ns < end_ns:
        until_ns = min(marks[index + 1].start_ns, end_ns) if index + 1 < len(marks) else end_ns
        yield marks[index].scope_id, until_ns - start_ns
        start_ns, index = until_ns, index + 1


class Activity:
    """Sums the device activity of traces. The caller counts the `steps`, because a paused step has several traces."""

    def __init__(self) -> None:
        self.steps = 0
        self._totals: dict[int, Counter[str]] = defaultdict(Counter)
        self._longest_gap_ns: Counter[int] = Counter()
        self._sees_synchronizations = True

    def add(self, trace: Trace, charged: Sequence[Charge]) -> None:
        launches = {each.launch_id: each for each in trace.launches if trace.thread in (None, each.thread)}
        returned_ns = trace.marks[-1].start_ns if trace.returned_ns is None else trace.returned_ns
        for gap in idle_gaps(trace, launches, returned_ns):
            for scope_id, idle_ns in _scopes_between(trace, *gap):
                self._totals[scope_id]["idle_ns"] += idle_ns
                self._longest_gap_ns[scope_id] = max(self._longest_gap_ns[scope_id], idle_ns)

        waits = [launch for launch in launches.values() if launch.kind == "synchronization"]
        # Each step ends with the profiler's own wait. If the trace lacks that, it does not record synchronisations.
        self._sees_synchronizations &= trace.returned_ns is None or any(each.start_ns >= returned_ns for each in waits)
        for wait in waits:
            if wait.start_ns < returned_ns:
                self._totals[trace.scope_id_at(wait.start_ns)].update(waits=1, wait_ns=wait.end_ns - wait.start_ns)

        for kernel, launched_ns, share_ns in charged:
            if transfer := transfer_of(kernel.name):
                totals, launch = self._totals[trace.scope_id_at(launched_ns)], launches.get(kernel.launch_id)
                if transfer == "collective":
                    totals["collective_ns"] += share_ns
                else:
                    totals.update({transfer: 1, "copy_ns": kernel.end_ns - kernel.start_ns})
                # A copy into pageable memory blocks the host, so the synchronisation after it has nothing to wait for.
                if launch and launch.kind == "other" and kernel.name.endswith("-> Pageable)"):
                    totals["wait_ns"] += launch.end_ns - launch.start_ns

    def by_owner(self, scopes: Sequence[Scope]) -> list[DeviceActivity]:
        """The longest idle time comes first."""
        totals: dict[Owner, Counter[str]] = defaultdict(Counter)
        longest_ns: Counter[Owner] = Counter()
        for scope_id, counts in self._totals.items():
            if scopes[scope_id].layer != PROFILER and counts.total():
                owner = scopes[scope_id].owner
                totals[owner].update(counts)
                longest_ns[owner] = max(longest_ns[owner], self._longest_gap_ns[scope_id])
        steps, seen = self.steps, self._sees_synchronizations
        rows = [
            DeviceActivity(
                owner=owner,
                idle_ms=counts["idle_ns"] / steps / NS_PER_MS,
                longest_gap_ms=longest_ns[owner] / NS_PER_MS,
                synchronizations=counts["waits"] / steps if seen else None,
                synchronization_ms=counts["wait_ns"] / steps / NS_PER_MS if seen else None,
                copies_to_device=counts["to_device"] / steps,
                copies_to_host=counts["to_host"] / steps,
                copy_ms=counts["copy_ns"] / steps / NS_PER_MS,
                collective_ms=counts["collective_ns"] / steps / NS_PER_MS,
            )
            for owner, counts in totals.items()
        ]
        return sorted(rows, key=lambda row: -row.idle_ms)
