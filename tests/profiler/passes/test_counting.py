import pytest
import torch
import torch.nn.functional as F
import torchvision
from counted import flops
from hypothesis import given
from hypothesis import strategies as st
from layers import Fn, eval_step, profiled, train_step
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchsuite.profiler.capture.flops import FORMULAS
from benchsuite.profiler.capture.tree import Tree


def attention(**options):
    return Fn(lambda _, q, k, v: F.scaled_dot_product_attention(q, k, v, **options))


@pytest.mark.parametrize("causal", [False, True])
def test_attention_counts_in_full(causal):
    model, q = attention(is_causal=causal), torch.randn(1, 12, 64, 64)
    assert profiled(model, eval_step(model, q, q, q))[""]["forward_flops"] == 12_582_912


@pytest.mark.parametrize("needs", [(1, 1, 1), (1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 0, 1)])
def test_fused_attention_counts_as_its_plain_mathematics(needs):
    model = attention(enable_gqa=True)
    shapes = [(2, 4, 8, 16), (2, 2, 12, 16), (2, 2, 12, 16)]
    step = train_step(model, *(torch.randn(s, requires_grad=bool(n)) for s, n in zip(shapes, needs, strict=True)))
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        fused = flops(model, step)
    with sdpa_kernel(SDPBackend.MATH):
        assert fused == flops(model, step)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_lstm(mode):
    model, x = nn.LSTM(12, 128), torch.randn(250, 1, 12)
    assert profiled(model, mode()(lambda: model(x)))[""]["forward_flops"] == 35_840_000


@pytest.mark.parametrize("input_needs", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_fused_lstm_counts_as_its_plain_mathematics(input_needs, bias):
    model = nn.LSTM(6, 10, num_layers=2, bidirectional=True, bias=bias)
    step = train_step(model, torch.randn(7, 3, 6, requires_grad=input_needs))
    fused = flops(model, step)
    with torch.backends.mkldnn.flags(enabled=False):
        assert fused == flops(model, step)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("input_needs", [False, True])
def test_cudnn_formulas_equal_the_plain_mathematics(kind, input_needs):
    model = kind(6, 10, num_layers=2, bidirectional=True)
    x = torch.randn(7, 3, 6, requires_grad=input_needs)
    arguments = {
        "input": x,
        "weight": [weight for layer in model.all_weights for weight in layer],
        "weight_stride0": 4,
        "hx": torch.zeros(4, 3, 10),
        "bidirectional": True,
        "output_mask": [input_needs, False, False, True],
    }
    fused = tuple(FORMULAS[name](arguments, None) for name in ("aten::_cudnn_rnn", "aten::_cudnn_rnn_backward"))
    with torch.backends.mkldnn.flags(enabled=False):
        assert fused == flops(model, train_step(model, x))


def test_depthwise_convolution():
    model = nn.Conv2d(32, 32, 3, padding=1, groups=32)
    root = profiled(model, train_step(model, torch.randn(1, 32, 16, 16, requires_grad=True)))[""]
    assert (root["forward_flops"], root["backward_flops"]) == (147_456, 294_912)


def test_backward_counts_only_the_gradients_that_were_needed():
    model = nn.Sequential(nn.Conv2d(1, 1, 1), nn.Conv2d(1, 1, 1).requires_grad_(False), nn.Linear(4, 4))
    profile = profiled(model, train_step(model, torch.randn(1, 1, 4, 4)))
    assert [profile[path]["backward_flops"] / profile[path]["forward_flops"] for path in "012"] == [1, 1, 2]


def test_transposed_convolution():
    model = nn.ConvTranspose2d(3, 1, 2, stride=2)
    assert flops(model, train_step(model, torch.randn(1, 3, 2, 2))) == (96, 96)


@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3), st.integers(1, 2), st.integers(1, 3), st.booleans())
def test_a_convolution_of_ones_sums_to_its_multiply_adds(dimensions, groups, kernel, stride, batch, transposed):
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{dimensions}d")
    model = kind(2 * groups, 3 * groups, kernel, stride, groups=groups, bias=False)
    nn.init.ones_(model.weight)
    x = torch.ones(batch, 2 * groups, *[5] * dimensions)
    assert flops(model, eval_step(model, x))[0] == 2 * model(x).sum().item()


@pytest.mark.parametrize(
    ("product", "shapes"),
    [
        (torch.matmul, [(5,), (5,)]),
        (torch.matmul, [(3, 5), (5,)]),
        (torch.matmul, [(5,), (5, 4)]),
        (torch.matmul, [(2, 1, 3, 5), (6, 5, 4)]),
        (lambda a, b: torch.einsum("bij,bkj->bik", a, b), [(2, 3, 5), (2, 4, 5)]),
        (lambda a, b: torch.addbmm(torch.zeros(3, 4), a, b), [(2, 3, 5), (2, 5, 4)]),
        (lambda a, b: torch.baddbmm(torch.zeros(2, 3, 4), a, b), [(2, 3, 5), (2, 5, 4)]),
        (lambda a, b: torch.addmv(torch.zeros(3), a, b), [(3, 5), (5,)]),
        (F.linear, [(2, 3, 5), (4, 5)]),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_product_of_ones_sums_to_its_multiply_adds(product, shapes, mode):
    model, operands = Fn(lambda _, a, b: product(a, b)), [torch.ones(shape) for shape in shapes]
    assert flops(model, mode()(lambda: model(*operands)))[0] == 2 * model(*operands).sum().item()


@pytest.mark.parametrize(
    "name",
    [
        *("alexnet", "resnet18", "resnet50", "resnext50_32x4d", "densenet121", "squeezenet1_1", "mnasnet1_0"),
        *("mobilenet_v3_small", "shufflenet_v2_x1_0", "efficientnet_b0", "convnext_tiny", "swin_t", "vit_b_16"),
    ],
)
def test_flops_match_torchvision_s_published_values(name):
    model = torchvision.models.get_model(name).eval()
    published = torchvision.models.get_model_weights(name).DEFAULT.meta
    multiply_adds = flops(model, eval_step(model, torch.randn(1, 3, 224, 224)))[0] / 2e9
    assert round(multiply_adds, 3) == published["_ops"]
    assert Tree(model).columns()["params"][0] == published["num_params"]


def test_fused_encoder_layer_counts_as_the_plain_one():
    model, x = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True).eval(), torch.randn(2, 9, 32)
    assert flops(model, eval_step(model, x))[0] == flops(model, lambda: model(x))[0]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_padded_batch_counts_the_tokens_that_were_computed():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 48, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 9, 32), torch.arange(9) >= torch.tensor([[9], [4]])
    alone = flops(model, eval_step(model, x[:1]))[0] + flops(model, eval_step(model, x[1:, :4]))[0]
    assert flops(model, eval_step(model, x, src_key_padding_mask=padding))[0] == alone


def test_a_shared_module_counts_once_and_for_each_caller():
    shared = nn.Linear(10, 10)
    model = nn.Sequential(nn.Sequential(shared), nn.Sequential(shared))
    profile = profiled(model, eval_step(model, torch.randn(1, 10)))
    assert [layer["path"] for layer in profile["layers"]] == [path for path, _ in model.named_modules()]
    assert (profile[""]["forward_flops"], profile["0.0"]["calls"], profile[""]["params"]) == (400, 2, 110)
    assert [(profile[path]["forward_flops"], profile[path]["params"]) for path in "01"] == [(200, 110)] * 2


def test_tied_weights_count_once():
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7, bias=False))
    model[1].weight = model[0].weight
    layers = profiled(model, eval_step(model, torch.tensor([1])))["layers"]
    assert [(layer["params"], layer["self_params"]) for layer in layers] == [(28, 0), (28, 28), (28, 0)]


def test_work_between_children_is_the_block_s_own():
    model = Fn(lambda m, x: m.a(x) @ m.b(x).T + 1, a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    root = profiled(model, train_step(model, torch.randn(4, 8)))[""]
    assert (root["self_forward_flops"], root["self_backward_flops"]) == (2 * 4 * 8 * 4, 4 * 4 * 8 * 4)
    assert root["forward_flops"] == 2 * 4 * 8 * 4 + 2 * (2 * 4 * 8 * 8)


@torch.library.custom_op("tests::mystery", mutates_args=())
def mystery(x: torch.Tensor) -> torch.Tensor:
    return x @ x


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (mystery, "tests::mystery"),
        (torch.fft.rfft, "aten::_fft_r2c"),
        (torch.linalg.inv, "aten::linalg_inv_ex"),
        (lambda x: torch.cdist(x, x, p=1), "aten::_cdist_forward"),
    ],
)
@pytest.mark.usefixtures("fake_clock")
def test_an_operator_without_a_formula_is_named(function, name):
    model = Fn(lambda m, x: (m.odd(x), m.plain(x)), odd=Fn(lambda _, x: function(x)), plain=nn.Linear(4, 4))
    profile = profiled(model, eval_step(model, torch.eye(4)))
    assert name in profile["uncounted"]
    assert name in profile["odd"]["uncounted"]
    assert (profile["odd"]["bound"], profile["odd"]["flops_per_s"], profile["plain"]["uncounted"]) == (None, None, [])


def test_shapes_of_arguments_keywords_and_outputs():
    model = Fn(lambda _, x, *, y: {"both": [x.sum(0), y]})
    root = profiled(model, eval_step(model, torch.ones(2, 3), y=torch.ones(5)))[""]
    assert (root["input_shapes"], root["output_shapes"]) == ([[2, 3], [5]], [[3], [5]])


def test_bytes_moved_are_inputs_read_and_outputs_written():
    model = nn.Sequential(nn.Embedding(10_000, 8), nn.ReLU(), nn.Flatten(0))
    profile = profiled(model, eval_step(model, torch.arange(4)))
    assert [profile[path]["moved_bytes"] for path in "012"] == [2 * 128, 2 * 128, 0]


def test_indexed_operators_move_only_the_rows_that_they_touch():
    cache, rows = torch.zeros(100_000, 8), torch.arange(4)
    model = nn.Sequential(nn.EmbeddingBag(100_000, 8), Fn(lambda _, x: cache.index_copy_(0, rows, x)))
    assert 4 * 32 < profiled(model, eval_step(model, rows.view(4, 1)))[""]["moved_bytes"] < 2000


def test_a_fused_backward_counts_only_the_gradients_that_were_asked_for():
    model, x = nn.LSTM(6, 10), torch.randn(7, 3, 6, requires_grad=True)
    fused = flops(model, lambda: torch.autograd.grad(model(x)[0].sum(), x))
    with torch.backends.mkldnn.flags(enabled=False):
        assert fused == flops(model, lambda: torch.autograd.grad(model(x)[0].sum(), x))


@pytest.mark.parametrize("activation", [nn.SiLU(), nn.Mish()])
def test_counting_runs_an_operator_s_own_kernel(activation):
    """These backward operators also have a composite implementation, which rounds differently."""
    x = torch.linspace(-4, 4, 1000, dtype=torch.bfloat16, requires_grad=True)
    gradients = []

    def step():
        gradients.append(torch.autograd.grad(activation(x).sum(), x)[0])

    step()
    flops(activation, step)
    assert torch.equal(*gradients)


def test_a_model_whose_forward_is_called_directly_has_its_own_products():
    model = Fn(lambda m, x: m.child(x) @ torch.ones(10, 10), child=nn.Linear(10, 10))
    profile = profiled(model, eval_step(lambda x: model.forward(x), torch.ones(3, 10)))  # noqa: PLW0108
    assert (profile[""]["forward_flops"], profile[""]["calls"], "forward" in vars(model)) == (1200, 1, False)
    assert "600 FLOPs belong to no layer" in profiled(model, eval_step(model.forward, torch.ones(3, 10)))["notes"][0]
