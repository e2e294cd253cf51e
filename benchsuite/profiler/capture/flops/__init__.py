"""FLOPs of single operators: 2 per multiply-add of a matrix product, convolution, attention or recurrent cell."""

from typing import Any

from torch import Tensor

from benchsuite.profiler.capture.flops import attention, convolutions, matrices, packed, recurrent
from benchsuite.profiler.capture.flops.plain import has_no_products
from benchsuite.profiler.capture.torch_private import dispatcher
from benchsuite.pytree import leaves

FORMULAS = matrices.FORMULAS | convolutions.FORMULAS | attention.FORMULAS | recurrent.FORMULAS | packed.FORMULAS
# The kernels of these operators call other operators for all their products. Those are counted in their place.
COUNTED_INSIDE = {
    "aten::_trilinear",
    "aten::_euclidean_dist",
    "aten::affine_grid_generator",
    "torch_nn::_linear_cross_entropy_batch_chunked",
    "torch_nn::_linear_cross_entropy_batch_chunked_no_reduction",
}
__all__ = ["COUNTED_INSIDE", "FORMULAS", "flops_of", "has_no_products", "packed"]


def flops_of(name: str, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> int | None:
    """None if the operator may contain products that cannot be counted."""
    try:
        if formula := FORMULAS.get(name):
            flops = formula(dispatcher.arguments_of(operator, args, kwargs), output)
            # A complex multiply-add takes four real ones, or two if only one operand is complex.
            return flops and flops * 2 ** min(sum(tensor.is_complex() for tensor in leaves(args, Tensor)), 2)
        if registered := dispatcher.registered_formula(operator):
            flops = int(registered(*args, **kwargs, out_val=output))
            return flops if flops >= 0 else None
    except Exception:  # The operator is then named as not counted, and all other counts are kept.
        return None
    return 0 if has_no_products(name, operator) else None
