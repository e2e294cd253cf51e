"""Runs `torch.cond` and other higher-order operators so that a dispatch mode sees the operators in their functions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import local
from typing import Any

from torch import Tensor

from benchsuite.profiler.capture.torch_private import higher_order
from benchsuite.profiler.capture.torch_private.hooks import Function
from benchsuite.profiler.capture.tracker import Tracker
from benchsuite.pytree import leaves


class _ThreadState(local):
    recomputing = False


def takes_a_function(args: tuple[Any, ...]) -> bool:
    return any(map(higher_order.is_function, leaves(args, Callable)))  # type: ignore[arg-type]


class ControlFlow:
    """`watched(function, *args)` must call the function under the dispatch mode."""

    def __init__(self, tracker: Tracker, watched: Function) -> None:
        self._tracker, self._watched, self._thread = tracker, watched, _ThreadState()

    @property
    def is_recomputing(self) -> bool:
        """Whether this thread is in the part of a function's backward that runs its forward again."""
        return self._thread.recomputing

    def run(self, operator: Any, inputs: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """torch's own kernel chooses the branch or runs the loop. It refuses to run under a dispatch mode."""
        self._hide_layers_inside(inputs)
        scope = self._tracker.scope
        if higher_order.saves_without_hooks(operator) and scope.layer >= 0 and scope.phase == "forward":
            self._tracker.tree.saving_unseen.add(scope)
        return higher_order.dispatch(operator, self._watch_functions(args), kwargs)

    def _watch_functions(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._watch_functions, value))
        if not higher_order.is_function(value):
            return value
        if id(value) not in self._tracker.tree.layer_of:  # In an exported model, a branch is a layer.
            value = higher_order.interpreted(value, self._recomputing)
        return partial(self._watched, value)

    def _hide_layers_inside(self, operands: list[Tensor]) -> None:
        """The functions are compiled, so the layers inside them are never called. Their weights show which they are."""
        tree = self._tracker.tree
        caller, phase, chain = self._tracker.scope
        if caller < 0 or phase != "forward":
            return
        given = set(map(id, operands))
        layers = {tree.owners[key] for key in given & tree.owners.keys()} - {*chain, *tree.hidden}
        while layers:
            layer = layers.pop()
            tree.opaque.setdefault(caller, "partly compiled")
            tree.hide_inside(layer, behind=caller)
            parents = set(tree.parents[layer]) - {*chain, *tree.hidden}
            layers |= {parent for parent in parents if given.issuperset(map(id, tree.modules[parent].parameters()))}

    @contextmanager
    def _recomputing(self) -> Iterator[None]:
        before, self._thread.recomputing = self._thread.recomputing, True
        try:
            yield
        finally:
            self._thread.recomputing = before
