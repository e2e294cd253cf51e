"""Switches the clock to the layer of each kernel that inductor's code calls."""

import ast
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import nn

from benchsuite.profiler.capture.clock import IN_LOSS, IN_PROFILER, TOP, Clock
from benchsuite.profiler.capture.lines import variables_of
from benchsuite.profiler.capture.torch_private import compiler
from benchsuite.profiler.capture.torch_private.compiler import Graph
from benchsuite.profiler.capture.torch_private.hooks import (
    in_autograd_function,
    next_node_number,
    node_number,
    running_node,
)
from benchsuite.profiler.capture.tree import Tree
from benchsuite.profiler.scopes import LOSS, Scope
from benchsuite.results.profile import Phase

# The forward calls whose backward can still be followed.
MAX_CALLS = 4096
_STEP = re.compile(r"\.([^.\[]+)|\[('[^']*'|-?\d+)\]")


class _Call(NamedTuple):
    """A graph's call in forward. `names` has the variables that sources start from, under "L" and "G"."""

    names: dict[str, dict[str, Any]]
    scope: Scope


@lru_cache(2**16)
def _steps_of(source: str) -> list[tuple[str, Any]]:
    """Attributes and keys. A child's name need not be an identifier, so a source is not always valid Python."""
    return [(name, key and ast.literal_eval(key)) for name, key in _STEP.findall(source[1:])]


def _module_at(source: str, names: dict[str, dict[str, Any]]) -> nn.Module | None:
    """The last module that is reached on the way."""
    value: Any = names.get(source[:1])
    module = None
    for name, key in _steps_of(source) if value is not None else ():
        try:
            value = getattr(value, name) if name else value[key]
        except (AttributeError, LookupError, TypeError, ValueError):
            break
        module = value if isinstance(value, nn.Module) else module
    return module


def _has_tensors(value: Any) -> bool:
    """Keeping such a variable until backward would keep its memory."""
    items = value.values() if type(value) is dict else value if type(value) in (tuple, list) else [value]
    return any(isinstance(item, torch.Tensor) for item in items) and not any(
        isinstance(item, nn.Module) for item in items
    )


class CompiledGraphs:
    """Kernels have scopes of their own, so that each group of fused layers has a time."""

    def __init__(self, clock: Clock, tree: Tree) -> None:
        # The layers in the kernels of each such scope, by its id.
        self.layers_of: dict[int, tuple[int, ...]] = {}
        self.ran_unlabelled = False
        self._clock, self._tree = clock, tree
        self._ids: dict[tuple[Scope, Phase, tuple[int, ...]], int] = {}
        self._calls: dict[int, _Call] = {}
        self._running: list[int] = []
        # `Tree.hidden_later`, and the number of kernel scopes for which it was computed.
        self._hidden_later: tuple[int, dict[int, int]] = -1, {}

    @property
    def layers(self) -> set[int]:
        """Each layer that had work in a kernel, or that called one that had."""
        chains = (self._clock.scopes[scope_id].chain for scope_id in self.layers_of)
        members = {layer for layers in self.layers_of.values() for layer in layers}
        return set().union(*chains, *(self._tree.extend((), layer) for layer in members))

    @property
    def hidden(self) -> dict[int, int]:
        """`Tree.hidden`, with the layers of any compiled module that has run no labelled kernel so far."""
        if not self._tree.shows_compiled:
            return self._tree.hidden
        if self._hidden_later[0] != len(self.layers_of):
            self._hidden_later = len(self.layers_of), self._tree.hidden_later(self.layers)
        return self._hidden_later[1] | self._tree.hidden

    @contextmanager
    def followed(self) -> Iterator[None]:
        with compiler.followed(self._around, self._on_kernel):
            yield

    def _on_kernel(self, index: int) -> None:
        if index < len(self._running) and get_ident() == self._clock.thread:
            self._clock.calls[scope_id := self._running[index]] += 1
            self._clock.switch(scope_id)

    @contextmanager
    def _around(self, graph: Graph) -> Iterator[None]:
        clock, earlier = self._clock, self._running
        if get_ident() != clock.thread:
            yield
            return
        outer, self.ran_unlabelled = clock.scope_id, self.ran_unlabelled or graph.is_backward is None
        clock.switch(IN_PROFILER)
        call = self._forward_call() if graph.is_backward else self._new_call(outer)
        self._running = self._scope_ids(graph, call, clock.scopes[outer].phase) if call else []
        clock.switch(outer)
        try:
            yield
        finally:
            has_model = not self.layers_of.keys().isdisjoint(self._running)
            clock.switch(IN_LOSS if outer == TOP and has_model and in_autograd_function() else outer)
            self._running = earlier

    def _forward_call(self) -> _Call | None:
        """The call whose backward is running."""
        node = running_node()
        return None if node is None else self._calls.get(node_number(node))

    def _new_call(self, outer: int) -> _Call | None:
        if (frame := compiler.compiled_frame()) is None:
            return None
        variables = {name: value for name, value in variables_of(frame).items() if not _has_tensors(value)}
        call = _Call({"L": variables, "G": frame.f_globals}, self._clock.scopes[outer])
        if in_autograd_function():  # Its node is the newest.
            self._calls[next_node_number() - 1] = call
            if len(self._calls) > MAX_CALLS:
                del self._calls[next(iter(self._calls))]
        return call

    def _scope_ids(self, graph: Graph, call: _Call, running: Phase) -> list[int]:
        phase: Phase = "backward" if graph.is_backward else "forward" if running == "forward" else "recompute"
        layers: dict[str, int | None] = {}
        for source in {source for sources in graph.kernels for source in sources}:
            module = _module_at(source or "L['self']", call.names)
            layers[source] = None if module is None else self._tree.find(module)
        has_layers = any(layer is not None for layer in layers.values())
        return [
            self._id_of(call.scope, phase, {layers[source] for source in sources}, in_model=has_layers)
            for sources in graph.kernels
        ]

    def _id_of(self, caller: Scope, phase: Phase, found: set[int | None], *, in_model: bool) -> int:
        own = {caller.layer} if caller.layer >= 0 and None in found else set()
        layers = tuple(sorted({layer for layer in found if layer is not None} | own))
        if not layers and caller.layer < 0:  # In a whole step that is compiled, the loss is in the model's graph.
            is_loss = in_model and (phase == "backward" or in_autograd_function())
            return self._clock.id_of(Scope(LOSS if is_loss else caller.layer, phase, ()))
        if (key := (caller, phase, layers)) not in self._ids:
            chain = self._tree.shared_chain(caller.chain, layers)
            self._ids[key] = scope_id = self._clock.add_scope(Scope(chain[-1], phase, chain))
            self.layers_of[scope_id] = layers
        return self._ids[key]
