"""FLOPs of single operators: 2 per multiply-add of a matrix product, convolution, attention or recurrent cell."""

import re
from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor

from benchsuite.profiler.capture.torch_private import dispatcher

Arguments = dict[str, Any]
Formula = Callable[[Arguments, Any], int]


def _product(left: str, right: str) -> Formula:
    """Each element of the left operand is multiplied once for each column of the right one."""

    def formula(a: Arguments, _: Any) -> int:
        return int(2 * a[left].numel() * (a[right].shape[-1] if a[right].dim() > 1 else 1))

    return formula


def _grouped_product(a: Arguments, _: Any) -> int:
    """Offsets split a 2-D operand among the groups. Only two 3-D operands give a full product for each group."""
    left, right = a["self"], a["mat2"]
    return int(2 * prod(left.shape if right.dim() == 3 else left.shape[-2:]) * right.size(-1))


def _outer_product(_: Arguments, output: Tensor) -> int:
    return 2 * output.numel()


def _linear(a: Arguments, _: Any) -> int:
    return int(2 * a["input"].numel() * (a["weight"].size(0) if a["weight"].dim() > 1 else 1))


def _linear_backward(a: Arguments, _: Any) -> int:
    return int(2 * a["self"].numel() * a["weight"].size(0) * sum(a["output_mask"][:2]))


def _convolution(a: Arguments, output: Tensor) -> int:
    # A transposed convolution applies the kernel once for each element of its input, not of its output.
    positions = a["input"] if a["transposed"] else output
    return int(2 * positions.numel() * prod(a["weight"].shape[1:]))


def _convolution_backward(a: Arguments, _: Any) -> int:
    return _convolution(a, a["grad_output"]) * int(sum(a["output_mask"][:2]))


def _attention_products(a: Arguments) -> tuple[int, int]:
    """FLOPs of queries times keys, and of weights times values. This also holds for grouped-query attention."""
    query, key, value = a["query"], a["key"], a["value"]
    if query.is_nested:
        pairs = sum(q.size(0) * q.size(1) * k.size(1) for q, k in zip(query.unbind(), key.unbind(), strict=True))
    else:
        pairs = prod(query.shape[:-1]) * key.size(-2)
    return 2 * pairs * query.size(-1), 2 * pairs * value.size(-1)


def _attention(a: Arguments, _: Any) -> int:
    return sum(_attention_products(a))


def _attention_backward(a: Arguments, _: Any) -> int:
    """Count only the needed gradients, although a fused kernel also recomputes the weights and all three gradients."""
    scores, mixing = _attention_products(a)
    query, key, value, *bias = dispatcher.needed_gradients()
    return mixing * (value + (query or key or any(bias))) + scores * (query + key)


def _lengths(batch: Tensor) -> list[int]:
    return [sequence.size(0) for sequence in batch.unbind()]


def _multi_head(query: Tensor, key: Tensor, width: int) -> int:
    """Four projections, and attention."""
    lengths = zip(_lengths(query), _lengths(key), strict=True)
    return sum(4 * width * width * (queries + keys) + 4 * queries * keys * width for queries, keys in lengths)


def _fused_multi_head(a: Arguments, _: Any) -> int:
    return _multi_head(a["query"], a["key"], a["embed_dim"])


def _fused_encoder_layer(a: Arguments, _: Any) -> int:
    feed_forward = 2 * sum(_lengths(a["src"])) * (a["ffn_weight_1"].numel() + a["ffn_weight_2"].numel())
    return _multi_head(a["src"], a["src"], a["embed_dim"]) + int(feed_forward)


def _tokens(a: Arguments) -> int:
    return int(prod(a["input"].shape[:-1]))


def _recurrent_steps_back(a: Arguments, initial_state: Tensor, state_needs_gradient: bool) -> int:
    """The steps that pass a gradient back. A sequence's first step does so only if the initial state needs one."""
    return _tokens(a) - (0 if state_needs_gradient else initial_state.size(-2))


def _onednn_rnn(a: Arguments, _: Any) -> int:
    return int(2 * _tokens(a) * (a["weight0"].numel() + a["weight1"].numel()))


def _onednn_rnn_backward(a: Arguments, _: Any) -> int:
    inputs, input_weight, state_weight, _, _, state, _ = dispatcher.needed_gradients()
    through_input = _tokens(a) * (inputs + input_weight)
    through_state = _tokens(a) * state_weight + _recurrent_steps_back(a, a["hx_"], state)
    return int(2 * (through_input * a["weight1"].numel() + through_state * a["weight2"].numel()))


def _cudnn_rnn(a: Arguments, _: Any) -> int:
    return int(2 * _tokens(a) * sum(weight.numel() for weight in a["weight"] if weight.dim() == 2))


def _cudnn_rnn_backward(a: Arguments, _: Any) -> int:
    inputs, state, _, weights = a["output_mask"]
    stride = a["weight_stride0"]
    first_layer = a["weight"][::stride][: 2 if a["bidirectional"] else 1]
    state_weights = a["weight"][1::stride]
    flops = _cudnn_rnn(a, None) * (1 + weights)
    if not inputs:
        flops -= 2 * _tokens(a) * sum(weight.numel() for weight in first_layer)
    skipped = _tokens(a) - _recurrent_steps_back(a, a["hx"], state)
    return int(flops - 2 * skipped * sum(weight.numel() for weight in state_weights))


_FUSED_ATTENTION = [
    f"_scaled_dot_product_{kind}"
    for kind in (
        "flash_attention",
        "flash_attention_for_cpu",
        "efficient_attention",
        "cudnn_attention",
        "fused_attention_overrideable",
    )
]
_BY_NAME: dict[str, Formula] = {
    **dict.fromkeys(["mm", "bmm", "_int_mm", "_scaled_mm"], _product("self", "mat2")),
    **dict.fromkeys(["addmm", "addmm_", "_addmm_activation"], _product("mat1", "mat2")),
    **dict.fromkeys(["baddbmm", "baddbmm_", "addbmm", "addbmm_"], _product("batch1", "batch2")),
    **dict.fromkeys(["addmv", "addmv_"], _product("mat", "vec")),
    **dict.fromkeys(["addr", "addr_"], _outer_product),
    "_grouped_mm": _grouped_product,
    "mv": _product("self", "vec"),
    "dot": _product("self", "tensor"),
    "vdot": _product("self", "other"),
    "linear": _linear,
    "linear_backward": _linear_backward,
    **dict.fromkeys(["convolution", "_convolution", "convolution_overrideable"], _convolution),
    **dict.fromkeys(["convolution_backward", "convolution_backward_overrideable"], _convolution_backward),
    **dict.fromkeys([*_FUSED_ATTENTION, "_scaled_dot_product_attention_math_for_mps"], _attention),
    **dict.fromkeys([f"{name}_backward" for name in _FUSED_ATTENTION], _attention_backward),
    "_native_multi_head_attention": _fused_multi_head,
    "_transformer_encoder_layer_fwd": _fused_encoder_layer,
    "mkldnn_rnn_layer": _onednn_rnn,
    "mkldnn_rnn_layer_backward": _onednn_rnn_backward,
    **dict.fromkeys(["_cudnn_rnn", "miopen_rnn"], _cudnn_rnn),
    **dict.fromkeys(["_cudnn_rnn_backward", "miopen_rnn_backward"], _cudnn_rnn_backward),
}
FORMULAS = {f"aten::{name}": formula for name, formula in _BY_NAME.items()}

# Operators without matrix products are recognised by a tag or by a word in their name. Any other operator without a
# formula is reported as not counted, so a new torch operator never silently counts as 0.
_PLAIN_TAGS = {"pointwise", "reduction", "inplace_view", "view_copy"}
_PLAIN_WORDS = frozenset(
    """
    abs add addcdiv addcmul all amax amin aminmax amp and any arange argmax argmin argsort assert bernoulli bincount
    bucketize cat cell choice clamp clone complex copy count cummax cummin cumprod cumsum detach diag diagonal div
    dropout elu embedding empty entropy eq equal exp exponential eye fill flatten flip floor foreach full gather ge
    gelu glu grid gt hardsigmoid hardswish hardtanh histc im2col col2im index interleave is isin kthvalue le lerp lift
    linspace log logcumsumexp logspace loss lt mask masked max mean median min mish mode mul multinomial ne neg nested
    nonzero norm normal ones or pad padded pad1d pad2d pad3d pin polar pool pool1d pool2d pool3d pow prelu put rand
    randint randn random randperm record relu repeat resize roll scalar scatter searchsorted select sequence set shuffle
    sigmoid silu size slice softmax softplus sort split sqrt stack std sub sum take tanh topk trace tril triu unfold
    uniform unique unique2 unpool2d unshuffle upsample var view where zero zeros adam adamw adagrad sgd loss2d window
    """.split()  # noqa: SIM905
)
_PLAIN_IN_LIBRARIES = re.compile(r"nms|roi_(align|pool)|rnnt_loss")
_PRODUCT_WORDS = re.compile(r"(^|_)\w*mm(_|$)|matmul|conv(?!ert)|attention|linalg_(?!vector)|matrix|fft|dist")


def has_no_products(operator: Any) -> bool:
    namespace, _, name = dispatcher.operator_name(operator).partition("::")
    if namespace != "aten":
        if namespace in ("torchvision", "torchaudio"):
            return bool(_PLAIN_IN_LIBRARIES.search(name))
        return namespace in ("profiler", "prim", "c10d", "_c10d_functional")
    if operator.is_view or any(tag.name in _PLAIN_TAGS for tag in operator.tags):
        return True
    return not _PRODUCT_WORDS.search(name) and not _PLAIN_WORDS.isdisjoint(name.split("_"))


def is_sparse(tensor: Tensor) -> bool:
    """The formulas are for dense operands."""
    return tensor.layout not in (torch.strided, torch.jagged) and not tensor.is_mkldnn
