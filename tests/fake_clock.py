"""A clock for the profiler's tests, on which only `spend` takes time."""

import sys
import time
from contextlib import contextmanager
from importlib import import_module

import pytest

from benchsuite.results.profile import Limits

LIMITS = Limits(dtype="float32", flops_per_s=1e11, bytes_per_s=1e10, operator_ms=0.001)


class FakeClock:
    """Each reading takes a nanosecond, so that no step takes no time at all."""

    running = None

    def __init__(self):
        self.now_ns = 0

    def perf_counter_ns(self):
        self.now_ns += 1
        return self.now_ns

    def perf_counter(self):
        return self.perf_counter_ns() / 1e9

    @contextmanager
    def installed(self):
        """Replace the profiler's readings of the host's time, and give the machine fixed limits.

        The times of operators, kernels and Python lines come from Kineto, and stay real.
        """
        for name in ("counting", "timing", "roofline"):
            import_module(f"benchsuite.profiler.passes.{name}")
        modules = [module for name, module in sys.modules.items() if name.startswith("benchsuite.profiler.")]
        with pytest.MonkeyPatch.context() as patch:
            for module in modules:
                for name in {"perf_counter", "perf_counter_ns"} & vars(module).keys():
                    patch.setattr(module, name, getattr(self, name))
            patch.setattr("benchsuite.profiler.passes.roofline.limits_of", lambda *_, **__: LIMITS)
            patch.setattr(FakeClock, "running", self)
            yield self


def spend(ms):
    """Move the fake clock on. Without one, sleep."""
    if FakeClock.running:
        FakeClock.running.now_ns += round(ms * 1_000_000)
    else:
        time.sleep(ms / 1000)
