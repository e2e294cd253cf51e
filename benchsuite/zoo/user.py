"""A user's own module, given as FILE.py:FUNCTION."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from benchsuite.errors import BenchsuiteError, UsageError, did_you_mean, one_line
from benchsuite.pytree import leaves
from benchsuite.results.spec import Options, Test
from benchsuite.zoo.loading.metadata import OF_USER_MODEL
from benchsuite.zoo.model import LEARNING_RATE, Inputs, Model
from benchsuite.zoo.precision import CAST_DTYPES


def _import(file: Path, copy: Path | None) -> ModuleType:
    """With `copy`, runs that snapshot and imports from its folder first. `__file__` stays the original path."""
    module = ModuleType(f"benchsuite_user_{file.stem.replace('.', '_')}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    sys.path[:0] = [str(source.parent) for source in (copy, file) if source]
    sys.path.append(str(Path.cwd()))  # Added last, to shadow nothing.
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


def _own_loss(output: Any) -> Tensor | None:
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    return own if isinstance(own, Tensor) and own.dim() == 0 and own.requires_grad else None


def _required_names(function: Callable[..., Any]) -> list[str]:
    """Of the parameters after the batch size."""
    try:
        parameters = list(inspect.signature(function).parameters.values())[1:]
    except ValueError:
        return []
    return [parameter.name for parameter in parameters if parameter.default is parameter.empty]


def _takes_arguments(function: Callable[..., Any]) -> bool:
    try:
        return bool(inspect.signature(function).parameters)
    except ValueError:
        return True


class _UserModel(Model):
    metadata = OF_USER_MODEL
    _function: Callable[..., Any]

    def __init__(self, test: Test, device: str, batch_size: int | None = None, options: Options | None = None) -> None:
        # What the function gave with each module, by its id(). The search for weights builds several.
        self._made: dict[int, Any] = {}
        self._step: Callable[[], object] | None = None
        self._has_own_loss: bool | None = None
        with suppress(ValueError):
            self.takes_seq_len = "seq_len" in inspect.signature(self._function).parameters
        super().__init__(test, device, batch_size, options)
        if self._step and (seen := self._test_of_step()) != test:
            self.test = seen
            self.warnings.append(f"Its step {'runs' if seen == 'train' else 'has no'} backward, so its test is {seen}.")
            self._check_options()

    def build(self) -> nn.Module:
        offered: dict[str, Any] = {"device": str(self.device), "test": self.test}
        wanted = {name: offered[name] for name in _required_names(self._function) if name in offered}
        wanted |= {"seq_len": self.options.seq_len} if self.options.seq_len else {}
        if not _takes_arguments(self._function):
            raise UsageError(f"{self.name} must take the batch size as its first argument.")
        try:
            made = self._function(self.batch_size, **wanted)
        except NotImplementedError as error:  # Do not let it be reported as an unsupported setting.
            raise BenchsuiteError(one_line(error)) from error
        if not (isinstance(made, tuple | list) and len(made) == 2 and isinstance(made[0], nn.Module)):
            raise UsageError(
                f"{self.name} must return (module, inputs) or (module, step), but returned a {type(made).__name__}."
            )
        module: nn.Module = made[0]
        self._made[id(module)] = self._second = made[1]
        self.warnings += _mismatch_warnings(module, made[1], self.batch_size, self.options.precision)
        return module

    def make_batch(self) -> tuple[Inputs, None]:
        inputs = vars(self).pop("_second")
        if isinstance(inputs, Tensor):
            return (inputs,), None
        if callable(inputs) and not isinstance(inputs, nn.Module):
            return (), None
        if not isinstance(inputs, tuple | list | Mapping):
            raise UsageError(f"{self.name}: inputs must be a tensor, tuple or dict, not {type(inputs).__name__}.")
        return dict(inputs) if isinstance(inputs, Mapping) else tuple(inputs), None

    def _prepared(self, module: nn.Module) -> nn.Module:
        """An own step holds the module and its inputs, so the module can only be changed in place."""
        step, self._made = self._made.get(id(module)), {}
        if not callable(step):
            return super()._prepared(module)
        self._step, self.has_own_step, options = step, True, self.options
        if options.precision in CAST_DTYPES:
            raise NotImplementedError(f"The inputs of {self.name} cannot be cast. Use amp_{options.precision}.")
        if others := {tensor.device.type for tensor in module.parameters()} - {self.device.type}:
            raise UsageError(
                f"{self.name} has its own step, so it must put its module on {self.device}, and not on {others.pop()}."
                " Give the function a parameter `device`, without a default."
            )
        if options.channels_last:
            self._to_channels_last(module)
        self._quantize(module)
        if options.compile:
            self._backend.compile_in_place(module, options)
        return module

    def _test_of_step(self) -> Test:
        """Runs one step."""
        gradients: list[None] = []
        trained = (parameter for parameter in self.module.parameters() if parameter.requires_grad)
        handles = [each.register_hook(lambda _: gradients.append(None)) for each in trained if not is_lazy(each)]
        self.invoke()
        for handle in handles:
            handle.remove()
        return "train" if gradients or any(each.grad is not None for each in self.module.parameters()) else "eval"

    def invoke(self) -> tuple[Tensor, ...] | None:
        if self._step is None:
            return super().invoke()
        with self._autocast():
            self._step()
        return None

    def loss(self, output: Any, target: None) -> Tensor:
        own = _own_loss(output)
        self._has_own_loss = own is not None
        return mean_square(output, self.name) if own is None else own

    @property
    def loss_scale(self) -> float | None:
        return None if self._step else super().loss_scale

    @property
    def supplied(self) -> str | None:
        if self._has_own_loss is None:
            return None
        loss = (
            "the loss that the module returns" if self._has_own_loss else "the mean square of the outputs as the loss"
        )
        return f"benchsuite's Adam (lr={LEARNING_RATE:g}), with {loss}. To use your own, return (module, step)."


def load_user_model(file: Path, function_name: str, copy: Path | None = None) -> type[Model]:
    defined = {name: value for name, value in vars(_import(file, copy)).items() if callable(value)}
    if function_name not in defined:
        raise UsageError(f"{file.name} has no function {function_name!r}.{did_you_mean(function_name, defined)}")
    attributes = {"name": f"{file.name}:{function_name}", "_function": staticmethod(defined[function_name])}
    return type("UserModel", (_UserModel,), attributes | {"__module__": __name__})
