"""Runs one operator without memory. Small tensors that do not depend on the weights get their real values.

So masks, lengths and positions are right, and code that branches on them takes its usual path.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor

from benchsuite.errors import BenchsuiteError, one_line
from benchsuite.profiler.capture.dispatch import tensors_in
from benchsuite.profiler.capture.lines import calling_line
from benchsuite.profiler.capture.torch_private import dispatcher
from benchsuite.profiler.fake import storages
from benchsuite.profiler.fake.shapes import Input, Schema, Shapes, schema_of
from benchsuite.profiler.fake.storages import CPU, Layout, has_values, is_guess, is_real, true_device, values_of
from benchsuite.profiler.memory.visits import Visits
from benchsuite.pytree import map_leaves

# The most elements of an output whose values are computed. Outside the model, the host also has tokens and indices.
MAX_FLOATS, MAX_INTEGERS, MAX_HOST_INTEGERS = 2**16, 2**21, 2**28
# Integers that cannot be computed are guessed up to this number, so that a loop which generates tokens goes on.
MAX_GUESSED = 2**12
_READING = ("aten::_local_scalar_dense", "aten::equal", "aten::allclose")
_INDEXING = ("aten::index", "aten::index_put")
_NEEDS_VALUES = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)
# These only make one value of a large tensor differ from the guess.
_KEEPS_VALUES = "aten::_amp_"


class NeedsValues(BenchsuiteError):
    """The work cannot be predicted."""


def _is_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _guess(name: str, layout: Layout) -> float | None:
    """A loss is 1, an index is 0, and no check finds a fault."""
    count = prod(layout.shape)
    if _is_float(layout.dtype):
        return 1 if count == 1 else None
    if layout.dtype == torch.bool:
        return name == "aten::all" if count == 1 else None
    return 0 if 0 < count <= MAX_GUESSED else None


class Operators:
    """`reenter` calls a function with the dispatch mode active again."""

    def __init__(self, visits: Visits, reenter: Callable[..., Any]) -> None:
        self._visits, self._reenter, self._shapes = visits, reenter, Shapes()
        self.flops = 0
        self.uncounted: set[str] = set()
        # Each line that has read a value which could only be guessed, and whether it is inside the model.
        self.guessed_at: dict[str, bool] = {}
        # The user's code may catch the error, so it is kept here too.
        self.refusal: str | None = None

    def refuse(self, cause: str) -> NeedsValues:
        self.refusal = self.refusal or f"{cause}, at {calling_line()}"
        return NeedsValues(self.refusal)

    def read(self, tensor: Tensor, what: str) -> Tensor:
        """Its values on the host, for code that uses them as Python's numbers."""
        storage = tensor.untyped_storage()
        if has_values(storage) and not is_guess(storage):
            return values_of(tensor)
        if self._visits.in_model and not _is_float(tensor.dtype) and tensor.dtype != torch.bool:
            raise self.refuse(f"{what} reads a computed integer, which may decide the size of later work")
        if self._visits.models:
            self.guessed_at[calling_line() or what] = self._visits.in_model
        return values_of(tensor) if has_values(storage) else torch.zeros(tensor.shape, dtype=tensor.dtype, device=CPU)

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        schema, inputs = schema_of(operator), tensors_in((*args, *kwargs.values()))
        if schema.is_view:
            return self._view(operator, args, kwargs, inputs)
        device = self._device_of(inputs, kwargs)
        is_dense = kwargs.get("layout") in (None, torch.strided) and all(map(_is_dense, inputs))
        if device is None or not is_dense:
            return self._run_elsewhere(operator, schema, args, kwargs, inputs, device)
        if schema.name in _READING:
            return operator(*map_leaves(lambda tensor: self.read(tensor, schema.name), args, Tensor), **kwargs)
        held = [tensor.untyped_storage() for tensor in inputs]
        can_compute = all(map(has_values, held)) and not any(each.requires_grad and each.dim() for each in inputs)
        guessed = any(map(is_guess, held))
        if can_compute and self._visits.current.stage == "data" and device == CPU and not guessed:
            return operator(*args, **kwargs)
        if schema.written and not schema.has_out:
            return self._in_place(operator, schema, args, kwargs, can_compute=can_compute, guessed=guessed)
        if schema.name in _INDEXING:
            args = args[0], self._without_masks(args[1]), *args[2:]
        try:
            outputs = self._shapes.of(operator, args, kwargs)
        except Exception as error:
            if can_compute and not (guessed and self._visits.in_model):
                return self._compute(operator, schema, args, kwargs, device, guessed=guessed)
            return self._without_meta_kernel(operator, schema, args, kwargs, error)
        if outputs.flops is None:
            self.uncounted.add(schema.name)
        self.flops += outputs.flops or 0
        written = tensors_in(schema.written_in(args, kwargs))
        if can_compute and self._are_small(outputs.layouts, device) and (not written or device == CPU):
            return self._compute(operator, schema, args, kwargs, device, guessed=guessed)
        for tensor in written:
            storages.forget_values(tensor.untyped_storage())
        return self._made(outputs.nested, schema.name, inputs, device)

    def _view(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        if true_device(inputs[0]).type != storages.GPU_NAME:
            return operator(*args, **kwargs)
        storage = inputs[0].untyped_storage()
        size_bytes = storage.nbytes()
        with storages.meta_kernels():
            output = operator(*args, **kwargs)
        if storage.nbytes() != size_bytes:
            storages.forget_values(storage)
        return output

    @staticmethod
    def _device_of(inputs: list[Tensor], kwargs: dict[str, Any]) -> torch.device | None:
        """None if the user's own code works on the meta device."""
        if (asked := kwargs.get("device")) is not None:
            kinds = {asked.type}
        else:
            kinds = {true_device(tensor).type for tensor in inputs}
        if "meta" in kinds:
            return None
        return CPU if kinds <= {"cpu"} else storages.gpu()

    def _run_elsewhere(
        self,
        operator: Any,
        schema: Schema,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        inputs: list[Tensor],
        device: torch.device | None,
    ) -> Any:
        if device is None:
            with storages.meta_kernels():
                return operator(*args, **kwargs)
        if device == CPU and all(is_real(tensor.untyped_storage()) for tensor in inputs if _is_dense(tensor)):
            return operator(*args, **kwargs)
        raise self.refuse(f"{schema.name} works on a sparse, nested or quantised tensor")

    def _are_small(self, layouts: list[Layout], device: torch.device) -> bool:
        integers = MAX_HOST_INTEGERS if device == CPU and not self._visits.in_model else MAX_INTEGERS
        return all(prod(each.shape) <= (MAX_FLOATS if _is_float(each.dtype) else integers) for each in layouts)

    def _in_place(
        self,
        operator: Any,
        schema: Schema,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        can_compute: bool,
        guessed: bool,
    ) -> Any:
        written = schema.written_in(args, kwargs)
        if schema.name in ("aten::addmm_", "aten::baddbmm_"):
            self.flops += self._shapes.of(operator, args, kwargs).flops or 0
        if can_compute:
            self._call_on_values(operator, args, kwargs)
        for tensor in tensors_in(written):
            storage = tensor.untyped_storage()
            if can_compute or (tensor.numel() == 1 and has_values(storage) and not tensor.requires_grad):
                if guessed or not (can_compute or schema.name.startswith(_KEEPS_VALUES)):
                    vars(storage)["is_guess"] = True
            else:
                storages.forget_values(storage)
        return written[0] if schema.returns == 1 else tuple(written) if schema.returns else None

    @staticmethod
    def _call_on_values(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kwargs = {name: CPU if name == "device" else value for name, value in kwargs.items() if name != "pin_memory"}
        args, kwargs = map_leaves(values_of, (args, kwargs), Tensor)
        return operator(*args, **kwargs)

    def _compute(
        self,
        operator: Any,
        schema: Schema,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        device: torch.device,
        *,
        guessed: bool,
    ) -> Any:
        try:
            output = self._call_on_values(operator, args, kwargs)
        except (NotImplementedError, RuntimeError):
            if device == CPU:
                raise
            # The host lacks some of a GPU's kernels.
            inputs = tensors_in((*args, *kwargs.values()))
            return self._made(self._shapes.of(operator, args, kwargs).nested, schema.name, inputs, device)
        return map_leaves(lambda values: storages.with_values(values, device, guessed=guessed), output, Tensor)

    def _made(self, nested: Any, name: str, inputs: list[Tensor], device: torch.device) -> Any:
        kind = type(nested)
        if kind is Layout:
            if (guess := _guess(name, nested)) is None:
                return storages.new_tensor(nested, device)
            values = torch.empty_strided(nested.shape, nested.strides, dtype=nested.dtype, device=CPU).fill_(guess)
            return storages.with_values(values, device, guessed=True)
        if kind is Input:
            tensor = inputs[nested.position]
            if tensor.shape != nested.shape:
                self._view(torch.ops.aten.resize_.default, (tensor, nested.shape), {}, [tensor])
            return tensor
        if isinstance(nested, list | tuple):
            items = [self._made(item, name, inputs, device) for item in nested]
            return items if kind is list else tuple(items)
        return nested

    def _without_masks(self, indices: list[Tensor | None]) -> list[Tensor | None]:
        """A mask whose values are known selects a known number of elements."""
        plain: list[Tensor | None] = []
        for index in indices:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and is_mask and has_values(held := index.untyped_storage()) and not is_guess(held):
                plain += values_of(index).nonzero().unbind(1)
            else:
                plain.append(index)
        return plain

    def _without_meta_kernel(
        self, operator: Any, schema: Schema, args: tuple[Any, ...], kwargs: dict[str, Any], error: Exception
    ) -> Any:
        if operator is torch.ops.aten.masked_select.default and args[0].shape == args[1].shape:
            return self.run(torch.ops.aten.index.Tensor, (args[0], [args[1]]), {})
        if any(tag in operator.tags for tag in _NEEDS_VALUES):
            raise self.refuse(f"the size of the output of {schema.name} depends on computed values") from None
        if dispatcher.is_explicit_composite(operator):
            return self._reenter(dispatcher.run_explicit_composite, operator, args, kwargs)
        if isinstance(error, NotImplementedError) or "fake impl" in str(error):
            raise self.refuse(f"{schema.name} has no meta kernel, which would give the shape of its output") from None
        raise RuntimeError(f"{schema.name}: {one_line(error)}") from error


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
