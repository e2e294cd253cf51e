"""Follows a running step, so that every instant belongs to exactly one slot. Every pass is built on this."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from threading import get_ident
from time import perf_counter_ns
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from benchsuite.profiler import torch_private
from benchsuite.profiler.authorship import Authorship
from benchsuite.profiler.graph import find_switches
from benchsuite.profiler.places import LOSS, OPTIMIZER, OTHER_MODEL, PROFILER, UNATTRIBUTED, Place
from benchsuite.profiler.torch_private import Function, call_of, hidden_from_dynamo, next_node_number
from benchsuite.profiler.tree import Tree
from benchsuite.results.profile import Phase

TOP = 0  # The slot in which a step starts.


class Tracker:
    """`slot` is where work belongs right now. `spent_ns` and `calls` hold a running total for each slot."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.places: list[Place] = []
        self.spent_ns: list[int] = []
        self.calls: list[int] = []
        self.saw_backward = False
        self.creating_graph = False
        # In a loop that does not mark its steps, each backward pass has to count as a round.
        self.open_ended = False
        self._slots: dict[Place, int] = {}
        self._callees: list[dict[int, int]] = []
        self._node_hooks: dict[int, Callable[[Any], None]] = {}
        self._authorship = Authorship()
        self._interrupted: list[int] = []
        self.slot = self.slot_of(Place(UNATTRIBUTED, "forward", ()))
        self._loss = self.slot_of(Place(LOSS, "forward", ()))
        self._optimizer = self.slot_of(Place(OPTIMIZER, "forward", ()))
        self._other_model = self.slot_of(Place(OTHER_MODEL, "forward", ()))
        self._profiler = self.slot_of(Place(PROFILER, "forward", ()))
        self._thread = get_ident()
        self._since_ns = perf_counter_ns()
        self._node_number = next_node_number()

    def expect_the_usual_calls(self) -> None:
        """Make each child's slot now. Inside the step, with caches cold from the kernels, it costs far more."""
        tree = self.tree
        # For each layer: its chain, and the slots from which its children are called.
        holders: dict[int, tuple[tuple[int, ...], list[int]]] = {-1: ((), [TOP, self._loss])}
        for layer, module in enumerate(tree.modules):
            if layer in tree.hidden:
                continue
            chain, callers = holders[tree.parents[layer][0] if layer else -1]
            chain += (layer,)
            if type(module) is not nn.ModuleList:
                slot = self.slot_of(Place(layer, "forward", chain))
                for caller in callers:
                    self._callees[caller][id(module)] = slot
                callers = [slot]
            holders[layer] = chain, callers

    def slot_of(self, place: Place) -> int:
        slot = self._slots.setdefault(place, len(self.places))
        if slot == len(self.places):
            self.places.append(place)
            self.spent_ns.append(0)
            self.calls.append(0)
            self._callees.append({})
        return slot

    @hidden_from_dynamo(callees=True)
    def switch(self, slot: int) -> None:
        """Charge the time and the autograd nodes since the last switch to the current slot, and move to another."""
        now = perf_counter_ns()
        old = self.slot
        self.spent_ns[old] += now - self._since_ns
        self._since_ns = now
        self.slot = slot
        number = next_node_number()
        if number != self._node_number:
            self._authorship.starts.append(self._node_number)
            self._authorship.slots.append(old)
            self._node_number = number

    def begin_step(self) -> None:
        self._thread = get_ident()
        self._interrupted.clear()
        self.slot = TOP
        self.switch(TOP)
        self.spent_ns[TOP] = 0

    def end_step(self) -> list[int]:
        """The nanoseconds of each slot in this step. The profiler's own work on the graph is no part of the step."""
        self.switch(TOP)
        spent, self.spent_ns = self.spent_ns, [0] * len(self.places)
        spent[self._profiler] = 0
        self._authorship.end_round(self._node_number)
        return spent

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch_private.MODULE_CALL.wrapped(self.wrap_call))
            stack.enter_context(torch_private.RUN_BACKWARD.wrapped(self._wrap_backward))
            stack.enter_context(
                torch_private.ENTER_RANGE.wrapped(partial(self._wrap_range, partial(self._enter, self._optimizer)))
            )
            stack.enter_context(torch_private.LEAVE_RANGE.wrapped(partial(self._wrap_range, self._leave)))
            stack.enter_context(torch_private.NEW_CHECKPOINT.wrapped(self._wrap_checkpoint))
            for layer in self.tree.opaque:
                module = self.tree.modules[layer]
                if torch_private.compiled_in_place(module):
                    stack.enter_context(torch_private.compiled_call_wrapped(module, self.wrap_call))
            yield

    def wrap_call(self, run: Function) -> Function:
        callees, calls, switch = self._callees, self.calls, self.switch
        innermost = run is torch_private.plain_call

        @hidden_from_dynamo(callees=False)
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if get_ident() != self._thread:
                return run(module, *args, **kwargs)
            outer = self.slot
            slot = callees[outer].get(id(module)) or self._find_callee(outer, module)
            if not slot:
                return run(module, *args, **kwargs)
            # plain_call, without its frame and without packing the arguments again.
            function = call_of(module) if innermost else partial(run, module)
            calls[slot] += 1
            switch(slot)
            try:
                return function(*args, **kwargs)
            finally:
                switch(outer or self._after_top_call(slot))

        return call

    @hidden_from_dynamo(callees=True)
    def _find_callee(self, outer: int, module: nn.Module) -> int | None:
        """The slot for a module that is called from `outer`, or None if the work stays with the caller."""
        tree = self.tree
        caller, phase, chain = self.places[outer]
        if caller in tree.opaque and tree.opaque[caller] != "partly compiled" and phase != "backward":
            return None
        layer = tree.layer_of.get(id(module))
        if layer is None:
            layer = tree.layer_of.get(id(torch_private.compiled_original(module)))
            if layer is None:
                # A module without parameters is a function, such as a loss. One with them is another model.
                stranger = caller in (UNATTRIBUTED, LOSS) and next(module.parameters(), None) is not None
                return self._other_model if stranger and phase == "forward" else None
            self._mark_compiled(layer)
        elif tree.hidden.get(layer) == caller and self._called_from_compiled_code(stop_at_caller=False):
            return None
        elif self._called_from_compiled_code(stop_at_caller=True):
            if caller >= 0:
                tree.opaque.setdefault(caller, "partly compiled")
                tree.hide_inside(layer, behind=caller)
                return None
            self._mark_compiled(layer)
        if phase == "backward":
            # Another library's checkpoint: the node that set off the recomputation is not the caller.
            chain = ()
        callee_phase: Phase = "forward" if phase == "forward" else "recompute"
        slot = self.slot_of(Place(layer, callee_phase, tree.extend(chain, layer)))
        if module is tree.modules[layer]:  # Another object's id could be reused.
            self._callees[outer][id(module)] = slot
        return slot

    def _called_from_compiled_code(self, *, stop_at_caller: bool) -> bool:
        call = sys._getframe(2)
        return torch_private.inside_compiled_function(call.f_back, stop_at=call.f_code if stop_at_caller else None)

    def _mark_compiled(self, layer: int) -> None:
        if self.tree.opaque.get(layer) != "compiled":
            self.tree.opaque[layer] = "compiled"
            self.tree.hide_inside(layer, behind=layer)
            for place, callees in zip(self.places, self._callees, strict=True):
                if place.layer == layer:
                    callees.clear()

    @hidden_from_dynamo(callees=True)
    def _after_top_call(self, slot: int) -> int:
        """What lies between the model's return and backward is the loss."""
        self._authorship.trim()
        return self._loss if self.places[slot].layer == 0 and torch.is_grad_enabled() else TOP

    def _wrap_backward(self, run: Function) -> Function:
        @hidden_from_dynamo(callees=False)
        def backward(roots: Sequence[Any], /, *args: Any, **kwargs: Any) -> Any:
            if get_ident() != self._thread:
                return run(roots, *args, **kwargs)
            outer, was_creating = self.slot, self.creating_graph
            self.creating_graph = torch_private.creates_graph(args)
            handles = self._hook_graph(roots)
            try:
                # An accelerator's backward would otherwise run on a thread of its own, with its own node numbers.
                with torch.autograd.set_multithreading_enabled(False):
                    return run(roots, *args, **kwargs)
            finally:
                self._unhook_graph(handles, TOP if outer == self._loss and not self.creating_graph else outer)
                self.creating_graph = was_creating

        return backward

    @hidden_from_dynamo(callees=True)
    def _hook_graph(self, roots: Sequence[Any]) -> list[RemovableHandle]:
        """Have the graph switch to the backward slot of whoever made each node, as it runs."""
        outer, places = self.slot, self.places
        self.switch(self._profiler)
        self.saw_backward = True
        nodes = list({root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots} - {None})
        found = find_switches(nodes, self._authorship, places, self.tree.owners)
        hooks = self._node_hooks
        handles = [node.register_prehook(hooks.get(maker) or self._node_hook(maker)) for node, maker in found.entries]
        for node, maker in found.checkpoints:  # Each runs forward again, and then a backward pass of its own.
            handles.append(node.register_prehook(self._switcher(places[maker]._replace(phase="recompute"))))
        for node, owner in found.accumulations.items():
            layer = self.tree.hidden.get(owner, owner)
            slot = self.slot_of(Place(layer, "backward", self.tree.extend((), layer)))
            handles += [node.register_prehook(partial(self._enter, slot)), node.register_hook(self._leave)]
        # What follows the last node, such as the wait for other ranks' gradients, is not that node's work.
        after = places[outer] if places[outer].layer >= 0 else Place(UNATTRIBUTED, "backward", ())
        handles += [torch_private.call_after_graph(node, self._switcher(after)) for node in nodes]
        del found
        self.switch(outer)
        return handles

    @hidden_from_dynamo(callees=True)
    def _unhook_graph(self, handles: list[RemovableHandle], then: int) -> None:
        self.switch(self._profiler)
        while handles:
            handles.pop().remove()
        if self.open_ended and self.places[then].phase == "forward":
            self._authorship.end_round(self._node_number)
        self.switch(then)

    def _node_hook(self, maker: int) -> Callable[[Any], None]:
        layer, _, chain = self.places[maker]
        hook = self._node_hooks[maker] = self._switcher(Place(layer, "backward", chain))
        return hook

    def _switcher(self, place: Place) -> Callable[[Any], None]:
        return partial(self._switch_in_thread, self.slot_of(place))

    @hidden_from_dynamo(callees=True)
    def _switch_in_thread(self, slot: int, _gradients: Any = None) -> None:
        if get_ident() == self._thread:
            self.switch(slot)

    @hidden_from_dynamo(callees=True)
    def _enter(self, slot: int, *_: Any) -> None:
        if get_ident() == self._thread:
            self._interrupted.append(self.slot)
            self.switch(slot)

    @hidden_from_dynamo(callees=True)
    def _leave(self, *_: Any) -> None:
        if get_ident() == self._thread and self._interrupted:
            self.switch(self._interrupted.pop())

    def _wrap_checkpoint(self, run: Function) -> Function:
        """Whichever node first needs a checkpoint's results sets off the recomputation, but it is the caller's work."""

        @hidden_from_dynamo(callees=True)
        def initialise(checkpoint: Any, recompute: Function, /, *args: Any) -> Any:
            if get_ident() == self._thread:
                recompute = partial(self._run_in, self.places[self.slot]._replace(phase="recompute"), recompute)
            return run(checkpoint, recompute, *args)

        return initialise

    @hidden_from_dynamo(callees=False)
    def _run_in(self, place: Place, function: Function, /, *args: Any) -> Any:
        outer = self.slot
        self.switch(self.slot_of(place))
        try:
            return function(*args)
        finally:
            self.switch(outer)

    def _wrap_range(self, on_optimizer: Callable[[], None], run: Function) -> Function:
        @hidden_from_dynamo(callees=True)
        def edge(named_range: Any, /, *args: Any) -> Any:
            if str(named_range.name).startswith(torch_private.OPTIMIZER_RANGES):
                on_optimizer()
            return run(named_range, *args)

        return edge


class MarkingTracker(Tracker):
    """Also writes each switch into the trace that is being recorded."""

    def __init__(self, tree: Tree, mark: Callable[[int], None] = torch_private.leave_mark) -> None:
        super().__init__(tree)
        self._mark = mark

    @hidden_from_dynamo(callees=True)
    def switch(self, slot: int) -> None:
        Tracker.switch(self, slot)
        self._mark(slot)
