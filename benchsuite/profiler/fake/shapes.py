"""Finds the shapes of an operator's outputs on the meta device, once for each set of arguments."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchsuite.profiler.capture.dispatch import tensors_in
from benchsuite.profiler.capture.flops import flops_of
from benchsuite.profiler.capture.torch_private import dispatcher
from benchsuite.profiler.fake import kernels
from benchsuite.profiler.fake.storages import Layout
from benchsuite.pytree import map_leaves

# These return views, although their schemas do not say so.
_VIEWS = ("aten::_unsafe_view", "aten::unsafe_split", "aten::unsafe_split_with_sizes", "aten::set_", "aten::resize_")
_NUMBERS = (int, float, bool)
_NOT_FOR_META = ("generator", "pin_memory")


class Schema(NamedTuple):
    """`written` has the position and the name of each argument that the operator changes."""

    name: str
    is_view: bool
    written: tuple[tuple[int, str], ...]
    has_out: bool
    returns: int

    def written_in(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return [args[at] if at < len(args) else kwargs.get(name) for at, name in self.written]


class Outputs(NamedTuple):
    """`nested` is the operator's output, with a `Layout` for each new tensor and an `Input` for each old one."""

    nested: Any
    layouts: list[Layout]
    flops: int | None


class Input(NamedTuple):
    """The position among the tensors that an operator was given, and that tensor's shape afterwards."""

    position: int
    shape: tuple[int, ...]


@cache
def schema_of(operator: Any) -> Schema:
    schema, name = operator._schema, dispatcher.operator_name(operator)
    changed = [(at, each) for at, each in enumerate(schema.arguments) if each.alias_info and each.alias_info.is_write]
    is_view = operator.is_view or name in _VIEWS or torch.Tag.inplace_view in operator.tags
    returns_written = all(each.alias_info for each in schema.returns)
    has_out = not returns_written or any(each.kwarg_only for _, each in changed)
    return Schema(name, is_view, tuple((at, each.name) for at, each in changed), has_out, len(schema.returns))


def _key(value: Any) -> Any:
    kind = type(value)
    if kind in _NUMBERS:
        return kind, value
    if kind is list or kind is tuple:
        return tuple(map(_key, value))
    return (value.shape, value.stride(), value.dtype) if isinstance(value, Tensor) else value


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def layout_of(tensor: Tensor) -> Layout:
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    size_bytes = (last + 1) * tensor.element_size() if tensor.numel() else 0
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype, size_bytes)


class Shapes:
    def __init__(self) -> None:
        self._known: dict[Any, Outputs] = {}

    def of(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outputs:
        """Raises what the meta kernel raises."""
        kwargs = {name: value for name, value in kwargs.items() if name not in _NOT_FOR_META}
        key = operator, _key(args), tuple(kwargs), _key(list(kwargs.values()))
        if (outputs := self._known.get(key)) is None:
            outputs = self._known[key] = self._infer(operator, args, kwargs)
        return outputs

    def _infer(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outputs:
        name = dispatcher.operator_name(operator)
        if name.startswith("aten::_foreach_") and not schema_of(operator).written:
            return self._of_each(name, args[0])
        args, kwargs = map_leaves(_on_meta, (args, kwargs), Tensor)
        if any(each.name == "device" and each.kwarg_only for each in operator._schema.arguments):
            kwargs["device"] = torch.device("meta")
        output = kernels.META_KERNELS.get(name, operator)(*args, **kwargs)
        positions = {id(tensor): at for at, tensor in enumerate(tensors_in((*args, *kwargs.values())))}
        may_return_inputs, layouts = bool(schema_of(operator).written), []

        def describe(tensor: Tensor) -> Input | Layout:
            if may_return_inputs and id(tensor) in positions:
                return Input(positions[id(tensor)], tuple(tensor.shape))
            layouts.append(layout_of(tensor))
            return layouts[-1]

        return Outputs(map_leaves(describe, output, Tensor), layouts, flops_of(name, operator, args, kwargs, output))

    @staticmethod
    def _of_each(name: str, tensors: list[Tensor]) -> Outputs:
        """An optimizer calls these with other numbers in each step, and their meta kernels are slow."""
        if name.endswith(("norm", "max", "powsum")):
            layouts = [Layout((), (), tensor.dtype, tensor.element_size()) for tensor in tensors]
        else:
            layouts = [layout_of(torch.empty_like(tensor, device="meta")) for tensor in tensors]
        return Outputs(layouts, layouts, 0)
