"""A dispatch mode that sees each operator of a step. The counting, stacks and flow passes use it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from threading import local
from time import perf_counter_ns
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from benchsuite.profiler.capture import formulas
from benchsuite.profiler.capture.flops import COUNTED_INSIDE, flops_of, has_no_products
from benchsuite.profiler.capture.threads import without_handover_watch
from benchsuite.profiler.capture.torch_private import dispatcher, higher_order, table, weights
from benchsuite.profiler.capture.torch_private.hooks import Function
from benchsuite.profiler.capture.torch_private.weights import inner_tensors, is_fake, is_sparse, sparse_parts
from benchsuite.profiler.capture.tracker import Tracker
from benchsuite.pytree import leaves

_ONEDNN_COPIES = ("aten::to_mkldnn", "aten::_to_dense")
_SCALARS = (int, float, bool, type(None))


def _do_nothing() -> None:
    pass


def tensors_in(value: Any) -> list[Tensor]:
    """The same as `leaves`, but several times faster for the arguments of an operator."""
    if type(value) not in (tuple, list):
        return list(leaves(value, Tensor))
    tensors = []
    for item in value:
        if isinstance(item, Tensor):
            tensors.append(item)
        elif type(item) not in _SCALARS:
            tensors += tensors_in(item)
    return tensors


def size_bytes(tensor: Tensor) -> int:
    if is_sparse(tensor):
        return sum(map(size_bytes, sparse_parts(tensor)))
    if tensor.is_nested or tensor.layout != torch.strided:
        return tensor.numel() * tensor.element_size()
    size = tensor.element_size()
    for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
        size *= length if stride else min(length, 1)  # A broadcast dimension is read once.
    return size


class Dispatched(NamedTuple):
    """An operator that is about to run. `inputs` are the tensors among its arguments."""

    operator: Any
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Tensor]
    # The number of zero columns that torch added to each attention head because the kernel needs them.
    head_padding: int = 0

    @property
    def is_view(self) -> bool:
        return getattr(self.operator, "is_view", False) or self.name == "aten::_unsafe_view"

    @property
    def takes_only_a_shape(self) -> bool:
        """Whether it uses only the shape of its first argument, and not the values."""
        return self.name.endswith("_like") or self.name.startswith("aten::new_")

    def run(self) -> tuple[Any, int]:
        """Run the operator. Return its output and the host time in nanoseconds."""
        needs_autocast = dispatcher.is_ordinary(self.operator) and not has_no_products(self.name, self.operator)
        with dispatcher.restore_autocast() if needs_autocast else nullcontext():
            started_ns = perf_counter_ns()
            return self.operator(*self.args, **self.kwargs), perf_counter_ns() - started_ns

    def flops(self, output: Any) -> int | None:
        """None if the operator may contain matrix products that cannot be counted.

        Some formulas read offsets from the device, so a timed step must not call this.
        """
        if self.name.startswith("higher_order::") and any(map(inner_tensors, self.inputs)):
            return None  # The shape of a subclass, such as a DTensor, is not that of this process's share.
        flops = flops_of(self.name, self.operator, self.args, self.kwargs, output)
        if flops and self.head_padding:
            flops -= flops * self.head_padding // _heads(self.name, self.args)[0].size(-1)
        return flops

    def packed_bytes(self, output: Any) -> int:
        """The size of the weights that are not among `inputs`, because they are packed into an object."""
        if not formulas.has_packed_weights(self.name):
            return 0
        return formulas.packed_weight_bytes(dispatcher.arguments_of(self.operator, self.args, self.kwargs), output)


def _heads(name: str, args: tuple[Any, ...]) -> tuple[Tensor, ...]:
    """The query, key and value of flash attention."""
    return args[1:4] if name.endswith("backward") else args[:3]


class _PaddedHeads:
    """On CUDA, scaled_dot_product_attention pads the heads to a multiple of 8 before it calls flash attention."""

    def __init__(self) -> None:
        self._added_to = WeakIdKeyDictionary()

    def see(self, call: Dispatched, output: Any) -> None:
        if call.name == "aten::constant_pad_nd" and output.is_cuda and len(sides := call.args[1]) == 2:
            self._added_to[output.untyped_storage()] = sides[1] if sides[0] == 0 and 0 < sides[1] < 8 else 0

    def padding(self, name: str, args: tuple[Any, ...]) -> int:
        if not (self._added_to and name.startswith("aten::_scaled_dot_product_flash_attention")):
            return 0
        return int(min(self._added_to.get(tensor.untyped_storage(), 0) for tensor in _heads(name, args)))


class _ThreadState(local):
    recomputing = False


def _takes_a_function(args: tuple[Any, ...]) -> bool:
    return any(map(higher_order.is_function, leaves(args, Callable)))  # type: ignore[arg-type]


class _ControlFlow:
    """Runs `torch.cond` and other higher-order operators so that a dispatch mode sees the operators in their functions.

    `watched(function, *args)` must call the function under the dispatch mode.
    """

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


class Watcher(dispatcher.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, tracker: Tracker) -> None:
        table.TENSORS.require()
        super().__init__()  # type: ignore[no-untyped-call]
        self.tracker = tracker
        self._padded_heads = _PaddedHeads()
        self._control_flow = _ControlFlow(tracker, self._watched)
        self._saw_higher_order = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """torch.compile would otherwise refuse to run under this mode, but higher-order operators need it."""
        return True

    def watch(self, call: Dispatched) -> Any:
        """Runs the operator, and returns its output."""
        raise NotImplementedError

    def after_control_flow(self, output: Any) -> None:
        """Called with the output of a higher-order operator. Only the operators inside its functions are watched."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch one step. Compiled code runs eagerly."""
        with (
            dispatcher.run_eagerly(),
            dispatcher.shown_to_modes(formulas.FALSE_COMPOSITES),
            dispatcher.native_code_reported(self._see_native_code),
            self.tracker.attached(),
            self,
        ):
            self.tracker.begin_step()
            yield
        if self.tracker.backward.ran_unfollowed and self.tracker.backward.lacks:
            self.tracker.backward.lacks.require()
        if self._saw_higher_order:
            table.CONTROL_FLOW.require()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return without_handover_watch(self._dispatch, operator, types, args, kwargs or {})

    def _dispatch(self, operator: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if any(map(is_fake, types)) or dispatcher.is_tracing():  # A library is only inferring shapes.
            return operator(*args, **kwargs)
        if any(kind not in (Tensor, nn.Parameter) for kind in types):
            return NotImplemented  # The subclass turns this into plain operators, which come back here.
        name = dispatcher.operator_name(operator)
        self._saw_higher_order |= name.startswith("higher_order::")
        inputs = tensors_in((*args, *kwargs.values()))
        if run := self._way_inside(operator, name, args, inputs):
            return run(args, kwargs)
        call = Dispatched(operator, name, args, kwargs, inputs, self._padded_heads.padding(name, args))
        output = self.watch(call)
        self._padded_heads.see(call, output)
        if name in _ONEDNN_COPIES and weights.has_frozen_convolutions(self._running_module()):
            self._see_unknown(weights.FROZEN_CONVOLUTION)
        return output

    def _running_module(self) -> nn.Module:
        return self.tracker.tree.modules[max(self.tracker.scope.layer, 0)]

    def _see_native_code(self, name: str) -> None:
        if dispatcher.is_active(self):  # Otherwise it belongs to an operator that was watched, or to another thread.
            self._see_unknown(name)

    def _see_unknown(self, name: str) -> None:
        """Watch a stand-in for code that the dispatcher does not run. It has no formula, so it is named as such."""
        self.watch(Dispatched(_do_nothing, name, (), {}, []))

    def _way_inside(self, operator: Any, name: str, args: tuple[Any, ...], inputs: list[Tensor]) -> Function | None:
        """A function that runs the operator so that the operators inside it are watched, if that is how it counts."""
        # The formula of matmul is for its own kernel for nested tensors.
        if name != "aten::matmul" and (name in formulas.FORMULAS or dispatcher.registered_formula(operator)):
            return None
        if name in COUNTED_INSIDE:
            return partial(self._with_autocast, partial(dispatcher.run_kernel, operator, inputs))
        if dispatcher.is_composite(operator, inputs):
            return partial(self._with_autocast, partial(dispatcher.run_composite, operator))
        if higher_order.is_higher_order(operator) and table.CONTROL_FLOW.is_available:
            if higher_order.takes_an_operator(operator, args):
                return partial(self._watched, partial(higher_order.run_python_kernel, operator))
            if _takes_a_function(args):
                return partial(self._run_control_flow, operator, inputs)
        return None

    def _watched(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        with dispatcher.reentered(self):
            return function(*args, **kwargs)

    def _with_autocast(self, run: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with dispatcher.restore_autocast():
            return self._watched(run, args, kwargs)

    def _run_control_flow(self, *call: Any) -> Any:
        output = self._control_flow.run(*call)
        self.after_control_flow(output)
        return output

    def scope_id(self) -> int:
        """Backward runs with gradients disabled. If they are enabled, a checkpoint is recomputing."""
        tracker = self.tracker
        scope = tracker.scope
        if scope.phase == "backward" and (
            self._control_flow.is_recomputing or (torch.is_grad_enabled() and not tracker.backward.creating_graph)
        ):
            return tracker.id_of(scope._replace(phase="recompute"))
        return tracker.scope_id or tracker.top_id
