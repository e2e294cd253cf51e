"""Notices code that runs without passing torch's dispatcher, so that no dispatch mode can count it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch

from benchsuite.profiler.capture.torch_private import hooks
from benchsuite.profiler.capture.torch_private.hooks import Function, Patch, hidden_from_dynamo
from benchsuite.results.profile import GRAPH_REPLAY

# The module, class and method that start such code, and a function that names it, given the object.
_ENTRIES: list[tuple[str, str, str, Callable[[Any], str]]] = [
    ("triton.runtime.jit", "JITFunction", "run", lambda kernel: f"triton::{kernel.fn.__name__}"),
    ("torch.export.pt2_archive._package", "AOTICompiledModel", "__call__", lambda _: "aoti::compiled_model"),
]
FROZEN_CONVOLUTION = "prim::mkldnn_convolution"
_patch_of = cache(Patch)


@contextmanager
def reported(report: Callable[[str], None]) -> Iterator[None]:
    """Call `report` with a name before each start of such code."""

    def wrap(name_of: Callable[[Any], str], run: Function) -> Function:
        @hidden_from_dynamo(callees=True)
        def start(code: Any, /, *args: Any, **kwargs: Any) -> Any:
            report(name_of(code))
            return run(code, *args, **kwargs)

        return start

    with ExitStack() as stack:
        stack.enter_context(hooks.REPLAY_GRAPH.wrapped(partial(wrap, lambda _: GRAPH_REPLAY)))
        for module, kind, method, name_of in _ENTRIES:
            if module in sys.modules:
                patch = _patch_of(getattr(sys.modules[module], kind), method)
                stack.enter_context(patch.wrapped(partial(wrap, name_of)))
        yield


def has_frozen_convolutions(module: torch.nn.Module) -> bool:
    """`torch.jit.optimize_for_inference` makes convolutions that call oneDNN themselves."""
    is_script = isinstance(module, torch.jit.ScriptModule) and hasattr(module, "forward")
    return is_script and bool(module.graph.findAllNodes(FROZEN_CONVOLUTION))  # type: ignore[union-attr, operator]
