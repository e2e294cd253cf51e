"""What the settings for compiling mean."""

from typing import Any, get_args

import torch

from benchsuite.results.spec import Backend, CompileMode
from benchsuite.zoo.options import Options


def check_supported(options: Options, device: torch.device) -> None:
    for name, kind in (("compile_mode", CompileMode), ("backend", Backend)):
        if getattr(options, name) not in get_args(kind):
            raise ValueError(f"{name} must be one of {', '.join(get_args(kind))}, not {getattr(options, name)!r}")
    if not options.compile and arguments(options) != arguments(Options()):
        raise ValueError("compile_mode, dynamic_shapes and backend need compile=True")
    # torch would compile without the graphs, and the result would bear the name of what did not run.
    if device.type != "cuda" and (options.backend == "cudagraph" or options.compile_mode == "reduce-overhead"):
        name = "The cudagraph back end" if options.backend == "cudagraph" else "reduce-overhead"
        raise NotImplementedError(f"{name} replays CUDA graphs, which do not exist on {device.type}.")


def arguments(options: Options) -> dict[str, Any]:
    """For torch.compile."""
    return {
        "backend": "cudagraphs" if options.backend == "cudagraph" else "inductor",
        "mode": None if options.compile_mode == "default" else options.compile_mode,
        "dynamic": options.dynamic_shapes or None,
    }
