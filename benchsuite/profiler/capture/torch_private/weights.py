"""What torch keeps inside a module or a tensor: weights, and the parts of sparse tensors, views and subclasses."""

from typing import Any

import torch
from torch import Tensor, nn

from benchsuite.profiler.capture.torch_private import table
from benchsuite.pytree import leaves
from benchsuite.results.profile import Opaque

_C: Any = torch._C
# Most layers have one of these types, which keep their weights as parameters. Skipping them saves time.
_ORDINARY = frozenset(getattr(nn, name) for name in nn.modules.__all__) - {nn.Module}
_MAY_HOLD_WEIGHTS = frozenset([torch.ScriptObject, Tensor])
_PACKED_CLASSES = tuple(f"__torch__.torch.classes.{namespace}." for namespace in ("quantized", "rnn", "sparse"))
FROZEN_CONVOLUTION = "prim::mkldnn_convolution"
_SPECIAL_MODULES = (torch.jit.ScriptModule, torch.fx.GraphModule, nn.DataParallel)


def compiled_in_place(module: nn.Module) -> bool:
    return vars(module).get("_compiled_call_impl") is not None


def compiled_original(module: nn.Module) -> nn.Module | None:
    """The module that torch.compile wrapped to make this one."""
    return module._modules["_orig_mod"] if "_orig_mod" in module._modules else None  # noqa: SIM401


def original_key(module: nn.Module) -> int:
    """The same for a module and for the replicas that DataParallel makes of it, which share its dicts of hooks."""
    return id(module._forward_hooks)


def is_replica(module: nn.Module) -> bool:
    return "_is_replica" in vars(module)


def inspect(module: nn.Module) -> tuple[dict[str, nn.Module | None], dict[str, nn.Parameter | None], Opaque | None]:
    """Return a module's children, its own parameters, and why it is opaque. The dicts change with the module."""
    attributes = vars(module)
    if isinstance(module, _SPECIAL_MODULES):
        if isinstance(module, torch.jit.ScriptModule):  # A traced module has these only through __getattr__.
            table.TORCHSCRIPT.require()
            return dict(module._modules.items()), dict(module._parameters.items()), "script"
        if isinstance(module, nn.DataParallel):
            table.DATA_PARALLEL.require()
        elif _is_exported(module):
            return module._modules, module._parameters, "exported"
    children = attributes["_modules"]
    compiled = (
        attributes.get("_compiled_call_impl") is not None
        or "_orig_mod" in children
        or hasattr(attributes.get("forward") or type(module).forward, "_torchdynamo_orig_callable")
    )
    return children, attributes["_parameters"], "compiled" if compiled else None


def _is_exported(module: torch.fx.GraphModule) -> bool:
    """The graph calls torch's operators directly, and its children only hold parameters."""
    table.GRAPH_MODULES.require()
    nodes = module.graph.nodes
    return any(isinstance(node.target, torch._ops.OperatorBase) for node in nodes) and all(
        node.target == "_guards_fn" for node in nodes if node.op == "call_module"
    )


def forks(script: Any) -> bool:
    """Whether a TorchScript module's forward can run a part of its work in another thread."""
    return script._c._has_method("forward") and script.inlined_graph.findNode("prim::fork") is not None


def packed_count(module: nn.Module) -> int:
    """The number of elements in the module's own quantised or packed weights and biases."""
    if type(module) in _ORDINARY:
        return 0
    attributes = vars(module)
    if isinstance(module, torch.jit.ScriptModule):
        table.TORCHSCRIPT.require()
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
    table.TORCHSCRIPT.require()
    if not packed._type().qualified_name().startswith(_PACKED_CLASSES):
        return 0
    if packed._has_method("unpack"):
        return sum(tensor.numel() for tensor in leaves(packed.unpack(), Tensor))
    # A recurrent layer's state has a packed linear layer for each weight, and a second copy of the biases.
    return sum(map(_elements, leaves(packed.__getstate__(), torch.ScriptObject)))


def is_frozen(module: Any) -> bool:
    """torch.jit.freeze removes every attribute, and `training` is one."""
    return isinstance(module, torch.jit.ScriptModule) and not module._c.hasattr("training")


def has_frozen_convolutions(module: torch.nn.Module) -> bool:
    """`torch.jit.optimize_for_inference` makes convolutions that call oneDNN themselves."""
    is_script = isinstance(module, torch.jit.ScriptModule) and hasattr(module, "forward")
    return is_script and bool(module.graph.findAllNodes(FROZEN_CONVOLUTION))  # type: ignore[union-attr, operator]


def is_fake(kind: type) -> bool:
    return issubclass(kind, torch._subclasses.FakeTensor)


def is_sparse(tensor: Tensor) -> bool:
    return tensor.layout not in (torch.strided, torch.jagged) and not tensor.is_mkldnn


def has_storage(tensor: Tensor) -> bool:
    """False for a tensor of oneDNN, and for one that a transform of torch.func has wrapped."""
    return bool(_C._has_storage(tensor)) and not _C._functorch.is_functorch_wrapped_tensor(tensor)


def sparse_parts(tensor: Tensor) -> tuple[Tensor, ...]:
    """The values of a sparse tensor, and then its indices. This also works on an uncoalesced tensor."""
    tensor = tensor.detach()
    if tensor.layout == torch.sparse_coo:
        return tensor._values(), tensor._indices()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.values(), tensor.crow_indices(), tensor.col_indices()
    return tensor.values(), tensor.ccol_indices(), tensor.row_indices()


def inner_tensors(tensor: Tensor) -> list[Tensor] | None:
    """The tensors that hold the data of a wrapper subclass, such as a DTensor. None for any other tensor."""
    if not torch.utils._python_dispatch.is_traceable_wrapper_subclass(tensor):
        return None
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [part for part in parts if isinstance(part, Tensor)]


def base_of(tensor: Tensor) -> Tensor:
    """The tensor of which this is a view, or else the tensor itself."""
    return tensor if tensor._base is None else tensor._base
