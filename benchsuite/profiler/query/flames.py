"""Rows in the formats of flame-chart viewers: Chrome's trace and pprof's profile."""

import gzip
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from benchsuite.errors import UsageError
from benchsuite.profiler.render.chrome import span_times
from benchsuite.profiler.render.nodes import Node, walk
from benchsuite.results.units import NS_PER_MS

# For each column: pprof's name, pprof's unit, and the factor to that unit. Viewers show the first by default.
_SAMPLE_TYPES = {
    "total_ms": ("time", "nanoseconds", NS_PER_MS),
    "forward_ms": ("forward", "nanoseconds", NS_PER_MS),
    "backward_ms": ("backward", "nanoseconds", NS_PER_MS),
    "flops": ("flops", "count", 1),
    "allocated_bytes": ("allocated", "bytes", 1),
    "params": ("params", "count", 1),
}


def chrome_trace(nodes: Sequence[Node], title: str) -> dict[str, Any]:
    """Each row is a span as long as its time, inside its parent's."""
    if not any("total_ms" in node.own for node in walk(nodes)):
        raise UsageError("No row has a time, so there is no trace to write.")
    track = {"pid": 1, "tid": 1}
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", **track, "args": {"name": title}},
        {"ph": "M", "name": "thread_name", **track, "args": {"name": "rows end to end, not a timeline"}},
    ]

    def lay_out(row: Sequence[Node], now_ns: int) -> int:
        for node in row:
            span = {"ph": "X", "cat": "row", "name": node.name, **track}
            events.append(span)
            end_ns = lay_out(node.children, now_ns) + round(NS_PER_MS * node.own["total_ms"])
            span |= span_times(now_ns, end_ns)
            now_ns = end_ns
        return now_ns

    lay_out(nodes, 0)
    return {"traceEvents": [event for event in events if event.get("dur") != 0], "displayTimeUnit": "ms"}


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _message(*members: tuple[int, int | bytes]) -> bytes:
    """Encode a protocol buffer. Each field is a field number with an integer or a nested message."""
    return b"".join(
        _varint(number << 3) + _varint(value)
        if isinstance(value, int)
        else _varint(number << 3 | 2) + _varint(len(value)) + value
        for number, value in members
    )


def pprof_profile(nodes: Sequence[Node]) -> bytes:
    """Each row is a sample with its own values, and its ancestors are the stack. Field numbers follow profile.proto."""
    types = {column: kind for column, kind in _SAMPLE_TYPES.items() if any(column in node.own for node in walk(nodes))}
    if not types:
        raise UsageError("No row has a value, so there is no pprof profile to write.")
    strings: dict[str, int] = defaultdict(lambda: len(strings), {"": 0})
    locations: dict[str, int] = defaultdict(lambda: len(locations) + 1)

    def samples(row: Sequence[Node], callers: tuple[int, ...]) -> Iterator[tuple[int, bytes]]:
        for node in row:
            stack = locations[node.name], *callers
            values = ((2, round(node.own[column] * factor)) for column, (_, _, factor) in types.items())
            yield 2, _message(*((1, location) for location in stack), *values)
            yield from samples(node.children, stack)

    members: list[tuple[int, int | bytes]] = [*samples(nodes, ())]
    members += ((1, _message((1, strings[name]), (2, strings[unit]))) for name, unit, _ in types.values())
    members.append((3, _message((1, 1), (7, 1))))  # One mapping, which says that its functions are named already.
    for name, location in locations.items():
        members.append((4, _message((1, location), (2, 1), (4, _message((1, location))))))
        members.append((5, _message((1, location), (2, strings[name]))))
    members.append((14, strings[next(iter(types.values()))[0]]))
    members += ((6, text.encode(errors="replace")) for text in strings)
    return gzip.compress(_message(*members), mtime=0)
