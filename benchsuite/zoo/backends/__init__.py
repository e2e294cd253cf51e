"""The back ends that compile a model, by their names in `--backend`."""

from typing import get_args

from benchsuite.results.spec import BackendName, CompileMode, Options, Quantization, compiler_settings
from benchsuite.zoo.backends.aoti import Aoti
from benchsuite.zoo.backends.backend import EXTRAS, Backend, TorchCompile, required
from benchsuite.zoo.backends.onnxruntime import OnnxRuntime
from benchsuite.zoo.backends.openvino import OpenVino

__all__ = ["EXTRAS", "backend_of", "import_libraries", "quantizes_with_torchao"]

BACKENDS: dict[BackendName, Backend] = {
    "inductor": TorchCompile("inductor"),
    # Traces forward and backward, and then runs the eager kernels.
    "aot_eager": TorchCompile("aot_eager"),
    # Only replays the eager kernels as CUDA graphs.
    "cudagraph": TorchCompile("cudagraphs"),
    "aoti": Aoti(),
    "onnxruntime": OnnxRuntime(),
    "openvino": OpenVino(),
}


def import_libraries(options: Options) -> None:
    """A worker does this before it measures its size, so that they do not count as the model's memory."""
    backend_of(options).import_libraries(options)
    if quantizes_with_torchao(options):
        required("torchao.quantization", "torchao")


def quantizes_with_torchao(options: Options) -> bool:
    return options.quantize != "none" and options.backend not in ("onnxruntime", "openvino")


def backend_of(options: Options) -> Backend:
    for name, kind in (("compile_mode", CompileMode), ("backend", BackendName), ("quantize", Quantization)):
        choices = get_args(kind)
        if getattr(options, name) not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}, not {getattr(options, name)!r}")
    if compiler_settings(options) and not options.compile:
        raise ValueError(f"{', '.join(compiler_settings(options))} need compile=True")
    return BACKENDS[options.backend]
