"""Weights that are not a module's parameters: quantised or packed ones, and the constants of frozen TorchScript."""

from typing import Any

import torch
from torch import Tensor, nn

from benchsuite.pytree import leaves

_C: Any = torch._C
# Most layers have one of these types, which keep their weights as parameters. Skipping them saves time.
_ORDINARY = frozenset(getattr(nn, name) for name in nn.modules.__all__) - {nn.Module}
_MAY_HOLD_WEIGHTS = frozenset([torch.ScriptObject, Tensor])
_PACKED_CLASSES = tuple(f"__torch__.torch.classes.{namespace}." for namespace in ("quantized", "rnn", "sparse"))


def packed_count(module: nn.Module) -> int:
    """The number of elements in the module's own quantised or packed weights and biases."""
    if type(module) in _ORDINARY:
        return 0
    attributes = vars(module)
    if isinstance(module, torch.jit.ScriptModule):
        attributes = _script_attributes(module._c)
    elif _MAY_HOLD_WEIGHTS.isdisjoint(map(type, attributes.values())):
        return 0
    tensors = [value for name in ("weight", "bias") if isinstance(value := attributes.get(name), Tensor)]
    plain = sum(tensor.numel() for tensor in tensors if tensor.is_quantized or tensor.is_mkldnn)
    return plain + sum(_elements(value) for value in attributes.values() if type(value) is torch.ScriptObject)


def _script_attributes(script: Any) -> dict[str, Any]:
    """Only tensors and packed weights. Python may not know the class of another attribute."""
    kinds = _C.ConcreteModuleType.from_jit_type(script._type()).get_attributes()
    return {
        name: script.getattr(name)
        for name, (kind, is_parameter) in kinds.items()
        if not is_parameter and str(kind).startswith(("Tensor", *_PACKED_CLASSES))
    }


def _elements(packed: Any) -> int:
    if not packed._type().qualified_name().startswith(_PACKED_CLASSES):
        return 0
    if packed._has_method("unpack"):
        return sum(tensor.numel() for tensor in leaves(packed.unpack(), Tensor))
    # A recurrent layer's state has a packed linear layer for each weight, and a second copy of the biases.
    return sum(map(_elements, leaves(packed.__getstate__(), torch.ScriptObject)))


def is_frozen(module: Any) -> bool:
    """torch.jit.freeze removes every attribute, and `training` is one."""
    return isinstance(module, torch.jit.ScriptModule) and not module._c.hasattr("training")
