"""What the passes that see each operator need from the dispatcher. Importing it fails if torch lacks that."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial, reduce
from inspect import signature
from operator import or_
from typing import Any

import torch
from torch import Tensor

from benchsuite.profiler.capture.torch_private import higher_order, hooks, table
from benchsuite.profiler.capture.torch_private.hooks import Function, Patch, hidden_from_dynamo
from benchsuite.results.profile import GRAPH_REPLAY

table.DISPATCH.require()

from torch.utils import _python_dispatch  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode  # noqa: E402

__all__ = ["DispatchMode"]
_C: Any = torch._C
_BELOW_MODES = _C._dispatch_keyset_full_after(_C.DispatchKey.Python)
_CALL_AOTI = hooks.patch_of(table.AOTI_CALLS, "__call__")


@contextmanager
def run_eagerly() -> Iterator[None]:
    """Bypass compiled code."""
    with torch.compiler.set_stance("force_eager"), higher_order.still_compiled():
        yield


@contextmanager
def reentered(mode: DispatchMode) -> Iterator[None]:
    """Let a mode see the operators that its handler runs. Unlike `with mode`, this changes only this thread's state."""
    _python_dispatch._push_mode(mode)
    try:
        yield
    finally:
        _python_dispatch._pop_mode()


def is_active(mode: DispatchMode) -> bool:
    """Whether the mode would see an operator that this thread ran now."""
    return mode in _python_dispatch._get_current_dispatch_mode_stack()


def is_ordinary(operator: Any) -> bool:
    """Whether the dispatcher itself runs this operator, which it does not for a higher-order one."""
    return isinstance(operator, torch._ops.OpOverload)


def is_tracing() -> bool:
    """Whether operators run on fake tensors, to infer shapes or to record a graph."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def running_node() -> tuple[int, bool] | None:
    """The number of the autograd node that is running, and whether it was made after its operator ran.

    The node of an in-place operation on a view is made after its operator.
    """
    node = hooks.running_node()
    if node is None:
        return None
    return hooks.node_number(node), node.name().endswith("CopySlices")


def needed_gradients(name: str) -> list[bool] | None:
    """For each input of the forward operator, whether this backward pass wants its gradient.

    `name` is the backward operator. The result is None unless the forward operator's own autograd node is running.
    If this raises, the operator is named as not counted.
    """
    if not table.NEEDED_GRADIENTS.check():
        raise table.MissingInTorch(table.NEEDED_GRADIENTS.describe_loss())
    node = hooks.running_node()
    if node is None or not getattr(node, "_forward_cls", Tensor).__module__.startswith("torch"):
        return None
    if re.sub(r".*::|_|backward", "", name) not in node.name().replace("_", "").lower():
        return None

    def is_needed(node: Any) -> bool:
        try:
            return node is not None and bool(_C._will_engine_execute_node(node))
        except RuntimeError:  # torch raises this for a leaf that is an input of autograd.grad.
            return True

    return [is_needed(following) for following, _ in node.next_functions]


@contextmanager
def restore_autocast() -> Iterator[None]:
    """A dispatch mode runs with autocast off, but the operators inside a fused or composite one rely on it."""
    with torch.overrides.enable_reentrant_dispatch():
        excluded = _C._dispatch_tls_local_exclude_set()
    with ExitStack() as stack:
        for name in ("AutocastCPU", "AutocastCUDA", "AutocastXPU", "AutocastMPS"):
            key = getattr(_C.DispatchKey, name)
            if not excluded.has(key):
                stack.enter_context(_C._SetExcludeDispatchKeyGuard(key, False))
        yield


def operator_name(operator: Any) -> str:
    """Such as `aten::mm`, whatever the overload."""
    name: str = operator._schema.name if hasattr(operator, "_schema") else f"higher_order::{operator.name()}"
    return name


def arguments_of(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str | int, Any]:
    """The arguments both by name and by position, with their defaults. The key "operator" gives its name."""
    named: dict[Any, Any]
    if higher_order.is_higher_order(operator):
        named = dict(signature(operator.__call__).bind(*args, **kwargs).arguments)
    else:
        named = {each.name: each.default_value for each in operator._schema.arguments}
        named |= dict(zip(named, args, strict=False)) | kwargs
    return {**named, **dict(enumerate(named.values())), "operator": operator_name(operator)}


def registered_formula(operator: Any) -> Function | None:
    """The formula that `register_flop_formula` was given for this operator."""
    counter = sys.modules.get("torch.utils.flop_counter")
    return counter.flop_registry.get(getattr(operator, "overloadpacket", operator)) if counter else None


def _backend_keys(inputs: Sequence[Tensor]) -> Any:
    return reduce(or_, map(_C._dispatch_keys, inputs), _C.DispatchKeySet(_C.DispatchKey.CPU)) & _BELOW_MODES


def is_composite(operator: Any, inputs: Sequence[Tensor] = ()) -> bool:
    """Whether other operators implement this one, for these inputs. A dispatch mode sees these in inference mode."""
    if not (is_ordinary(operator) and _C._dispatch_has_kernel(operator.name())):
        return False
    has_kernel = partial(_C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return bool(
        has_kernel("CompositeImplicitAutograd")
        and not has_kernel(_backend_keys(inputs).highestPriorityTypeId())
        and not (has_kernel("CompositeImplicitAutogradNestedTensor") and any(tensor.is_nested for tensor in inputs))
    )


def run_composite(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # `operator.decompose` prefers the compiler's Python decompositions, which are not what eager mode runs.
    return operator._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def is_explicit_composite(operator: Any) -> bool:
    """Whether one kernel, which may call other operators, serves all devices."""
    return bool(_C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeExplicitAutograd"))


def run_explicit_composite(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return operator._op_dk(_C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


def run_kernel(operator: Any, inputs: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the operator's kernel without passing the dispatch modes. They see the operators that the kernel calls."""
    return operator.redispatch(_backend_keys(inputs), *args, **kwargs)


@contextmanager
def shown_to_modes(names: Iterable[str]) -> Iterator[None]:
    """Let these composite operators of aten reach a dispatch mode. Otherwise they run at the level of autograd."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in names:
            if _C._dispatch_has_kernel(name):
                library.impl(name, torch.library.fallthrough_kernel, "AutogradCPU")
        yield


@cache
def _run_triton_kernel() -> Patch:
    return Patch(sys.modules["triton.runtime.jit"].JITFunction, "run")


@contextmanager
def native_code_reported(report: Callable[[str], None]) -> Iterator[None]:
    """Call `report` with a name before each start of code that bypasses the dispatcher, and so any dispatch mode."""

    def wrap(name_of: Callable[[Any], str], run: Function) -> Function:
        @hidden_from_dynamo(callees=True)
        def start(code: Any, /, *args: Any, **kwargs: Any) -> Any:
            report(name_of(code))
            return run(code, *args, **kwargs)

        return start

    namers: dict[Patch, Callable[[Any], str]] = {hooks.REPLAY_GRAPH: lambda _: GRAPH_REPLAY}
    if "triton.runtime.jit" in sys.modules:
        namers[_run_triton_kernel()] = lambda kernel: f"triton::{kernel.fn.__name__}"
    if "torch.export.pt2_archive._package" in sys.modules:
        namers[_CALL_AOTI] = lambda _: "aoti::compiled_model"
    with ExitStack() as stack:
        for patch, name_of in namers.items():
            stack.enter_context(patch.wrapped(partial(wrap, name_of)))
        yield
