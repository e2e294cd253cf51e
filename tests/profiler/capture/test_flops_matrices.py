"""Counts are compared with the dense product, or with a product of ones, whose sum is its multiply-adds."""

from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F
import torchvision
from counted import flops, forward_flops, training_flops, uncounted
from hypothesis import given
from hypothesis import strategies as st
from layers import Fn, eval_step, profiled, train_step
from torch import nn
from torch.utils.flop_counter import FlopCounterMode, register_flop_formula

from benchsuite.profiler.capture import formulas
from benchsuite.profiler.capture.flops import flops_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
aten = torch.ops.aten
size, seed = st.integers(1, 6), st.integers(0, 1000)


def pattern(seed, *shape):
    """Zeros and ones."""
    return (torch.rand(shape, generator=torch.Generator().manual_seed(seed)) < 0.4).float()


def by_torch(function, *args):
    with FlopCounterMode(display=False) as counter:
        function(*args)
    return counter.get_total_flops()


def test_a_grouped_product_ends_at_its_last_offset():
    offsets = torch.tensor([4, 8, 12], dtype=torch.int32)
    assert forward_flops(F.grouped_mm, torch.randn(48, 16), torch.randn(3, 16, 32), offs=offsets) == 12_288


@given(st.lists(st.integers(0, 3), min_size=1, max_size=4), st.integers(1, 2), st.sampled_from("mkn"))
def test_a_grouped_product_counts_as_its_groups(lengths, spare, split):
    ends = [4 * end for end in accumulate(lengths)]
    groups, total = len(ends), ends[-1] + 4 * spare
    shapes = {"m": [(total, 8), (groups, 8, 12)], "k": [(8, total), (total, 12)], "n": [(groups, 8, 12), (12, total)]}
    a, b = (torch.randn(shape, requires_grad=True) for shape in shapes[split])

    def one_by_one(a, b):
        parts = enumerate(map(slice, [0, *ends], ends))
        return [a[s] @ b[g] if split == "m" else a[:, s] @ b[s] if split == "k" else a[g] @ b[:, s] for g, s in parts]

    def grouped(a, b):
        return F.grouped_mm(a, b, offs=torch.tensor(ends, dtype=torch.int32)).square()

    assert training_flops(grouped, a, b) == training_flops(one_by_one, a, b)


def test_a_grouped_product_without_offsets_is_a_batched_one():
    a, b = torch.randn(3, 8, 16), torch.randn(3, 16, 4)
    assert forward_flops(F.grouped_mm, a, b) == by_torch(torch.bmm, a, b)


def test_no_timed_step_reads_the_offsets(monkeypatch):
    reads, offsets = [], torch.tensor([4, 8, 12], dtype=torch.int32)
    monkeypatch.setattr(formulas, "read_values", lambda tensor: reads.append(tensor) or tensor.tolist())
    model = Fn(lambda _, a, b: F.grouped_mm(a, b, offs=offsets))
    profile = profiled(model, eval_step(model, torch.randn(48, 16), torch.randn(3, 16, 32)), 3, stacks=True, flow=True)
    assert len(reads) == 2  # In the counting pass, and in the extra step of the stacks pass.
    assert sum(site["flops"] for site in profile["sites"]) == 12_288


def test_offsets_that_cannot_be_read_give_no_count():
    a, b = (torch.empty(shape, device="meta", dtype=torch.bfloat16) for shape in [(48, 16), (3, 16, 32)])
    offsets = torch.empty(3, dtype=torch.int32, device="meta")
    assert uncounted(lambda: F.grouped_mm(a, b, offs=offsets)) == {"aten::_grouped_mm"}


@pytest.mark.parametrize(
    ("product", "shapes"),
    [
        (torch.matmul, [(3, 5), (5, 4)]),
        (torch.matmul, [(2, 3, 5), (2, 5, 4)]),
        (torch.mv, [(3, 5), (5,)]),
        (torch.vdot, [(5,), (5,)]),
        (F.linear, [(2, 3, 5), (4, 5), (4,)]),
        (lambda a, b: torch.einsum("ij,kj->ik", a, b.conj()), [(3, 5), (4, 5)]),
    ],
)
def test_a_complex_product_takes_four_real_ones(product, shapes):
    real, complex_ = (
        training_flops(lambda *a: product(*a).abs(), *(torch.randn(s, dtype=dtype, requires_grad=True) for s in shapes))
        for dtype in (torch.float32, torch.complex64)
    )
    assert complex_ == (4 * real[0], 4 * real[1]) and real[0]


def test_a_complex_convolution_counts_the_three_real_ones_that_torch_runs():
    x, w = torch.ones(2, 4, 5), torch.ones(6, 4, 3)
    assert forward_flops(F.conv1d, x.cfloat(), w.cfloat()) == 3 * 2 * F.conv1d(x, w).sum()


LAYOUTS = {
    "coo": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
}


@pytest.mark.parametrize(
    ("product", "left", "right"),
    [
        *((torch.mm, layout, None) for layout in LAYOUTS),
        *((torch.mm, None, layout) for layout in LAYOUTS),
        *((torch.sparse.mm, layout, layout) for layout in ("coo", "csr")),
        *((product, "coo", None) for product in (torch.sparse.mm, torch.hspmm, torch.smm)),
        (lambda a, b: torch.sparse.mm(a, b, "sum"), "csr", None),
        (lambda a, b: torch.sparse.addmm(torch.zeros(a.size(0), b.size(1)), a, b), "coo", None),
    ],
)
@given(size, size, size, seed)
def test_a_sparse_product_counts_its_stored_elements(product, left, right, m, k, n, seed):
    a = pattern(seed, m, k) if left else torch.ones(m, k)
    b = pattern(seed + 1, k, n) if right else torch.ones(k, n)
    operands = [LAYOUTS[layout](x) if layout else x for x, layout in ((a, left), (b, right))]
    assert forward_flops(product, *operands) == 2 * (a @ b).sum()
    assert forward_flops(torch.inference_mode()(product), *operands) == 2 * (a @ b).sum()


@given(size, size, size, seed)
def test_other_sparse_products(m, k, n, seed):
    a, batch, mask = pattern(seed, m, k), pattern(seed, 3, m, k), pattern(seed, m, n)
    blocks = a.kron(torch.ones(2, 2))
    assert forward_flops(torch.mv, a.to_sparse(), torch.ones(k)) == 2 * a.sum()
    assert forward_flops(torch.mv, a.to_sparse_csr(), torch.ones(k)) == 2 * a.sum()
    assert forward_flops(torch.bmm, batch.to_sparse(), torch.ones(3, k, n)) == 2 * batch.sum() * n
    assert forward_flops(torch.mm, blocks.to_sparse_bsr(2), torch.ones(2 * k, n)) == 2 * blocks.sum() * n
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert forward_flops(F.linear, torch.ones(n, k), a.to_sparse_csr()) == 2 * a.sum() * n
    sampled = forward_flops(torch.sparse.sampled_addmm, mask.to_sparse_csr(), torch.ones(m, k), torch.ones(k, n))
    assert sampled == 2 * (mask * k).sum()


@pytest.mark.parametrize("reduce", [(), ("mean",)])
def test_a_sparse_product_s_backward(reduce):
    a, b = pattern(0, 6, 5), torch.ones(5, 4, requires_grad=True)
    assert training_flops(lambda: torch.sparse.mm(a.to_sparse_csr(), b, *reduce)) == (2 * (a @ b).sum(),) * 2


def test_a_sparse_matrix_moves_its_values_and_indices():
    a = torch.eye(100).to_sparse()
    model = Fn(lambda _, x: torch.mm(a, x))
    root = profiled(model, eval_step(model, torch.ones(100, 1)), stacks=True, flow=True)[""]
    assert root["forward_flops"] == 200
    assert 100 * (4 + 2 * 8) + 2 * 400 <= root["moved_bytes"] < 100 * 100


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
@given(st.lists(size, min_size=1, max_size=3))
def test_a_nested_batch_counts_as_its_sequences(layout, lengths):
    sequences, linear = [torch.randn(n, 8, requires_grad=True) for n in lengths], nn.Linear(8, 4)

    def nested():
        x = linear(torch.nested.as_nested_tensor(sequences, layout=layout)).reshape(len(lengths), -1, 2, 2)
        return (x @ x.transpose(2, 3)).unbind()

    def one_by_one():
        return [x @ x.transpose(1, 2) for x in (linear(each).unflatten(-1, (2, 2)) for each in sequences)]

    assert training_flops(nested) == training_flops(one_by_one)


def test_a_batched_product_of_nested_tensors():
    a, b = [torch.ones(2, 3), torch.ones(4, 5)], [torch.ones(3, 6), torch.ones(5, 1)]
    expected = 2 * sum((x @ y).sum() for x, y in zip(a, b, strict=True))
    assert forward_flops(torch.bmm, torch.nested.nested_tensor(a), torch.nested.nested_tensor(b)) == expected


@pytest.mark.parametrize(
    ("product", "shapes"),
    [
        (torch.inner, [(3, 5), (4, 5)]),
        (lambda a, b: torch.tensordot(a, b, 2), [(3, 4, 5), (4, 5, 2)]),
        (lambda a, b: torch.addr(torch.zeros(3, 4), a, b), [(3,), (4,)]),
        (torch._compute_linear_combination, [(3, 5), (2, 3)]),
        (lambda x, w: F.conv_tbc(x, w, torch.zeros(4)), [(7, 2, 3), (2, 3, 4)]),
        (lambda x, w: aten.mkldnn_linear(x.to_mkldnn(), w.to_mkldnn()).to_dense(), [(2, 5), (4, 5)]),
        (lambda x, w: torch.ops.mkldnn._linear_pointwise(x, w, None, "none", [], ""), [(2, 3, 5), (4, 5)]),
        (lambda x, w: aten.mkldnn_convolution(x, w, None, [0, 0], [1, 1], [1, 1], 2), [(2, 4, 5, 5), (6, 2, 3, 3)]),
        (lambda x, w: aten._slow_conv2d_forward(x, w, [3, 3], None, [1, 1], [0, 0]), [(2, 4, 5, 5), (6, 4, 3, 3)]),
        (lambda x, w: aten.slow_conv_transpose2d(x, w, [3, 3], None, [2, 2]), [(2, 4, 5, 5), (4, 6, 3, 3)]),
        (lambda x, w: aten.slow_conv_dilated2d(x, w, [2, 2], dilation=[2, 2]), [(4, 5, 5), (6, 4, 2, 2)]),
        (
            lambda x, w: torch.ops.mkldnn._convolution_pointwise(x, w, None, [0, 0], [1, 1], [1, 1], 2, "none", [], ""),
            [(2, 4, 5, 5), (6, 2, 3, 3)],
        ),
        (lambda x, w: torchvision.ops.deform_conv2d(x, torch.zeros(2, 18, 3, 3), w), [(2, 4, 5, 5), (6, 2, 3, 3)]),
    ],
)
def test_a_rarer_product_of_ones_sums_to_its_multiply_adds(product, shapes):
    operands = [torch.ones(shape) for shape in shapes]
    assert forward_flops(product, *operands) == 2 * product(*operands).sum()


@pytest.mark.parametrize("needs", [(True, True), (False, True), (True, False)])
def test_a_deformable_convolution_counts_as_a_plain_one(needs):
    x, w = torch.ones(2, 4, 5, 5, requires_grad=needs[0]), torch.ones(6, 4, 3, 3, requires_grad=needs[1])
    deformable = training_flops(lambda: torchvision.ops.deform_conv2d(x, torch.zeros(2, 18, 3, 3), w))
    assert deformable == training_flops(F.conv2d, x, w)


@given(size, st.integers(2, 6), st.integers(2, 6), st.integers(2, 6))
def test_bilinear_counts_as_two_products(batch, left, right, outputs):
    model, x, y = nn.Bilinear(left, right, outputs), torch.randn(batch, left), torch.randn(batch, right)
    two_steps = by_torch(lambda: torch.einsum("boj,bj->bo", torch.einsum("bi,oij->boj", x, model.weight), y))
    assert forward_flops(model, x, y) == two_steps


def test_an_affine_grid_is_a_product():
    assert forward_flops(F.affine_grid, torch.ones(2, 2, 3), (2, 1, 4, 5), False) == 2 * (2 * 4 * 5) * 3 * 2


@pytest.mark.skipif(not hasattr(nn, "LinearCrossEntropyOptions"), reason="needs a newer torch")
def test_chunked_cross_entropy_counts_its_logits_and_both_gradients():
    x, w = torch.randn(8, 16, requires_grad=True), torch.randn(32, 16, requires_grad=True)
    target, options = torch.arange(8), nn.LinearCrossEntropyOptions(batch_chunk_size=3)
    chunked = training_flops(lambda: F.linear_cross_entropy(x, w, target, options=options))
    weighted_sums = 2 * 2 * len(target)  # It adds up the losses with two dot products.
    assert sum(chunked) - weighted_sums == by_torch(lambda: F.cross_entropy(F.linear(x, w), target).backward())


def meta(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_products_for_other_devices_by_their_shapes():
    """A 32 x 64 matrix times a 64 x 16 one."""
    dense, output, scale = by_torch(torch.mm, meta(32, 64), meta(64, 16)), meta(32, 16), meta(dtype=torch.float32)
    fp4, ends = torch.float4_e2m1fn_x2, torch.tensor([8, 16])
    cases = [
        (dense, "_scaled_mm", meta(32, 32, dtype=fp4), meta(32, 16, dtype=fp4), scale, scale),
        (dense, "_scaled_mm_v2", meta(32, 64), meta(64, 16), [scale], [0], [0], [scale], [0], [0], None, None),
        (dense // 2, "_scaled_grouped_mm", meta(32, 64), meta(2, 64, 16), scale, scale, ends),
        (dense, "_weight_int4pack_mm", meta(32, 64), meta(2, 1, 32, 2), 32, scale),
        (dense, "_mixed_dtypes_linear", meta(32, 64), meta(64, 8), scale),
        (dense // 2, "_sparse_semi_structured_mm", meta(32, 32), meta(32, 4), meta(64, 16)),
        (dense // 2, "_sparse_semi_structured_linear", meta(32, 64), meta(16, 32), meta(16, 4)),
        (dense // 2, "_cslt_sparse_mm", meta(32 * 36), meta(64, 16)),
    ]
    for expected, name, *args in cases:
        assert flops_of(f"aten::{name}", getattr(aten, name).default, args, {}, output) == expected, name


@torch.library.custom_op("tests::square", mutates_args=())
def square(x: torch.Tensor, answer: float = 0) -> torch.Tensor:
    return x @ x


square.register_autograd(lambda _, gradient: (square(gradient), None))


@register_flop_formula(torch.ops.tests.square)
def square_flops(x_shape, answer=0, *, out_shape):
    return answer or 2 * x_shape[0] * out_shape[0] * out_shape[1]


@torch.library.custom_op("tests::by_value", mutates_args=())
def by_value(x: torch.Tensor) -> torch.Tensor:
    return x @ x


@register_flop_formula(torch.ops.tests.by_value, get_raw=True)
def by_value_flops(x, out_val):
    return 1000 // int(x.sum())


def test_a_registered_formula_is_used():
    model = Fn(lambda _, x: square(x))
    assert flops(model, train_step(model, torch.ones(4, 4, requires_grad=True))) == (128, 128)
    assert forward_flops(square, torch.ones(4, 4, dtype=torch.complex64), answer=7) == 7
    assert forward_flops(by_value, torch.ones(2, 2)) == 250


def test_a_registered_formula_that_fails_gives_no_count():
    assert uncounted(by_value, torch.zeros(2, 2)) == {"tests::by_value"}
    assert (
        uncounted(square, torch.ones(2, 2), -1) == uncounted(square, torch.ones(2, 2), torch.nan) == {"tests::square"}
    )


@pytest.mark.parametrize("function", [square, lambda x: F.bilinear(x, x, x.expand(4, 4, 4))])
def test_counting_keeps_autocast_inside_an_operator(function):
    x, outputs = torch.randn(4, 4), []
    step = torch.autocast("cpu")(lambda: outputs.append(function(x)))
    step()
    forward_flops(step)
    torch.testing.assert_close(*outputs, rtol=0, atol=0)


def test_frozen_convolutions_are_named_as_not_counted():
    scripted = torch.jit._script.script(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()).eval())
    frozen = torch.jit._freeze.optimize_for_inference(scripted)
    assert uncounted(frozen, torch.randn(1, 3, 8, 8)) == {"prim::mkldnn_convolution"}


@pytest.mark.slow
def test_an_aotinductor_package_is_named_as_not_counted(tmp_path):
    x = torch.ones(2, 4)
    exported = torch.export.export(nn.Linear(4, 4), (x,))
    package = torch._inductor.aoti_compile_and_package(exported, package_path=str(tmp_path / "linear.pt2"))
    assert "aoti::compiled_model" in uncounted(torch._inductor.aoti_load_package(package), x)
