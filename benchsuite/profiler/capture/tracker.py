"""Follows a running step, so that every instant belongs to exactly one scope. Every pass is built on this."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from benchsuite.profiler.capture.backward import Backward
from benchsuite.profiler.capture.clock import IN_OPTIMIZER, Clock
from benchsuite.profiler.capture.module_calls import ModuleCalls
from benchsuite.profiler.capture.torch_private import hooks
from benchsuite.profiler.capture.torch_private.hooks import Function, hidden_from_dynamo
from benchsuite.profiler.capture.tree import Tree


class Tracker(Clock):
    """While `attached`, module calls, backward and optimizers switch this clock between scopes."""

    def __init__(self, tree: Tree, mark: Callable[[int], None] | None = None) -> None:
        super().__init__(mark)
        self.tree, self.modules, self.backward = tree, ModuleCalls(self, tree), Backward(self, tree)

    @property
    def called_layers(self) -> set[int]:
        return {scope.layer for scope, calls in zip(self.scopes, self.calls, strict=True) if calls}

    def wrap_call(self, run: Function) -> Function:
        """A subclass can add to what happens around each module's call."""
        return self.modules.wrap(run)

    @contextmanager
    def attached(self) -> Iterator[None]:
        patches: dict[hooks.Patch, Callable[[Function], Function]] = {
            hooks.MODULE_CALL: self.wrap_call,
            hooks.RUN_BACKWARD: self.backward.wrap,
            hooks.NEW_CHECKPOINT: self.backward.wrap_checkpoint,
            hooks.ENTER_RANGE: partial(_wrap_range, partial(self.enter, IN_OPTIMIZER)),
            hooks.LEAVE_RANGE: partial(_wrap_range, self.leave),
        }
        with ExitStack() as stack:
            for patch, wrap in patches.items():
                stack.enter_context(patch.wrapped(wrap))
            for layer in self.tree.opaque:
                if hooks.compiled_in_place(module := self.tree.modules[layer]):
                    stack.enter_context(hooks.compiled_call_wrapped(module, self.wrap_call))
            yield


def _wrap_range(on_optimizer: Callable[[], None], run: Function) -> Function:
    @hidden_from_dynamo(callees=True)
    def enter_or_exit(named_range: Any, /, *args: Any) -> Any:
        if str(named_range.name).startswith(hooks.OPTIMIZER_RANGES):
            on_optimizer()
        return run(named_range, *args)

    return enter_or_exit
