"""What CUDA's kernels allocate, where that differs from the meta device and from the general code of torch."""

import os
from collections.abc import Callable
from functools import partial
from math import ceil, gcd
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.nn.functional import pad

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
MAX_FLASH_HEAD, MAX_SORTED_IN_PLACE = 256, 4096
# Those of an A100.
PROCESSORS, PROCESSOR_THREADS, WARP_SIZE = 108, 2048, 32
REDUCING_THREADS = 512
_ATTENTION_BACKWARDS = [f"aten::_scaled_dot_product_{kind}_attention_backward" for kind in ("flash", "efficient")]
# The values that cuDNN keeps for backward, for each element of each layer's output.
_KEPT_BY_RNN = {"lstm": 6, "gru": 5, "rnn_tanh": 2, "rnn_relu": 2}
RNN_NOTE = "cuDNN does not publish what a recurrent layer keeps for backward. It is taken to be its gates and states."
_PRODUCTS = {"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm", "aten::mv", "aten::addmv", "aten::dot"}
_CONVOLUTIONS = {"aten::convolution": slice(2), "aten::convolution_backward": slice(3)}
# These first copy each of so many tensor arguments, unless it is contiguous.
_WANT_CONTIGUOUS = {
    "aten::native_layer_norm": 1,
    "aten::native_layer_norm_backward": 2,
    "aten::_softmax": 1,
    "aten::_log_softmax": 1,
    "aten::_softmax_backward_data": 2,
    "aten::_log_softmax_backward_data": 2,
    "aten::embedding_dense_backward": 1,
}


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Chooses the kernel as torch does on a GPU from Ampere on."""
    tensors, switches = (query, key, value), torch.backends.cuda
    can_fuse = all(each.dim() == 4 and each.stride(-1) == 1 and each.size(0) == query.size(0) for each in tensors)
    heads_fit = can_fuse and all(each.size(1) == query.size(1) for each in tensors)
    has_groups = can_fuse and enable_gqa
    if torch.__version__ >= "2.14":  # Both kernels then take groups of heads, or one head for all keys and values.
        heads_fit |= has_groups or (can_fuse and key.size(1) == value.size(1) == 1)
    if (
        switches.flash_sdp_enabled()
        and (heads_fit or has_groups)
        and attn_mask is None
        and query.dtype in _HALVES
        and query.size(-1) == value.size(-1) <= MAX_FLASH_HEAD
        and not (is_causal and query.size(-2) != key.size(-2))
    ):
        return aten._scaled_dot_product_flash_attention(*tensors, dropout_p, is_causal, scale=scale)[0]
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), query.new_full((), -torch.inf))
    alignment = 8 if query.dtype in _HALVES else 4
    if (
        switches.mem_efficient_sdp_enabled()
        and heads_fit
        and query.dtype != torch.float64
        and query.size(-1) % alignment == value.size(-1) % alignment == 0
    ):
        if attn_mask is not None:
            length = attn_mask.size(-1)
            if attn_mask.stride(-1) != 1 or any(stride % 8 for stride in attn_mask.stride()[:-1]):
                attn_mask = pad(attn_mask, (0, 8 - length % 8))[..., :length]
            attn_mask = attn_mask.expand(*query.shape[:3], key.size(2))
        for_backward = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        efficient = aten._scaled_dot_product_efficient_attention
        return efficient(*tensors, attn_mask, for_backward, dropout_p, is_causal, scale=scale)[0]
    math = aten._scaled_dot_product_attention_math
    return math(*tensors, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


def softmax(kernel: Any, tensor: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    """CUDA's kernel reads fp16 and writes fp32, without a copy."""
    if tensor.dtype == torch.float16 and dtype == torch.float32:
        return kernel(tensor, dim, True)
    return kernel(tensor.to(dtype or tensor.dtype), dim, False)


class _Recurrent(torch.autograd.Function):
    """All layers and time steps in one call, as in cuDNN."""

    @staticmethod
    def forward(context: Any, shape: tuple[int, ...], kept: int, states: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        output = tensors[0].new_empty(shape)
        context.save_for_backward(*tensors, output, output.new_empty(kept * output.numel()))
        return output, *map(torch.empty_like, tensors[1 : 1 + states])

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *map(torch.empty_like, context.saved_tensors[:-2])


def recurrent(kind: str, note: Callable[[str], None], sequences: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """The arguments are those of either overload of aten::lstm or aten::gru."""
    is_packed = not isinstance(args[2], bool)
    first, weights, _, layers, _, is_training, is_bidirectional = args[is_packed : is_packed + 7]
    states = first if kind == "lstm" else [first]
    tensors = [sequences, *states, *weights]
    if torch.is_autocast_enabled("cuda"):
        tensors = [each.half() for each in tensors]
    note(RNN_NOTE)
    shape = *sequences.shape[:-1], states[0].size(-1) * (1 + is_bidirectional)
    outputs: tuple[Tensor, ...] = _Recurrent.apply(
        shape, _KEPT_BY_RNN[kind] * layers * is_training, len(states), *tensors
    )
    return outputs


def composites(note: Callable[[str], None]) -> dict[Any, Callable[..., Any]]:
    """The operators whose general code has a branch for CUDA, with what that branch does."""
    recurrents = {getattr(aten, kind): partial(recurrent, kind, note) for kind in _KEPT_BY_RNN}
    return {
        aten.scaled_dot_product_attention.default: attention,
        aten.softmax.int: partial(softmax, aten._softmax),
        aten.log_softmax.int: partial(softmax, aten._log_softmax),
        **{overload: run for packet, run in recurrents.items() for overload in (packet.input, packet.data)},
    }


# The general code of these calls several other operators, but CUDA has one kernel.
FUSED = ("_fused_rms_norm", "silu_backward", "mish_backward")


def _grouped_product(left: Tensor, right: Tensor, offsets: Tensor | None = None, *_: Any) -> Tensor:
    """torch's own meta kernel refuses fp32. How the tokens are divided among the experts changes no shape."""
    groups = (len(left if offsets is None else offsets),) if left.dim() == right.dim() else ()
    return left.new_empty(*groups, left.size(-2), right.size(-1))


def _ctc_loss(log_probs: Tensor, targets: Tensor, _: Any, target_lengths: Any, *__: Any) -> tuple[Tensor, Tensor]:
    steps, batch = log_probs.shape[:2]
    longest = targets.size(-1) if isinstance(target_lengths, Tensor) else max(target_lengths)
    return log_probs.new_empty(batch), log_probs.new_empty(batch, steps, 2 * longest + 1)


def _layout_for(*tensors: Tensor) -> torch.memory_format:
    """A convolution works in the channels-last format if its input or its weight has it."""
    formats = {suggest_memory_format(each) for each in tensors} - {torch.contiguous_format}
    return formats.pop() if formats and tensors[0].dtype != torch.float64 else torch.contiguous_format


def _convolution(images: Tensor, weight: Tensor, *args: Any) -> Tensor:
    return torch.empty_like(aten.convolution(images, weight, *args), memory_format=_layout_for(images, weight))


def _convolution_backward(gradient: Tensor, images: Tensor, weight: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
    *gradients, of_bias = aten.convolution_backward(gradient, images, weight, *args)
    layout = _layout_for(images, weight)
    return *(each if each is None else torch.empty_like(each, memory_format=layout) for each in gradients), of_bias


META_KERNELS: dict[str, Callable[..., Any]] = {
    "aten::convolution": _convolution,
    "aten::convolution_backward": _convolution_backward,
    "aten::_grouped_mm": _grouped_product,
    "aten::_ctc_loss": _ctc_loss,
    "aten::_ctc_loss_backward": lambda _, log_probs, *__: torch.empty_like(log_probs),
    "aten::_use_cudnn_ctc_loss": lambda *_: False,
    "aten::_use_miopen_ctc_loss": lambda *_: False,
    "aten::_has_compatible_shallow_copy_type": lambda *_: True,
}


def keeps_cublas_workspace() -> bool:
    """A torch that has this variable frees the workspace after each product, unless the variable is set."""
    variable, function = "TORCH_CUBLAS_WORKSPACE_CACHE", getattr(torch.backends.cuda, "blas_workspace_size", None)
    return variable not in str(function.__doc__) or os.environ.get(variable) == "1"


def uses_cublas(name: str) -> bool:
    return name in _PRODUCTS


def _suits_cublas(matrix: Tensor) -> bool:
    """Its rows or its columns must be contiguous."""
    (rows, columns), (row_stride, column_stride) = matrix.shape[-2:], matrix.stride()[-2:]
    return (column_stride == 1 and (row_stride >= columns or rows == 1)) or (
        row_stride == 1 and (column_stride >= rows or columns == 1)
    )


def _sum_buffer_bytes(rows: Tensor, sums: Tensor) -> int:
    """Of ATen/native/cuda/Reduce.cuh, for a sum over the outer dimensions, such as the gradient of a bias."""
    outputs = sums.numel()
    if outputs < 2 or not rows.is_contiguous() or rows.shape[-1] != outputs:
        return 0
    at_once = gcd(outputs, 4)
    threads, columns = REDUCING_THREADS // at_once, outputs // at_once
    width = min(1 << columns.bit_length() - 1, WARP_SIZE)
    each_thread = ceil(rows.numel() // outputs / (threads // width))
    blocks, wanted = ceil(columns / width), PROCESSORS * PROCESSOR_THREADS // threads
    if each_thread < 256 or blocks > wanted:
        return 0
    parts = max(min(ceil(wanted / blocks), ceil(each_thread / 16)), ceil(each_thread / 256))
    return max(rows.element_size(), 4) * outputs * parts * width * at_once if parts > 1 else 0


class Brief(int):
    """The size of a buffer that is freed before the next one is made."""


def scratch_bytes(name: str, inputs: list[Tensor], output: Any) -> list[int]:
    """The buffers that a kernel makes and frees again. cuDNN's workspaces are not known."""
    if name == "aten::sum" and inputs[0].dtype not in (output.dtype, *_HALVES):  # Such as a count of bools.
        return [inputs[0].numel() * output.element_size()]
    if name == "aten::sum":
        return [_sum_buffer_bytes(inputs[0], output)]
    if name == "aten::sort" and inputs[0].dim() and inputs[0].size(-1) > MAX_SORTED_IN_PLACE:
        return [8 * inputs[0].numel(), 8 * inputs[0].numel(), inputs[0].nbytes]  # Indices twice, and the keys.
    if name in _ATTENTION_BACKWARDS:  # The gradient of the query is summed in fp32.
        gradient, query, key, value = inputs[:4]
        groups = query.size(1) // key.size(1)  # Those of shared heads are first computed for each head.
        _, heads, _, width = gradient.shape
        copy = [] if heads == 1 or gradient.stride()[1:] == (width, heads * width, 1) else [gradient.nbytes]
        shared = [groups * each.nbytes for each in (key, value) if groups > 1]
        if "efficient" not in name:
            return [*copy, *shared, 4 * query.numel()]
        # In fp32, the output is first multiplied by its gradient. Each tile of the sum has a lock.
        product = Brief(gradient.nbytes if gradient.dtype == torch.float32 else 0)
        return [*copy, *shared, product, 4 * query.numel() + 16 * ceil(query.numel() / 64**2)]
    copied: list[Tensor] = []
    if name in _PRODUCTS:
        copied = [each for each in inputs[-2:] if each.dim() > 1 and not _suits_cublas(each)]
    elif name in _WANT_CONTIGUOUS:
        copied = [each for each in inputs[: _WANT_CONTIGUOUS[name]] if not each.is_contiguous()]
    elif name in _CONVOLUTIONS:
        tensors = inputs[_CONVOLUTIONS[name]]
        layout = _layout_for(*tensors[-2:])
        copied = [each for each in tensors if not each.is_contiguous(memory_format=layout)]
    return [each.numel() * each.element_size() for each in copied]
