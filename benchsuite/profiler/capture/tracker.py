"""Follows a running step, so that every instant belongs to exactly one scope. Every pass is built on this."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from threading import get_ident
from typing import Any

from benchsuite.profiler.capture.backward import Backward
from benchsuite.profiler.capture.clock import IN_LOSS, IN_OPTIMIZER, TOP, Clock
from benchsuite.profiler.capture.module_calls import ModuleCalls
from benchsuite.profiler.capture.threads import OtherThreads
from benchsuite.profiler.capture.torch_private import hooks
from benchsuite.profiler.capture.torch_private.hooks import Function, hidden_from_dynamo
from benchsuite.profiler.capture.tree import Tree


class Tracker(Clock):
    """While `attached`, module calls, backward, optimizers and data loaders switch this clock between scopes."""

    def __init__(self, tree: Tree, mark: Callable[[int], None] | None = None) -> None:
        super().__init__(mark)
        self.tree, self.threads = tree, OtherThreads(tree)
        self.modules, self.backward = ModuleCalls(self, tree), Backward(self, tree)

    def wrap_call(self, run: Function) -> Function:
        """A subclass can add to what happens around each module's call."""
        if self.tree.forking:
            run = self.threads.wrap_forks(run, self)
        return self.modules.wrap(run, self.threads.call)

    def _leave_range(self, _: int) -> None:
        self.leave()
        if self.scope_id == IN_LOSS and self.modules.on_loss and get_ident() == self.thread:
            self.modules.on_loss()

    @contextmanager
    def attached(self) -> Iterator[None]:
        patches: dict[hooks.Patch, Callable[[Function], Function]] = {
            hooks.MODULE_CALL: self.wrap_call,
            hooks.METHOD_CALL: self.wrap_call,
            hooks.RUN_BACKWARD: partial(self.backward.wrap, threads=self.threads),
            hooks.NEW_CHECKPOINT: self.backward.wrap_checkpoint,
            hooks.ENTER_RANGE: partial(_wrap_range, self.enter),
            hooks.LEAVE_RANGE: partial(_wrap_range, self._leave_range),
        }
        with ExitStack() as stack:
            for patch, wrap in patches.items():
                stack.enter_context(patch.wrapped(wrap))
            for layer in self.tree.opaque:
                if hooks.compiled_in_place(module := self.tree.modules[layer]):
                    stack.enter_context(hooks.compiled_call_wrapped(module, self.wrap_call))
            yield


def _wrap_range(on_range: Callable[[int], None], run: Function) -> Function:
    @hidden_from_dynamo(callees=True)
    def enter_or_exit(named_range: Any, /, *args: Any) -> Any:
        name = str(named_range.name)
        if name.startswith(hooks.OPTIMIZER_RANGES):
            on_range(IN_OPTIMIZER)
        elif name.startswith(hooks.LOADER_RANGE):
            on_range(TOP)
        return run(named_range, *args)

    return enter_or_exit
