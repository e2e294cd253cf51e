"""Walks torch's operator registry, so that a product with no formula fails a test."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from benchsuite.profiler.capture.flops import COUNTED_INSIDE, FORMULAS

pytestmark = pytest.mark.slow
# Operators that torch does not have. They show that the walk finds a new product by each kind of sign.
PLANTED = {
    "aten::_planted_int2_mm": "(Tensor a, Tensor b) -> Tensor",
    "aten::_planted_add_relu": "(Tensor self, Tensor mat2) -> Tensor",
    "aten::_planted_mixer": "(Tensor query, Tensor key, Tensor value) -> Tensor",
    "aten::_planted_layer": "(Tensor x, __torch__.torch.classes.quantized.LinearPackedParamsBase w) -> Tensor",
}
# These have a sign of a product, but are none. Each pattern must match the whole name.
NOT_PRODUCTS = {
    "prepares or describes a weight": (
        r".*(prepack(_fp16)?(_legacy)?|unpack(_fp16|_sizes)?|reorder_\w+|flatten_weight)|.*fbgemm_pack_\w+"
        r"|quantized::(make_quantized_cell_params\w*|conv\w+_(stride|padding|dilation|groups|transpose))"
        r"|aten::fbgemm_linear_quantize_weight"
    ),
    "chooses a kernel": r"aten::_fused_sdp_choice",
    "looks up rows": r"quantized::embedding\w+",
    "gets the gates after their products": r"aten::_thnn_(fused|differentiable)_(lstm|gru)_cell\w*",
    "interpolates": r"aten::_?upsample_\w+",
    "sums elementwise products": r"aten::linalg_vecdot",
}
# These multiply, and are named in `uncounted` if a step calls them.
CANNOT_BE_COUNTED = {
    "tries an unknown number of kernels": r"aten::_cslt_sparse_mm_search",
    "runs only inside the aten operator that it implements, which is counted": r"_native::\w+",
}
# tests/profiler/capture/test_higher_order.py counts the operators inside these.
TAKE_A_FUNCTION = r"higher_order::flex_gemm"
EXEMPT = re.compile("|".join([*NOT_PRODUCTS.values(), *CANNOT_BE_COUNTED.values(), TAKE_A_FUNCTION]))


class Overload(NamedTuple):
    name: str
    signs: list[str]
    treatment: str
    arguments: list[str] | None


@pytest.fixture(scope="module")
def registry():
    schemas = [name.removeprefix("aten::") + signature for name, signature in PLANTED.items()]
    command = [sys.executable, Path(__file__).with_name("walk_registry.py"), *schemas]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return [Overload(*row) for row in json.loads(output.splitlines()[-1])]


def missed(registry):
    """A composite is counted through the operators that it calls, unless it reads packed weights itself."""
    return {
        name: signs
        for name, signs, treatment, _ in registry
        if signs and treatment != "counted" and not EXEMPT.fullmatch(name)
        if treatment != "composite" or "packed weights" in signs
    }


def test_every_product_is_counted(registry):
    assert len(registry) > 3000
    assert {name: signs for name, signs in missed(registry).items() if name not in PLANTED} == {}


def test_a_new_product_fails_the_walk(registry):
    assert missed(registry).keys() >= PLANTED.keys()


def test_a_formula_that_is_lost_fails_the_walk(registry):
    counted = {each.name for each in registry if each.treatment == "counted"}
    found = missed([each._replace(treatment="zero") for each in registry])
    assert {name for name in counted - found.keys() if "affine_grid" not in name} == set()


def test_a_product_that_cannot_be_counted_is_never_taken_for_zero(registry):
    pattern = re.compile("|".join(CANNOT_BE_COUNTED.values()))
    assert {each.treatment for each in registry if pattern.fullmatch(each.name)} == {"uncounted"}


def test_every_formula_is_for_an_operator_that_exists(registry):
    unknown = (FORMULAS.keys() | COUNTED_INSIDE) - {each.name for each in registry}
    assert not unknown or torch.__version__ < "2.16"


def test_each_formula_reads_only_arguments_that_its_operator_has(registry):
    """So that the formulas of other devices' operators are checked on any machine."""
    cube, square = torch.ones(2, 2, 2), torch.ones(2, 2)
    lists = ("weight_stride0", "params", "Bs")
    values = {"output_mask": [True] * 4, "mask": [True] * 2, "contraction_dim": [], "reduce": "sum"}
    values |= dict.fromkeys(["embed_dim", "weight_stride0", "num_layers", "out_features"], 2)
    values |= dict.fromkeys(["transposed", "bidirectional", "has_biases"], False)
    for name, signs, _, names in registry:
        if name not in FORMULAS or names is None or "packed weights" in signs:  # test_quantized.py runs those.
            continue
        offsets = {key: torch.tensor([0, 2]) for key in names if re.match("cum?_seq|offs$", key)}
        arguments = dict.fromkeys(names, cube) | dict.fromkeys({"seqused_k", "seqlen_k"} & set(names))
        arguments |= {key: value for key, value in (values | offsets).items() if key in names}
        if not set(lists).isdisjoint(names):
            arguments |= dict.fromkeys({"weight", *lists[1:]} & set(names), [square] * 4)
        arguments |= {**dict(enumerate(arguments.values())), "operator": name}
        assert FORMULAS[name](arguments, cube) > 0, name
