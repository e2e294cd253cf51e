"""Sums the operators of each layer from the traces."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import repeat
from typing import Any

from benchsuite.profiler.scopes import Scope
from benchsuite.profiler.trace.events import OperatorCall, Trace
from benchsuite.profiler.trace.kernels import charges
from benchsuite.results.profile import Operator, Owner, Phase
from benchsuite.results.units import NS_PER_MS


class Totals:
    """An operator's calls and nanoseconds in each step."""

    __slots__ = ("calls", "device_ns", "host_ns", "kernels")

    def __init__(self, steps: int) -> None:
        self.calls, self.host_ns, self.device_ns = [0] * steps, [0] * steps, [0] * steps
        self.kernels: set[str] = set()

    def measured_fields(self, *, on_host: bool, saw_kernels: bool) -> dict[str, Any]:
        """The fields of an `Operator` that are measured."""
        steps, host = len(self.calls), [ns / NS_PER_MS for ns in self.host_ns]
        calls, host_ms = sum(self.calls) / steps, sum(self.host_ns) / steps / NS_PER_MS
        if on_host:
            samples = list(map(list, zip(self.calls, host, repeat(None))))
            return {"calls": calls, "ms": host_ms, "samples": samples}
        device = [ns / NS_PER_MS if saw_kernels else None for ns in self.device_ns]
        ms = sum(self.device_ns) / steps / NS_PER_MS if saw_kernels else None
        per_step = list(map(list, zip(self.calls, device, host, strict=True)))
        return {"calls": calls, "ms": ms, "host_ms": host_ms, "kernels": sorted(self.kernels), "samples": per_step}


def outermost(calls: Sequence[OperatorCall]) -> list[OperatorCall]:
    """Drop nested operator calls. The outer call includes their time."""
    outer = []
    busy_until_ns = 0
    for call in calls:
        if call.start_ns >= busy_until_ns:
            outer.append(call)
            busy_until_ns = call.end_ns
    return outer


def enclosing(calls: Sequence[OperatorCall], time_ns: int | None) -> int | None:
    """The index of the `outermost` call that was running at `time_ns`, if any."""
    if time_ns is None:
        return None
    index = bisect_right(calls, time_ns, key=lambda call: call.start_ns) - 1
    return index if index >= 0 and time_ns <= calls[index].end_ns else None


def operators_by_owner(
    traces: Sequence[Trace], scopes: Sequence[Scope], *, on_host: bool
) -> dict[Owner, list[Operator]]:
    """Each owner's operators, longest first."""
    totals: dict[tuple[tuple[Owner, Phase, tuple[int, ...]], str], Totals] = defaultdict(lambda: Totals(len(traces)))
    owners = [(scope.owner, scope.phase, scope.chain) for scope in scopes]
    for step, trace in enumerate(traces):
        calls = outermost(trace.calls)
        rows, (switches_ns, scope_ids) = [], zip(*trace.marks, strict=True)
        for start_ns, end_ns, name, _ in calls:
            rows.append(row := totals[owners[scope_ids[bisect_right(switches_ns, start_ns, 1) - 1]], name])
            row.calls[step] += 1
            row.host_ns[step] += end_ns - start_ns
        for kernel, launched_ns, share_ns in charges(trace):
            if (index := enclosing(calls, launched_ns)) is not None:
                row = rows[index]
            else:  # No operator launched it. It may be a compiled or custom kernel.
                row = totals[owners[trace.scope_id_at(launched_ns)], kernel.name]
                row.calls[step] += 1
            row.device_ns[step] += share_ns
            row.kernels.add(kernel.name)

    saw_kernels = all(trace.is_complete for trace in traces)
    operators: dict[Owner, list[Operator]] = defaultdict(list)
    longest_first = sorted(totals.items(), key=lambda item: (-sum(item[1].device_ns), -sum(item[1].host_ns)))
    for ((owner, phase, chain), name), row in longest_first:
        measured = row.measured_fields(on_host=on_host, saw_kernels=saw_kernels)
        operators[owner].append(Operator(name=name, phase=phase, chain=list(chain), **measured))
    return operators
