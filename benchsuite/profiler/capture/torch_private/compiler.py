"""Reads what torch.compile has done: its counters, and the Python modules that inductor has generated."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

from benchsuite.profiler.capture.torch_private import table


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
