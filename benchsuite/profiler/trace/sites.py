"""Sums operators by the Python stack that called them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from benchsuite.profiler.scopes import Scope
from benchsuite.profiler.trace.events import Trace
from benchsuite.profiler.trace.kernels import charges
from benchsuite.profiler.trace.memory import intervals
from benchsuite.profiler.trace.operators import Totals, enclosing, outermost
from benchsuite.results.profile import Site
from benchsuite.results.units import NS_PER_MS

# The mark between one dispatched operator and the next.
BETWEEN = -1
_LAYOUT_OPERATOR = "aten::contiguous"
_LAYOUT_KERNELS = ("nchwToNhwc", "nhwcToNchw")
# Inside other operators, such as one_hot, a wait is an input check that runs only on the CPU.
_WAITS_ON_ANY_DEVICE = ("aten::item", "aten::is_nonzero", "aten::where", "aten::nonzero_numpy", "aten::unique_dim")


@dataclass(slots=True)
class OperatorRecord:
    """One dispatched operator. In the trace, a mark with its index comes just before it."""

    name: str
    scope: Scope
    stack: tuple[int, ...]
    flops: int | None = None
    output_bytes: int = 0
    changes_layout: bool = False
    remark: Literal["attention", "wait"] | None = None


class RecordedStep(NamedTuple):
    trace: Trace
    records: list[OperatorRecord]


class _Key(NamedTuple):
    scope: Scope
    name: str
    stack: tuple[int, ...]


def _keys(step: RecordedStep) -> Iterator[tuple[_Key, bool]]:
    """For each record, yield its site and whether it starts a call. A site is named after the outermost operator."""
    outer = outermost(step.trace.calls)
    previous = None
    for mark in step.trace.marks:
        if mark.scope_id != BETWEEN:
            record, index = step.records[mark.scope_id], enclosing(outer, mark.start_ns)
            key = _Key(record.scope, record.name if index is None else outer[index].name, record.stack)
            yield key, index is None or previous != (key, index)
            previous = key, index


def _add_times(number: int, step: RecordedStep, rows: list[Totals], *, on_host: bool) -> list[int]:
    """Add one step's times to `rows`, without the watcher's overhead. Return each row's time in layout copies."""
    trace = step.trace
    layout_ns = [0] * len(rows)
    inside = [
        call for call in trace.calls if trace.scope_id_at(call.start_ns) == trace.scope_id_at(call.end_ns) != BETWEEN
    ]
    for call in outermost(inside):
        rows[trace.scope_id_at(call.start_ns)].host_ns[number] += call.end_ns - call.start_ns
    copies = outermost(
        [
            call
            for call in inside
            if call.name == _LAYOUT_OPERATOR or step.records[trace.scope_id_at(call.start_ns)].changes_layout
        ]
    )
    for call in copies if on_host else ():
        layout_ns[trace.scope_id_at(call.start_ns)] += call.end_ns - call.start_ns
    for kernel, launched_ns, share_ns in charges(trace):
        if launched_ns is not None and (index := trace.scope_id_at(launched_ns)) != BETWEEN:
            rows[index].device_ns[number] += share_ns
            rows[index].kernels.add(kernel.name)
            if enclosing(copies, launched_ns) is not None or any(word in kernel.name for word in _LAYOUT_KERNELS):
                layout_ns[index] += share_ns
    return layout_ns


def sites_of(timed: Sequence[RecordedStep], memory_step: RecordedStep, *, on_host: bool) -> list[Site]:
    """Times and calls are means over `timed`. FLOPs and bytes come from `memory_step`, which traced the allocator."""
    totals: dict[_Key, Totals] = defaultdict(lambda: Totals(len(timed)))
    layout_ns: dict[_Key, int] = defaultdict(int)
    remarks: dict[_Key, Literal["attention", "wait"]] = {}
    for number, step in enumerate(timed):
        keys = list(_keys(step))
        layouts = _add_times(number, step, [totals[key] for key, _ in keys], on_host=on_host)
        for (key, starts), record, its_layout_ns in zip(keys, step.records, layouts, strict=True):
            totals[key].calls[number] += starts
            layout_ns[key] += its_layout_ns
            only_on_cpu = on_host and record.remark == "wait" and key.name not in (record.name, *_WAITS_ON_ANY_DEVICE)
            if record.remark and not only_on_cpu:
                remarks[key] = record.remark

    saw_kernels = all(step.trace.is_complete for step in timed)
    sites = {
        key: Site(
            name=key.name,
            phase=key.scope.phase,
            owner=key.scope.owner,
            chain=list(key.scope.chain),
            stack=list(key.stack),
            layout_ms=layout_ns[key] / len(timed) / NS_PER_MS if on_host or saw_kernels else None,
            remark=remarks.get(key),
            **row.measured_fields(on_host=on_host, saw_kernels=saw_kernels),
        )
        for key, row in totals.items()
    }
    _add_sizes(sites, memory_step, has_memory=on_host or bool(memory_step.trace.allocations))
    return list(sites.values())


def _add_sizes(sites: dict[_Key, Site], step: RecordedStep, *, has_memory: bool) -> None:
    records: dict[_Key, list[int]] = defaultdict(list)
    for number, (key, _) in enumerate(_keys(step)):
        records[key].append(number)
    memory = [interval for interval in intervals(step.trace) if interval.scope_id != BETWEEN]
    for key in records.keys() & sites.keys():
        site, numbers = sites[key], records[key]
        flops = [step.records[number].flops for number in numbers]
        site.flops = None if None in flops else sum(filter(None, flops))
        site.output_bytes = sum(step.records[number].output_bytes for number in numbers)
        if has_memory:
            site.allocated_bytes = sum(memory[number].allocated for number in numbers)
            site.net_bytes = sum(memory[number].net for number in numbers)
            site.peak_bytes = max(memory[number].rise for number in numbers)
