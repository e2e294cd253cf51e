"""Quantises a model's linear layers with torchao. It is no back end itself, and works with those of torch."""

from collections import Counter
from collections.abc import Iterator
from importlib.metadata import version
from time import perf_counter

import torch
from torch import Tensor, nn

from benchsuite.results.modes import Export
from benchsuite.results.spec import Options
from benchsuite.zoo.backends.backend import required

_CONFIGS = {
    "int8-dynamic": "Int8DynamicActivationInt8WeightConfig",
    "int8-weight-only": "Int8WeightOnlyConfig",
    "int4-weight-only": "Int4WeightOnlyConfig",
    "fp8-dynamic": "Float8DynamicActivationFloat8WeightConfig",
}
_DTYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


def _plain_tensors(tensor: Tensor) -> Iterator[Tensor]:
    """A quantised weight is a subclass that holds its integers and its scales."""
    if not hasattr(tensor, "__tensor_flatten__"):
        yield tensor
        return
    for name in tensor.__tensor_flatten__()[0]:
        yield from _plain_tensors(getattr(tensor, name))


def precisions_of(module: nn.Module, options: Options) -> dict[str, int]:
    """Of the layers that have a matrix or a filter as their weight."""
    counts: Counter[str] = Counter()
    for layer in (each for each in module.modules() if not isinstance(each, nn.Embedding | nn.EmbeddingBag)):
        if isinstance(weight := getattr(layer, "weight", None), Tensor) and weight.dim() > 1:
            plain, (bits, _, kind) = _DTYPES.get(weight.dtype, str(weight.dtype)), options.quantize.partition("-")
            is_quantized = hasattr(weight, "__tensor_flatten__")
            counts[plain if not is_quantized else bits if kind == "dynamic" else f"{bits} weights with {plain}"] += 1
    return dict(counts)


def _linear_for(layer: nn.Module) -> nn.Module:
    """GPT-2's Conv1D is a linear layer with a transposed weight, which torchao would leave out."""
    if (type(layer).__name__, type(layer).__module__.partition(".")[0]) != ("Conv1D", "transformers"):
        return layer
    weight = layer.get_parameter("weight")
    linear = nn.Linear(weight.size(0), weight.size(1), device="meta").train(layer.training)
    linear.weight, linear.bias = nn.Parameter(weight.detach().T.contiguous()), layer.get_parameter("bias")
    return linear


def quantize(module: nn.Module, options: Options, device: torch.device) -> Export:
    """In place. Raises NotImplementedError if the device or the model has nothing for it."""
    library, mode = required("torchao.quantization", "torchao"), options.quantize
    if mode == "int4-weight-only" and (device.type, options.precision) != ("cuda", "bf16"):
        raise NotImplementedError("torchao's int4 needs -d cuda and --precision bf16. On a CPU, use another --backend.")
    if mode == "fp8-dynamic" and (device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 9)):
        raise NotImplementedError("torchao's fp8 needs a CUDA GPU with compute capability 8.9 or newer.")
    started_s = perf_counter()
    for parent in list(module.modules()):
        for name, child in parent.named_children():
            setattr(parent, name, _linear_for(child))
    settings = {"int4_packing_format": "tile_packed_to_4d"} if mode == "int4-weight-only" else {}
    # By default it would also change inductor's settings and allow TF32, for the whole process.
    library.quantize_(module, getattr(library, _CONFIGS[mode])(set_inductor_config=False, **settings))
    tensors = {id(plain): plain for each in (*module.parameters(), *module.buffers()) for plain in _plain_tensors(each)}
    return Export(
        library=f"torchao {version('torchao')}",
        seconds=perf_counter() - started_s,
        size_bytes=sum(tensor.numel() * tensor.element_size() for tensor in tensors.values()),
        precisions=precisions_of(module, options),
    )
