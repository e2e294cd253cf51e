"""Finds the scope that each thread of a trace was in, at each moment."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from typing import Literal

from benchsuite.profiler.imported.reading import BACKWARD_PREFIX, STEP_PREFIX, Events, Span, Thread
from benchsuite.profiler.scopes import (
    DATA,
    LOSS,
    OPTIMIZER,
    OUTSIDE,
    UNATTRIBUTED,
    Scope,
    communication_scope,
    is_loss_class,
    region_layer,
)
from benchsuite.profiler.trace.events import Mark, OperatorCall, Trace
from benchsuite.profiler.trace.kernels import COLLECTIVE_KINDS, collective_kind
from benchsuite.profiler.trace.operators import outermost
from benchsuite.results.profile import Phase

MAX_REGIONS = 200
# Earlier than any event.
_START_NS = -(2**63)
_OF_TORCH = (STEP_PREFIX, "DistributedDataParallel.forward", "DataParallel.forward", "nccl:", "gloo:")
_COLLECTIVE = "c10d::"
_Kind = Literal["range", "module", "node", "loss"]


def _class_of(frame_name: str) -> str:
    """torch names a module by its class and a number, as in Linear_3."""
    return frame_name.rpartition("_")[0] or frame_name


def _operator_calls(spans: list[Span]) -> list[OperatorCall]:
    """The outermost operators. A trace also lists autograd's nodes, and ranges such as that of a compiled graph."""
    operators = [
        span
        for span in spans
        if ("::" in span.name and not span.name.startswith(("autograd::", "torch::")))
        or span.name.startswith("triton_")
    ]
    return [OperatorCall(*span[:4]) for span in outermost(operators)]


class Owners:
    """Layer 0 is the model. If the trace has several outermost modules, or none, it stands for them all.

    `traces` has the marks and the operators of each thread, as a live run would record them.
    """

    def __init__(self, events: Events) -> None:
        self._events = events
        self._nodes = {
            thread: [span for span in each.operators if span.name.startswith(BACKWARD_PREFIX)]
            for thread, each in events.threads.items()
        }
        self.has_backward = any(self._nodes.values())
        self._backward = {thread: outermost(nodes) for thread, nodes in self._nodes.items()}
        self._backward_ends_ns = sorted(node.end_ns for nodes in self._backward.values() for node in nodes)
        self.main = max(events.threads, key=self._rank, default=None)
        tops = {
            span.name
            for thread, each in events.threads.items()
            for span in outermost(each.modules)
            if not (self._in_backward(thread, span) or is_loss_class(_class_of(span.name)))
        }
        self.has_modules, self.has_one_model = bool(tops), len(tops) == 1
        self.paths, self.types = [""], [_class_of(*tops) if self.has_one_model else "Trace"]
        self._ids = {OUTSIDE: 0}
        self.scopes = [OUTSIDE]
        self.calls: Counter[Scope] = Counter()
        # The ranges of each region, by its scope id.
        self.regions: dict[int, list[Span]] = {}
        self._region_ids: dict[str, int] = {}
        self._layer_of = dict.fromkeys(tops, 0) if self.has_one_model else {}
        self._chains: list[tuple[int, ...]] = [(0,)]
        self._ran = {span.node for nodes in self._nodes.values() for span in nodes} - {-1}
        self.collectives = {kind: self._id_of(communication_scope(kind)) for kind in COLLECTIVE_KINDS}
        self._makers = self._find_makers()
        self.traces: dict[Thread, Trace] = {}
        # The thread that runs forward comes first, because backward takes its scopes from there.
        for thread in sorted(events.threads, key=self._rank, reverse=True):
            self._follow(thread)

    def _id_of(self, scope: Scope) -> int:
        if scope not in self._ids:
            self._ids[scope] = len(self.scopes)
            self.scopes.append(scope)
        return self._ids[scope]

    def _scope_at(self, thread: Thread | None, time_ns: int) -> Scope:
        return self.scopes[self.traces[thread].scope_id_at(time_ns)] if thread in self.traces else OUTSIDE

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
        ranges = (span for span in events.ranges if not span.name.startswith(_OF_TORCH))
        yield from ((span, "range") for span in self._without_closures(list(ranges)))
        yield from ((span, "module") for span in events.modules)
        yield from ((span, "node") for span in self._nodes[thread])
        # The gradients' all-reduce starts in the node of whichever parameter filled its bucket. It is not that layer's.
        collectives = (span for span in events.operators if span.name.startswith(_COLLECTIVE))
        yield from ((span, "range") for span in collectives)
        if self.has_modules:
            yield from ((span, "loss") for maker, span in self._makers.values() if maker == thread)

    def _without_closures(self, ranges: list[Span]) -> Iterator[Span]:
        """An optimizer's step may call a closure, as in Lightning. Its own work then starts after that backward."""
        ends_ns, own_starts_ns = [_START_NS, *self._backward_ends_ns], {}
        for span in (span for span in ranges if span.name.startswith("Optimizer.step")):
            if (start_ns := ends_ns[bisect_right(ends_ns, span.end_ns) - 1]) > span.start_ns:
                own_starts_ns[span] = start_ns
        with_closure = {span.name for span in own_starts_ns}
        for span in ranges:
            # If only this one has no backward, the trace has ended in its closure.
            if span in own_starts_ns or span.name not in with_closure:
                yield span._replace(start_ns=own_starts_ns.get(span, span.start_ns))

    def _follow(self, thread: Thread) -> None:
        marks = [Mark(_START_NS, 0)]
        self.traces[thread] = Trace(marks, _operator_calls(self._events.threads[thread].operators))
        running: list[tuple[int, Scope]] = []
        self._last_node = OUTSIDE._replace(phase="backward")

        def switch(time_ns: int) -> None:
            marks.append(Mark(time_ns, self._id_of(running[-1][1]) if running else 0))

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
        if outer.layer < 0 and is_loss_class(_class_of(name)):
            return Scope(LOSS, phase, ())
        callers = outer.chain or (0,)
        if (layer := self._layer_of.get(name)) is None:
            layer = self._layer_of[name] = len(self.paths)
            self.paths.append(f"{self.paths[callers[-1]]}.{name}".removeprefix("."))
            self.types.append(_class_of(name))
            self._chains.append((*callers, layer))
        if outer.phase == "backward":  # The node that started the recomputation is not the caller.
            return Scope(layer, phase, self._chains[layer])
        scope = Scope(layer, phase, callers if layer in callers else (*callers, layer))
        self.calls[scope] += 1
        return scope

    def _range_scope(self, span: Span, outer: Scope) -> Scope:
        if span.name.startswith("Optimizer."):
            return Scope(OPTIMIZER, "forward", ())
        if span.name.startswith("enumerate(DataLoader)#"):
            return Scope(DATA, "forward", ())
        if span.name.startswith(_COLLECTIVE):
            return communication_scope(collective_kind(span.name))
        if span.name not in self._region_ids:
            if len(self._region_ids) >= MAX_REGIONS:
                return outer
            self._region_ids[span.name] = self._id_of(Scope(region_layer(span.name), "forward", ()))
        self.regions.setdefault(self._region_ids[span.name], []).append(span)
        if outer.layer == UNATTRIBUTED or outer.layer < DATA:
            return Scope(region_layer(span.name), outer.phase, ())
        return outer

    def _node_scope(self, thread: Thread, span: Span, outer: Scope) -> Scope:
        """A gradient is accumulated right after the node that computed it."""
        if span.node >= 0:
            nested = self._makers.get((thread, span.node)) if self._in_backward(thread, span) else None
            maker, made = nested or self._makers.get((None, span.node)) or (None, span)
            self._last_node = self._scope_at(maker, made.start_ns)._replace(phase="backward")
        if self._last_node.layer >= 0 or self._last_node.layer == LOSS:
            return self._last_node
        # Without modules, backward counts for the region from which it was started.
        around = self._scope_at(self.main, span.start_ns) if self.main != thread else outer
        return Scope(around.layer if around.layer < DATA else UNATTRIBUTED, "backward", ())
