"""The interface of a back end, and the back ends of torch.compile."""

from abc import ABC, abstractmethod
from importlib import import_module
from typing import Any

import torch
from torch import nn

from benchsuite.errors import BenchsuiteError
from benchsuite.results.spec import Options

# The packages of each optional extra in pyproject.toml.
EXTRAS = {
    "onnxruntime": "onnx onnxscript onnxruntime",
    "openvino": "onnx onnxscript openvino nncf",
    "torchao": "torchao",
}


class Backend(ABC):
    @abstractmethod
    def check(self, options: Options, device: torch.device) -> None:
        """Raises NotImplementedError, with the reason, if it cannot run with these options on this device."""

    @abstractmethod
    def compiled(self, module: nn.Module, options: Options) -> nn.Module:
        """Returns the module that a step calls instead of `module`."""

    def import_libraries(self, options: Options) -> None:  # noqa: B027
        """Raises an error with the command that installs them, if they are missing."""

    def compile_in_place(self, module: nn.Module, options: Options) -> None:
        """For a module that other code holds and calls, such as a generation loop or a user's own step."""
        raise NotImplementedError(
            f"The {options.backend} back end cannot run a model that generates or has its own step."
        )


class TorchCompile(Backend):
    """`name` is the back end's name in torch.compile."""

    def __init__(self, name: str) -> None:
        self._name = name

    def check(self, options: Options, device: torch.device) -> None:
        # torch would compile without CUDA graphs, and the result would name a mode that did not run.
        if device.type != "cuda" and (options.backend == "cudagraph" or options.compile_mode == "reduce-overhead"):
            name = "The cudagraph back end" if options.backend == "cudagraph" else options.compile_mode
            raise NotImplementedError(f"{name} replays CUDA graphs, which do not exist on {device.type}.")
        # torch would ignore the mode.
        if self._name != "inductor" and options.compile_mode != "default":
            raise NotImplementedError(f"{options.compile_mode} is a mode of inductor, and not of {options.backend}.")

    def _arguments(self, options: Options) -> dict[str, Any]:
        mode = None if options.compile_mode == "default" else options.compile_mode
        return {"backend": self._name, "mode": mode, "dynamic": options.dynamic_shapes or None}

    def compiled(self, module: nn.Module, options: Options) -> nn.Module:
        compiled: Any = torch.compile(module, **self._arguments(options))
        assert isinstance(compiled, nn.Module)
        return compiled

    def compile_in_place(self, module: nn.Module, options: Options) -> None:
        module.compile(**self._arguments(options))


def required(module: str, extra: str) -> Any:
    """Import a library of an optional extra."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise BenchsuiteError(f"{error.name} is not installed. Run `pip install {EXTRAS[extra]}`.") from None
