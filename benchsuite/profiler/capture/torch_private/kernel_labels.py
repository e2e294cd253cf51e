"""Makes inductor write, before each kernel call, a comment with the modules that the kernel came from.

A comment changes no code, and it stays in the compile cache with the code. Inductor is patched only while it compiles.
"""

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from threading import Event
from typing import Any

import torch

from benchsuite.profiler.capture.torch_private import table
from benchsuite.profiler.capture.torch_private.hooks import Function, Wrapper, patch_of

# Each is followed by JSON: whether the graph is a backward one; the sources of a kernel's modules.
GRAPH, KERNEL = "# benchsuite graph ", "# benchsuite kernel "
# The source of work that no module inside the compiled function called.
NO_MODULE = ""
# Raise it if the labels change, because the cache holds the old ones.
VERSION = 3
_PATCHES = {name.rpartition(".")[2]: patch_of(table.KERNEL_LABELS, name) for name in table.KERNEL_LABELS.patches}
# Holds the patches from the start of one of torch.compile's compilations to its end.
_compiling = ExitStack()
_wants_labels = Event()
# If this is set, it gets each kernel's sources in C++ code, and gives a line to write there.
_cpp_lines: list[Callable[[list[str]], str]] = []


def _source_of(node: Any) -> str:
    """Such as L['self'].layers.0. It is relative to the function that was compiled."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    return str(next(reversed(stack.values()))[0]) if stack else NO_MODULE


def _does_work(node: Any) -> bool:
    target = node.target
    is_view = getattr(target, "is_view", False) or getattr(target, "__name__", "").startswith(
        ("getitem", "_unsafe_view")
    )
    # A constant is shared by all the layers that need its value.
    return node.op == "call_function" and not is_view and bool(node.all_input_nodes)


def _without_gradient_sum(node: Any) -> list[Any]:
    """Autograd adds the gradients of a tensor that is used twice. No module has that sum, and it may hide a product."""
    if _source_of(node) != NO_MODULE:
        return [node]
    if node.target is torch.ops.aten.addmm.default:
        in_modules = [matrix for matrix in node.args[1:3] if matrix.op == "call_function" and _source_of(matrix)]
        return in_modules[:1] or [node]
    return [] if node.target is torch.ops.aten.add.Tensor else [node]


def _sources(origins: Iterable[Any], *, is_backward: bool) -> list[str]:
    """A view of the previous layer's output is among a kernel's origins, but is no work."""
    origins = [each for node in origins for each in (_without_gradient_sum(node) if is_backward else [node])]
    working = list(filter(_does_work, origins)) or origins
    known = [node for node in working if "nn_module_stack" in node.meta or "fwd_nn_module_stack" in node.meta]
    has_trace = [node for node in working if node.meta.get("stack_trace")]
    return sorted(set(map(_source_of, known + has_trace)))


def _write(prefix: str, value: Any) -> None:
    from torch._inductor.virtualized import V

    graph: Any = V.graph
    if not (graph.cpp_wrapper or getattr(graph, "fx_wrapper", False)):
        graph.wrapper_code.writeline(prefix + json.dumps(value))
    elif _cpp_lines and prefix == KERNEL:
        graph.wrapper_code.writeline(_cpp_lines[-1](value))


def _before(first: Function) -> Wrapper:
    def wrap(run: Function) -> Function:
        def function(*args: Any, **kwargs: Any) -> Any:
            with suppress(Exception):  # Compiling must work even if torch has changed.
                first(*args)
            return run(*args, **kwargs)

        return function

    return wrap


@contextmanager
def _inductor_patched() -> Iterator[None]:
    from torch._inductor import scheduler
    from torch._inductor.virtualized import V

    # The origins of the nodes that were generated since the last kernel call.
    pending: list[Any] = []

    def begin_graph(*_: Any) -> None:
        pending.clear()
        _write(GRAPH, bool(V.graph.is_backward))

    def note_node(node: Any) -> None:
        if isinstance(node, scheduler.SchedulerNode):
            pending.extend(node.node.get_origins())  # type: ignore[union-attr]

    def sources(origins: Iterable[Any]) -> list[str]:
        return _sources(origins, is_backward=V.graph.is_backward)

    def label_kernel(*_: Any) -> None:
        if pending:
            _write(KERNEL, sources(pending))
            pending.clear()

    def label_library_call(_: Any, node: Any) -> None:
        """Its origins also have the work that made its inputs."""
        call = node.node
        if type(call).__name__ != "MultiOutput":
            own = getattr(call, "fx_node", None) or call.origin_node
            _write(KERNEL, sources([own] if own else []) or sources(call.get_origins()))

    def add_to_cache_key(details: Any, graph: Any, *_: Any) -> None:
        """Two models can have the same graph, and other names for their modules."""
        details.benchsuite_labels = [VERSION, bool(_cpp_lines), *(map(_source_of, graph.graph.nodes) if graph else ())]

    hooks: dict[str, Function] = {
        "__init__": add_to_cache_key,
        "codegen": begin_graph,
        "mark_run": note_node,
        "codegen_extern_call": label_library_call,
        "generate_kernel_call": label_kernel,
    }
    with ExitStack() as stack:
        for name, first in hooks.items():
            stack.enter_context(_PATCHES[name].wrapped(_before(first)))
        yield


@contextmanager
def clocked_in_cpp(variable: str) -> Iterator[list[list[str]]]:
    """C++ that is compiled meanwhile reads the clock before each kernel. Gives the sources of each kernel.

    It writes the nanoseconds into an array of int64, whose address is in this environment variable.
    """
    sources: list[list[str]] = []

    def line(of_kernel: list[str]) -> str:
        sources.append(of_kernel)
        return (
            f'{{ static auto* clocks = reinterpret_cast<int64_t*>(atoll(getenv("{variable}"))); timespec now;'
            f" clock_gettime(CLOCK_MONOTONIC, &now);"
            f" clocks[{len(sources) - 1}] = now.tv_sec * 1000000000 + now.tv_nsec; }}"
        )

    table.KERNEL_LABELS.require()
    _cpp_lines.append(line)
    try:
        with _inductor_patched():
            yield sources
    finally:
        _cpp_lines.pop()


def _begin_compilation(_: object) -> None:
    if not _cpp_lines and table.KERNEL_LABELS.is_available:  # `clocked_in_cpp` has patched inductor already.
        _compiling.enter_context(_inductor_patched())


def _end_compilation(_: object) -> None:
    _compiling.close()


def label_from_now_on() -> None:
    """Label all that torch.compile compiles, until `torch.compiler.reset()`. This does not import inductor."""
    _wants_labels.set()
    keep_labelling()


def keep_labelling() -> None:
    """Go on labelling after `torch.compiler.reset()`, if `label_from_now_on` was called."""
    if not _wants_labels.is_set():
        return
    if "torch._dynamo" not in sys.modules or not table.COMPILE_CALLBACKS.is_available:
        return
    callbacks = table.find("torch._dynamo.callback_handler")
    if _begin_compilation not in callbacks.start_callbacks:
        callbacks.register_start_callback(_begin_compilation)
        callbacks.register_end_callback(_end_compilation)
