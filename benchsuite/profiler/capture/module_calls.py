"""Switches the clock to a module's scope while that module is called."""

import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import nn

from benchsuite.profiler.capture.clock import IN_LOSS, IN_OTHER_MODEL, TOP, Clock
from benchsuite.profiler.capture.torch_private import hooks, weights
from benchsuite.profiler.capture.torch_private.hooks import Function, call_of, hidden_from_dynamo
from benchsuite.profiler.capture.tree import Tree
from benchsuite.profiler.scopes import LOSS, UNATTRIBUTED, Scope
from benchsuite.results.profile import Phase


class ModuleCalls:
    def __init__(self, clock: Clock, tree: Tree) -> None:
        self._clock, self._tree = clock, tree
        # The scope id of a call, by the caller's scope id and then the id() of the called module.
        self._callees: dict[int, dict[int, int]] = defaultdict(dict)
        # Called whenever the step enters the loss, or returns to it.
        self.on_loss: Callable[[], None] | None = None
        # The modules that are called from this scope stay in it.
        self.opaque_scope_id: int | None = None
        # Callers and types for which the model had no new module. A forward may make a temporary one in every call.
        self._not_in_model: set[tuple[int, type]] = set()

    def prepare_child_scopes(self) -> None:
        """Create each child's scope in advance. That is much slower inside the step, where kernels evict the caches."""
        tree, callees, first_id = self._tree, self._callees, len(self._clock.scopes)
        scopes: list[Scope] = []
        new: Any = tuple.__new__  # Several times faster than a NamedTuple's own constructor.
        # For each layer: its chain, and the scopes from which its children are called.
        parents: dict[int, tuple[tuple[int, ...], tuple[int, ...]]] = {-1: ((), (TOP, IN_LOSS))}
        for layer, module in enumerate(tree.modules):
            if layer in tree.hidden:
                continue
            chain, callers = parents[tree.parents[layer][0] if layer else -1]
            chain += (layer,)
            if type(module) is not nn.ModuleList:
                scope_id = first_id + len(scopes)
                scopes.append(new(Scope, (layer, "forward", chain)))
                for caller in callers:
                    callees[caller][id(module)] = scope_id
                callers = (scope_id,)
            parents[layer] = chain, callers
        self._clock.add_scopes(scopes)

    def wrap(self, run: Function, in_other_thread: Function) -> Function:
        """If another thread calls a module, `in_other_thread` gets `run`, the module and the arguments."""
        clock, callees, calls, switch = self._clock, self._callees, self._clock.calls, self._clock.switch
        innermost = run is hooks.plain_call

        @hidden_from_dynamo(callees=False)
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if get_ident() != clock.thread:
                return in_other_thread(run, module, *args, **kwargs)
            outer = clock.scope_id
            scope_id = callees[outer].get(id(module)) or self._find_callee(outer, module)
            if not scope_id:
                return run(module, *args, **kwargs)
            # The same as plain_call, but without its frame and without packing the arguments again.
            function = call_of(module) if innermost else partial(run, module)
            calls[scope_id] += 1
            switch(scope_id)
            try:
                return function(*args, **kwargs)
            finally:
                switch(outer if outer > IN_LOSS else self._after_top_call(outer, scope_id))

        return call

    @hidden_from_dynamo(callees=True)
    def _find_callee(self, outer: int, module: nn.Module) -> int | None:
        """The scope for a module that is called from `outer`, or None if the work stays with the caller."""
        if outer == self.opaque_scope_id:
            return None
        tree = self._tree
        caller, phase, chain = self._clock.scopes[outer]
        if caller in tree.opaque and tree.opaque[caller] != "partly compiled" and phase != "backward":
            return None
        layer = tree.find(module)
        if layer == caller and layer in tree.wrappers and module is tree.modules[caller]:
            return None  # Its wrapper's call has been counted.
        if layer is None and caller >= 0 and (outer, type(module)) not in self._not_in_model:
            tree.add_new_modules()
            if (layer := tree.find(module)) is None:
                self._not_in_model.add((outer, type(module)))
        if layer is None:
            layer = tree.layer_of.get(id(weights.compiled_original(module)))
            if layer is None:
                # A module without parameters is a function, such as a loss. One with parameters is another model.
                other_model = caller in (UNATTRIBUTED, LOSS) and next(module.parameters(), None) is not None
                return IN_OTHER_MODEL if other_model and phase == "forward" else None
            tree.wrappers.setdefault(layer, module)
            if not tree.shows_compiled:
                self._mark_compiled(layer)
        elif tree.shows_compiled:
            pass
        elif tree.hidden.get(layer) == caller and self._called_from_compiled_code(stop_at_caller=False):
            return None
        elif self._called_from_compiled_code(stop_at_caller=True):
            if caller >= 0:
                tree.opaque.setdefault(caller, "partly compiled")
                tree.hide_inside(layer, behind=caller)
                return None
            self._mark_compiled(layer)
        if phase == "backward":
            # Another library's checkpoint. The node that started the recomputation is not the caller.
            chain = ()
        callee_phase: Phase = "forward" if phase == "forward" else "recompute"
        scope_id = self._clock.id_of(Scope(layer, callee_phase, tree.extend(chain, layer)))
        if module is tree.modules[layer]:  # Another object's id could be reused.
            self._callees[outer][id(module)] = scope_id
        return scope_id

    def _called_from_compiled_code(self, *, stop_at_caller: bool) -> bool:
        call = sys._getframe(2)
        return hooks.inside_compiled_function(call.f_back, stop_at=call.f_code if stop_at_caller else None)

    def _mark_compiled(self, layer: int) -> None:
        if self._tree.opaque.get(layer) != "compiled":
            self._tree.opaque[layer] = "compiled"
            self._tree.hide_inside(layer, behind=layer)
            for scope_id, callees in self._callees.items():
                if self._clock.scopes[scope_id].layer == layer:
                    callees.clear()

    @hidden_from_dynamo(callees=True)
    def _after_top_call(self, outer: int, scope_id: int) -> int:
        """The work between the model's return and backward is the loss."""
        self._clock.node_scopes.trim()
        is_part = self._clock.scopes[scope_id].layer and not self._tree.called_in_parts
        if outer == TOP and (is_part or not torch.is_grad_enabled()):
            return TOP
        if self.on_loss:
            self.on_loss()
        return IN_LOSS
