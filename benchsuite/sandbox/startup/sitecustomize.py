"""A Python that the user's code starts runs this first, and joins the sandbox. It may be of any version."""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec, spec_from_file_location

HERE = os.path.dirname(os.path.abspath(__file__))


def _run(name: str, file: str) -> None:
    spec = spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


if "BENCHSUITE_SANDBOX" in os.environ and sys.version_info >= (3, 11):
    sys.dont_write_bytecode = True
    _run("benchsuite", os.path.abspath(f"{HERE}/../../__init__.py"))
    import_module("benchsuite.sandbox.process").join()
sys.path[:] = [entry for entry in sys.path if entry != HERE]
if (_hidden := PathFinder.find_spec("sitecustomize")) and _hidden.origin:
    _run("sitecustomize", _hidden.origin)
