"""The interface of a back end, and the back ends of torch.compile."""

from abc import ABC, abstractmethod
from importlib import import_module
from typing import Any

import torch
from torch import nn

from benchsuite.errors import BenchsuiteError
from benchsuite.results.profile import repeated_blocks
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
        if self._name != "inductor" and options.freeze:
            raise NotImplementedError(f"--freeze is a setting of inductor, and not of {options.backend}.")
        # torch would ignore the mode.
        if self._name != "inductor" and options.compile_mode != "default":
            raise NotImplementedError(f"{options.compile_mode} is a mode of inductor, and not of {options.backend}.")

    def prepare(self, options: Options) -> dict[str, Any]:
        """Set inductor's switches for this process, and return the arguments of torch.compile."""
        if options.freeze:
            import_module("torch._inductor.config").freezing = True  # type: ignore[attr-defined]
        mode = None if options.compile_mode == "default" else options.compile_mode
        return {"backend": self._name, "mode": mode, "dynamic": options.dynamic_shapes or None}

    def compiled(self, module: nn.Module, options: Options) -> nn.Module:
        if options.compile_blocks:
            self.compile_in_place(module, options)
            return module
        compiled: Any = torch.compile(module, **self.prepare(options))
        assert isinstance(compiled, nn.Module)
        return compiled

    def compile_in_place(self, module: nn.Module, options: Options) -> None:
        for part in blocks_of(module) if options.compile_blocks else [module]:
            part.compile(**self.prepare(options))


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """Raises NotImplementedError if it has none."""
    modules = dict(model.named_modules())
    if paths := repeated_blocks({path: type(module).__name__ for path, module in modules.items()}):
        return [modules[path] for path in paths]
    raise NotImplementedError("The model repeats no class of block, so --compile-blocks does not apply.")


def required(module: str, extra: str) -> Any:
    """Import a library of an optional extra."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise BenchsuiteError(f"{error.name} is not installed. Run `pip install {EXTRAS[extra]}`.") from None
