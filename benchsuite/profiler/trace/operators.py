"""Sums the operators of each layer from the traces."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any, Protocol, TypeVar

from benchsuite.profiler.scopes import Scope
from benchsuite.profiler.trace.events import OperatorCall, Trace
from benchsuite.profiler.trace.kernels import Charge, charges
from benchsuite.results.profile import Operator, Owner, Phase
from benchsuite.results.units import NS_PER_MS


class _Interval(Protocol):
    @property
    def start_ns(self) -> int: ...
    @property
    def end_ns(self) -> int: ...


_Call = TypeVar("_Call", bound=_Interval)


class Totals:
    """An operator's calls and nanoseconds in each step."""

    __slots__ = ("calls", "device_ns", "flops", "host_ns", "kernels")

    def __init__(self, steps: int) -> None:
        self.calls, self.host_ns, self.device_ns = [0] * steps, [0] * steps, [0] * steps
        self.kernels: set[str] = set()
        self.flops: int | None = None

    def measured_fields(self, *, on_host: bool, saw_kernels: bool, summed_steps: int | None = None) -> dict[str, Any]:
        """The fields of an `Operator` that are measured. With `summed_steps`, there are no values for single steps."""
        steps = summed_steps or len(self.calls)
        host_ms = sum(self.host_ns) / steps / NS_PER_MS
        measured: dict[str, Any] = {"calls": sum(self.calls) / steps, "ms": host_ms}
        if not on_host:
            measured["ms"] = sum(self.device_ns) / steps / NS_PER_MS if saw_kernels else None
            measured["host_ms"] = None if summed_steps and not host_ms else host_ms
            measured["kernels"] = sorted(self.kernels)
        if summed_steps:
            return measured | {"flops": self.flops and round(self.flops / steps)}
        host = [ns / NS_PER_MS for ns in self.host_ns]
        if on_host:
            measured["samples"] = list(map(list, zip(self.calls, host, repeat(None))))
        else:
            device = [ns / NS_PER_MS if saw_kernels else None for ns in self.device_ns]
            measured["samples"] = list(map(list, zip(self.calls, device, host, strict=True)))
        return measured


def outermost(calls: Sequence[_Call]) -> list[_Call]:
    """Drop the calls that start inside an earlier one. The outer call includes their time."""
    outer = []
    busy_until_ns = calls[0].start_ns if calls else 0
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


class OperatorTable:
    """Sums the operators of `steps` steps by owner and name. With `summed`, the steps are not told apart."""

    def __init__(self, scopes: Sequence[Scope], steps: int, *, on_host: bool, summed: bool = False) -> None:
        self._owners = [(scope.owner, scope.phase, scope.chain) for scope in scopes]
        self._on_host, self._summed_steps, self._saw_kernels = on_host, steps if summed else None, True
        self._totals: dict[tuple[tuple[Owner, Phase, tuple[int, ...]], str], Totals] = defaultdict(
            lambda: Totals(1 if summed else steps)
        )

    def add_call(self, scope_id: int, name: str, host_ns: int, step: int = 0) -> Totals:
        row = self._totals[self._owners[scope_id], name]
        row.calls[step] += 1
        row.host_ns[step] += host_ns
        return row

    def add_trace(self, trace: Trace, charged: Sequence[Charge], step: int = 0) -> None:
        self._saw_kernels &= trace.is_complete
        calls = outermost(trace.calls)
        switches_ns, scope_ids = zip(*trace.marks, strict=True)
        rows = [
            self.add_call(scope_ids[bisect_right(switches_ns, start_ns, 1) - 1], name, end_ns - start_ns, step)
            for start_ns, end_ns, name, _ in calls
        ]
        for kernel, launched_ns, share_ns in charged:
            if (index := enclosing(calls, launched_ns)) is not None:
                row = rows[index]
            else:  # No operator launched it. It may be a compiled or custom kernel.
                row = self.add_call(trace.scope_id_at(launched_ns), kernel.name, 0, step)
            row.device_ns[step] += share_ns
            row.kernels.add(kernel.name)

    def add_flops(self, trace: Trace, time_ns: int, flops: int) -> None:
        """To the operator that was running. The calls of `trace` must be outermost ones."""
        if (index := enclosing(trace.calls, time_ns)) is not None:
            call = trace.calls[index]
            row = self._totals[self._owners[trace.scope_id_at(call.start_ns)], call.name]
            row.flops = (row.flops or 0) + flops

    def by_owner(self) -> dict[Owner, list[Operator]]:
        """Each owner's operators, longest first."""
        operators: dict[Owner, list[Operator]] = defaultdict(list)
        longest_first = sorted(self._totals.items(), key=lambda item: (-sum(item[1].device_ns), -sum(item[1].host_ns)))
        for ((owner, phase, chain), name), row in longest_first:
            measured = row.measured_fields(
                on_host=self._on_host, saw_kernels=self._saw_kernels, summed_steps=self._summed_steps
            )
            operators[owner].append(Operator(name=name, phase=phase, chain=list(chain), **measured))
        return operators


def split_by_owner(
    operators: Mapping[Owner, list[Operator]], layers: int
) -> tuple[list[list[Operator]], dict[str, list[Operator]]]:
    """Return the `operators` of each layer, and a profile's `outside_operators`."""
    outside = {owner: rows for owner, rows in operators.items() if isinstance(owner, str)}
    return [operators.get(layer, []) for layer in range(layers)], outside


def operators_by_owner(
    traces: Sequence[Trace], scopes: Sequence[Scope], *, on_host: bool
) -> dict[Owner, list[Operator]]:
    """Each of `traces` is one step."""
    table = OperatorTable(scopes, len(traces), on_host=on_host)
    for step, trace in enumerate(traces):
        table.add_trace(trace, charges(trace), step)
    return table.by_owner()
