"""`--accuracy` passes correct models, and catches errors that were added on purpose."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from toys import Wrong, around
from zoo_models import OFFLINE, small_class

from benchsuite import Options
from benchsuite.zoo import accuracy
from benchsuite.zoo.accuracy import round_in_place
from benchsuite.zoo.loading.metadata import OF_USER_MODEL
from benchsuite.zoo.model import Model
from benchsuite.zoo.user import mean_square

pytestmark = pytest.mark.slow

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def check(make, test, precision):
    class Made(Model):
        name, metadata = "made", OF_USER_MODEL

        def build(self):
            module, self.inputs = make(self.batch_size)
            return module

        def make_batch(self):
            return (self.inputs,), None

        def loss(self, output, target):
            return mean_square(output, self.name)

    return accuracy.check(Made, test, "cpu", 64, Options(precision=precision))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "amp_bf16", "amp_fp16"])
def test_a_correct_model_passes_and_an_added_error_fails(precision):
    dtype = DTYPES[precision.removeprefix("amp_")]
    for test, tensors in (("eval", 1), ("train", 7)):
        right = check(lambda n: around(Wrong(lambda _: False), n), test, precision)
        assert (right.passed, right.judged, right.unjudged) == (True, tensors, 0)
        assert right.reference == ("fp64" if precision == "fp32" else "fp32")
        assert right.worst[0].error > 0
        assert not check(lambda n: around(Wrong(lambda x: x.dtype == dtype), n), test, precision).passed

    wrong = check(lambda n: around(Wrong(lambda x: x.dtype == dtype, backward=True), n), "train", precision)
    assert (wrong.failed, wrong.worst[0].tensor) == (1, "gradient of 3.weight")
    assert wrong.worst[0].error == pytest.approx(1, abs=0.05)


def test_the_tolerance_follows_the_precision():
    found = [check(lambda n: around(nn.Identity(), n), "eval", precision).worst[0].tolerance for precision in DTYPES]
    assert found == [2**-4, 2**-5.5, 2**-12]


class Applying(nn.Linear):
    def __init__(self, function):
        super().__init__(8, 8)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x))


def applying(function, precision, test="eval"):
    return check(lambda n: (Applying(function), torch.randn(n, 8)), test, precision)


def test_an_overflow_fails():
    found = applying(lambda x: x * 1e6, "fp16")
    assert (found.passed, found.worst[0].error) == (False, None)


def test_what_cannot_be_judged_does_not_pass():
    for function in (lambda x: (x * 1e4).sin(), lambda x: x.argmax()):
        found = applying(function, "bf16")
        assert (found.passed, found.judged) == (False, 0)


def test_a_weight_that_is_rounded_in_parts_gives_the_same_tolerance(monkeypatch):
    whole = applying(lambda x: (x * 15).sin(), "bf16")
    assert whole.worst[0].tolerance > 2**-4  # So it comes from the simulated rounding, and is not the minimum.
    monkeypatch.setattr(accuracy, "ROUNDED_AT_ONCE", 20)
    assert applying(lambda x: (x * 15).sin(), "bf16") == whole


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_random_numbers_are_the_same_on_both_sides(precision):
    assert applying(lambda x: x + torch.randn_like(x), precision).passed


def test_the_gradients_are_taken_at_a_scale_that_neither_overflows_nor_underflows():
    for factor in (1e-3, 30):
        assert applying(lambda x, factor=factor: x.float() * factor, "amp_fp16", "train").passed
    assert not applying(lambda x: x.float() * 1e-4, "fp16", "train").passed


def test_a_function_may_share_its_module_or_ignore_the_seed():
    shared = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    unseeded = np.random.default_rng(0)
    for precision in ("fp32", "bf16"):
        assert check(lambda n: (shared, torch.tensor(unseeded.normal(size=(n, 8))).float()), "train", precision).passed


@pytest.mark.parametrize(
    ("name", "test", "precision"),
    [("actor_critic", "train", "fp32"), ("hf_MiniLM", "train", "amp_bf16"), ("hf_T5_generate", "eval", "fp32")],
)
def test_real_models_pass(name, test, precision):
    batch_size = 32 if test == "eval" else 2  # Eval draws batches until it has 64 predictions.
    found = accuracy.check(small_class(name), test, "cpu", batch_size, Options(precision=precision, **OFFLINE))
    assert found.passed, found
    assert found.judged > found.unjudged


def test_gemma_s_random_weights_are_steady_enough_to_be_judged():
    gemma = small_class("hf_Gemma4_5_layers")
    smaller = {"vocab_size": 512, "vocab_size_per_layer_input": 512, "hidden_size": 256, "intermediate_size": 256}
    gemma.config = type(gemma.config).from_dict(gemma.config.to_dict() | smaller)
    gemma.eval_length = 128
    found = accuracy.check(gemma, "eval", "cpu", 1, Options(precision="bf16", **OFFLINE))
    assert (found.passed, found.unjudged) == (True, 0), found
    assert found.cosine > 0.999


@given(st.floats(width=32))
def test_simulated_rounding_matches_real_rounding_except_for_ties(value):
    exact = torch.tensor([value])
    simulated, real = exact.clone(), exact.bfloat16().float()
    round_in_place(simulated, 8)
    if real.isfinite():
        assert simulated.bfloat16() == simulated
        assert abs(simulated - exact) == abs(real - exact)
    else:
        assert simulated.isfinite() == exact.isfinite()
