"""Follows a running step, so that every instant belongs to exactly one scope. Every pass is built on this."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from threading import get_ident
from typing import Any

from benchsuite.profiler.capture.backward import Backward
from benchsuite.profiler.capture.clock import IN_DATA, IN_LOSS, IN_OPTIMIZER, TOP, Clock
from benchsuite.profiler.capture.communication import Communication
from benchsuite.profiler.capture.compiled_graphs import CompiledGraphs
from benchsuite.profiler.capture.module_calls import ModuleCalls
from benchsuite.profiler.capture.regions import Regions
from benchsuite.profiler.capture.threads import OtherThreads
from benchsuite.profiler.capture.torch_private import compiler, hooks, table
from benchsuite.profiler.capture.torch_private.hooks import Function, Patch, Wrapper, hidden_from_dynamo
from benchsuite.profiler.capture.tree import Tree


class Tracker(Clock):
    """While `attached`, module calls, backward, optimizers and data loaders switch this clock between scopes.

    Only the module calls are required. If torch lacks the names for another part, that part is unattributed.
    """

    def __init__(self, tree: Tree, mark: Callable[[int], None] | None = None, *, kernels: bool = False) -> None:
        """With `kernels`, inductor's kernels switch it too."""
        table.MODULE_CALLS.require()
        if not table.COMPILED_CODE.check() and compiler.has_compiled():
            table.COMPILED_CODE.require()
        super().__init__(mark)
        self.graphs, self._follows_kernels = CompiledGraphs(self, tree), kernels
        self.tree, self.threads = tree, OtherThreads(tree)
        self.modules, self.regions = ModuleCalls(self, tree), Regions(self)
        self.backward = Backward(self, tree, self.modules, self.graphs)
        self.communication = Communication(self, tree.modules[0])
        self.backward.after_graph = self.communication.after_backward
        # The most workers that a DataLoader had. None if no batch was fetched.
        self.loader_workers: int | None = None
        self.streams_data = False
        self._attached_mark = mark
        self._follows_optimizer = table.RANGES.check() and table.OPTIMIZER.check()
        # The id() of each context manager that interrupted a scope, and has not ended.
        self._interrupting: set[int] = set()

    def wrap_call(self, run: Function) -> Function:
        """A subclass can add to what happens around each module's call."""
        if self.tree.forking:
            run = self.threads.wrap_forks(run, self)
        return self.modules.wrap(run, self.threads.call)

    def begin_step(self) -> None:
        self._interrupting.clear()
        super().begin_step()
        self.regions.begin_step()

    def end_step(self) -> list[int]:
        self.regions.count_open()
        return super().end_step()

    def _interrupt(self, manager: object, scope_id: int) -> None:
        self._interrupting.add(id(manager))
        self.enter(scope_id)

    def _returned(self) -> None:
        if self.scope_id == IN_LOSS and self.modules.on_loss and get_ident() == self.thread:
            self.modules.on_loss()

    def _enter_range(self, named_range: Any) -> None:
        name = str(named_range.name)
        if self._follows_optimizer and name.startswith(hooks.OPTIMIZER_RANGES):
            self._interrupt(named_range, IN_OPTIMIZER)
        elif self.regions.enter(id(named_range), name):
            self._returned()

    def _enable_grad(self, manager: object) -> None:
        """An optimizer enables gradients to call its closure, which runs the model and the loss."""
        if self.scope_id == IN_OPTIMIZER:
            self._interrupt(manager, TOP)

    def _exit(self, manager: object) -> None:
        if id(manager) in self._interrupting:
            self._interrupting.remove(id(manager))
            self.leave()
            self._returned()
        elif self.regions.leave(id(manager)):
            self._returned()

    def _see_loader(self, loader: object) -> None:
        self.loader_workers = max(self.loader_workers or 0, hooks.workers_of(loader))
        self.streams_data |= hooks.streams_data(loader)

    def _before(self, see: Callable[[Any], None], run: Function) -> Function:
        @hidden_from_dynamo(callees=True)
        def method(instance: object, /, *args: Any) -> Any:
            if get_ident() == self.thread:
                see(instance)
            return run(instance, *args)

        return method

    def _inside(self, scope_id: int, run: Function) -> Function:
        @hidden_from_dynamo(callees=False)
        def function(*args: Any, **kwargs: Any) -> Any:
            self.enter(scope_id)
            try:
                return run(*args, **kwargs)
            finally:
                self._leave_function()

        return function

    @hidden_from_dynamo(callees=True)
    def _leave_function(self) -> None:
        self.leave()
        self._returned()

    def _patches(self) -> dict[Patch, Wrapper]:
        patches: dict[Patch, Wrapper] = {
            hooks.MODULE_CALL: self.wrap_call,
            hooks.METHOD_CALL: self.wrap_call,
            hooks.ENTER_RANGE: partial(self._before, self._enter_range),
            hooks.LEAVE_RANGE: partial(self._before, self._exit),
            hooks.START_LOADER: partial(self._inside, IN_DATA),
            hooks.NEXT_BATCH: lambda run: self._inside(IN_DATA, self._before(self._see_loader, run)),
        }
        if self._follows_optimizer:
            patches[hooks.ENABLE_GRAD] = partial(self._before, self._enable_grad)
            patches[hooks.RESTORE_GRAD] = partial(self._before, self._exit)
            patches |= dict.fromkeys(hooks.OPTIMIZER_HELPERS, partial(self._inside, IN_OPTIMIZER))
        return patches | self.backward.patches(self.threads) | self.communication.patches()

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            for patch, wrap in self._patches().items():
                stack.enter_context(patch.wrapped(wrap))
            for module in self.tree.compiled_in_place:
                stack.enter_context(hooks.compiled_call_wrapped(module, self.wrap_call))
            if self._follows_kernels and self.tree.shows_compiled:
                stack.enter_context(self.graphs.followed())
            self._mark = self._attached_mark
            try:
                yield
            finally:
                # A script that is suspended inside a wrapper returns through it later, perhaps in another trace.
                self._mark = None
                self.regions.forget_open()
