"""Traced steps in Chrome's trace format, with the layers as spans above their operators."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from benchsuite.profiler.events import Trace
from benchsuite.profiler.kernels import charges
from benchsuite.profiler.places import OUTSIDE_NAMES, PROFILER, UNATTRIBUTED, Place, shared_length

HOST, DEVICE = 1, 2
Event = dict[str, Any]


@dataclass
class Timeline:
    traces: list[Trace]
    places: list[Place]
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
                layer = UNATTRIBUTED if launched_ns is None else self.places[trace.slot_at(launched_ns)].layer
                where = {"pid": DEVICE, "tid": kernel.stream, "args": {"layer": self._name(layer)}}
                events.append(self._span(kernel.name, "kernel", kernel.start_ns, kernel.end_ns) | where)
        return {"traceEvents": events, "displayTimeUnit": "ms"}

    def _name(self, layer: int) -> str:
        return self.layer_names[layer] if layer >= 0 else OUTSIDE_NAMES.get(layer, "profiler")

    def _span(self, name: str, category: str, start_ns: int, end_ns: int) -> Event:
        since_ns = start_ns - self.traces[0].marks[0].start_ns
        times = {"ts": since_ns / 1000, "dur": (end_ns - start_ns) / 1000}
        return {"ph": "X", "name": name, "cat": category, "pid": HOST, "tid": 0, **times}

    def _layer_spans(self, trace: Trace) -> list[Event]:
        # Viewers nest spans that start together in the order in which they come.
        return sorted(self._closed_spans(trace), key=lambda span: (span["ts"], -span["dur"], span["args"]["depth"]))

    def _closed_spans(self, trace: Trace) -> Iterator[Event]:
        running: list[tuple[int, str]] = []
        since_ns: list[int] = []
        for now_ns, slot in trace.marks:
            layer, phase, chain = self.places[slot]
            outside = (layer,) if layer not in (UNATTRIBUTED, PROFILER) else ()
            wanted = [(member, phase) for member in chain or outside]
            keep = shared_length(running, wanted)
            while len(running) > keep:
                member, its_phase = running.pop()
                span = self._span(self._name(member), its_phase, since_ns.pop(), now_ns)
                yield span | {"args": {"depth": len(running)}}
            running += wanted[keep:]
            since_ns += [now_ns] * len(wanted[keep:])
