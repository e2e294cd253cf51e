"""A quantised model counts as the model that it was made from."""

import pytest
import torch
import torch.nn.functional as F
from counted import forward_flops
from hypothesis import given
from hypothesis import strategies as st
from layers import eval_step, profiled
from torch import nn
from torch.ao import quantization
from torch.ao.nn import quantized
from torch.ao.nn.quantized import dynamic

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
aten, size = torch.ops.aten, st.integers(1, 5)


def test_quantize_dynamic():
    model = quantization.quantize_dynamic(nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 16)))
    profile = profiled(model, eval_step(model, torch.randn(4, 32)), stacks=True, flow=True)
    assert [profile[path]["forward_flops"] for path in ("", "0", "2")] == [24_576, 16_384, 8192]
    assert profile["uncounted"] == []
    assert profile["0"]["moved_bytes"] == 4 * 4 * (32 + 64) + 32 * 64


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
@pytest.mark.parametrize("kind", [nn.Linear, nn.LSTMCell, nn.GRUCell, nn.RNNCell])
@given(size, size, size)
def test_dynamic_layers(kind, dtype, batch, inputs, outputs):
    model, x = nn.Sequential(kind(inputs, outputs)), torch.randn(batch, inputs)
    assert forward_flops(quantization.quantize_dynamic(model, dtype=dtype), x) == forward_flops(model, x)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@given(size, size, st.integers(1, 3), st.booleans(), st.booleans())
def test_dynamic_recurrent_layers(kind, inputs, hidden, layers, bidirectional, pack):
    model, x = nn.Sequential(kind(inputs, hidden, layers, bidirectional=bidirectional)), torch.randn(4, 3, inputs)
    x = nn.utils.rnn.pack_padded_sequence(x, [4, 2, 1]) if pack else x
    assert forward_flops(quantization.quantize_dynamic(model), x) == forward_flops(model, x)


@pytest.mark.parametrize("library", [quantized, dynamic])
@given(st.integers(1, 3), st.integers(1, 2), st.integers(1, 3), st.integers(1, 2), st.booleans())
def test_convolutions(library, dimensions, groups, kernel, stride, transposed):
    name, x = f"Conv{'Transpose' * transposed}{dimensions}d", torch.randn(2, 2 * groups, *[5] * dimensions)
    plain, model = (
        getattr(each, name)(2 * groups, 3 * groups, kernel, stride, groups=groups) for each in (nn, library)
    )
    given_x = torch.quantize_per_tensor(x, 0.1, 0, torch.quint8) if library is quantized else x
    assert forward_flops(model, given_x) == forward_flops(plain, x)


def test_a_fused_static_model_is_counted_in_full():
    layers = (
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(72, 4),
        nn.ReLU(),
    )
    plain, x = nn.Sequential(*layers).eval(), torch.randn(2, 3, 8, 8)
    model = quantization.QuantWrapper(quantization.fuse_modules(plain, [["0", "1", "2"], ["5", "6"]]))
    model.qconfig = quantization.get_default_qconfig()
    observed = quantization.prepare(model)
    observed(x)
    assert forward_flops(quantization.convert(observed), x) == forward_flops(plain, x)


def int4(x, w):
    packed = aten._convert_weight_to_int4pack_for_cpu(torch.zeros(w.shape, dtype=torch.int32), 1)
    return aten._weight_int4pack_mm_for_cpu(x, packed, 32, torch.ones(w.size(1) // 32, w.size(0), 2))


def dynamic_int4(x, w):
    n, k = w.shape
    packed = aten._dyn_quant_pack_4bit_weight(torch.zeros(n, k // 2, dtype=torch.uint8), torch.ones(n), None, k, k, n)
    return aten._dyn_quant_matmul_4bit(x, packed, k, k, n)


def fp8(x, w):
    one, dtype = torch.tensor(1.0), torch.float8_e4m3fn
    return torch._scaled_mm(x.to(dtype), w.to(dtype).T, one, one, out_dtype=torch.float32)


def onednn(x, w):
    packed, scale, zero = torch.ops.onednn.qlinear_prepack(w.char(), x.shape), torch.ones(1), torch.zeros(1).long()
    return torch.ops.onednn.qlinear_pointwise(x.byte(), 1, 0, packed, scale, zero, None, 1, 0, None, "none", [], "")


def fbgemm(x, w):
    weight, offsets, scale, zero = torch.fbgemm_linear_quantize_weight(w)
    packed = torch.fbgemm_pack_quantized_matrix(weight)
    return torch.fbgemm_linear_int8_weight(x, weight, packed, offsets, scale, zero, torch.zeros(len(w)))


def quantize(x, dtype=torch.quint8):
    return torch.quantize_per_tensor(x, 0.1, 0, dtype)


@pytest.mark.parametrize(
    "product",
    [
        *(int4, dynamic_int4, fp8, onednn, fbgemm),
        lambda x, w: torch._int_mm(x.char(), w.char().T),
        lambda x, w: aten._weight_int8pack_mm(x, w.char(), torch.ones(len(w))),
        lambda x, w: torch.ops.quantized.matmul(quantize(x), quantize(w.T), 1.0, 0),
        lambda x, w: torch.fbgemm_linear_fp16_weight(x, torch.fbgemm_pack_gemm_matrix_fp16(w), torch.zeros(len(w))),
    ],
)
@given(size, st.integers(1, 2), st.integers(1, 2))
def test_low_precision_products(product, m, k, n):
    x, w = torch.rand(m, 32 * k), torch.rand(16 * n, 32 * k)
    assert forward_flops(product, x, w) == forward_flops(F.linear, x, w) == 2 * m * w.numel()


def test_onednn_s_grouped_convolution():
    x, w, scale, geometry = torch.ones(2, 4, 5, 5), torch.ones(6, 2, 3, 3), torch.ones(1), ([1, 1], [0, 0], [1, 1], 2)
    packed = torch.ops.onednn.qconv_prepack(w.char(), scale, 1.0, 0, *geometry, x.shape)
    args = x.byte(), 1.0, 0, packed, scale, torch.zeros(1).long(), None, *geometry, 1.0, 0, None, "none", [], ""
    assert forward_flops(torch.ops.onednn.qconv_pointwise, *args) == 2 * F.conv2d(x, w, groups=2).sum()


def test_a_prepacked_convolution():
    x, w = torch.ones(2, 4, 5, 5), torch.ones(6, 2, 3, 3)
    packed = torch.ops.mkldnn_prepacked.conv2d_prepack(w, None, [1, 1], [0, 0], [1, 1], 2, x.shape, "none")
    assert forward_flops(torch.ops.mkldnn_prepacked.conv2d_run, x, packed) == 2 * F.conv2d(x, w, groups=2).sum()


def test_a_block_sparse_layer_counts_its_stored_blocks(monkeypatch):
    monkeypatch.setattr(torch.backends.quantized, "engine", "fbgemm")
    x, w = torch.ones(3, 16), torch.eye(8, 4).kron(torch.ones(1, 4))
    packed = torch.ops.sparse.qlinear_prepack(quantize(w, torch.qint8), None, 1, 4)
    assert forward_flops(torch.ops.sparse.qlinear, quantize(x), packed, 1.0, 0) == 2 * F.linear(x, w).sum()
