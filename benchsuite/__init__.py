"""A PyTorch benchmark suite with a model zoo and a per-layer profiler.

The names in `__all__` are the public interface, with what their methods return, `benchsuite.compat`,
`benchsuite.callbacks`, and the classes for model authors that docs/adding-models.md lists. Every other module and name
is private and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from benchsuite.api import ab, load_results, run
    from benchsuite.errors import BenchsuiteError
    from benchsuite.profiler.api import profile
    from benchsuite.profiler.finished import Profile
    from benchsuite.profiler.own_loop import Profiler, region
    from benchsuite.report.stored import load_profile
    from benchsuite.results.spec import Options
    from benchsuite.zoo.registry import load_model_by_name

__version__ = "0.2.0"
__all__ = [
    "BenchsuiteError",
    "Options",
    "Profile",
    "Profiler",
    "ab",
    "load_model_by_name",
    "load_profile",
    "load_results",
    "profile",
    "region",
    "run",
]

# Imported on first use, so that the command line starts without torch.
_HOMES = {
    "BenchsuiteError": "errors",
    "Options": "results.spec",
    "Profile": "profiler.finished",
    "Profiler": "profiler.own_loop",
    "ab": "api",
    "load_model_by_name": "zoo.registry",
    "load_profile": "report.stored",
    "load_results": "api",
    "profile": "profiler.api",
    "region": "profiler.own_loop",
    "run": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'benchsuite' has no attribute {name!r}")
    return getattr(import_module(f"benchsuite.{_HOMES[name]}"), name)
