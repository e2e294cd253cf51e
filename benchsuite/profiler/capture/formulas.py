"""FLOP formulas: 2 per multiply-add of a matrix product, convolution, attention or recurrent cell."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchsuite.profiler.capture.torch_private import dispatcher
from benchsuite.profiler.capture.torch_private.weights import is_sparse, sparse_parts

# An operator's arguments, both by name and by position. The key "operator" gives its name.
Arguments = dict[str | int, Any]
# Takes the arguments and the output. It returns 2 for each multiply-add, or None if that cannot be known.
Formula = Callable[[Arguments, Any], int | None]


def _in_namespace(namespace: str, formulas: dict[str, Formula]) -> dict[str, Formula]:
    """Each key of `formulas` is a list of operators, with spaces between them."""
    return {f"{namespace}::{name}": formula for names, formula in formulas.items() for name in names.split()}


def read_values(tensor: Tensor) -> list[int] | None:
    """Offsets or lengths. This waits for the device. None if the values cannot be read."""
    if tensor.is_meta or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    return tensor.tolist()


# Matrix products: dense, sparse, nested, grouped and in low precision.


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


def _by_output_features(a: Arguments, output: Tensor) -> int:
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


_MATRIX_PRODUCTS = {
    **_in_namespace(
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
            "_scaled_addmm _scaled_addmm_": lambda a, output: _scaled_product(a | {0: a[1]}, output),
            "_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2": _grouped_product,
            "sparse_sampled_addmm": lambda a, output: 2 * _stored(output) * a["mat1"].size(-1),
            "_sparse_mm_reduce_impl_backward": _reducing_product_backward,
            "_sparse_semi_structured_mm _sparse_semi_structured_addmm": _semi_structured("mat2"),
            "_sparse_semi_structured_linear": _semi_structured("input", -1),
            "_cslt_sparse_mm": _semi_structured("dense_B"),
        },
    ),
    **_in_namespace("semi_structured", {"cutlass_mm cusparselt_mm": _unpadded_semi_structured}),
    "mkl::_mkl_linear": _by_output_features,
    "mkldnn::_linear_pointwise": _by_output_features,
    "inductor::_mm_plus_mm": lambda a, _: _multiply(a[0], a[1]) + _multiply(a[2], a[3]),
    "inductor::quack_symmetric_mm": lambda a, _: _multiply(a[0], a[0].mT),
    "symm_mem::_async_input_mm": _product(0, 1),
    **_in_namespace(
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


# Convolutions.


def _apply_kernel(weight: Tensor, positions: Tensor) -> int:
    """`positions` is the output. A transposed convolution applies the kernel for each element of its input instead."""
    return 2 * positions.numel() * prod(weight.shape[1:])


def _apply_packed(weight_elements: int, positions: Tensor) -> int:
    """The same for a weight whose dimensions are in the library's own order. `positions` has a batch dimension."""
    return 2 * weight_elements * positions.size(0) * prod(positions.shape[2:])


def _convolution(a: Arguments, output: Tensor) -> int:
    return _apply_kernel(a["weight"], a[0] if a.get("transposed") or "transpose" in a["operator"] else output)


def _convolution_backward(a: Arguments, output: Any) -> int:
    transposed = a.get("transposed") or "transpose" in a["operator"]
    positions = a["input" if "input" in a else "self"] if transposed else a["grad_output"]
    wanted = a.get("output_mask") or [gradient is not None for gradient in output]
    return _apply_kernel(a["weight"], positions) * int(sum(wanted[:2]))


def _deformable_backward(a: Arguments, _: Any) -> int:
    inputs, weight, offset, mask, *_ = dispatcher.needed_gradients(a["operator"]) or [True] * 4
    return _apply_kernel(a["weight"], a["grad"]) * (weight + (inputs or offset or mask))


def _onednn_convolution(a: Arguments, output: Tensor) -> int:
    return _apply_packed(a["W"].numel(), a["X"] if "transpose" in a["operator"] else output)


_CONVOLUTIONS: dict[str, Formula] = {
    **_in_namespace(
        "aten",
        {
            """
            convolution _convolution convolution_overrideable mkldnn_convolution _nnpack_spatial_convolution
            cudnn_convolution cudnn_convolution_relu cudnn_convolution_add_relu cudnn_convolution_transpose
            miopen_convolution miopen_convolution_relu miopen_convolution_add_relu miopen_convolution_transpose
            miopen_depthwise_convolution _mps_convolution _mps_convolution_transpose _conv_depthwise2d conv_depthwise3d
            _slow_conv2d_forward slow_conv3d_forward slow_conv_dilated2d slow_conv_dilated3d slow_conv_transpose2d
            slow_conv_transpose3d
            """: _convolution,
            """
            convolution_backward convolution_backward_overrideable _slow_conv2d_backward mps_convolution_backward
            mps_convolution_transpose_backward
            """: _convolution_backward,
            "conv_tbc": lambda a, output: 2 * output.numel() * prod(a["weight"].shape[:2]),
        },
    ),
    **_in_namespace(
        "mkldnn",
        {"_convolution_pointwise _convolution_pointwise_ _convolution_transpose_pointwise": _onednn_convolution},
    ),
    "torchvision::deform_conv2d": _convolution,
    "torchvision::_deform_conv2d_backward": _deformable_backward,
}


# Fused attention. Every query meets every key of its sequence, whatever the mask.


# Gives the number of attention scores, over all sequences and heads.
_Scores = Callable[[Arguments], int | None]


def _heads_first(a: Arguments) -> int:
    """For operands of shape (..., heads, length, head size). This also holds for grouped-query attention."""
    query, key = a["query"], a["key"]
    if query.is_nested:
        return sum(q.size(0) * q.size(1) * k.size(1) for q, k in zip(query.unbind(), key.unbind(), strict=True))
    return int(prod(query.shape[:-1]) * key.size(-2))


def _given(a: Arguments, *names: str) -> Tensor | None:
    """Each kernel has its own name for the same argument."""
    return next((a[name] for name in names if a.get(name) is not None and a[name].numel()), None)


def _lengths(offsets: Tensor | None, batch: Tensor) -> list[int] | None:
    if offsets is None:
        return [batch.size(1)] * batch.size(0)
    values = read_values(offsets)
    return None if values is None else [max(end - start, 0) for start, end in pairwise(values)]


def _tokens_first(a: Arguments) -> int | None:
    """For operands of shape (batch, length, heads, head size), or with all sequences end to end, and offsets."""
    query_offsets = _given(a, "cum_seq_q", "cu_seq_q", "cu_seqlens_q")
    key_offsets = _given(a, "cum_seq_k", "cu_seq_k", "cu_seqlens_k")
    keys_in_use = _given(a, "seqused_k", "seqlen_k")
    queries = _lengths(query_offsets, a["query"])
    if keys_in_use is None:
        keys = _lengths(query_offsets if key_offsets is None else key_offsets, a["key"])
    else:
        keys = read_values(keys_in_use)
    if queries is None or keys is None:
        return None
    return int(a["query"].size(-2) * sum(q * k for q, k in zip(queries, keys, strict=True)))


def _cudnn_scores(a: Arguments) -> int | None:
    return _heads_first(a) if _given(a, "cum_seq_q") is None else _tokens_first(a)


def _attention_forward(scores_of: _Scores) -> Formula:
    def formula(a: Arguments, _: Any) -> int | None:
        scores = scores_of(a)
        return None if scores is None else 2 * scores * (a["query"].size(-1) + a["value"].size(-1))

    return formula


def _attention_backward(scores_of: _Scores) -> Formula:
    """Count only the needed gradients, although a fused kernel also recomputes the weights and all three gradients."""

    def formula(a: Arguments, _: Any) -> int | None:
        scores = scores_of(a)
        query, key, value, *bias = dispatcher.needed_gradients(a["operator"]) or [True] * 3
        width = a["value"].size(-1) * (value + (query or key or any(bias))) + a["query"].size(-1) * (query + key)
        return None if scores is None else 2 * scores * width

    return formula


def _triton_attention(a: Arguments, output: Any) -> int | None:
    return _attention_forward(_heads_first)({"query": a[0], "key": a[1], "value": a[2]}, output)


def _onnx_attention(a: Arguments, output: Any) -> int:
    """The outputs are the attended values, and the keys and values with the cached ones before them."""
    return int(2 * output[1].size(-2) * (a["Q"].numel() + output[0].numel()))


def _sequence_lengths(batch: Tensor) -> list[int]:
    return [sequence.size(0) for sequence in batch.unbind()]


def _multi_head(query: Tensor, key: Tensor, width: int) -> int:
    """Four projections, and attention."""
    lengths = zip(_sequence_lengths(query), _sequence_lengths(key), strict=True)
    return sum(4 * width * width * (queries + keys) + 4 * queries * keys * width for queries, keys in lengths)


def _fused_multi_head(a: Arguments, _: Any) -> int:
    return _multi_head(a["query"], a["key"], a["embed_dim"])


def _fused_encoder_layer(a: Arguments, _: Any) -> int:
    feed_forward = 2 * sum(_sequence_lengths(a["src"])) * (a["ffn_weight_1"].numel() + a["ffn_weight_2"].numel())
    return _multi_head(a["src"], a["src"], a["embed_dim"]) + int(feed_forward)


_ATTENTION_KERNELS = (
    "flash_attention",
    "flash_attention_for_cpu",
    "efficient_attention",
    "cudnn_attention",
    "fused_attention_overrideable",
)
_ATTENTION = {
    **{f"aten::_scaled_dot_product_{kernel}": _attention_forward(_heads_first) for kernel in _ATTENTION_KERNELS},
    **{
        f"aten::_scaled_dot_product_{kernel}_backward": _attention_backward(_heads_first)
        for kernel in _ATTENTION_KERNELS
    },
    **_in_namespace(
        "aten",
        {
            "_scaled_dot_product_attention_math_for_mps": _attention_forward(_heads_first),
            "_flash_attention_forward _flash_attention_forward_no_dropout_inplace": _attention_forward(_tokens_first),
            "_efficient_attention_forward": _attention_forward(_tokens_first),
            "_flash_attention_backward _efficient_attention_backward": _attention_backward(_tokens_first),
            "_cudnn_attention_forward _cudnn_attention_forward_no_dropout_inplace": _attention_forward(_cudnn_scores),
            "_cudnn_attention_backward": _attention_backward(_cudnn_scores),
            "_triton_scaled_dot_attention": _triton_attention,
            "_native_multi_head_attention _triton_multi_head_attention": _fused_multi_head,
            "_transformer_encoder_layer_fwd": _fused_encoder_layer,
        },
    ),
    **_in_namespace("torch_attn", {"_varlen_attn _varlen_attn_out": _attention_forward(_tokens_first)}),
    "torch_attn::_varlen_attn_backward": _attention_backward(_tokens_first),
    "higher_order::flex_attention": _attention_forward(_heads_first),
    "higher_order::flex_attention_backward": _attention_backward(_heads_first),
    "onnx::Attention": _onnx_attention,
}


# Fused recurrent layers.


def _tokens(a: Arguments) -> int:
    return int(prod(a["input"].shape[:-1]))


def _steps_back(a: Arguments, initial_state: Tensor, state_needs_gradient: bool) -> int:
    """The steps that pass a gradient back. A sequence's first step does so only if the initial state needs one."""
    return _tokens(a) - (0 if state_needs_gradient else initial_state.size(-2))


def _onednn_rnn(a: Arguments, _: Any) -> int:
    return int(2 * _tokens(a) * (a["weight0"].numel() + a["weight1"].numel()))


def _onednn_rnn_backward(a: Arguments, _: Any) -> int:
    inputs, input_weight, state_weight, _, _, state, _ = dispatcher.needed_gradients(a["operator"]) or [True] * 7
    through_input = _tokens(a) * (inputs + input_weight)
    through_state = _tokens(a) * state_weight + _steps_back(a, a["hx_"], state)
    return int(2 * (through_input * a["weight1"].numel() + through_state * a["weight2"].numel()))


def _all_layers(a: Arguments, weights: Sequence[Tensor]) -> int:
    return 2 * _tokens(a) * sum(weight.numel() for weight in weights if weight.dim() == 2)


def _all_layers_backward(a: Arguments, weights: Sequence[Tensor], stride: int, hx: Tensor, needs: list[bool]) -> int:
    """`stride` is the number of weights in one direction of a layer. `needs` is for the input, state and weights."""
    flops = _all_layers(a, weights) * (1 + needs[2])
    if not needs[0]:
        flops -= _all_layers(a, weights[::stride][: 2 if a["bidirectional"] else 1])
    skipped = _tokens(a) - _steps_back(a, hx, needs[1])
    return flops - 2 * skipped * sum(weight.numel() for weight in weights[1::stride])


def _cudnn_rnn_backward(a: Arguments, _: Any) -> int:
    inputs, state, _, weights = a["output_mask"]
    return _all_layers_backward(a, a["weight"], a["weight_stride0"], a["hx"], [inputs, state, weights])


def _mps_rnn_backward(a: Arguments, _: Any) -> int:
    inputs, state, _, *weights = dispatcher.needed_gradients(a["operator"]) or [True] * 4
    stride = 4 if a["has_biases"] else 2
    return _all_layers_backward(a, a["params"], stride, a["hx"][0], [inputs, state, any(weights)])


_RECURRENT = _in_namespace(
    "aten",
    {
        "mkldnn_rnn_layer": _onednn_rnn,
        "mkldnn_rnn_layer_backward": _onednn_rnn_backward,
        "_cudnn_rnn miopen_rnn": lambda a, _: _all_layers(a, a["weight"]),
        "_cudnn_rnn_backward miopen_rnn_backward": _cudnn_rnn_backward,
        "_lstm_mps": lambda a, _: _all_layers(a, a["params"]),
        "lstm_mps_backward": _mps_rnn_backward,
    },
)


# Products with quantised or packed weights. An integer multiply-add counts like any other.


def _linear_weights(a: Arguments, output: Tensor) -> int:
    return int(a[0].size(-1) * output.size(-1))


def _block_sparse_weights(a: Arguments, _: Any) -> int:
    """Only the blocks that are not all zeros are stored."""
    weight, _, block = torch.ops.sparse.qlinear_unpack(a[1])
    blocks = F.max_pool2d(weight.dequantize().abs()[None], block, ceil_mode=True)
    return int(blocks.count_nonzero() * prod(block))


def _convolution_weights(a: Arguments, _: Any) -> int:
    packed = next(value for value in a.values() if isinstance(value, torch.ScriptObject))
    weight = packed.__getstate__()[0][0] if a["operator"].startswith("mkldnn") else packed.unpack()[0]  # type: ignore
    return int(weight.numel())


def _recurrent_weights(a: Arguments, _: Any) -> int:
    name, hx = a["operator"], a["hx"]
    gates = 4 if "lstm" in name else 3 if "gru" in name else 1
    hidden = (hx[0] if "lstm" in name else hx).size(-1)
    directions = 2 if a.get("bidirectional") else 1
    inputs = a[0].size(-1) + (a.get("num_layers", 1) - 1) * directions * hidden
    return int(directions * gates * hidden * (inputs + a.get("num_layers", 1) * hidden))


_Weights = Callable[[Arguments, Any], int]


def _for_each_row(weights: _Weights) -> Formula:
    return lambda a, output: 2 * prod(a[0].shape[:-1]) * weights(a, output)


def _packed_convolution(a: Arguments, output: Tensor) -> int:
    return _apply_packed(_convolution_weights(a, output), a[0] if "transpose" in a["operator"] else output)


_QUANTIZED_LINEARS = """
    linear linear_relu linear_leaky_relu linear_tanh linear_dynamic linear_relu_dynamic linear_dynamic_fp16
    linear_relu_dynamic_fp16 linear_with_input_q_dq_qweight_dq_output_fp32
    linear_with_input_q_dq_qweight_dq_relu_output_fp32
"""
_QUANTIZED_CONVOLUTIONS = """
    conv1d conv2d conv3d conv1d_relu conv2d_relu conv3d_relu conv2d_add conv2d_add_relu conv1d_dynamic conv2d_dynamic
    conv3d_dynamic conv_transpose1d conv_transpose2d conv_transpose3d conv_transpose1d_dynamic conv_transpose2d_dynamic
    conv_transpose3d_dynamic
"""
_QUANTIZED_CELLS = "quantized_lstm_cell quantized_gru_cell quantized_rnn_relu_cell quantized_rnn_tanh_cell"
# These are registered as if other operators implemented them, but they call FBGEMM themselves.
FALSE_COMPOSITES = _in_namespace(
    "aten",
    {
        """
        fbgemm_linear_int8_weight fbgemm_linear_int8_weight_fp32_activation fbgemm_linear_fp16_weight
        fbgemm_linear_fp16_weight_fp32_activation _wrapped_quantized_linear_prepacked
        """: _by_output_features,
        _QUANTIZED_CELLS: _for_each_row(_recurrent_weights),
    },
)
# For operators whose weights are inside an object, and not in a tensor: the number of weights.
_WEIGHTS = {
    **_in_namespace("quantized", {_QUANTIZED_LINEARS: _linear_weights, _QUANTIZED_CONVOLUTIONS: _convolution_weights}),
    **_in_namespace("_quantized", {"linear linear_dynamic": _linear_weights}),
    **_in_namespace(
        "_quantized", {"conv2d conv3d conv2d_relu conv3d_relu conv_transpose1d conv_transpose2d": _convolution_weights}
    ),
    **_in_namespace("sparse", {"qlinear qlinear_relu qlinear_dynamic qlinear_relu_dynamic": _block_sparse_weights}),
    **_in_namespace("aten", {"quantized_lstm quantized_gru": _recurrent_weights}),
    **{f"quantized::{cell}_dynamic": _recurrent_weights for cell in _QUANTIZED_CELLS.split()},
    "mkldnn_prepacked::conv2d_run": _convolution_weights,
}
_PACKED: dict[str, Formula] = {
    **{
        name: _packed_convolution if weights is _convolution_weights else _for_each_row(weights)  # type: ignore[arg-type]
        for name, weights in _WEIGHTS.items()
    },
    **FALSE_COMPOSITES,
    **_in_namespace(
        "aten",
        {
            """
            _weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu _dyn_quant_matmul_4bit
            _weight_int4pack_mm_with_scales_and_zeros _mixed_dtypes_linear
            """: _by_output_features
        },
    ),
    **_in_namespace("quantized", {"linear_dynamic_fp16_unpacked_weight int4mm_packed_weight_cpu": _by_output_features}),
    "quantized::matmul": lambda a, output: 2 * output.numel() * a[0].size(-1),
    **_in_namespace(
        "_quantized",
        {
            """
            wrapped_quantized_linear _wrapped_quantized_linear_prepacked wrapped_fbgemm_linear_fp16_weight
            """: _by_output_features
        },
    ),
    **_in_namespace(
        "onednn",
        {
            "qlinear_pointwise linear_dynamic_fp16 linear_relu_dynamic_fp16": _by_output_features,
            "qconv_pointwise qconv1d_pointwise qconv2d_pointwise qconv3d_pointwise": (
                lambda a, output: _apply_packed(a["qw"].numel(), output)
            ),
        },
    ),
}


def has_packed_weights(name: str) -> bool:
    return name in _WEIGHTS


def packed_weight_bytes(a: Arguments, output: Any) -> int:
    """The size of the weights that an operator reads from a packed object."""
    name = a["operator"]
    is_half = "fp16" in name or a.get("dtype") == torch.float16
    return (_WEIGHTS[name](a, output) or 0) * (a[0].element_size() if "mkldnn" in name else 2 if is_half else 1)


FORMULAS = _MATRIX_PRODUCTS | _CONVOLUTIONS | _ATTENTION | _RECURRENT | _PACKED
