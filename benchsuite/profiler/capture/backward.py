"""In backward, switches the clock to the layer whose forward made the running autograd node."""

from collections.abc import Callable, Sequence
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from benchsuite.profiler.capture.clock import IN_LOSS, IN_PROFILER, TOP, Clock
from benchsuite.profiler.capture.compiled_graphs import CompiledGraphs
from benchsuite.profiler.capture.module_calls import ModuleCalls
from benchsuite.profiler.capture.node_scopes import find_switches
from benchsuite.profiler.capture.threads import OtherThreads
from benchsuite.profiler.capture.torch_private import hooks, table
from benchsuite.profiler.capture.torch_private.hooks import Function, Patch, Wrapper, hidden_from_dynamo
from benchsuite.profiler.capture.tree import Tree
from benchsuite.profiler.scopes import UNATTRIBUTED, Scope


@hidden_from_dynamo(callees=True)
def _nodes_of(roots: Sequence[Any]) -> list[Any]:
    return list({root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots} - {None})


# An accelerator's backward otherwise runs in another thread, which has other node numbers. cuDNN keeps its plans for
# each thread, so a warm-up for the profiler must run like this too. Dynamo would compile a Python function.
backward_in_this_thread = partial(torch.autograd.set_multithreading_enabled, False)


class Backward:
    def __init__(self, clock: Clock, tree: Tree, modules: ModuleCalls, graphs: CompiledGraphs) -> None:
        self.ran = False
        # The missing row because of which backward cannot be followed. `ran_unfollowed` is then set instead of `ran`.
        self.lacks: table.Row | None = None
        self.ran_unfollowed = False
        self.creating_graph = False
        # Set for a loop that does not call step(). Each backward pass then counts as one round of `NodeScopes`.
        self.ends_round = False
        # The scope for the work after the last node, if that is communication.
        self.after_graph: int | None = None
        self._clock, self._tree, self._modules, self._graphs = clock, tree, modules, graphs
        # The hook for a node, by the id of the scope that created the node.
        self._node_hooks: dict[int, Callable[[Any], None]] = {}

    def _wrap(self, threads: OtherThreads, run: Function) -> Function:
        @hidden_from_dynamo(callees=False)
        def backward(*args: Any, **kwargs: Any) -> Any:
            if get_ident() != self._clock.thread:
                if self.lacks is not table.BACKWARD:  # The public functions have other arguments.
                    threads.see_backward(_nodes_of(args[0]))
                return run(*args, **kwargs)
            if self.lacks:
                return self._run_unfollowed(run, *args, **kwargs)
            outer, was_creating = self._clock.scope_id, self.creating_graph
            self.creating_graph = hooks.creates_graph(args)
            handles = self._add_hooks(args[0], threads)
            try:
                with backward_in_this_thread():
                    return run(*args, **kwargs)
            finally:
                self._remove_hooks(handles, TOP if outer == IN_LOSS and not self.creating_graph else outer)
                self.creating_graph = was_creating

        return backward

    def patches(self, threads: OtherThreads) -> dict[Patch, Wrapper]:
        """If torch lacks what is needed to follow a backward pass, all of that pass is unattributed."""
        if not table.BACKWARD.check():
            self.lacks = table.BACKWARD
            return dict.fromkeys([hooks.RUN_BACKWARD, hooks.RUN_GRAD], partial(self._wrap, threads))
        if not table.CHECKPOINTS.is_available:
            return {
                hooks.RUN_BACKWARD: partial(self._wrap, threads),
                hooks.ENTER_SAVED_TENSORS_HOOKS: self._wrap_saved_tensors_hooks,
            }
        return {hooks.RUN_BACKWARD: partial(self._wrap, threads), hooks.NEW_CHECKPOINT: self._wrap_checkpoint}

    def _wrap_saved_tensors_hooks(self, run: Function) -> Function:
        """Notice a checkpoint, which cannot be followed."""

        @hidden_from_dynamo(callees=True)
        def enter(manager: object) -> Any:
            if type(manager).__module__ == "torch.utils.checkpoint" and not table.CHECKPOINTS.check():
                self.lacks = table.CHECKPOINTS
            return run(manager)

        return enter

    @hidden_from_dynamo(callees=True)
    def _run_unfollowed(self, run: Function, /, *args: Any, **kwargs: Any) -> Any:
        """A checkpoint calls modules in backward. In this scope, they do not count as calls in forward."""
        if self._modules.opaque_scope_id is None:
            self._modules.opaque_scope_id = self._clock.add_scope(Scope(UNATTRIBUTED, "forward", ()))
        self.ran_unfollowed = True
        self._clock.enter(self._modules.opaque_scope_id)
        try:
            with backward_in_this_thread():
                return run(*args, **kwargs)
        finally:
            self._clock.leave()

    @hidden_from_dynamo(callees=True)
    def _add_hooks(self, roots: Sequence[Any], threads: OtherThreads) -> list[RemovableHandle]:
        clock, tree, known = self._clock, self._tree, self._node_hooks
        outer, scopes = clock.scope_id, clock.scopes
        clock.switch(IN_PROFILER)
        self.ran = True
        nodes = _nodes_of(roots)
        if tree.in_other_threads:
            found = threads.find_switches(nodes, clock)
        else:
            found = find_switches(nodes, clock.node_scopes, scopes, tree.owners)
        handles = [node.register_prehook(known.get(maker) or self._node_hook(maker)) for node, maker in found.entries]
        for node, maker in found.checkpoints:  # Each runs forward again, and then a backward pass of its own.
            handles.append(node.register_prehook(self._switcher(scopes[maker]._replace(phase="recompute"))))
        hidden = self._graphs.hidden
        for node, owner in found.accumulations.items():
            layer = hidden.get(owner, owner)
            scope_id = clock.id_of(Scope(layer, "backward", tree.extend((), layer)))
            handles += [node.register_prehook(partial(clock.enter, scope_id)), node.register_hook(clock.leave)]
        # Work after the last node, such as waiting for other ranks' gradients, does not belong to that node.
        outside = Scope(UNATTRIBUTED, "backward", ()) if self.after_graph is None else scopes[self.after_graph]
        after = scopes[outer] if scopes[outer].layer >= 0 else outside
        handles += [hooks.call_after_graph(node, self._switcher(after)) for node in nodes]
        del found
        clock.switch(outer)
        return handles

    @hidden_from_dynamo(callees=True)
    def _remove_hooks(self, handles: list[RemovableHandle], then: int) -> None:
        self._clock.switch(IN_PROFILER)
        while handles:
            handles.pop().remove()
        if self.ends_round and self._clock.scopes[then].phase == "forward":
            self._clock.end_round()
        self._clock.switch(then)

    def _node_hook(self, maker: int) -> Callable[[Any], None]:
        layer, _, chain = self._clock.scopes[maker]
        hook = self._node_hooks[maker] = self._switcher(Scope(layer, "backward", chain))
        return hook

    def _switcher(self, scope: Scope) -> Callable[[Any], None]:
        return partial(self._clock.switch_in_thread, self._clock.id_of(scope))

    def _wrap_checkpoint(self, run: Function) -> Function:
        """Count recomputation for the module that called the checkpoint, and not for the node that triggers it."""

        @hidden_from_dynamo(callees=True)
        def initialise(checkpoint: Any, recompute: Function, /, *args: Any) -> Any:
            if get_ident() == self._clock.thread:
                recompute = partial(self._run_in, self._clock.scope._replace(phase="recompute"), recompute)
            return run(checkpoint, recompute, *args)

        return initialise

    @hidden_from_dynamo(callees=False)
    def _run_in(self, scope: Scope, function: Function, /, *args: Any) -> Any:
        outer = self._clock.scope_id
        self._clock.switch(self._clock.id_of(scope))
        try:
            return function(*args)
        finally:
            self._clock.switch(outer)
