"""FLOPs of fused recurrent layers."""

from collections.abc import Sequence
from math import prod
from typing import Any

from torch import Tensor

from benchsuite.profiler.capture.flops.formula import Arguments, table
from benchsuite.profiler.capture.torch_private import dispatcher


def _tokens(a: Arguments) -> int:
    return int(prod(a["input"].shape[:-1]))


def _steps_back(a: Arguments, initial_state: Tensor, state_needs_gradient: bool) -> int:
    """The steps that pass a gradient back. A sequence's first step does so only if the initial state needs one."""
    return _tokens(a) - (0 if state_needs_gradient else initial_state.size(-2))


def _onednn(a: Arguments, _: Any) -> int:
    return int(2 * _tokens(a) * (a["weight0"].numel() + a["weight1"].numel()))


def _onednn_backward(a: Arguments, _: Any) -> int:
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


def _cudnn_backward(a: Arguments, _: Any) -> int:
    inputs, state, _, weights = a["output_mask"]
    return _all_layers_backward(a, a["weight"], a["weight_stride0"], a["hx"], [inputs, state, weights])


def _mps_backward(a: Arguments, _: Any) -> int:
    inputs, state, _, *weights = dispatcher.needed_gradients(a["operator"]) or [True] * 4
    stride = 4 if a["has_biases"] else 2
    return _all_layers_backward(a, a["params"], stride, a["hx"][0], [inputs, state, any(weights)])


FORMULAS = table(
    "aten",
    {
        "mkldnn_rnn_layer": _onednn,
        "mkldnn_rnn_layer_backward": _onednn_backward,
        "_cudnn_rnn miopen_rnn": lambda a, _: _all_layers(a, a["weight"]),
        "_cudnn_rnn_backward miopen_rnn_backward": _cudnn_backward,
        "_lstm_mps": lambda a, _: _all_layers(a, a["params"]),
        "lstm_mps_backward": _mps_backward,
    },
)
