"""FLOPs of the operators that only a CUDA device has, real or null."""

import pytest
import torch
import torch.nn.functional as F
from counted import forward_flops, training_flops, uncounted
from spins import CUDA
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.attention.varlen import varlen_attn

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::UserWarning")]
LENGTHS = [3, 8, 5]


@sdpa_kernel(SDPBackend.MATH)
def plain(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


def half(*shape, grad=True):
    return torch.randn(shape, device=CUDA, dtype=torch.float16, requires_grad=grad)


def on_each_sequence():
    sequences = [torch.randn(2, length, 16, requires_grad=True) for length in LENGTHS]
    return training_flops(lambda: [plain(x, x, x) for x in sequences])


def offsets():
    return torch.tensor([0, *LENGTHS]).cumsum(0).int().to(CUDA)


@pytest.mark.parametrize("needs", [(True, True, True), (False, False, True), (True, False, False)])
def test_flex_attention_in_training(needs):
    operands = [half(1, 2, 16, 16, grad=grad) for grad in needs]
    assert training_flops(flex_attention, *operands) == training_flops(plain, *operands)


def test_attention_on_sequences_of_different_lengths():
    x, ends = half(sum(LENGTHS), 2, 16), offsets()
    assert training_flops(lambda: varlen_attn(x, x, x, ends, ends, 8, 8)) == on_each_sequence()


@pytest.mark.parametrize("backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])
def test_jagged_attention(backend):
    values, ends = half(sum(LENGTHS), 2, 16), offsets()

    def attend():
        x = torch.nested.nested_tensor_from_jagged(values, ends, min_seqlen=3, max_seqlen=8).transpose(1, 2)
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(x, x, x).values()

    assert training_flops(attend) == on_each_sequence()


def test_an_affine_grid_counts_as_on_the_cpu():
    def flops(device):
        return training_flops(F.affine_grid, torch.ones(2, 2, 3, device=device, requires_grad=True), (2, 1, 4, 5), True)

    assert flops(CUDA) == flops("cpu")


def test_int4_weights():
    x, scales = torch.ones(4, 128, device=CUDA, dtype=torch.bfloat16), torch.ones(4, 16, 2, device=CUDA).bfloat16()
    packed = torch._convert_weight_to_int4pack(torch.zeros(16, 64, device=CUDA, dtype=torch.uint8), 2)
    assert forward_flops(torch._weight_int4pack_mm, x, packed, 32, scales) == 2 * 4 * 128 * 16


def test_the_user_s_own_cuda_graph_is_named_as_not_counted():
    x, graph = half(8, 8, grad=False), torch.cuda.CUDAGraph()
    x @ x
    with torch.cuda.graph(graph):
        x @ x
    assert uncounted(lambda: graph.replay() or x) == {"cuda::graph_replay"}


def test_a_triton_kernel_is_named_as_not_counted():
    import triton
    import triton.language as tl

    @triton.jit
    def clear(pointer):
        tl.store(pointer, 0.0)

    assert uncounted(clear[(1,)], torch.ones(1, device=CUDA)) == {"triton::clear"}
