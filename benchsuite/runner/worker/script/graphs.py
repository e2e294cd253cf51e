"""Follows the CUDA graphs that a script captures itself. Their work happens when they are replayed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch

from benchsuite.profiler.capture.torch_private import hooks
from benchsuite.profiler.capture.torch_private.hooks import Function, Patch, hidden_from_dynamo

Event = Callable[[], object]
MAKE_GRAPHED = Patch(torch.cuda, "make_graphed_callables")
_BEGIN_CAPTURE, _END_CAPTURE = (Patch(torch.cuda.CUDAGraph, name) for name in ("capture_begin", "capture_end"))


class GraphEvents:
    """`is_outermost` is false inside a model's call. A graph there, as torch.compile makes, is part of that call."""

    def __init__(self, is_outermost: Callable[[], bool]) -> None:
        self.captures = self.replays = 0
        self._is_outermost = is_outermost
        self._events: WeakKeyDictionary[object, list[Event]] = WeakKeyDictionary()
        self._capturing: list[Event] | None = None

    @property
    def is_capturing(self) -> bool:
        return self._capturing is not None

    def happen(self, event: Event) -> None:
        """Now, or else at each replay of the graph that is being captured."""
        if self._capturing is None:
            event()
        else:
            self._capturing.append(event)

    @contextmanager
    def followed(self) -> Iterator[None]:
        with (
            _BEGIN_CAPTURE.wrapped(self._after(self._begin)),
            _END_CAPTURE.wrapped(self._after(self._end)),
            hooks.REPLAY_GRAPH.wrapped(self._after(self._replay)),
        ):
            yield

    def _after(self, see: Callable[[object], None]) -> Callable[[Function], Function]:
        def wrap(run: Function) -> Function:
            @hidden_from_dynamo(callees=True)
            def method(graph: object, /, *args: Any, **kwargs: Any) -> None:
                run(graph, *args, **kwargs)
                if self._is_outermost():
                    see(graph)

            return method

        return wrap

    def _begin(self, graph: object) -> None:
        self._capturing = self._events[graph] = []

    def _end(self, _: object) -> None:
        self.captures += bool(self._capturing)
        self._capturing = None

    def _replay(self, graph: object) -> None:
        events = self._events.get(graph, ())
        self.replays += bool(events)
        for event in events:
            event()
