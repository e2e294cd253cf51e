"""Counts the FLOPs of one operator.

An operator without matrix products is recognised by its namespace, a tag or a word in its name. Any other operator
without a formula is reported as not counted, so a new torch operator never silently counts as 0.
"""

import re
from functools import cache
from typing import Any

from torch import Tensor

from benchsuite.profiler.capture.formulas import FORMULAS
from benchsuite.profiler.capture.torch_private import dispatcher
from benchsuite.pytree import leaves

# The kernels of these operators call other operators for all their products. Those are counted in their place.
COUNTED_INSIDE = {
    "aten::_trilinear",
    "aten::_euclidean_dist",
    "aten::affine_grid_generator",
    "torch_nn::_linear_cross_entropy_batch_chunked",
    "torch_nn::_linear_cross_entropy_batch_chunked_no_reduction",
}
_PLAIN_NAMESPACES = frozenset(
    """
    profiler prim c10d _c10d_functional _c10d_functional_autograd _dtensor fsdp streams image quantized_decomposed
    """.split()  # noqa: SIM905
)
# In these namespaces, an operator's name tells what it does.
_NAMED_LIKE_ATEN = ("aten", "prims", "quantized", "_quantized", "onednn", "mkldnn", "mkl", "sparse", "symm_mem")
_PLAIN_TAGS = {"pointwise", "reduction", "inplace_view", "view_copy"}
_PLAIN_WORDS = frozenset(
    """
    abs add addcdiv addcmul all amax amin aminmax amp and any arange argmax argmin argsort assert bernoulli bincount
    bucketize cat cell choice clamp clone complex copy count cummax cummin cumprod cumsum detach diag diagonal div
    dropout elu embedding empty entropy eq equal exp exponential eye fill flatten flip floor foreach full gather ge
    gelu glu grid gt hardsigmoid hardswish hardtanh histc im2col col2im index interleave is isin kthvalue le lerp lift
    linspace log logcumsumexp logspace loss lt mask masked max mean median min mish mode mul multinomial ne neg nested
    nonzero norm normal ones or pad padded pad1d pad2d pad3d pin polar pool pool1d pool2d pool3d pow prelu put rand
    randint randn random randperm record relu repeat resize roll scalar scatter searchsorted select sequence set shuffle
    sigmoid silu size slice softmax softplus sort split sqrt stack std sub sum take tanh topk trace tril triu unfold
    uniform unique unique2 unpool2d unshuffle upsample var view where zero zeros adam adamw adagrad sgd loss2d window
    allclose binomial bitwise cauchy celu coalesce coalesced conj dense dequantize dim dirichlet efficientzerotensor
    fake fq gamma geometric hardshrink histogram histogramdd indices isinf isnan nanmedian nnz norm1d norm2d norm3d
    numel poisson prod q qadd qmul qscheme quantize range reduce relu6 remainder renorm repr reshape rot90 rrelu rsub
    softshrink tensor threshold to transpose apply tile qkv spdiags dimI dimV lshift rshift irshift copysign gcd lcm
    heaviside xlogy
    """.split()  # noqa: SIM905
)
_PLAIN_IN_LIBRARIES = re.compile(r"nms|roi_(align|pool)|rnnt_loss|box_iou")
# These prepare a weight for a product.
_PACKING = re.compile(r"prepack(?!ed)|unpack(?!ed)|reorder|(^|_)pack_|_to_int4pack|compress$|flatten_weight")
_PRODUCT_WORDS = re.compile(
    r"(^|_)\w*mm(_|$)|matmul|conv(?!ert)|attention|(^|_)q?linear(_|$)|linalg_(?!vector)|matrix|fft|dist"
    r"|quantized_(lstm|gru|rnn)|affine_grid"
)


@cache
def has_no_products(name: str, operator: Any) -> bool:
    namespace, _, name = name.partition("::")
    if namespace in ("torchvision", "torchaudio"):
        return bool(_PLAIN_IN_LIBRARIES.search(name))
    if namespace not in _NAMED_LIKE_ATEN:
        return namespace in _PLAIN_NAMESPACES and not _PRODUCT_WORDS.search(name)
    if operator.is_view or any(tag.name in _PLAIN_TAGS for tag in operator.tags):
        return True
    if _PACKING.search(name) and not name.startswith("linalg_"):
        return True
    return not _PRODUCT_WORDS.search(name) and not _PLAIN_WORDS.isdisjoint(name.split("_"))


def flops_of(name: str, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> int | None:
    """None if the operator may contain products that cannot be counted."""
    try:
        if formula := FORMULAS.get(name):
            flops = formula(dispatcher.arguments_of(operator, args, kwargs), output)
            # A complex multiply-add takes four real ones, or two if only one operand is complex.
            return flops and flops * 2 ** min(sum(tensor.is_complex() for tensor in leaves(args, Tensor)), 2)
        if registered := dispatcher.registered_formula(operator):
            flops = int(registered(*args, **kwargs, out_val=output))
            return flops if flops >= 0 else None
    except Exception:  # The operator is then named as not counted, and all other counts are kept.
        return None
    return 0 if has_no_products(name, operator) else None
