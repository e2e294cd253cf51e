"""The operators under each layer. A pure function of the traces."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from benchsuite.profiler.events import OperatorCall, Trace
from benchsuite.profiler.kernels import charges
from benchsuite.profiler.places import OUTSIDE_NAMES, Phase, Place
from benchsuite.profiler.tally import NS_PER_MS
from benchsuite.results.profile import Operator


@dataclass(slots=True)
class _Totals:
    calls: int = 0
    host_ns: int = 0
    device_ns: int = 0
    kernels: set[str] = field(default_factory=set)


def outermost(calls: Sequence[OperatorCall]) -> list[OperatorCall]:
    """An operator that calls operators counts once, with all that it called."""
    outer = []
    busy_until_ns = 0
    for call in calls:
        if call.start_ns >= busy_until_ns:
            outer.append(call)
            busy_until_ns = call.end_ns
    return outer


def operators_by_owner(
    traces: Sequence[Trace], places: Sequence[Place], *, on_host: bool
) -> dict[int | str, list[Operator]]:
    """Each layer's operators, longest first. Those outside the model are under "loss", "optimizer", "unattributed"."""
    totals: dict[tuple[int | str, Phase, str], _Totals] = defaultdict(_Totals)

    def totals_of(slot: int, name: str) -> _Totals:
        layer, phase, _ = places[slot]
        return totals[layer if layer >= 0 else OUTSIDE_NAMES.get(layer, "unattributed"), phase, name]

    for trace in traces:
        calls = outermost(trace.calls)
        rows = [totals_of(trace.slot_at(call.start_ns), call.name) for call in calls]
        for call, row in zip(calls, rows, strict=True):
            row.calls += 1
            row.host_ns += call.end_ns - call.start_ns
        starts = [call.start_ns for call in calls]
        for kernel, launched_ns, share_ns in charges(trace):
            index = bisect_right(starts, launched_ns or 0) - 1
            if launched_ns is not None and index >= 0 and launched_ns <= calls[index].end_ns:
                row = rows[index]
            else:  # Launched by no operator, as compiled and hand-written kernels are.
                row = totals_of(trace.slot_at(launched_ns or 0), kernel.name)
                row.calls += 1
            row.device_ns += share_ns
            row.kernels.add(kernel.name)

    saw_kernels = any(trace.kernels for trace in traces)
    scale = 1 / len(traces) / NS_PER_MS
    operators: dict[int | str, list[Operator]] = defaultdict(list)
    for (owner, phase, name), row in sorted(totals.items(), key=lambda item: (-item[1].device_ns, -item[1].host_ns)):
        host_ms = row.host_ns * scale
        device_ms = row.device_ns * scale if saw_kernels else None
        operators[owner].append(
            Operator(
                name=name,
                phase=phase,
                calls=row.calls / len(traces),
                ms=host_ms if on_host else device_ms,
                host_ms=None if on_host else host_ms,
                kernels=sorted(row.kernels),
            )
        )
    return operators
