"""Counts an operator's FLOPs from the shapes that a trace recorded, by the rules of `capture/formulas.py`."""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from math import prod

Shapes = list[list[int]]
# Takes the shape of each argument, and the text of each argument that is no tensor.
Formula = Callable[[Shapes, list[str]], int]
# An operator with such a name has products. It is named as not counted, unless a formula counts one inside it.
_HAS_PRODUCTS = re.compile(
    r"attention|attn|gemm|matmul|(^|_)(\w?mm|conv\w*d|rnn|lstm|gru|linear|moe|fft)(_|$)|^triton_tem"
)


def _product(left: int) -> Formula:
    """The right operand follows the left one. If it is a vector, it adds no dimension."""

    def formula(shapes: Shapes, _: list[str]) -> int:
        right = shapes[left + 1]
        return 2 * prod(shapes[left]) * (right[-1] if len(right) > 1 else 1)

    return formula


def _convolution(shapes: Shapes, values: list[str]) -> int:
    (batch, _, *sizes), weight = shapes[:2]
    if values[6] == "True":  # A transposed convolution applies its kernel for each element of its input.
        return 2 * prod(shapes[0]) * prod(weight[1:])
    stride, padding, dilation = ((json.loads(text) * len(sizes))[: len(sizes)] for text in values[3:6])
    outputs = (
        (size + 2 * pad - gap * (kernel - 1) - 1) // step + 1
        for size, kernel, step, pad, gap in zip(sizes, weight[2:], stride, padding, dilation, strict=True)
    )
    return 2 * batch * int(prod(outputs)) * prod(weight)


def _convolution_backward(shapes: Shapes, values: list[str]) -> int:
    gradients = sum(json.loads(values[10].lower())[:2])
    return 2 * prod(shapes[values[7] == "True"]) * prod(shapes[2][1:]) * int(gradients)


def _attention(first: int, products: int) -> Formula:
    def formula(shapes: Shapes, _: list[str]) -> int:
        query, key, value = shapes[first : first + 3]
        return 2 * products * prod(query[:-1]) * key[-2] * (query[-1] + value[-1])

    return formula


_KERNELS = ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
FORMULAS: dict[str, Formula] = {
    **{f"aten::{name}": _product(0) for name in ("mm", "bmm", "mv", "dot", "_int_mm", "_scaled_mm")},
    **{
        f"aten::{name}": _product(1) for name in ("addmm", "addmm_", "baddbmm", "baddbmm_", "addbmm", "addmv", "addmv_")
    },
    "aten::_addmm_activation": _product(1),
    "aten::mkldnn_rnn_layer": lambda shapes, _: 2 * prod(shapes[0][:-1]) * (prod(shapes[1]) + prod(shapes[2])),
    "aten::convolution": _convolution,
    "aten::_convolution": _convolution,
    "aten::convolution_backward": _convolution_backward,
    **{f"aten::_scaled_dot_product_{kernel}": _attention(0, 1) for kernel in _KERNELS},
    **{f"aten::_scaled_dot_product_{kernel}_backward": _attention(1, 2) for kernel in _KERNELS},
}


@lru_cache(4096)
def has_products(name: str) -> bool:
    is_node = name.startswith(("autograd::", "torch::")) or ("::" not in name and not name.startswith("triton_"))
    return name in FORMULAS or (not is_node and bool(_HAS_PRODUCTS.search(name.rpartition("::")[2])))


@lru_cache(65536)
def flops_of(name: str, shapes: bytes, values: bytes) -> int | None:
    """None if there is no formula, or if the trace lacks what it needs."""
    try:
        dimensions = json.loads(shapes)
        flops = FORMULAS[name](dimensions, json.loads(values or b"[]"))
    except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError):
        return None
    return flops if type(flops) is int and 0 <= flops < 2**63 and any(dimensions) else None
