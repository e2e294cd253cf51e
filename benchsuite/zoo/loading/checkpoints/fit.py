"""Says whether a state dict fits a module, loads it, and checks that the module then has the saved values."""

from collections import OrderedDict, defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from benchsuite.errors import UsageError, one_line
from benchsuite.zoo.loading.checkpoints.formats import is_tensor

# Batch norm's count of steps. Old checkpoints lack it, and it is not a weight.
STEP_COUNT = "num_batches_tracked"
_QUANTIZED_DTYPES = (torch.int8, torch.uint8, torch.int16, torch.int32)


class DoesNotFit(UsageError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"The weights do not fit this model: {cause}.")
        self.cause = cause


def _is_plain(value: Any) -> bool:
    """False for a tensor subclass that has its own operators, such as a DTensor."""
    return isinstance(value, Tensor) and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__


def is_fp8(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dtype.itemsize == 1


def quantized(key: str, value: Any) -> DoesNotFit:
    kind = value.dtype if isinstance(value, Tensor) else "a quantized tensor"
    return DoesNotFit(f"they are quantized ({key} is {kind}), and the model is not. Save them as floats")


def check_not_quantized(state: Mapping[str, Any]) -> None:
    """For keys that may not be the model's own. A library would read the integers as floats, without their scales."""
    for key, value in state.items():
        if not isinstance(value, Tensor):
            if is_tensor(value) and "qtensor" in value.name:
                raise quantized(key, value)
        elif value.is_quantized or (key.endswith("weight") and value.dtype in _QUANTIZED_DTYPES):
            raise quantized(key, value)


def check_fit(missing: Collection[str], unknown: Collection[str] = ()) -> None:
    """Refuses a partial load, because the result would name weights that the model does not have."""
    counted = ((missing, "missing"), (unknown, "unknown"))
    if causes := [f"{len(keys)} {problem}, such as {min(keys)}" for keys, problem in counted if keys]:
        raise DoesNotFit("; ".join(causes))


class Layout:
    """A module's keys, shapes and dtypes, without its values."""

    def __init__(self, module: nn.Module) -> None:
        state = module.state_dict(keep_vars=True)
        self.keys = dict.fromkeys(state)
        tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
        self.dtypes = {key: tensor.dtype for key, tensor in tensors.items()}
        self.shapes = {key: tensor.shape for key, tensor in tensors.items() if not is_lazy(tensor)}
        self.parameters = {key for key, tensor in tensors.items() if isinstance(tensor, nn.Parameter)}
        self._subclassed = {key for key, tensor in tensors.items() if not _is_plain(tensor)}
        self.unsaved = {key for key, _ in module.named_buffers(remove_duplicate=False)} - state.keys()
        by_tensor = defaultdict(list)
        for key, tensor in tensors.items():
            by_tensor[id(tensor)].append(key)
        self.ties = [keys for keys in by_tensor.values() if len(keys) > 1]
        self.size = sum(self.shapes[key].numel() for key, *_ in by_tensor.values() if key in self.shapes)

    def completed(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Adds the other names of tied weights, which safetensors leaves out. Drops what the module does not save."""
        kept = {key: value for key, value in state.items() if key not in self.unsaved}
        for keys in self.ties:
            if saved := [kept[key] for key in keys if key in kept]:
                kept = dict.fromkeys(keys, saved[0]) | kept
        return {key: value for key, value in kept.items() if key in self.keys or not key.endswith(STEP_COUNT)}

    def check_tensors(self, state: Mapping[str, Any]) -> None:
        """Checks the kind of each tensor whose key is the module's."""
        for key, dtype in self.dtypes.items():
            if key not in state:
                continue
            value = state[key]
            if not (isinstance(value, Tensor) if key in self._subclassed else _is_plain(value)):
                raise DoesNotFit(f"{key} is not a plain tensor. It may be quantized, or one rank's part of a tensor")
            if value.is_meta:
                raise DoesNotFit(f"{key} was saved from the meta device, and has no values")
            # A buffer may be a mask, which people save in any dtype.
            is_integer = value.dtype in (_QUANTIZED_DTYPES if key in self.parameters else (torch.int8,))
            if dtype.is_floating_point and (value.is_quantized or is_integer):
                raise quantized(key, value)
            if value.is_complex() and not dtype.is_complex:
                raise DoesNotFit(f"{key} is complex in the file, and real in the model")

    def check(self, state: Mapping[str, Any]) -> None:
        """Passes only if the keys and shapes are the module's own."""
        state = self.completed(state)
        self.check_tensors(state)
        missing = [key for key in self.keys if key not in state and not key.endswith(STEP_COUNT)]
        check_fit(missing, state.keys() - self.keys.keys())
        for key, shape in self.shapes.items():
            if key in state and state[key].shape != shape:
                raise size_mismatch(key, state[key].shape, shape)


def size_mismatch(key: str, saved: Collection[int], needed: Collection[int]) -> DoesNotFit:
    return DoesNotFit(f"size mismatch for {key}, which is {list(saved)} in the file and {list(needed)} in the model")


def have_same_values(saved: Any, loaded: Any) -> bool:
    """Allows only the rounding to a smaller float. Values other than dense tensors are not compared."""
    pair = (saved, loaded)
    if not all(_is_plain(one) and one.layout == torch.strided and not one.is_quantized for one in pair):
        return True
    saved, loaded = saved.detach(), loaded.detach().cpu()
    if loaded.is_floating_point():
        saved = saved.to(loaded.dtype)
    if saved.dtype != loaded.dtype or is_fp8(saved):  # Few operators take fp8.
        saved, loaded = (one.cdouble() if one.is_complex() else one.double() for one in (saved, loaded))
    if saved.shape != loaded.shape:
        return False
    return torch.equal(saved, loaded) or bool(((saved == loaded) | (saved.isnan() & loaded.isnan())).all())


def check_loaded(module: nn.Module, state: Mapping[str, Any]) -> None:
    for key, loaded in module.state_dict().items():
        saved = state.get(key)
        # A module's load hook may convert a tensor of another shape.
        comparable = isinstance(saved, Tensor) and _is_plain(loaded) and saved.shape == loaded.shape
        if comparable and not key.endswith(STEP_COUNT) and not have_same_values(saved, loaded):
            raise DoesNotFit(f"{key} lost its saved values. The model may tie it to a tensor that differs in the file")


def load_into(module: nn.Module, state: Mapping[str, Any]) -> None:
    layout = Layout(module)
    state = layout.completed(state)
    layout.check_tensors(state)
    versioned: Any = OrderedDict(state)
    # Most formats drop the modules' version numbers. Without one, a module converts the keys of its old versions.
    # MNASNet and the quantized modules need theirs.
    absent = [key.split(".") for key in layout.keys if key not in state]
    incomplete = {".".join(key[:end]) for key in absent for end in range(1, len(key))}
    modules = module.named_modules(remove_duplicate=False)
    versioned._metadata = {name: {"version": one._version} for name, one in modules if name not in incomplete}
    try:
        missing, unknown = module.load_state_dict(versioned, strict=False)
    except (RuntimeError, KeyError) as error:
        layout.check(state)
        raise DoesNotFit(str(error).splitlines()[-1].strip() or one_line(error)) from None
    check_fit([key for key in missing if not key.endswith(STEP_COUNT)], unknown)
    check_loaded(module, state)
