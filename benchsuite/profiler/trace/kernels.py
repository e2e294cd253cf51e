"""Attributes the device's time to scopes: each kernel to its launcher, and each idle gap to the code that caused it."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Literal, NamedTuple, get_args

from benchsuite.profiler.scopes import DATA, PROFILER, Scope
from benchsuite.profiler.trace.events import Kernel, Launch, Trace
from benchsuite.results.profile import DeviceActivity, IdleCause, Owner
from benchsuite.results.units import NS_PER_MS

Transfer = Literal["collective", "to_device", "to_host"]
# NCCL, RCCL and NVSHMEM, and the collectives of torch's symmetric memory and of serving libraries.
_COLLECTIVE = re.compile(
    r"(?!triton_).*(?<![a-z])(?:[nr]ccl|nvshmem|cross_device_reduce|all_?reduce|all_?gather|reduce_?scatter|all_?to_?all)",
    re.IGNORECASE,
)
COLLECTIVE_KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "other")
_COPIES: dict[str, Transfer] = {"Memcpy HtoD": "to_device", "Memcpy DtoH": "to_host"}
# Launches use the driver's clock, which can differ a little from the operators' clock.
CLOCKS_DIFFER_NS = 100_000


class Charge(NamedTuple):
    """`launched_ns` is None if the step's own thread is not known to have launched the kernel."""

    kernel: Kernel
    launched_ns: int | None
    share_ns: int


@lru_cache(4096)
def transfer_of(name: str) -> Transfer | None:
    """None for a kernel that computes."""
    return "collective" if _COLLECTIVE.match(name) else _COPIES.get(name[: len("Memcpy HtoD")])


@lru_cache(4096)
def collective_kind(name: str) -> str:
    """One of COLLECTIVE_KINDS, from the name of a collective's kernel or function."""
    plain = name.lower().replace("_", "")
    return next((kind for kind in COLLECTIVE_KINDS if kind.replace("_", "") in plain), "other")


def charges(trace: Trace) -> list[Charge]:
    if not trace.kernels:
        return []
    launches = {each.launch_id: each.start_ns for each in trace.launches if trace.thread in (None, each.thread)}
    calls = {call.operator_id: call for call in trace.calls}
    result = []
    for kernel, share_ns in zip(trace.kernels, shares_of(trace.kernels), strict=True):
        launched_ns = launches.get(kernel.launch_id)
        call = calls.get(kernel.operator_id) if kernel.operator_id else None
        # Some traces link a kernel to an operator that ran at a very different time. Trust the launch in that case.
        if call and launched_ns is not None and launched_ns - call.start_ns > -CLOCKS_DIFFER_NS:
            launched_ns = call.start_ns if launched_ns < call.end_ns + CLOCKS_DIFFER_NS else launched_ns
        result.append(Charge(kernel, launched_ns, share_ns))
    return result


def shares_of(kernels: Sequence[Kernel]) -> list[int]:
    """Divide the device's busy time among the kernels.

    Kernels that overlap share the time equally. A collective, or a copy to or from the host, mostly waits for the
    interconnect. So it gets only the time in which no other kernel computes.
    """
    if all(one.start_ns <= one.end_ns <= later.start_ns for one, later in pairwise(kernels)):
        return [max(kernel.end_ns - kernel.start_ns, 0) for kernel in kernels]
    edges: dict[int, list[int]] = defaultdict(list)
    for index, kernel in enumerate(kernels):
        if kernel.end_ns > kernel.start_ns:
            edges[kernel.start_ns].append(index)
            edges[kernel.end_ns].append(index)
    shares = [0] * len(kernels)
    computing: set[int] = set()
    transferring: set[int] = set()
    previous_ns = 0
    for now_ns in sorted(edges):
        if running := computing or transferring:
            each, spare = divmod(now_ns - previous_ns, len(running))
            for index in running:
                shares[index] += each
            shares[min(running)] += spare
        for index in edges[now_ns]:
            (transferring if transfer_of(kernels[index].name) else computing).symmetric_difference_update([index])
        previous_ns = now_ns
    return shares


def device_time(
    trace: Trace, charged: Sequence[Charge], scope_ids: int, collectives: Mapping[str, int] | None = None
) -> tuple[list[int], int]:
    """The device's nanoseconds for each scope, and its idle nanoseconds in the step.

    `collectives` has a scope for each of COLLECTIVE_KINDS, which gets such kernels wherever they were launched.
    """
    spent_ns = [0] * scope_ids
    for kernel, launched_ns, share_ns in charged:
        scope_id = trace.scope_id_at(launched_ns)
        if collectives and transfer_of(kernel.name) == "collective":
            # A kernel such as ncclDevKernel_Generic does every kind of collective.
            kind = collective_kind(kernel.name)
            scope_id = scope_id if kind == "other" and scope_id in collectives.values() else collectives[kind]
        spent_ns[scope_id] += share_ns
    # The step ends with a synchronisation, so the host's span holds every kernel.
    span_ns = trace.marks[-1].start_ns - trace.marks[0].start_ns
    return spent_ns, max(span_ns - sum(spent_ns), 0)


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


class Activity:
    """Sums the idle gaps, synchronisations and copies of each scope over traces."""

    def __init__(self) -> None:
        self._totals: dict[int, Counter[str]] = defaultdict(Counter)
        self._longest_gap_ns: Counter[int] = Counter()
        self._sees_synchronizations = True
        self._idle_ns_by_cause: Counter[tuple[int, bool]] = Counter()

    def add(self, trace: Trace, charged: Sequence[Charge]) -> None:
        launches = {each.launch_id: each for each in trace.launches if trace.thread in (None, each.thread)}
        returned_ns = trace.marks[-1].start_ns if trace.returned_ns is None else trace.returned_ns
        waits = [launch for launch in launches.values() if launch.kind == "synchronization"]
        wait_ends_ns = sorted(wait.end_ns for wait in waits)
        for gap in idle_gaps(trace, launches, returned_ns):
            follows_wait = bisect_left(wait_ends_ns, gap[0]) < bisect_right(wait_ends_ns, gap[1])
            for scope_id, idle_ns in trace.scopes_between(*gap):
                self._idle_ns_by_cause[scope_id, follows_wait] += idle_ns
                self._totals[scope_id]["idle_ns"] += idle_ns
                self._longest_gap_ns[scope_id] = max(self._longest_gap_ns[scope_id], idle_ns)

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

    def idle_ms_by_cause(self, scopes: Sequence[Scope], steps: int, idle_ms: float) -> dict[IdleCause, float]:
        """Divide the device's `idle_ms` in a step. What the host did not cause is the device's own."""
        causes: dict[IdleCause, float] = dict.fromkeys(get_args(IdleCause), 0.0)
        for (scope_id, follows_wait), idle_ns in self._idle_ns_by_cause.items():
            if (layer := scopes[scope_id].layer) != PROFILER:
                cause: IdleCause = "data" if layer == DATA else "synchronization" if follows_wait else "host"
                causes[cause] += idle_ns / steps / NS_PER_MS
        if (of_host_ms := sum(causes.values())) > idle_ms:  # The clocks of the host and the device differ a little.
            return {cause: ms * idle_ms / of_host_ms for cause, ms in causes.items()}
        return causes | {"device": idle_ms - of_host_ms}

    def by_owner(self, scopes: Sequence[Scope], steps: int) -> list[DeviceActivity]:
        """Means over `steps`, of which each may have several traces. The longest idle time comes first."""
        totals: dict[Owner, Counter[str]] = defaultdict(Counter)
        longest_ns: Counter[Owner] = Counter()
        for scope_id, counts in self._totals.items():
            if scopes[scope_id].layer != PROFILER and counts.total():
                owner = scopes[scope_id].owner
                totals[owner].update(counts)
                longest_ns[owner] = max(longest_ns[owner], self._longest_gap_ns[scope_id])
        seen = self._sees_synchronizations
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
