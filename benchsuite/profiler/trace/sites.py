"""Adds operators up by the Python stack that issued them. A pure function of the traces."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from benchsuite.profiler.scopes import Scope
from benchsuite.profiler.trace.events import Trace
from benchsuite.profiler.trace.kernels import charges
from benchsuite.profiler.trace.memory import stretches
from benchsuite.profiler.trace.operators import Totals, enclosing, outermost
from benchsuite.results.profile import Site
from benchsuite.results.units import NS_PER_MS

# The mark between one dispatched operator and the next.
BETWEEN = -1
_LAYOUT_OPERATOR = "aten::contiguous"
_LAYOUT_KERNELS = ("nchwToNhwc", "nhwcToNchw")
# Within other operators, such as one_hot, a wait is a check that only the CPU makes.
_WAITS_ON_ANY_DEVICE = ("aten::item", "aten::is_nonzero", "aten::where", "aten::nonzero_numpy", "aten::unique_dim")


@dataclass(slots=True)
class Note:
    """One dispatched operator. Its number is the mark that precedes it in the trace."""

    name: str
    scope: Scope
    stack: tuple[int, ...]
    flops: int | None = None
    output_bytes: int = 0
    changes_layout: bool = False
    remark: Literal["attention", "wait"] | None = None


class NotedStep(NamedTuple):
    trace: Trace
    notes: list[Note]


class _Key(NamedTuple):
    scope: Scope
    name: str
    stack: tuple[int, ...]


def _keys(step: NotedStep) -> Iterator[tuple[_Key, bool]]:
    """For each note, its site and whether a call starts there. A site is named for the operator that Python called."""
    outer = outermost(step.trace.calls)
    previous = None
    for mark in step.trace.marks:
        if mark.scope_id != BETWEEN:
            note, index = step.notes[mark.scope_id], enclosing(outer, mark.start_ns)
            key = _Key(note.scope, note.name if index is None else outer[index].name, note.stack)
            yield key, index is None or previous != (key, index)
            previous = key, index


def _add_times(number: int, step: NotedStep, rows: list[Totals], *, on_host: bool) -> list[int]:
    """Only the operators between the marks count, and none of the watcher's own time. Returns what layouts took."""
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
            if call.name == _LAYOUT_OPERATOR or step.notes[trace.scope_id_at(call.start_ns)].changes_layout
        ]
    )
    for call in copies if on_host else ():
        layout_ns[trace.scope_id_at(call.start_ns)] += call.end_ns - call.start_ns
    for kernel, launched_ns, share_ns in charges(trace):
        if launched_ns is not None and (note := trace.scope_id_at(launched_ns)) != BETWEEN:
            rows[note].device_ns[number] += share_ns
            rows[note].kernels.add(kernel.name)
            if enclosing(copies, launched_ns) is not None or any(word in kernel.name for word in _LAYOUT_KERNELS):
                layout_ns[note] += share_ns
    return layout_ns


def sites_of(timed: Sequence[NotedStep], weighed: NotedStep, *, on_host: bool) -> list[Site]:
    """Times and calls are means over `timed`; FLOPs and bytes are those of `weighed`, a step whose trace has memory."""
    totals: dict[_Key, Totals] = defaultdict(lambda: Totals(len(timed)))
    layout_ns: dict[_Key, int] = defaultdict(int)
    remarks: dict[_Key, Literal["attention", "wait"]] = {}
    for number, step in enumerate(timed):
        keys = list(_keys(step))
        layouts = _add_times(number, step, [totals[key] for key, _ in keys], on_host=on_host)
        for (key, starts), note, its_layout_ns in zip(keys, step.notes, layouts, strict=True):
            totals[key].calls[number] += starts
            layout_ns[key] += its_layout_ns
            only_here = on_host and note.remark == "wait" and key.name not in (note.name, *_WAITS_ON_ANY_DEVICE)
            if note.remark and not only_here:
                remarks[key] = note.remark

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
            **row.figures(on_host=on_host, saw_kernels=saw_kernels),
        )
        for key, row in totals.items()
    }
    _add_sizes(sites, weighed, has_memory=on_host or bool(weighed.trace.allocations))
    return list(sites.values())


def _add_sizes(sites: dict[_Key, Site], step: NotedStep, *, has_memory: bool) -> None:
    notes: dict[_Key, list[int]] = defaultdict(list)
    for number, (key, _) in enumerate(_keys(step)):
        notes[key].append(number)
    memory = [stretch for stretch in stretches(step.trace) if stretch.scope_id != BETWEEN]
    for key in notes.keys() & sites.keys():
        site, numbers = sites[key], notes[key]
        flops = [step.notes[number].flops for number in numbers]
        site.flops = None if None in flops else sum(filter(None, flops))
        site.output_bytes = sum(step.notes[number].output_bytes for number in numbers)
        if has_memory:
            site.allocated_bytes = sum(memory[number].allocated for number in numbers)
            site.net_bytes = sum(memory[number].net for number in numbers)
            site.peak_bytes = max(memory[number].rise for number in numbers)
