"""Runs a model in a high precision, exactly or with the rounding of a lower one."""

from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchsuite.pytree import leaves, map_leaves

# The bits of the significand, including the implicit leading bit.
BITS = {torch.float64: 53, torch.float32: 24}
_AS_INTEGERS = {torch.float64: torch.int64, torch.float32: torch.int32}


def round_in_place(tensor: Tensor, bits: int) -> None:
    """Rounds to `bits` significant bits. The exponent range does not change."""
    dropped = BITS.get(tensor.dtype, 0) - bits
    if dropped > 0:
        integers = tensor.view(_AS_INTEGERS[tensor.dtype])
        rounded = ((integers + (1 << dropped - 1)) >> dropped << dropped).view(tensor.dtype)
        tensor.copy_(rounded.where(rounded.isfinite() & tensor.isfinite(), tensor))


class UpcastMode(TorchDispatchMode):
    """Computes in `dtype`, even where a model creates tensors of lower precision.

    Random numbers are generated in `random_dtype`, because the same seed gives different numbers in another dtype. With
    `bits`, every tensor computed from `weights` is rounded to that many bits after each operator. Other tensors, such
    as positions and masks, stay exact.
    """

    def __init__(self, dtype: torch.dtype, random_dtype: torch.dtype, weights: list[Tensor], bits: int | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._dtype, self._random_dtype, self._bits = dtype, random_dtype, bits
        self._derived = WeakSet(weight.untyped_storage() for weight in weights)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = [tensor for tensor in leaves((args, kwargs), Tensor) if _is_dense(tensor)]
        if func._schema.name in ("aten::rand", "aten::randn", "aten::rand_like", "aten::randn_like"):
            asked = kwargs.get("dtype") or (operands[0].dtype if operands else None)
            if asked == self._dtype:
                return func(*args, **kwargs | {"dtype": self._random_dtype}).to(self._dtype)
        if not func._schema.is_mutable and any(operand.dtype == self._dtype for operand in operands):
            args, kwargs = map_leaves(self._upcast, (args, kwargs), Tensor)
        output = func(*args, **kwargs)
        if self._bits and not func.is_view and any(one.untyped_storage() in self._derived for one in operands):
            for tensor in filter(_is_dense, leaves(output, Tensor)):
                self._derived.add(tensor.untyped_storage())
                round_in_place(torch.view_as_real(tensor) if tensor.is_complex() else tensor, self._bits)
        return output

    def _upcast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._dtype) if tensor.is_floating_point() else tensor


def _is_dense(tensor: Tensor) -> bool:
    return (
        tensor.layout == torch.strided and not tensor.is_nested and (tensor.is_floating_point() or tensor.is_complex())
    )
