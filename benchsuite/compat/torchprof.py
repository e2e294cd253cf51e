"""torchprof 1.4: `from benchsuite.compat import torchprof`."""

import warnings
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, Self

import torch
from torch import nn
from torch.autograd.profiler_util import EventList, FunctionEvent

from benchsuite.errors import UsageError, did_you_mean
from benchsuite.profiler.capture.torch_private import kineto
from benchsuite.profiler.capture.tracer import Tracer
from benchsuite.profiler.capture.tracker import Tracker
from benchsuite.profiler.capture.tree import Tree
from benchsuite.profiler.trace import events as traced
from benchsuite.profiler.trace.events import Span, spans_of
from benchsuite.profiler.trace.kernels import Charge, charges
from benchsuite.results.units import MISSING, printable

__all__ = ["Profile", "Trace"]

_UNFINISHED = "<unfinished torchprof.profile>"
_Path = tuple[str, ...]
# For each pair of columns: the heading, and an event's attributes for the self value and the total.
_PAIRS = {
    "CPU total": ("self_cpu_time_total", "cpu_time_total"),
    "CUDA total": ("self_device_time_total", "device_time_total"),
    "CPU Mem": ("self_cpu_memory_usage", "cpu_memory_usage"),
    "CUDA Mem": ("self_device_memory_usage", "device_memory_usage"),
}


class Trace(NamedTuple):
    path: _Path
    leaf: bool
    module: nn.Module


def _traces(module: nn.Module, path: _Path) -> Iterator[Trace]:
    children = list(module.named_children())
    yield Trace(path, not children, module)
    for name, child in children:
        yield from _traces(child, (*path, name))


def _shown(heading: str, value: float) -> str:
    """Microseconds, or bytes in powers of 1,024."""
    if heading.endswith("Mem"):
        power = sum(abs(value) >= 1024**power for power in (1, 2, 3))
        return f"{value / 1024**power:.2f} {' KMG'[power]}b" if power else f"{value:.0f} b"
    power = sum(value >= 1000**power for power in (1, 2))
    return f"{value / 1000**power:.3f}{('us', 'ms', 's')[power]}"


def _nested_in_same_operator(event: Any) -> bool:
    parent = event.cpu_parent
    while parent is not None and parent.name != event.name:
        parent = parent.cpu_parent
    return parent is not None


class _Meter:
    """Sums timestamped amounts over any time interval."""

    def __init__(self, amounts: Iterable[tuple[int, ...]]) -> None:
        ordered = sorted(amounts)
        self._times = [each[0] for each in ordered]
        self._sums = [0, *accumulate(each[1] for each in ordered)]

    def within(self, interval: Span | traced.OperatorCall) -> int:
        first, last = bisect_left(self._times, interval.start_ns), bisect_right(self._times, interval.end_ns)
        return self._sums[last] - self._sums[first]


class _CallLog:
    """Traces the operators in the user's own code, and keeps each call separately.

    The results are available after `recording` ends. Memory use grows with every operator call.
    """

    def __init__(self, tree: Tree, device: torch.device, *, memory: bool) -> None:
        self._device, self._memory = device, memory
        self._tracker = Tracker(tree, kineto.leave_mark)
        self._trace = traced.Trace()
        # The reason, if the device times are missing.
        self.failure: str | None = None
        self.calls: dict[int, list[Span]] = defaultdict(list)
        self.kernels: dict[int, list[Charge]] = defaultdict(list)

    @contextmanager
    def recording(self) -> Iterator[None]:
        if kineto.tracer_is_busy():
            raise RuntimeError("torch.profiler is already running, and only one can run at a time")
        tracker = self._tracker
        tracker.backward.ends_round = True
        tracker.modules.prepare_child_scopes()
        tracer = Tracer(self._device, self._read, memory=self._memory)
        with tracker.attached(), closing(tracer):
            tracer.begin()
            tracker.begin_step()
            yield
            tracer.wait()
            tracker.end_step()
            tracer.end()
        self.failure = tracer.failure

    def _read(self, trace: traced.Trace) -> None:
        tracker, self._trace = self._tracker, trace
        # A container such as a ModuleList is never called, but has a span for each call of a child.
        self.called = tracker.called_layers
        for span in spans_of(trace, tracker.scopes):
            if span.phase == "forward" and span.layer >= 0:
                self.calls[span.layer].append(span)
        launched = charges(trace) if trace.is_complete else []
        for charge in launched:
            self.kernels[charge.kernel.operator_id].append(charge)
        on_host = self._device.type == "cpu"
        self.device_ns = _Meter((charge.launched_ns or 0, charge.share_ns) for charge in launched)
        self.host_bytes = _Meter(trace.allocations if on_host else trace.host_allocations)
        self.device_bytes = _Meter([] if on_host else trace.allocations)

    def operators(self, span: Span) -> list[traced.OperatorCall]:
        """The operator calls in `span`, including nested ones."""
        calls = self._trace.calls
        first, last = (
            bisect_left(calls, edge, key=lambda call: call.start_ns) for edge in (span.start_ns, span.end_ns)
        )
        return calls[first:last]


class Profile:
    """Records each forward call of the model's leaves, or of the listed paths, inside a `with` block."""

    def __init__(
        self,
        model: nn.Module,
        enabled: bool = True,
        use_cuda: bool = False,
        profile_memory: bool = False,
        paths: Iterable[Sequence[str]] | None = None,
    ) -> None:
        self._model, self.enabled, self.use_cuda, self.profile_memory = model, enabled, use_cuda, profile_memory
        self.paths = None if paths is None else [tuple(path) for path in paths]
        self.entered = self.exited = False
        self.traces: tuple[Trace, ...] = ()
        self._recording = ExitStack()

    def __enter__(self) -> Self:
        if not self.enabled:
            return self
        if self.entered:
            raise RuntimeError("a torchprof Profile can be entered only once")
        self._tree = Tree(self._model)
        self.traces = tuple(_traces(self._model, (type(self._model).__name__,)))
        known = [trace.path for trace in self.traces]
        for path in set(self.paths or ()).difference(known):
            hint = did_you_mean(repr(path), map(repr, known))
            raise UsageError(f"The model has no path {path!r}. Paths are tuples such as {known[-1]!r}.{hint}")
        self._on_cuda = self.use_cuda and torch.cuda.is_available()
        if self.use_cuda and not self._on_cuda:
            warnings.warn("use_cuda is set, but CUDA is not available: its columns stay empty", stacklevel=2)
        self._log = _CallLog(self._tree, torch.device("cuda" if self._on_cuda else "cpu"), memory=self.profile_memory)
        self._recording.enter_context(self._log.recording())
        self.entered = True
        return self

    def __exit__(self, *_: object) -> None:
        self._recording.close()  # What ran before an exception is kept.
        self.exited = self.entered
        if self.entered and self._log.failure:
            warnings.warn(f"The CUDA time columns stay empty. {self._log.failure}", stacklevel=2)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._model(*args, **kwargs)

    @cached_property
    def _calls(self) -> dict[_Path, list[Span]]:
        """The calls of each recorded path. A shared module's call counts for the path through which it was called."""
        layer_of = {trace.path: self._tree.layer_of[id(trace.module)] for trace in self.traces}
        paths_of = defaultdict(list)
        for path, layer in layer_of.items():
            paths_of[layer].append(path)
        calls: dict[_Path, list[Span]] = {path: [] for path in layer_of}
        for layer, spans in self._log.calls.items():
            for span in spans:
                matches = {p: sum(layer_of[p[:n]] in span.callers for n in range(1, len(p))) for p in paths_of[layer]}
                calls[max(matches, key=matches.__getitem__)].append(span)
        wanted = [trace.path for trace in self.traces if trace.leaf] if self.paths is None else self.paths
        return {path: calls[path] for path in wanted if calls[path] or layer_of[path] not in self._tree.hidden}

    def _event_list(self, span: Span) -> Any:
        log, device = self._log, "cuda" if self._on_cuda else None
        events = EventList(use_device=device, profile_memory=self.profile_memory)
        for call in log.operators(span):
            start_us, end_us = ((edge - span.start_ns) / 1000 for edge in (call.start_ns, call.end_ns))
            event = FunctionEvent(
                **{"id": call.operator_id, "name": call.name, "trace_name": call.name, "thread": 0, "stack": []},
                **{"start_us": start_us, "end_us": end_us, "input_shapes": [], "use_device": device},
                cpu_memory_usage=log.host_bytes.within(call),
                device_memory_usage=log.device_bytes.within(call),
            )
            for charge in log.kernels.get(call.operator_id, ()):
                event.append_kernel(charge.kernel.name, torch.cuda.current_device(), charge.share_ns / 1000)
            events.append(event)
        kineto.nest_events(events)
        return events

    @cached_property
    def trace_profile_events(self) -> dict[_Path, list[Any]]:
        return defaultdict(
            list, {path: list(map(self._event_list, spans)) for path, spans in self._calls.items() if spans}
        )

    def raw(self) -> tuple[tuple[Trace, ...], dict[_Path, list[Any]]] | None:
        """Every module in pre-order, and for each recorded path one of torch's EventLists per call."""
        return (self.traces, self.trace_profile_events) if self.exited else None

    @property
    def _headings(self) -> list[str]:
        return [h for h in _PAIRS if (self.use_cuda or "CUDA" not in h) and (self.profile_memory or "Mem" not in h)]

    def _cells(self, events: list[Any], totals: dict[str, float], calls: int, *, layer: bool) -> list[str]:
        """A layer's self memory equals its total, because it also frees memory between its operators."""
        cells: list[str] = []
        for heading in self._headings:
            own = sum(getattr(event, _PAIRS[heading][0]) for event in events)
            pair = totals[heading] if layer and heading.endswith("Mem") else own, totals[heading]
            unknown = ("CUDA" in heading and not self._on_cuda) or (heading == "CUDA total" and self._log.failure)
            cells += (MISSING if unknown else _shown(heading, value) for value in pair)
        return [*cells, str(calls)]

    def _layer_cells(self, spans: list[Span], events: list[Any]) -> list[str]:
        """Self times are the sums over the layer's operators. Totals are its calls from start to end."""
        log = self._log
        totals = {
            "CPU total": sum(span.end_ns - span.start_ns for span in spans) / 1000,
            "CUDA total": sum(map(log.device_ns.within, spans)) / 1000,
            "CPU Mem": sum(map(log.host_bytes.within, spans)),
            "CUDA Mem": sum(map(log.device_bytes.within, spans)),
        }
        return self._cells(events, totals, sum(span.layer in log.called for span in spans), layer=True)

    def _operator_cells(self, events: list[Any]) -> list[str]:
        outer = [event for event in events if not _nested_in_same_operator(event)]
        totals = {heading: sum(getattr(event, _PAIRS[heading][1]) for event in outer) for heading in self._headings}
        return self._cells(events, totals, len(events), layer=False)

    def _rows(self, *, show_events: bool) -> Iterator[tuple[_Path, list[str]]]:
        for path, _, _ in self.traces:
            events = [event for call in self.trace_profile_events.get(path, ()) for event in call]
            yield path, self._layer_cells(self._calls[path], events) if path in self._calls and not show_events else []
            by_name = defaultdict(list)
            for event in events if show_events else ():
                by_name[event.name].append(event)
            yield from (((*path, name), self._operator_cells(alike)) for name, alike in by_name.items())

    def display(self, show_events: bool = False) -> str:
        if not self.exited:
            return _UNFINISHED
        rows = list(self._rows(show_events=show_events))
        last = set({path[:-1]: path for path, _ in rows}.values())
        lines = [["Module", *(f"{own}{h}" for h in self._headings for own in ("Self ", "")), "Number of Calls"]]
        for path, cells in rows:
            stems = "".join(" " if path[:length] in last else "│" for length in range(2, len(path)))
            twig = "" if len(path) == 1 else "└── " if path in last else "├── "
            lines.append([stems + twig + printable(path[-1]), *(cells or [""] * (len(lines[0]) - 1))])
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        texts = [" | ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        return "\n".join([texts[0], "-|-".join("-" * width for width in widths), *texts[1:], ""])

    __str__ = display
