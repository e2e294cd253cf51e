"""A user's own module, given as FILE.py:FUNCTION."""

import sys
from collections.abc import Iterator, Mapping
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from benchsuite.errors import BenchsuiteError, UsageError, did_you_mean, one_line
from benchsuite.pytree import leaves
from benchsuite.zoo.loading.metadata import OF_USER_MODEL
from benchsuite.zoo.model import Inputs, Model
from benchsuite.zoo.precision import CAST_DTYPES


def _import(file: Path, copy: Path | None) -> ModuleType:
    """With `copy`, runs that snapshot and imports from its folder first. `__file__` stays the original path."""
    module = ModuleType(f"benchsuite_user_{file.stem.replace('.', '_')}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    sys.path[:0] = [str(source.parent) for source in (copy, file) if source]
    source = copy or file
    exec(compile(decode_source(source.read_bytes()), source, "exec", dont_inherit=True), vars(module))
    return module


def _mismatch_warnings(module: nn.Module, inputs: Any, batch_size: int, precision: str) -> Iterator[str]:
    """Warns if the function ignored the batch size or the precision, because the result's labels would be wrong."""
    shapes = [tensor.shape for tensor in leaves(inputs, Tensor) if not tensor.is_nested]
    if shapes and not any(batch_size in shape for shape in shapes):
        yield f"No input has a dimension of {batch_size}, the batch size. The values per sample may be wrong."
    dtypes = {parameter.dtype for parameter in module.parameters() if parameter.is_floating_point()}
    if precision not in CAST_DTYPES and (others := dtypes - {torch.float32}):
        yield f"The precision is {precision}, but the module has weights in {', '.join(sorted(map(str, others)))}."


def mean_square(output: Any, model: str) -> Tensor:
    """A loss for any output: it is bounded below, and needs no target."""
    squares = [tensor.float().square().mean() for tensor in leaves(output, Tensor) if tensor.requires_grad]
    if not squares:
        raise UsageError(f"{model} cannot be trained: no output depends on a parameter. Use -t eval.")
    return squares[0] if len(squares) == 1 else torch.stack(squares).sum()


def load_user_model(file: Path, function_name: str, copy: Path | None = None) -> type[Model]:
    defined = {name: value for name, value in vars(_import(file, copy)).items() if callable(value)}
    if function_name not in defined:
        raise UsageError(f"{file.name} has no function {function_name!r}.{did_you_mean(function_name, defined)}")

    class UserModel(Model):
        name = f"{file.name}:{function_name}"
        metadata = OF_USER_MODEL

        def build(self) -> nn.Module:
            try:
                made = defined[function_name](self.batch_size)
            except NotImplementedError as error:  # Do not let it be reported as an unsupported setting.
                raise BenchsuiteError(one_line(error)) from error
            if not (isinstance(made, tuple | list) and len(made) == 2 and isinstance(made[0], nn.Module)):
                raise UsageError(f"{self.name} must return (module, inputs), but returned a {type(made).__name__}.")
            module: nn.Module = made[0]
            self._inputs = made[1]
            self.warnings += _mismatch_warnings(module, made[1], self.batch_size, self.options.precision)
            return module

        def make_batch(self) -> tuple[Inputs, None]:
            inputs = vars(self).pop("_inputs")
            if isinstance(inputs, Tensor):
                return (inputs,), None
            if not isinstance(inputs, tuple | list | Mapping):
                raise UsageError(f"{self.name}: inputs must be a tensor, tuple or dict, not {type(inputs).__name__}.")
            return dict(inputs) if isinstance(inputs, Mapping) else tuple(inputs), None

        def loss(self, output: Any, target: None) -> Tensor:
            """The module's own loss if it returns one."""
            own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
            if isinstance(own, Tensor) and own.dim() == 0 and own.requires_grad:
                return own
            return mean_square(output, self.name)

    return UserModel
