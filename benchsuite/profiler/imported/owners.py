"""Finds the scope that each thread of a trace was in, at each moment."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import Literal, NamedTuple

from benchsuite.profiler.imported.reading import STEP_PREFIX, Events, Span, Thread
from benchsuite.profiler.scopes import DATA, LOSS, OPTIMIZER, UNATTRIBUTED, Scope, region_layer
from benchsuite.results.profile import Phase

BACKWARD_PREFIX = "autograd::engine::evaluate_function: "
MOST_REGIONS = 200
OUTSIDE = Scope(UNATTRIBUTED, "forward", ())
_OF_TORCH = (STEP_PREFIX, "DistributedDataParallel.forward", "DataParallel.forward", "nccl:", "gloo:")
_COLLECTIVE = "c10d::"
_Kind = Literal["range", "module", "node", "loss"]


class Timeline(NamedTuple):
    """From each time until the next, the thread was in the scope at the same index."""

    times_ns: list[int]
    scopes: list[Scope]

    def at(self, time_ns: int) -> Scope:
        index = bisect_right(self.times_ns, time_ns) - 1
        return self.scopes[index] if index >= 0 else OUTSIDE


def _class_of(frame_name: str) -> str:
    """torch names a module by its class and a number, as in Linear_3."""
    return frame_name.rpartition("_")[0] or frame_name


def _outermost(spans: list[Span]) -> list[Span]:
    outer: list[Span] = []
    for span in spans:
        if not outer or span.start_ns >= outer[-1].end_ns:
            outer.append(span)
    return outer


class Owners:
    """Layer 0 is the model. If the trace has several outermost modules, or none, it stands for them all."""

    def __init__(self, events: Events) -> None:
        self._events = events
        self._nodes = {
            thread: [span for span in each.operators if span.name.startswith(BACKWARD_PREFIX)]
            for thread, each in events.threads.items()
        }
        self.has_backward = any(self._nodes.values())
        self._backward = {thread: _outermost(nodes) for thread, nodes in self._nodes.items()}
        self.main = max(events.threads, key=self._rank, default=None)
        tops = {
            span.name
            for thread, each in events.threads.items()
            for span in _outermost(each.modules)
            if not (self._in_backward(thread, span) or _class_of(span.name).endswith("Loss"))
        }
        self.has_modules, self.has_one_model = bool(tops), len(tops) == 1
        self.paths, self.types = [""], [_class_of(*tops) if self.has_one_model else "Trace"]
        self.calls = [0]
        self.regions: dict[str, list[Span]] = {}
        self._layer_of = dict.fromkeys(tops, 0) if self.has_one_model else {}
        self._chains: list[tuple[int, ...]] = [(0,)]
        self._ran = {span.node for nodes in self._nodes.values() for span in nodes} - {-1}
        self._makers = self._find_makers()
        self.timelines: dict[Thread, Timeline] = {}
        # The thread that runs forward comes first, because backward takes its scopes from there.
        for thread in sorted(events.threads, key=self._rank, reverse=True):
            self._follow(thread)

    def _rank(self, thread: Thread) -> tuple[bool, int]:
        events = self._events.threads[thread]
        forward = sum(not self._in_backward(thread, span) for span in events.operators[:10_000])
        return any(span.name.startswith(STEP_PREFIX) for span in events.ranges), forward

    def _in_backward(self, thread: Thread, span: Span) -> bool:
        nodes = self._backward[thread]
        index = bisect_right(nodes, span.start_ns, key=lambda node: node.start_ns) - 1
        return index >= 0 and nodes[index] is not span and span.start_ns < nodes[index].end_ns

    def _find_makers(self) -> dict[tuple[Thread | None, int], tuple[Thread, Span]]:
        """Each operator has the number that the next node will get, so the last one with a number made that node.

        Each thread counts for itself. The key has a thread only for a node that was made during backward.
        """
        makers: dict[tuple[Thread | None, int], tuple[Thread, Span]] = {}
        for thread in sorted(self._events.threads, key=self._rank):
            for span in self._events.threads[thread].operators:
                if span.node in self._ran and "Backward" not in span.name and not span.name.startswith(BACKWARD_PREFIX):
                    makers[thread if self._in_backward(thread, span) else None, span.node] = thread, span
        return makers

    def _spans(self, thread: Thread) -> Iterator[tuple[Span, _Kind]]:
        events = self._events.threads[thread]
        yield from ((span, "range") for span in events.ranges if not span.name.startswith(_OF_TORCH))
        yield from ((span, "module") for span in events.modules)
        yield from ((span, "node") for span in self._nodes[thread])
        # The gradients' all-reduce starts in the node of whichever parameter filled its bucket. It is not that layer's.
        collectives = (span for span in events.operators if span.name.startswith(_COLLECTIVE))
        yield from ((span, "range") for span in collectives if self._in_backward(thread, span))
        if self.has_modules:
            yield from ((span, "loss") for maker, span in self._makers.values() if maker == thread)

    def _follow(self, thread: Thread) -> None:
        timeline = self.timelines[thread] = Timeline([], [])
        running: list[tuple[int, Scope]] = []
        self._last_node = OUTSIDE._replace(phase="backward")

        def switch(time_ns: int) -> None:
            timeline.times_ns.append(time_ns)
            timeline.scopes.append(running[-1][1] if running else OUTSIDE)

        for span, kind in sorted(self._spans(thread), key=lambda pair: (pair[0].start_ns, -pair[0].end_ns)):
            while running and running[-1][0] <= span.start_ns:
                switch(running.pop()[0])
            outer_end_ns, outer = running[-1] if running else (span.end_ns, OUTSIDE)
            if (scope := self._scope(thread, span, kind, outer)) != outer:
                running.append((min(span.end_ns, outer_end_ns), scope))
                switch(span.start_ns)
        while running:
            switch(running.pop()[0])

    def _scope(self, thread: Thread, span: Span, kind: _Kind, outer: Scope) -> Scope:
        if kind == "module":
            return self._module_scope(span.name, outer)
        if kind == "range":
            return self._range_scope(span, outer)
        if kind == "node":
            return self._node_scope(thread, span, outer)
        return outer._replace(layer=LOSS) if outer.layer < 0 and outer.layer != DATA else outer

    def _module_scope(self, name: str, outer: Scope) -> Scope:
        phase: Phase = "forward" if outer.phase == "forward" else "recompute"
        if outer.layer in (DATA, LOSS) and phase == "forward":
            return outer
        if outer.layer < 0 and _class_of(name).endswith("Loss"):
            return Scope(LOSS, phase, ())
        callers = outer.chain or (0,)
        if (layer := self._layer_of.get(name)) is None:
            layer = self._layer_of[name] = len(self.paths)
            self.paths.append(f"{self.paths[callers[-1]]}.{name}".removeprefix("."))
            self.types.append(_class_of(name))
            self.calls.append(0)
            self._chains.append((*callers, layer))
        self.calls[layer] += phase == "forward"
        if outer.phase == "backward":  # The node that started the recomputation is not the caller.
            return Scope(layer, phase, self._chains[layer])
        return Scope(layer, phase, callers if layer in callers else (*callers, layer))

    def _range_scope(self, span: Span, outer: Scope) -> Scope:
        if span.name.startswith("Optimizer."):
            return Scope(OPTIMIZER, "forward", ())
        if span.name.startswith("enumerate(DataLoader)#"):
            return Scope(DATA, "forward", ())
        if span.name not in self.regions and len(self.regions) >= MOST_REGIONS:
            return outer
        self.regions.setdefault(span.name, []).append(span)
        is_own = outer.phase == "backward" and span.name.startswith(_COLLECTIVE)
        if is_own or outer.layer == UNATTRIBUTED or outer.layer < DATA:
            return Scope(region_layer(span.name), outer.phase, ())
        return outer

    def _node_scope(self, thread: Thread, span: Span, outer: Scope) -> Scope:
        """A gradient is accumulated right after the node that computed it."""
        if span.node >= 0:
            nested = self._makers.get((thread, span.node)) if self._in_backward(thread, span) else None
            maker, made = nested or self._makers.get((None, span.node)) or (None, span)
            scope = self.timelines[maker].at(made.start_ns) if maker in self.timelines else OUTSIDE
            self._last_node = scope._replace(phase="backward")
        if self._last_node.layer >= 0 or self._last_node.layer == LOSS:
            return self._last_node
        # Without modules, backward counts for the region from which it was started.
        around = self.timelines[self.main].at(span.start_ns) if self.main and self.main != thread else outer
        return Scope(around.layer if around.layer < DATA else UNATTRIBUTED, "backward", ())
