"""torch.compile's counters, and the names of its kernels."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


def compiler_counts() -> dict[str, Any]:
    """What torch.compile has done in this process so far."""
    from torch._dynamo.utils import calculate_time_spent, counters

    inductor = counters["inductor"]
    return {
        "seconds": calculate_time_spent()["total_wall_time"],
        "graphs": counters["stats"]["unique_graphs"],
        "breaks": dict(counters["graph_break"]),
        "hits": inductor["fxgraph_cache_hit"],
        "misses": inductor["fxgraph_cache_miss"] + inductor["fxgraph_cache_bypass"],
    }


def _generated_code() -> list[dict[str, Any]]:
    """The globals of each Python module that inductor has generated."""
    cache = sys.modules.get("torch._inductor.codecache")
    return [vars(module) for module in set(cache.PyCodeCache.modules)] if cache else []


def uses_cpp_wrapper() -> bool:
    """Whether C++ code calls the kernels of some compiled graph. `compiled_kernels_named` cannot reach those."""
    return any("inductor_entry" in space for space in _generated_code())


@contextmanager
def compiled_kernels_named() -> Iterator[None]:
    """Make inductor's C++ kernels appear in a trace. Inductor's own option for this would change the compiled code."""

    def named(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            with torch._C._profiler._RecordFunctionFast(f"inductor::{name}"):
                return kernel(*args)

        return call

    spaces = _generated_code()
    kernels = [(space, name, item) for space in spaces for name, item in space.items() if name.startswith("cpp_")]
    for space, name, kernel in kernels:
        space[name] = named(name, kernel)
    try:
        yield
    finally:
        for space, name, kernel in kernels:
            space[name] = kernel
