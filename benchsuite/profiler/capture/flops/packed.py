"""FLOPs of products with quantised or packed weights. An integer multiply-add counts like any other."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchsuite.profiler.capture.flops.convolutions import apply_packed
from benchsuite.profiler.capture.flops.formula import Arguments, Formula, table
from benchsuite.profiler.capture.flops.matrices import by_output_features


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


def _convolution(a: Arguments, output: Tensor) -> int:
    return apply_packed(_convolution_weights(a, output), a[0] if "transpose" in a["operator"] else output)


_LINEAR = """
    linear linear_relu linear_leaky_relu linear_tanh linear_dynamic linear_relu_dynamic linear_dynamic_fp16
    linear_relu_dynamic_fp16 linear_with_input_q_dq_qweight_dq_output_fp32
    linear_with_input_q_dq_qweight_dq_relu_output_fp32
"""
_CONVOLUTIONS = """
    conv1d conv2d conv3d conv1d_relu conv2d_relu conv3d_relu conv2d_add conv2d_add_relu conv1d_dynamic conv2d_dynamic
    conv3d_dynamic conv_transpose1d conv_transpose2d conv_transpose3d conv_transpose1d_dynamic conv_transpose2d_dynamic
    conv_transpose3d_dynamic
"""
_CELLS = "quantized_lstm_cell quantized_gru_cell quantized_rnn_relu_cell quantized_rnn_tanh_cell"
# These are registered as if other operators implemented them, but they call FBGEMM themselves.
FALSE_COMPOSITES = table(
    "aten",
    {
        """
        fbgemm_linear_int8_weight fbgemm_linear_int8_weight_fp32_activation fbgemm_linear_fp16_weight
        fbgemm_linear_fp16_weight_fp32_activation _wrapped_quantized_linear_prepacked
        """: by_output_features,
        _CELLS: _for_each_row(_recurrent_weights),
    },
)
# For operators whose weights are inside an object, and not in a tensor: the number of weights.
_WEIGHTS = {
    **table("quantized", {_LINEAR: _linear_weights, _CONVOLUTIONS: _convolution_weights}),
    **table("_quantized", {"linear linear_dynamic": _linear_weights}),
    **table(
        "_quantized", {"conv2d conv3d conv2d_relu conv3d_relu conv_transpose1d conv_transpose2d": _convolution_weights}
    ),
    **table("sparse", {"qlinear qlinear_relu qlinear_dynamic qlinear_relu_dynamic": _block_sparse_weights}),
    **table("aten", {"quantized_lstm quantized_gru": _recurrent_weights}),
    **{f"quantized::{cell}_dynamic": _recurrent_weights for cell in _CELLS.split()},
    "mkldnn_prepacked::conv2d_run": _convolution_weights,
}
FORMULAS: dict[str, Formula] = {
    **{
        name: _convolution if weights is _convolution_weights else _for_each_row(weights)  # type: ignore[arg-type]
        for name, weights in _WEIGHTS.items()
    },
    **FALSE_COMPOSITES,
    **table(
        "aten",
        {
            """
            _weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu _dyn_quant_matmul_4bit
            _weight_int4pack_mm_with_scales_and_zeros _mixed_dtypes_linear
            """: by_output_features
        },
    ),
    **table("quantized", {"linear_dynamic_fp16_unpacked_weight int4mm_packed_weight_cpu": by_output_features}),
    "quantized::matmul": lambda a, output: 2 * output.numel() * a[0].size(-1),
    **table(
        "_quantized",
        {
            """
            wrapped_quantized_linear _wrapped_quantized_linear_prepacked wrapped_fbgemm_linear_fp16_weight
            """: by_output_features
        },
    ),
    **table(
        "onednn",
        {
            "qlinear_pointwise linear_dynamic_fp16 linear_relu_dynamic_fp16": by_output_features,
            "qconv_pointwise qconv1d_pointwise qconv2d_pointwise qconv3d_pointwise": (
                lambda a, output: apply_packed(a["qw"].numel(), output)
            ),
        },
    ),
}


def has_packed_weights(name: str) -> bool:
    return name in _WEIGHTS


def weight_bytes(a: Arguments, output: Any) -> int:
    """The size of the weights that an operator reads from a packed object."""
    name = a["operator"]
    is_half = "fp16" in name or a.get("dtype") == torch.float16
    return (_WEIGHTS[name](a, output) or 0) * (a[0].element_size() if "mkldnn" in name else 2 if is_half else 1)
