"""Finds the time spans in which each layer was running, including its children."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchsuite.profiler.scopes import PROFILER, UNATTRIBUTED, Scope, shared_length
from benchsuite.profiler.trace.events import Trace
from benchsuite.results.profile import Phase


class Span(NamedTuple):
    """In forward, one call of a layer. The loss and the optimizer have spans too."""

    layer: int
    phase: Phase
    callers: tuple[int, ...]
    start_ns: int
    end_ns: int


def spans_of(trace: Trace, scopes: Sequence[Scope]) -> Iterator[Span]:
    """In the order in which they end."""
    running: list[tuple[int, Phase]] = []
    since_ns: list[int] = []
    for now_ns, scope_id in trace.marks:
        layer, phase, chain = scopes[scope_id]
        outside = (layer,) if layer not in (UNATTRIBUTED, PROFILER) else ()
        wanted = [(member, phase) for member in chain or outside]
        keep = shared_length(running, wanted)
        while len(running) > keep:
            yield Span(*running.pop(), tuple(caller for caller, _ in running), since_ns.pop(), now_ns)
        running += wanted[keep:]
        since_ns += [now_ns] * len(wanted[keep:])
