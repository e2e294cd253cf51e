"""Reads what torch.compile has done: its counters, and the Python modules that inductor has generated."""

import ast
import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch

from benchsuite.profiler.capture.torch_private import table
from benchsuite.profiler.capture.torch_private.kernel_labels import GRAPH, KERNEL

_ENTER, _SWITCH = "benchsuite_graph", "benchsuite_kernel"


def compiler_counts() -> dict[str, Any]:
    """What torch.compile has done in this process so far."""
    table.COMPILER_COUNTS.require()
    from torch._dynamo.utils import calculate_time_spent, counters

    inductor = counters["inductor"]
    return {
        "seconds": calculate_time_spent()["total_wall_time"],
        "graphs": counters["stats"]["unique_graphs"],
        "breaks": dict(counters["graph_break"]),
        "hits": inductor["fxgraph_cache_hit"],
        "misses": inductor["fxgraph_cache_miss"] + inductor["fxgraph_cache_bypass"],
        "gave_up": any(re.search("(?i)recompile.limit", reason) for reason in counters["unimplemented"]),
    }


def has_compiled() -> bool:
    """Whether this process may have compiled code."""
    if "torch._dynamo" not in sys.modules:
        return False
    return not table.COMPILER_COUNTS.is_available or compiler_counts()["graphs"] > 0


def inductor_modules() -> list[ModuleType]:
    """Each Python module that inductor has generated."""
    # Checking the row would import inductor, which is slow.
    if "torch._inductor.codecache" not in sys.modules or not table.GENERATED_CODE.check():
        return []
    from torch._inductor.codecache import PyCodeCache

    return list(dict.fromkeys(PyCodeCache.modules))


def has_cpp_wrapper(module: ModuleType) -> bool:
    """Whether C++ code calls the kernels of this generated module."""
    return "inductor_entry" in vars(module)


def uses_cpp_wrapper() -> bool:
    """Whether some compiled graph has kernels that `compiled_kernels_named` cannot reach."""
    return any(map(has_cpp_wrapper, inductor_modules()))


@contextmanager
def compiled_kernels_named() -> Iterator[None]:
    """Make inductor's C++ kernels appear in a trace. Inductor's own option for this would change the compiled code."""

    def named(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            with torch._C._profiler._RecordFunctionFast(f"inductor::{name}"):
                return kernel(*args)

        return call

    spaces = map(vars, inductor_modules())
    kernels = [(space, name, item) for space in spaces for name, item in space.items() if name.startswith("cpp_")]
    for space, name, kernel in kernels:
        space[name] = named(name, kernel)
    try:
        yield
    finally:
        for space, name, kernel in kernels:
            space[name] = kernel


@dataclass(eq=False)
class Graph:
    """`kernels` has the sources of each kernel's modules. `is_backward` is None if the code has no labels."""

    is_backward: bool | None = None
    kernels: list[list[str]] = field(default_factory=list)
    codes: dict[FunctionType, CodeType] = field(default_factory=dict)


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _codes_in(constant)


@cache
def _graph_of(module: ModuleType) -> Graph:
    graph, lines, file = Graph(), Path(module.__file__ or "").read_text(encoding="utf-8").split("\n"), module.__file__
    for number, line in enumerate(lines):
        text = line.lstrip()
        if text.startswith(KERNEL):
            lines[number] = f"{line.removesuffix(text)}{_SWITCH}({len(graph.kernels)})"
            graph.kernels.append(json.loads(text.removeprefix(KERNEL)))
        elif text.startswith(GRAPH):
            graph.is_backward = json.loads(text.removeprefix(GRAPH))
    tree = ast.parse("\n".join(lines))
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == "call":
            node.body = [ast.With([ast.withitem(ast.parse(f"{_ENTER}()", mode="eval").body)], node.body)]
    codes = {code.co_qualname: code for code in _codes_in(compile(ast.fix_missing_locations(tree), str(file), "exec"))}
    for value in (*vars(module).values(), getattr(module.call, "__func__", None)):
        if not (isinstance(value, FunctionType) and value.__globals__ is vars(module)):
            continue
        if (code := codes.get(value.__qualname__)) and {_ENTER, _SWITCH}.intersection(code.co_names):
            graph.codes[value] = code
    return graph


def generated_modules() -> list[ModuleType]:
    """The generated modules whose kernels can be followed: those with a graph that calls them from Python."""
    modules = [each for each in inductor_modules() if "call" in vars(each)]
    needed = table.COMPILED_CODE, table.COMPILE_CALLBACKS, table.KERNEL_LABELS
    if not modules or not all(row.check() for row in needed):
        return []
    return [each for each in modules if not has_cpp_wrapper(each)]


@contextmanager
def _swapped(module: ModuleType, graph: Graph, names: dict[str, Any]) -> Iterator[None]:
    originals = {function: function.__code__ for function in graph.codes}
    earlier = {name: vars(module).get(name) for name in names}
    vars(module).update(names)
    for function, code in graph.codes.items():
        function.__code__ = code
    try:
        yield
    finally:
        for function, code in originals.items():
            function.__code__ = code
        vars(module).update({name: value for name, value in earlier.items() if value})


@contextmanager
def followed(
    around: Callable[[Graph], AbstractContextManager[Any]], on_kernel: Callable[[int], None]
) -> Iterator[None]:
    """Each graph that exists now runs inside `around`, and calls `on_kernel` with the index of each kernel."""
    with ExitStack() as stack:
        for module in generated_modules():
            if Path(module.__file__ or "").is_file():  # The cache may have been emptied.
                graph = _graph_of(module)
                names = {_ENTER: partial(around, graph), _SWITCH: on_kernel}
                stack.enter_context(_swapped(module, graph, names))
        yield


def compiled_frame() -> FrameType | None:
    """The frame of the function that dynamo compiled into the running graph. Sources are relative to it."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not any(name.startswith("__compiled_fn") for name in frame.f_code.co_names):
        frame = frame.f_back
    return frame


def forget_compiled_code() -> None:
    torch.compiler.reset()


def graph_breaks() -> list[tuple[str, list[tuple[str, int]]]]:
    """Each break in this process: its reason, and the file and line of each function that was running."""
    if "torch._dynamo" not in sys.modules or not table.GRAPH_BREAKS.check():
        return []
    from torch._dynamo.utils import graph_break_reasons

    return [
        (each.reason, [(frame.filename, frame.lineno or 0) for frame in each.user_stack])
        for each in graph_break_reasons
    ]
