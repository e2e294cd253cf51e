"""Applies a run's settings to each model of a script, just before the script first calls it."""

from collections.abc import Container, Iterator, MutableMapping
from functools import wraps
from types import MethodType
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from benchsuite.profiler.capture.abilities import is_channels_last
from benchsuite.profiler.capture.torch_private.hooks import Function, hidden_from_dynamo
from benchsuite.pytree import leaves, map_leaves
from benchsuite.results.spec import RunSpec, SeenPrecision
from benchsuite.runner.worker.script.observed import autocast_dtypes
from benchsuite.zoo.backends import backend_of
from benchsuite.zoo.backends.backend import TorchCompile, blocks_of
from benchsuite.zoo.precision import autocast_dtype

# Under autocast, their outputs have the lower precision.
_LOWERED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def _wrap_forward(model: nn.Module, wrap: Function) -> None:
    """The new `forward` is a bound method, so that a copy of the model uses its own weights, and it can be pickled."""
    forward: Any = model.forward
    if getattr(forward, "__self__", None) is model and hasattr(forward, "__func__"):
        vars(model)["forward"] = MethodType(wrap(forward.__func__), model)
    else:
        vars(model)["forward"] = wrap(forward)


def _in_autocast(forward: Function, device_type: str, dtype: torch.dtype) -> Function:
    """The script's own code gets fp32, as it did before."""

    def widened(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.float() if value.dtype == dtype else value
        for key, item in list(value.items()):  # In place, because the outputs of transformers have their own class.
            value[key] = map_leaves(widened, item, kinds)
        return value

    @hidden_from_dynamo(callees=True)
    def widen(output: Any) -> Any:
        return map_leaves(widened, output, kinds)

    @wraps(forward, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device_type, dtype):
            output = forward(*args, **kwargs)
        return widen(output)

    kinds: Any = Tensor | MutableMapping
    return call


def _is_compiled(module: nn.Module) -> bool:
    attributes = vars(module)
    return (
        hasattr(module, "_orig_mod")
        or "_compiled_call_impl" in attributes
        or hasattr(attributes.get("forward"), "_torchdynamo_orig_callable")
    )


class ScriptSettings:
    """`in_compiled_functions` has the id() of each model that the script calls in a function that it has compiled."""

    def __init__(self, spec: RunSpec, in_compiled_functions: Container[int]) -> None:
        self._spec, self._in_compiled_functions = spec, in_compiled_functions
        self._seen: WeakSet[nn.Module] = WeakSet()
        changes = {
            "--channels-last": spec.channels_last and self._to_channels_last,
            "--compile": spec.compile and self._compile,
            "--precision": spec.applied_precision and self._set_precision,
            "--cudnn-benchmark": spec.cudnn_benchmark and self._autotune,
        }
        # Each returns the reason if it changes nothing.
        self._changes: dict[str, Function] = {flag: change for flag, change in changes.items() if change}
        self._unchanged = dict.fromkeys(self._changes, "it calls no model")
        # The label of the precision that was applied.
        self.precision: SeenPrecision | None = None

    def apply(self, model: nn.Module) -> None:
        if not self._changes or model in self._seen:
            return
        self._seen.update(model.modules())
        device = next((each.device for each in model.parameters()), torch.device(self._spec.device))
        for flag, change in self._changes.items():
            if (reason := change(model, device)) is None:
                self._unchanged.pop(flag, None)
            elif flag in self._unchanged:
                self._unchanged[flag] = reason

    def without_effect(self) -> Iterator[tuple[str, str]]:
        yield from self._unchanged.items()

    @staticmethod
    def _to_channels_last(model: nn.Module, _: torch.device) -> str | None:
        if is_channels_last(model):
            return "its model has no 2-D convolution, or is channels-last already"
        with torch.inference_mode(mode=False):
            model.to(memory_format=torch.channels_last)
        return None

    def _compile(self, model: nn.Module, device: torch.device) -> str | None:
        options = self._spec.options
        backend = backend_of(options)
        assert isinstance(backend, TorchCompile)
        if id(model) in self._in_compiled_functions or any(map(_is_compiled, model.modules())):
            return "it compiles its model itself"
        if options.freeze and torch.is_grad_enabled():
            return "--freeze is for a model that runs under torch.no_grad() or torch.inference_mode()"
        try:
            backend.check(options, device)
            for module in blocks_of(model) if options.compile_blocks else [model]:
                _wrap_forward(module, lambda forward: torch.compile(forward, **backend.prepare(options)))
        except NotImplementedError as error:
            return str(error).rstrip(".")
        return None

    def _set_precision(self, model: nn.Module, device: torch.device) -> str | None:
        wanted = self._spec.applied_precision
        assert wanted is not None
        if autocast_dtypes():
            return "it uses autocast itself"
        if all(each.dtype != torch.float32 for each in model.parameters()):
            return "its weights are not in fp32"
        if (dtype := autocast_dtype(wanted, device)) is None:
            return self._set_tf32(device, allowed=wanted == "tf32")
        if dtype == torch.float16 and torch.is_grad_enabled():
            return "fp16 needs a GradScaler in the script's own loop. Use amp_bf16"
        _wrap_forward(model, lambda forward: _in_autocast(forward, device.type, dtype))
        self.precision = wanted
        # Hooks would change compiled code, and they cannot see products in the model's own code.
        has_layers = any(isinstance(each, _LOWERED) and each is not model for each in model.modules())
        is_compiled = self._spec.compile or id(model) in self._in_compiled_functions
        if is_compiled or any(map(_is_compiled, model.modules())) or not has_layers:
            return None
        self._watch_for(dtype, model)
        return "no layer of its model computes in that precision"

    def _watch_for(self, dtype: torch.dtype, model: nn.Module) -> None:
        """A model may switch autocast off. The hooks end with its first call, or when they have seen the dtype."""

        def see(module: nn.Module, _inputs: Any, output: Any) -> None:
            if is_lowered := any(each.dtype == dtype for each in leaves(output, Tensor)):
                self._unchanged.pop("--precision", None)
            if is_lowered or module is model:
                for handle in handles:
                    handle.remove()

        layers = [each for each in model.modules() if not isinstance(each, torch.jit.ScriptModule)]
        handles = [each.register_forward_hook(see) for each in layers]

    @staticmethod
    def _set_tf32(device: torch.device, *, allowed: bool) -> str | None:
        switches = torch.backends.cuda.matmul, torch.backends.cudnn.conv  # type: ignore[attr-defined]
        if device.type != "cuda" or all((each.fp32_precision == "tf32") == allowed for each in switches):
            return "TF32 exists only on CUDA" if allowed and device.type != "cuda" else "it has that precision already"
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed
        return None

    @staticmethod
    def _autotune(_: nn.Module, device: torch.device) -> str | None:
        if device.type != "cuda" or torch.backends.cudnn.benchmark:
            return "it sets cudnn.benchmark itself" if device.type == "cuda" else "cuDNN runs only on CUDA"
        torch.backends.cudnn.benchmark = True
        return None
