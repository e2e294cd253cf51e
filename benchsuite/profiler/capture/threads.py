"""Follows the model's modules when other threads call them.

Each outermost call in another thread gets a clock of its own. Its times overlap the step's, so they are not used. It
gives the calls, and the scope of each autograd node, because every thread numbers its nodes separately.
"""

import gc
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from queue import Queue
from types import FrameType
from typing import Any

from torch import Tensor, nn

from benchsuite.profiler.capture.clock import TOP, Clock
from benchsuite.profiler.capture.module_calls import ModuleCalls
from benchsuite.profiler.capture.node_scopes import Switches
from benchsuite.profiler.capture.torch_private import hooks, weights
from benchsuite.profiler.capture.torch_private.hooks import Function, hidden_from_dynamo, next_node_number, node_number
from benchsuite.profiler.capture.tree import Tree
from benchsuite.profiler.scopes import Columns, Scope
from benchsuite.pytree import leaves

# With these, code gives work to another thread or takes its result.
_HANDOVERS = {
    function.__qualname__
    for function in (
        threading.Thread.start,
        threading.Event.wait,
        threading.Condition.wait,
        ThreadPoolExecutor.submit,
        Queue.get,
    )
}


class OtherThreads:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._running = threading.local()
        self._lock = threading.Lock()
        # The calls of each scope, by whether the outermost call was of the whole model.
        self._calls: dict[bool, Counter[Scope]] = {False: Counter(), True: Counter()}

    @hidden_from_dynamo(callees=True)
    def follower(self, run: Function, until_return: ExitStack) -> tuple[Clock, Function]:
        """The clock for one outermost call, and the function that calls modules under it. A subclass can add more."""
        clock = Clock()
        return clock, ModuleCalls(clock, self._tree).wrap(run, self.call)

    @hidden_from_dynamo(callees=False)
    def call(self, run: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if followed := getattr(self._running, "call", None):
            return followed(module, *args, **kwargs)
        finish = self._start(run, module, (args, kwargs))
        if finish is None:
            return run(module, *args, **kwargs)
        output = None
        try:
            output = self._running.call(module, *args, **kwargs)
            return output
        finally:
            finish(output)

    @hidden_from_dynamo(callees=True)
    def _start(self, run: Function, module: nn.Module, inputs: Any) -> Callable[[Any], None] | None:
        """None for a module of another model."""
        tree = self._tree
        if tree.find(module) is None and tree.find(weights.compiled_original(module) or module) is None:
            return None
        until_return, older_nodes = ExitStack(), _nodes_of(inputs)
        clock, self._running.call = self.follower(run, until_return)

        def scope_of(node: Any) -> Scope | None:
            return None if (maker := _maker(clock, node)) is None else clock.scopes[maker]

        @hidden_from_dynamo(callees=True)
        def finish(output: Any) -> None:
            self._running.call = None
            with until_return, self._lock:
                calls = {scope: count for scope, count in zip(clock.scopes, clock.calls, strict=True) if count}
                self._calls[0 in clock.called_layers].update(calls)
                tree.in_other_threads.update(layer for scope in calls for layer in scope.chain)
            self._label_nodes(output, older_nodes, scope_of)

        return finish

    def wrap_forks(self, run: Function, profiled: Clock) -> Function:
        """After a fork, any thread may run any part of a TorchScript module. All its nodes get the module's scope."""

        @hidden_from_dynamo(callees=True)
        def run_script(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            scope, older_nodes = profiled.scope, _nodes_of((args, kwargs))
            self._tree.in_other_threads.update(scope.chain)
            output = run(module, *args, **kwargs)
            self._label_nodes(output, older_nodes, lambda _: scope)
            return output

        @hidden_from_dynamo(callees=False)
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            forks = id(module) in self._tree.forking and threading.get_ident() == profiled.thread
            return (run_script if forks else run)(module, *args, **kwargs)

        return call

    def _label_nodes(self, output: Any, seen: set[Any], scope_of: Callable[[Any], Scope | None]) -> None:
        """Label the nodes behind `output`, up to those in `seen` and those that have no scope."""
        nodes = _nodes_of(output)
        while nodes := nodes - seen:
            seen |= nodes
            made = {node: scope for node in nodes if (scope := scope_of(node))}
            for node, scope in made.items():
                node.metadata[id(self._tree)] = scope
            nodes = _next_nodes(made)

    def calls(self, profiled: Clock) -> Counter[Scope]:
        """The calls so far. If the profiled thread runs the whole model, other runs of it are not part of the step."""
        with self._lock:
            return self._calls[False] + (Counter() if 0 in profiled.called_layers else self._calls[True])

    def clear_unseen(self, profiled: Clock, columns: Columns, of_forward: Callable[[str], bool]) -> None:
        """Set the forward columns to None for the layers that ran in other threads, and never in the profiled one."""
        here = (scope.chain for scope in profiled.called_scopes if scope.phase == "forward")
        for layer in {layer for scope in self.calls(profiled) for layer in scope.chain}.difference(*here):
            for name in filter(of_forward, columns):
                columns[name][layer] = None

    @hidden_from_dynamo(callees=True)
    def see_backward(self, roots: Sequence[Any]) -> None:
        """Another thread runs backward. Mark the layers whose parameters it reaches."""
        tree, nodes, seen = self._tree, set(roots), set[Any]()
        while nodes := nodes - seen:
            seen |= nodes
            nodes = _next_nodes(nodes)
        for node in seen:
            if type(node) is hooks.AccumulateGrad and (owner := tree.owners.get(id(node.variable))) is not None:  # type: ignore[attr-defined]
                tree.in_other_threads.update(tree.extend((), owner))

    def find_switches(self, roots: Sequence[Any], profiled: Clock) -> Switches:
        """A graph from several threads runs in no known order, so every node needs a hook.

        A node whose scope is not known goes to the scope that used its output.
        """
        found, seen = Switches([], [], {}), set(roots)
        pending = [(root, TOP) for root in roots]
        while pending:
            node, user = pending.pop()
            if type(node) is hooks.AccumulateGrad:
                if (owner := self._tree.owners.get(id(node.variable))) is not None:  # type: ignore[attr-defined]
                    found.accumulations[node] = owner
                continue
            scope = node.metadata.get(id(self._tree))
            maker = profiled.id_of(scope) if scope else _maker(profiled, node)
            maker = user if maker is None else maker
            (found.checkpoints if type(node) is hooks.ReentrantCheckpoint else found.entries).append((node, maker))
            for following, _ in node.next_functions:
                if following is not None and following not in seen:
                    seen.add(following)
                    pending.append((following, maker))
        return found


def _nodes_of(value: Any) -> set[Any]:
    return {tensor.grad_fn for tensor in leaves(value, Tensor)} - {None}


def _next_nodes(nodes: Iterable[Any]) -> set[Any]:
    return {following for node in nodes for following, _ in node.next_functions} - {None}


def _maker(clock: Clock, node: Any) -> int | None:
    """The id of the scope that made the node, or None if its number was not given out under this thread's clock."""
    index = clock.node_scopes.range_of(number := node_number(node))
    return clock.node_scopes.scope_ids[index] if index >= 0 and number < next_node_number() else None


class _HandoverWatch:
    """Its methods are Python's profile function, and a callback of the garbage collector."""

    def __init__(self, clock: Clock, tree: Tree) -> None:
        self._clock, self._tree, self._is_collecting = clock, tree, False

    @hidden_from_dynamo(callees=True)
    def see_collection(self, phase: str, _: object) -> None:
        """A finalizer, such as that of an old DataLoader, may wait for a thread in the middle of any layer."""
        if threading.get_ident() == self._clock.thread:
            self._is_collecting = phase == "start"

    @hidden_from_dynamo(callees=True)
    def see_call(self, frame: FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code.co_qualname in _HANDOVERS and not self._is_collecting:
            self._tree.in_other_threads.update(self._clock.scope.chain)


@contextmanager
def handovers_marked(clock: Clock, tree: Tree) -> Iterator[None]:
    """Mark the layers that start a thread or wait for one. It may run operators outside any module's call.

    A profile function that the user has set is left in place, and then nothing is marked.
    """
    watch = _HandoverWatch(clock, tree)
    with ExitStack() as stack:
        gc.callbacks.append(watch.see_collection)
        stack.callback(gc.callbacks.remove, watch.see_collection)
        if sys.getprofile() is None:
            sys.setprofile(watch.see_call)
            stack.callback(sys.setprofile, None)
        yield


def without_handover_watch(function: Function, /, *args: Any) -> Any:
    """Call the profiler's own code. A profile function would make it twice as slow."""
    see_call = sys.getprofile()
    if getattr(see_call, "__func__", None) is not _HandoverWatch.see_call:
        return function(*args)
    sys.setprofile(None)
    try:
        return function(*args)
    finally:
        sys.setprofile(see_call)
