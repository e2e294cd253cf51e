"""FLOPs of fused attention. Every query meets every key of its sequence, whatever the mask."""

from collections.abc import Callable
from itertools import pairwise
from math import prod
from typing import Any

from torch import Tensor

from benchsuite.profiler.capture.flops.formula import Arguments, Formula, read_values, table
from benchsuite.profiler.capture.torch_private import dispatcher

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


def _forward(scores_of: _Scores) -> Formula:
    def formula(a: Arguments, _: Any) -> int | None:
        scores = scores_of(a)
        return None if scores is None else 2 * scores * (a["query"].size(-1) + a["value"].size(-1))

    return formula


def _backward(scores_of: _Scores) -> Formula:
    """Count only the needed gradients, although a fused kernel also recomputes the weights and all three gradients."""

    def formula(a: Arguments, _: Any) -> int | None:
        scores = scores_of(a)
        query, key, value, *bias = dispatcher.needed_gradients(a["operator"]) or [True] * 3
        width = a["value"].size(-1) * (value + (query or key or any(bias))) + a["query"].size(-1) * (query + key)
        return None if scores is None else 2 * scores * width

    return formula


def _triton_attention(a: Arguments, output: Any) -> int | None:
    return _forward(_heads_first)({"query": a[0], "key": a[1], "value": a[2]}, output)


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


_KERNELS = (
    "flash_attention",
    "flash_attention_for_cpu",
    "efficient_attention",
    "cudnn_attention",
    "fused_attention_overrideable",
)
FORMULAS = {
    **{f"aten::_scaled_dot_product_{kernel}": _forward(_heads_first) for kernel in _KERNELS},
    **{f"aten::_scaled_dot_product_{kernel}_backward": _backward(_heads_first) for kernel in _KERNELS},
    **table(
        "aten",
        {
            "_scaled_dot_product_attention_math_for_mps": _forward(_heads_first),
            "_flash_attention_forward _flash_attention_forward_no_dropout_inplace": _forward(_tokens_first),
            "_efficient_attention_forward": _forward(_tokens_first),
            "_flash_attention_backward _efficient_attention_backward": _backward(_tokens_first),
            "_cudnn_attention_forward": _forward(_cudnn_scores),
            "_cudnn_attention_backward": _backward(_cudnn_scores),
            "_triton_scaled_dot_attention": _triton_attention,
            "_native_multi_head_attention _triton_multi_head_attention": _fused_multi_head,
            "_transformer_encoder_layer_fwd": _fused_encoder_layer,
        },
    ),
    **table("torch_attn", {"_varlen_attn _varlen_attn_out": _forward(_tokens_first)}),
    "torch_attn::_varlen_attn_backward": _backward(_tokens_first),
    "higher_order::flex_attention": _forward(_heads_first),
    "higher_order::flex_attention_backward": _backward(_heads_first),
    "onnx::Attention": _onnx_attention,
}
