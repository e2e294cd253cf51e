"""FLOPs of matrix products: dense, sparse, nested, grouped and in low precision."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from benchsuite.profiler.capture.flops.formula import Arguments, Formula, read_values, table
from benchsuite.profiler.capture.torch_private.tensors import is_sparse, sparse_parts


def _stored(tensor: Tensor) -> int:
    """The number of elements that take part in a product."""
    return sparse_parts(tensor)[0].numel() if is_sparse(tensor) else tensor.numel()


def _stored_along(matrix: Tensor, dim: int) -> Tensor:
    """The number of stored elements at each index of `dim`."""
    indices = sparse_parts(matrix.to_sparse_coo())[1][dim]
    return indices.bincount(minlength=matrix.size(dim))


def _multiply(left: Tensor, right: Tensor) -> int:
    """FLOPs of `left @ right`."""
    if left.is_nested or right.is_nested:
        return sum(map(_multiply, left.unbind(), right.unbind()))
    if is_sparse(left) and is_sparse(right):
        return 2 * int((_stored_along(left, 1) * _stored_along(right, 0)).sum())
    if is_sparse(right):
        return 2 * left.size(-2) * _stored(right)
    return 2 * _stored(left) * (right.size(-1) if right.dim() > 1 else 1)


def _product(left: int, right: int) -> Formula:
    return lambda a, _: _multiply(a[left], a[right])


def _features(tensor: Tensor) -> int:
    """The logical length of the last dimension. One element of a 4-bit tensor holds two values."""
    return tensor.size(-1) * (2 if tensor.dtype == torch.float4_e2m1fn_x2 else 1)


def _scaled_product(a: Arguments, output: Tensor) -> int:
    left = a[0].movedim(a["contraction_dim"][0], -1) if a.get("contraction_dim") else a[0]
    return 2 * output.numel() * _features(left)


def _grouped_product(a: Arguments, _: Any) -> int | None:
    """Offsets split one dimension among the groups. What lies past the last offset is not computed."""
    left, right = a[0], a[1]
    sizes = [left.size(-2), _features(left), right.size(-1)]
    if left.dim() == right.dim() == 3:
        return int(2 * left.size(0) * prod(sizes))
    offsets = read_values(a["offs"])
    if offsets is None:
        return None
    split = 0 if right.dim() == 3 else 2 if left.dim() == 3 else 1
    sizes[split] = min(max([0, *offsets]), sizes[split])
    return int(2 * prod(sizes))


def by_output_features(a: Arguments, output: Tensor) -> int:
    """A product whose second operand is packed, so that its shape says nothing."""
    return int(2 * a[0].numel() * output.size(-1))


def _linear(a: Arguments, _: Any) -> int:
    if is_sparse(a[1]):
        return int(2 * prod(a[0].shape[:-1]) * _stored(a[1]))
    return int(2 * _stored(a[0]) * (a[1].size(0) if a[1].dim() > 1 else 1))


def _linear_backward(a: Arguments, _: Any) -> int:
    return int(2 * a["self"].numel() * a["weight"].size(0) * sum(a["output_mask"][:2]))


def _half_of_linear_backward(a: Arguments, _: Any) -> int:
    return int(2 * a["grad_output"].numel() * a["weight"].size(1))


def _reducing_product_backward(a: Arguments, _: Any) -> int | None:
    if a["reduce"] not in ("sum", "mean"):  # Only the largest or smallest terms have a gradient.
        return None
    return _multiply(a["self"], a["weight"]) * int(sum(a["output_mask"]))


def _semi_structured(dense: str, inner_dim: int = 0) -> Formula:
    """Two of every four elements of the other operand are stored."""
    return lambda a, output: int(output.numel() * a[dense].size(inner_dim))


def _unpadded_semi_structured(a: Arguments, _: Any) -> int:
    return int(a["dense"].numel() * a["out_features"])


FORMULAS = {
    **table(
        "aten",
        {
            "mm bmm mv dot vdot matmul _int_mm hspmm _sparse_sparse_matmul _sparse_mm_reduce_impl": _product(0, 1),
            "addmm addmm_ _addmm_activation baddbmm baddbmm_ addbmm addbmm_ addmv addmv_": _product(1, 2),
            "_sparse_addmm sspaddmm": _product(1, 2),
            "addr addr_": lambda _, output: 2 * output.numel(),
            "_foreach_mm": lambda a, _: sum(map(_multiply, a[0], a[1])),
            "_compute_linear_combination": lambda a, _: 2 * a["input"].numel() * a["coefficients"].size(0),
            "cudnn_affine_grid_generator": lambda a, output: 2 * output.numel() * a["theta"].size(-1),
            "cudnn_affine_grid_generator_backward": lambda a, output: 2 * a["grad"].numel() * output.size(-1),
            "matmul_backward": lambda a, _: _multiply(a["self"], a["other"]) * sum(a["mask"]),
            "linear mkldnn_linear": _linear,
            "linear_backward mkldnn_linear_backward": _linear_backward,
            "mkldnn_linear_backward_input mkldnn_linear_backward_weights": _half_of_linear_backward,
            "_scaled_mm _scaled_mm_v2": _scaled_product,
            "_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2": _grouped_product,
            "sparse_sampled_addmm": lambda a, output: 2 * _stored(output) * a["mat1"].size(-1),
            "_sparse_mm_reduce_impl_backward": _reducing_product_backward,
            "_sparse_semi_structured_mm _sparse_semi_structured_addmm": _semi_structured("mat2"),
            "_sparse_semi_structured_linear": _semi_structured("input", -1),
            "_cslt_sparse_mm": _semi_structured("dense_B"),
        },
    ),
    **table("semi_structured", {"cutlass_mm cusparselt_mm": _unpadded_semi_structured}),
    "mkl::_mkl_linear": by_output_features,
    "mkldnn::_linear_pointwise": by_output_features,
    "inductor::_mm_plus_mm": lambda a, _: _multiply(a[0], a[1]) + _multiply(a[2], a[3]),
    "symm_mem::_async_input_mm": _product(0, 1),
    **table(
        "symm_mem",
        {
            "fused_matmul_reduce_scatter fused_scaled_matmul_reduce_scatter": _product(0, 1),
            # Each output has the rows of all ranks.
            "fused_all_gather_matmul fused_all_gather_scaled_matmul": (
                lambda a, output: 2 * a[0].size(-1) * sum(product.numel() for product in output[1])
            ),
        },
    ),
}
