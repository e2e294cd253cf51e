"""Starts a fork server, an agent or a worker from this copy of benchsuite, even if Python has another or none."""

import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

if __name__ == "__main__":
    if "benchsuite" not in sys.modules:  # A Python in a sandbox has it already.
        spec = spec_from_file_location("benchsuite", Path(__file__).parents[2] / "__init__.py")
        assert spec is not None and spec.loader is not None
        sys.modules["benchsuite"] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules["benchsuite"])
    server, descriptor = import_module("benchsuite.runner.worker.server"), sys.argv.pop()
    if descriptor == "call":
        import_module("benchsuite.runner.worker.server").call_in_new_interpreter()
    if descriptor == "agent":
        server.serve_as_agent()
    server.serve(int(descriptor))
