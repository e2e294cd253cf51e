"""Every kind of attention counts as plain attention on each of its sequences."""

from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F
from counted import forward_flops, training_flops
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchsuite.profiler.capture.flops import flops_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
aten = torch.ops.aten
lengths = st.lists(st.tuples(st.integers(1, 6), st.integers(1, 6)), min_size=1, max_size=3)


@sdpa_kernel(SDPBackend.MATH)
def plain(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)


def one_by_one(queries, keys, values):
    """Each operand is a list of tensors of shape (length, heads, head size)."""
    return [plain(*(x.transpose(0, 1) for x in qkv)) for qkv in zip(queries, keys, values, strict=True)]


@pytest.mark.slow
def test_flex_attention_counts_in_full_and_keeps_its_result():
    q, k, v, bias = torch.randn(2, 4, 8, 16), torch.randn(2, 2, 12, 16), torch.randn(2, 2, 12, 32), torch.randn(12)
    mask, outputs = create_block_mask(lambda b, h, i, j: i >= j, None, None, 8, 12, device="cpu"), []

    def attend():
        outputs.append(flex_attention(q, k, v, lambda score, b, h, i, j: score + bias[j], mask, enable_gqa=True))

    attend()
    assert forward_flops(attend) == forward_flops(plain, q, k, v)
    assert torch.equal(*outputs)


@given(lengths)
def test_jagged_attention(lengths):
    q = [torch.randn(n, 2, 8, requires_grad=True) for n, _ in lengths]
    k = [torch.randn(n, 2, 8, requires_grad=True) for _, n in lengths]

    def jagged():
        queries, keys = (torch.nested.as_nested_tensor(x, layout=torch.jagged).transpose(1, 2) for x in (q, k))
        return F.scaled_dot_product_attention(queries, keys, keys).values()

    assert training_flops(jagged) == training_flops(one_by_one, q, k, k)


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
@torch.inference_mode()
def test_nested_attention_in_inference_mode(layout):
    sequences = [torch.randn(3, 2, 8), torch.randn(5, 2, 8)]
    x = torch.nested.nested_tensor(sequences, layout=layout).transpose(1, 2)
    x = x.contiguous() if layout == torch.strided else x
    assert forward_flops(F.scaled_dot_product_attention, x, x, x) == forward_flops(one_by_one, *[sequences] * 3)


def by_formula(operator, **arguments):
    return flops_of(operator._schema.name, operator, (), arguments, None)


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
@given(lengths)
def test_gpu_kernels_for_sequences_that_lie_end_to_end(kernel, lengths):
    q = [torch.randn(n, 4, 8, requires_grad=True) for n, _ in lengths]
    k, v = ([torch.randn(n, 2, width, requires_grad=True) for _, n in lengths] for width in (8, 16))
    arguments = {"query": torch.cat(q), "key": torch.cat(k), "value": torch.cat(v)}
    prefix = "cum_seq"
    if kernel == "efficient":
        arguments, prefix = {name: x[None] for name, x in arguments.items()}, "cu_seqlens"
    for name, sequences in (("q", q), ("k", k)):
        arguments[f"{prefix}_{name}"] = torch.tensor([0, *accumulate(map(len, sequences))])
    operators = (getattr(aten, f"_{kernel}_attention_{phase}").default for phase in ("forward", "backward"))
    assert tuple(by_formula(each, **arguments) for each in operators) == training_flops(one_by_one, q, k, v)


def test_a_gpu_kernel_for_a_dense_batch_counts_the_keys_in_use():
    q, k, flash = torch.randn(2, 3, 4, 8), torch.randn(2, 9, 4, 8), aten._flash_attention_forward.default
    assert by_formula(flash, query=q, key=k, value=k) == forward_flops(one_by_one, q, k, k)
    used = [k[0, :5], k[1, :2]]
    in_use = by_formula(flash, query=q, key=k, value=k, seqused_k=torch.tensor([5, 2]))
    assert in_use == forward_flops(one_by_one, q, used, used)


def test_a_backward_kernel_that_the_user_s_own_function_calls():
    class FlashAttention(torch.autograd.Function):
        @staticmethod
        def forward(context, unused, x):
            context.saved = x, *aten._scaled_dot_product_flash_attention_for_cpu(x, x, x)
            return context.saved[1].clone()

        @staticmethod
        def backward(context, gradient):
            x, *outputs = context.saved
            return None, sum(
                aten._scaled_dot_product_flash_attention_for_cpu_backward(gradient, x, x, x, *outputs, 0, False)
            )

    x = torch.randn(1, 2, 4, 8, requires_grad=True)
    assert training_flops(FlashAttention.apply, torch.ones(1), x) == training_flops(plain, x, x, x)


@pytest.mark.slow
def test_onnx_attention_with_cached_keys():
    q, k, past = torch.randn(2, 4, 3, 8), torch.randn(2, 2, 3, 8), torch.randn(2, 2, 5, 8)
    keys = torch.cat([past, k], 2)
    assert forward_flops(torch.onnx.ops.attention, q, k, k, None, past, past) == forward_flops(plain, q, keys, keys)
