"""FLOPs of convolutions."""

from math import prod
from typing import Any

from torch import Tensor

from benchsuite.profiler.capture.flops.formula import Arguments, Formula, table
from benchsuite.profiler.capture.torch_private import dispatcher


def _apply(weight: Tensor, positions: Tensor) -> int:
    """`positions` is the output. A transposed convolution applies the kernel for each element of its input instead."""
    return 2 * positions.numel() * prod(weight.shape[1:])


def apply_packed(weight_elements: int, positions: Tensor) -> int:
    """The same for a weight whose dimensions are in the library's own order. `positions` has a batch dimension."""
    return 2 * weight_elements * positions.size(0) * prod(positions.shape[2:])


def _convolution(a: Arguments, output: Tensor) -> int:
    return _apply(a["weight"], a[0] if a.get("transposed") or "transpose" in a["operator"] else output)


def _convolution_backward(a: Arguments, output: Any) -> int:
    transposed = a.get("transposed") or "transpose" in a["operator"]
    positions = a["input" if "input" in a else "self"] if transposed else a["grad_output"]
    wanted = a.get("output_mask") or [gradient is not None for gradient in output]
    return _apply(a["weight"], positions) * int(sum(wanted[:2]))


def _deformable_backward(a: Arguments, _: Any) -> int:
    inputs, weight, offset, mask, *_ = dispatcher.needed_gradients(a["operator"]) or [True] * 4
    return _apply(a["weight"], a["grad"]) * (weight + (inputs or offset or mask))


def _onednn_convolution(a: Arguments, output: Tensor) -> int:
    return apply_packed(a["W"].numel(), a["X"] if "transpose" in a["operator"] else output)


FORMULAS: dict[str, Formula] = {
    **table(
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
    **table(
        "mkldnn",
        {"_convolution_pointwise _convolution_pointwise_ _convolution_transpose_pointwise": _onednn_convolution},
    ),
    "torchvision::deform_conv2d": _convolution,
    "torchvision::_deform_conv2d_backward": _deformable_backward,
}
