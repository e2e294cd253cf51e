"""Attributes device time to the scopes that launched the kernels."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Literal, NamedTuple

from benchsuite.profiler.trace.events import Kernel, Trace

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
        if collectives and transfer_of(kernel.name) == "collective":
            spent_ns[collectives[collective_kind(kernel.name)]] += share_ns
        else:
            spent_ns[trace.scope_id_at(launched_ns)] += share_ns
    # The step ends with a synchronisation, so the host's span holds every kernel.
    span_ns = trace.marks[-1].start_ns - trace.marks[0].start_ns
    return spent_ns, max(span_ns - sum(spent_ns), 0)
