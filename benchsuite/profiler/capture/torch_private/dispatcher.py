"""What the passes that see each operator need from the dispatcher and from autograd."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode

from benchsuite.profiler.capture.torch_private.hooks import node_number

_C: Any = torch._C
__all__ = ["DispatchMode", "FakeTensor"]


def run_eagerly() -> AbstractContextManager[Any]:
    """Bypass compiled code. Nothing is compiled unless dynamo was imported, which takes seconds."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def running_node() -> tuple[int, bool] | None:
    """The number of the autograd node that is running, and whether it was made after its operator ran.

    The node of an in-place operation on a view is made after its operator.
    """
    node = _C._current_autograd_node()
    return None if node is None else (node_number(node), type(node) is _C._functions.CopySlices)


def needed_gradients() -> list[bool]:
    """For each input of the autograd node that is running, whether this backward pass wants its gradient."""

    def is_needed(node: Any) -> bool:
        try:
            return node is not None and bool(_C._will_engine_execute_node(node))
        except RuntimeError:  # torch raises this for a leaf that is an input of autograd.grad.
            return True

    return [is_needed(node) for node, _ in _C._current_autograd_node().next_functions]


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


def named_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs


def is_composite(operator: Any) -> bool:
    """Whether the operator is implemented by other operators. A dispatch mode sees these in inference mode."""
    return hasattr(operator, "_schema") and bool(
        _C._dispatch_has_kernel(operator.name())
        and _C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd")
    )


def run_composite(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # `operator.decompose` prefers the compiler's Python decompositions, which are not what eager mode runs.
    return operator._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
