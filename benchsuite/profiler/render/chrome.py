"""Traced steps in Chrome's trace format, with the layers as spans above their operators."""

from dataclasses import dataclass
from typing import Any

from benchsuite.profiler.scopes import OUTSIDE_NAMES, Scope
from benchsuite.profiler.trace.events import Trace, spans_of
from benchsuite.profiler.trace.kernels import charges

HOST, DEVICE = 1, 2
Event = dict[str, Any]


def span_times(start_ns: int, end_ns: int) -> dict[str, float]:
    """Round to eighths of a microsecond, which are exact both as floats and in nanoseconds.

    Otherwise rounding can make a span end just after the next one starts, and viewers then drop the next one.
    """
    start_us, end_us = (round(edge_ns / 125) / 8 for edge_ns in (start_ns, end_ns))
    return {"ts": start_us, "dur": end_us - start_us}


@dataclass
class Timeline:
    traces: list[Trace]
    scopes: list[Scope]
    layer_names: list[str]

    def to_chrome(self) -> dict[str, Any]:
        events: list[Event] = [{"ph": "M", "name": "process_name", "pid": HOST, "tid": 0, "args": {"name": "host"}}]
        if any(trace.kernels for trace in self.traces):
            events.append({"ph": "M", "name": "process_name", "pid": DEVICE, "tid": 0, "args": {"name": "device"}})
        for number, trace in enumerate(self.traces, 1):
            events.append(self._span(f"step {number}", "step", trace.marks[0].start_ns, trace.marks[-1].start_ns))
            events += self._layer_spans(trace)
            events += (self._span(call.name, "operator", call.start_ns, call.end_ns) for call in trace.calls)
            for kernel, launched_ns, _ in charges(trace):
                layer = self.scopes[trace.scope_id_at(launched_ns)].layer
                where = {"pid": DEVICE, "tid": kernel.stream, "args": {"layer": self._name(layer)}}
                events.append(self._span(kernel.name, "kernel", kernel.start_ns, kernel.end_ns) | where)
        return {"traceEvents": events, "displayTimeUnit": "ms"}

    def _name(self, layer: int) -> str:
        return self.layer_names[layer] if layer >= 0 else OUTSIDE_NAMES.get(layer, "profiler")

    def _span(self, name: str, category: str, start_ns: int, end_ns: int) -> Event:
        zero_ns = self.traces[0].marks[0].start_ns
        times = span_times(start_ns - zero_ns, end_ns - zero_ns)
        return {"ph": "X", "name": name, "cat": category, "pid": HOST, "tid": 0, **times}

    def _layer_spans(self, trace: Trace) -> list[Event]:
        # Viewers nest spans that start together in the order in which they come.
        spans = sorted(spans_of(trace, self.scopes), key=lambda span: (span.start_ns, -span.end_ns, len(span.callers)))
        return [
            self._span(self._name(span.layer), span.phase, span.start_ns, span.end_ns)
            | {"args": {"depth": len(span.callers)}}
            for span in spans
        ]
