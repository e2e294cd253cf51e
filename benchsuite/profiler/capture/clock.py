"""Knows the scope that is running, and adds up each scope's time and calls."""

from collections.abc import Callable
from itertools import count
from threading import get_ident
from time import perf_counter_ns
from typing import Any

from benchsuite.profiler.capture.node_scopes import NodeScopes
from benchsuite.profiler.capture.torch_private.hooks import hidden_from_dynamo, next_node_number
from benchsuite.profiler.scopes import DATA, LOSS, OPTIMIZER, OTHER_MODEL, PROFILER, UNATTRIBUTED, Scope

# The ids of the scopes outside the model. A step starts in TOP.
TOP, IN_LOSS, IN_OPTIMIZER, IN_OTHER_MODEL, IN_PROFILER, IN_DATA = range(6)
_OUTSIDE = (UNATTRIBUTED, LOSS, OPTIMIZER, OTHER_MODEL, PROFILER, DATA)


class Clock:
    """`scope_id` is the running scope. `scopes`, `spent_ns` and `calls` have one item for each id.

    `mark` is called with the new id at each switch, to write it into a trace.
    """

    def __init__(self, mark: Callable[[int], None] | None = None) -> None:
        self.scopes = [Scope(layer, "forward", ()) for layer in _OUTSIDE]
        self.spent_ns, self.calls = [0] * len(self.scopes), [0] * len(self.scopes)
        self.scope_id = TOP
        self.node_scopes = NodeScopes()
        self.thread = get_ident()
        # The scope that gets the work of TOP. Inside a region, that is the region's.
        self.top_id = TOP
        self.marks_in_step = 0
        self._mark = mark
        self._ids = {scope: scope_id for scope_id, scope in enumerate(self.scopes)}
        self._interrupted: list[int] = []
        self._since_ns = perf_counter_ns()
        self._node_number = next_node_number()

    @property
    def scope(self) -> Scope:
        return self.scopes[self.scope_id]

    @property
    def step_clock_ns(self) -> int:
        """The time of the last switch, on a clock that stands still during the profiler's own work."""
        return self._since_ns - self.spent_ns[IN_PROFILER]

    @property
    def called_scopes(self) -> list[Scope]:
        return [scope for scope, calls in zip(self.scopes, self.calls, strict=True) if calls]

    @property
    def called_layers(self) -> set[int]:
        return {scope.layer for scope in self.called_scopes}

    def id_of(self, scope: Scope) -> int:
        scope_id = self._ids.setdefault(scope, len(self.scopes))
        if scope_id == len(self.scopes):
            self.add_scope(scope)
        return scope_id

    def add_scope(self, scope: Scope) -> int:
        """A new id, even if the scope has one."""
        self.scopes.append(scope)
        self.spent_ns.append(0)
        self.calls.append(0)
        return len(self.scopes) - 1

    def add_scopes(self, scopes: list[Scope]) -> None:
        """The same as `id_of` for many scopes that are all new."""
        self._ids.update(zip(scopes, count(len(self.scopes))))
        self.scopes += scopes
        self.spent_ns += [0] * len(scopes)
        self.calls += [0] * len(scopes)

    @hidden_from_dynamo(callees=True)
    def switch(self, scope_id: int) -> None:
        """Give the time and the autograd nodes since the last switch to the running scope, and start another."""
        now = perf_counter_ns()
        old = self.scope_id
        self.spent_ns[old] += now - self._since_ns
        self._since_ns = now
        self.scope_id = scope_id
        number = next_node_number()
        if number != self._node_number:
            self.node_scopes.starts.append(self._node_number)
            self.node_scopes.scope_ids.append(old)
            self._node_number = number
        if self._mark:
            self._mark(scope_id or self.top_id)
            self.marks_in_step += 1

    def set_mark(self, mark: Callable[[int], None] | None) -> None:
        """Choose the function that each switch calls with the new scope."""
        self._mark = mark

    def lap(self) -> int:
        """Give the time since the last switch or lap to the running scope, and return it."""
        elapsed_ns = perf_counter_ns() - self._since_ns
        self.spent_ns[self.scope_id] += elapsed_ns
        self._since_ns += elapsed_ns
        return elapsed_ns

    @hidden_from_dynamo(callees=True)
    def switch_in_thread(self, scope_id: int, _gradients: Any = None) -> None:
        """Switch, but only in the profiled thread. Like `enter` and `leave`, this can be an autograd hook."""
        if get_ident() == self.thread:
            self.switch(scope_id)

    @hidden_from_dynamo(callees=True)
    def enter(self, scope_id: int, *_: Any) -> None:
        if get_ident() == self.thread:
            self._interrupted.append(self.scope_id)
            self.switch(scope_id)

    @hidden_from_dynamo(callees=True)
    def leave(self, *_: Any) -> None:
        if get_ident() == self.thread and self._interrupted:
            self.switch(self._interrupted.pop())

    def begin_step(self) -> None:
        self.thread = get_ident()
        self._interrupted.clear()
        self.scope_id, self.marks_in_step = TOP, 0
        self.switch(TOP)
        self.spent_ns[TOP] = 0

    def end_step(self) -> list[int]:
        """Each scope's nanoseconds in this step. The profiler's own work on the autograd graph is left out."""
        self.switch(TOP)
        spent, self.spent_ns = self.spent_ns, [0] * len(self.scopes)
        spent[IN_PROFILER] = 0
        self.end_round()
        return spent

    def end_round(self) -> None:
        self.node_scopes.end_round(self._node_number)
