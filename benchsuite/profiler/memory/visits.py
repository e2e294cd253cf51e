"""Knows which module and which stage is running. Unlike a `Tracker`, it can start before there is a model."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from threading import get_ident
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from benchsuite.profiler.capture.torch_private import hooks, table
from benchsuite.profiler.capture.torch_private.hooks import Function
from benchsuite.profiler.memory import holders
from benchsuite.profiler.memory.blocks import BEFORE, Claim, Visit
from benchsuite.profiler.scopes import is_loss_class
from benchsuite.pytree import leaves
from benchsuite.results.memory import Stage


class Visits:
    """`claim` is called with the tensors that are seen to be inputs, parameters, gradients or an optimizer's state."""

    def __init__(self, claim: Callable[[Iterable[holders.Claimed]], None]) -> None:
        self.current = BEFORE
        # The modules that were called from outside any other, by their id().
        self.models: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
        self.optimizers: WeakSet[Optimizer] = WeakSet()
        self.on_first_call: Callable[[], object] = lambda: None
        self._claim, self._thread = claim, get_ident()
        self._outer: list[Visit] = []
        self._stepping: set[int] = set()
        # From each of these numbers on, autograd's nodes were made by that owner.
        self._first_nodes: list[int] = []
        self._node_owners: list[int | None] = []
        self._node_number: int | None = None

    @property
    def in_model(self) -> bool:
        return self.current.stage == "forward"

    @property
    def in_backward(self) -> bool:
        return any(visit.stage == "backward" for visit in (self.current, *self._outer))

    def now(self) -> Visit:
        """In backward, each node is a visit to the layer that made it."""
        node = hooks.running_node() if self.current.stage == "backward" else None
        if node is not None and (number := hooks.node_number(node)) != self._node_number:
            at = bisect_right(self._first_nodes, number) - 1
            is_known = at >= 0 and number < hooks.next_node_number() + 2**32  # A leaf has the highest number.
            self.current = Visit("backward", self._node_owners[at] if is_known else self.current.owner)
            self._node_number = number
        return self.current

    def begin_step(self) -> None:
        if not self._outer:
            self._switch(Visit("outside", is_before_model=True))

    def claim_held(self) -> None:
        modules = (module for model in list(self.models.values()) for module in model.modules())
        self._claim(holders.held_tensors(modules, self.optimizers))

    def _switch(self, visit: Visit) -> None:
        self.current = visit
        if not self.in_backward:
            number = hooks.next_node_number()
            if self._first_nodes[-1:] == [number]:
                self._node_owners[-1] = visit.owner
            else:
                self._first_nodes.append(number)
                self._node_owners.append(visit.owner)

    def _enter(self, stage: Stage, owner: int | None = None) -> None:
        self._outer.append(self.current)
        self._switch(Visit(stage, owner))

    def _leave(self) -> None:
        left, outer = self.current, self._outer.pop()
        if self._outer:
            self._switch(Visit(outer.stage, outer.owner))
        elif left.stage in ("forward", "loss"):
            self._switch(Visit("loss"))
        else:
            self._switch(Visit("outside", is_before_model=left.stage != "backward"))

    def _wrap_call(self, run: Function) -> Function:
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if get_ident() != self._thread or self.current.stage == "data":
                return run(module, *args, **kwargs)
            is_loss = not self._outer and is_loss_class(type(module).__name__)
            if not self._outer:
                self.on_first_call()
                self.models[id(module)] = module
                if self.current.stage != "loss" or is_loss:
                    self._claim((tensor, Claim("inputs")) for tensor in leaves((args, kwargs), Tensor))
            self._enter("loss" if is_loss else "forward", id(module))
            try:
                return run(module, *args, **kwargs)
            finally:
                self._claim(holders.own_tensors(module))  # FSDP has gathered them, and a lazy module has made them.
                self._leave()

        return call

    def _inside(self, stage: Stage, run: Function) -> Function:
        def function(*args: Any, **kwargs: Any) -> Any:
            if get_ident() != self._thread:
                return run(*args, **kwargs)
            self._enter(stage)
            try:
                return run(*args, **kwargs)
            finally:
                self._leave()
                if stage == "backward" and not self._outer:
                    self.claim_held()

        return function

    def _wrap_enter_range(self, run: Function) -> Function:
        def enter(named_range: Any) -> Any:
            if get_ident() == self._thread and str(named_range.name).startswith(hooks.OPTIMIZER_RANGES[0]):
                self._stepping.add(id(named_range))
                self._enter("optimizer")
            return run(named_range)

        return enter

    def _wrap_leave_range(self, run: Function) -> Function:
        def leave(named_range: Any, *args: Any) -> Any:
            if id(named_range) in self._stepping:
                self._stepping.remove(id(named_range))
                self._leave()
            return run(named_range, *args)

        return leave

    @contextmanager
    def attached(self) -> Iterator[None]:
        table.MODULE_CALLS.require()
        with ExitStack() as stack:
            stack.enter_context(hooks.MODULE_CALL.wrapped(self._wrap_call))
            stack.enter_context(hooks.RUN_BACKWARD.wrapped(partial(self._inside, "backward")))
            stack.enter_context(hooks.NEXT_BATCH.wrapped(partial(self._inside, "data")))
            stack.enter_context(hooks.ENTER_RANGE.wrapped(self._wrap_enter_range))
            stack.enter_context(hooks.LEAVE_RANGE.wrapped(self._wrap_leave_range))
            stack.enter_context(register_optimizer_step_pre_hook(lambda optimizer, *_: self.optimizers.add(optimizer)))
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            yield
