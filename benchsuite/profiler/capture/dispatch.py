"""A dispatch mode that sees each operator of a step. The counting, stacks and flow passes use it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from time import perf_counter_ns
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from benchsuite.profiler.capture.flops import FORMULAS, has_no_products, is_sparse
from benchsuite.profiler.capture.torch_private import dispatcher
from benchsuite.profiler.capture.tracker import Tracker
from benchsuite.pytree import leaves


def tensors_in(value: Any) -> list[Tensor]:
    return list(leaves(value, Tensor))


def size_bytes(tensor: Tensor) -> int:
    if tensor.is_nested or tensor.layout != torch.strided:
        return 0 if is_sparse(tensor) else tensor.numel() * tensor.element_size()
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
        with dispatcher.restore_autocast() if self.name in FORMULAS else nullcontext():
            started_ns = perf_counter_ns()
            return self.operator(*self.args, **self.kwargs), perf_counter_ns() - started_ns

    def flops(self, output: Any) -> int | None:
        """None if the operator may contain matrix products that cannot be counted."""
        formula = FORMULAS.get(self.name)
        if not formula:
            return 0 if has_no_products(self.operator) else None
        if (self.name == "aten::bmm" and self.inputs[0].is_nested) or any(map(is_sparse, self.inputs)):
            return None
        arguments = dispatcher.named_arguments(self.operator, self.args, self.kwargs)
        flops = formula(arguments, output)
        return flops - flops * self.head_padding // arguments["query"].size(-1) if self.head_padding else flops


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
        heads = args[1:4] if name.endswith("backward") else args[:3]
        return int(min(self._added_to.get(tensor.untyped_storage(), 0) for tensor in heads))


class Watcher(dispatcher.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, tracker: Tracker) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tracker = tracker
        self._padded_heads = _PaddedHeads()

    def watch(self, call: Dispatched) -> Any:
        """Runs the operator, and returns its output."""
        raise NotImplementedError

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch one step. Compiled code runs eagerly."""
        with dispatcher.run_eagerly(), self.tracker.attached(), self:
            self.tracker.begin_step()
            yield

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if dispatcher.FakeTensor in types:  # A library is only inferring shapes.
            return operator(*args, **kwargs)
        if any(kind not in (Tensor, nn.Parameter) for kind in types):
            return NotImplemented  # The subclass turns this into plain operators, which come back here.
        name = dispatcher.operator_name(operator)
        inputs = tensors_in((args, kwargs))
        if name not in FORMULAS and dispatcher.is_composite(operator) and not any(t.is_nested for t in inputs):
            with self, dispatcher.restore_autocast():
                return dispatcher.run_composite(operator, args, kwargs)
        call = Dispatched(operator, name, args, kwargs, inputs, self._padded_heads.padding(name, args))
        output = self.watch(call)
        self._padded_heads.see(call, output)
        return output

    def scope_id(self) -> int:
        """Backward runs with gradients disabled. If they are enabled, a checkpoint is recomputing."""
        tracker = self.tracker
        scope = tracker.scope
        if scope.phase == "backward" and torch.is_grad_enabled() and not tracker.backward.creating_graph:
            return tracker.id_of(scope._replace(phase="recompute"))
        return tracker.scope_id
