"""Measures a model's clean steps. It must keep working when a private interface of torch changes."""

import os
from dataclasses import replace
from resource import RUSAGE_SELF, getrusage
from statistics import median
from time import monotonic

from benchsuite import lockstep
from benchsuite.errors import one_line
from benchsuite.results.spec import EXPORTERS, RunSpec, asks_for_cuda_graphs
from benchsuite.results.warnings import Code, RunWarning
from benchsuite.runner import loop
from benchsuite.runner.messages import CompilerCounts, Timed
from benchsuite.runner.worker import device_memory, resident
from benchsuite.runner.worker.stopwatch import Stopwatch, other_device_warnings
from benchsuite.zoo.model import Model

# The loss scale starts at 2**16, and halves with each step that overflows.
MOST_SCALING_STEPS = 32


class Timer:
    """`baseline_bytes` is the process's size before the model was built."""

    def __init__(self, model: Model, spec: RunSpec, build_ms: float, baseline_bytes: int | None) -> None:
        self.stopwatch = Stopwatch(model.invoke, model.device)
        self._model, self._spec, self._build_ms, self._baseline_bytes = model, spec, build_ms, baseline_bytes
        self._warnings: list[RunWarning] = []

    def warm_up(self) -> list[float]:
        """With loss scaling, continue until a step does not overflow. A step that overflows skips the optimizer."""
        times_ms = loop.warm_up(self.stopwatch, self._spec)
        for _ in range(MOST_SCALING_STEPS if self._model.loss_scale else 0):
            before = self._model.loss_scale or 0
            times_ms.append(self.stopwatch())
            if lockstep.on_all((self._model.loss_scale or 0) >= before):
                break
        return times_ms

    def run_steps(self, steps: int) -> list[float]:
        return [self.stopwatch() for _ in range(steps)]

    def time(self) -> Timed:
        model, stopwatch, cpu_s = self._model, self.stopwatch, sum(os.times()[:4])
        first_token_ms: list[float] = []

        def timed_step() -> float:
            step_ms = stopwatch()
            if model.first_token_ms is not None:
                first_token_ms.append(model.first_token_ms)
            return step_ms

        warmup_ms = self.warm_up()
        warm_scale, warm_compiler = model.loss_scale, self._compiler_counts()
        stopwatch.device_ms.clear()
        device_memory.reset_peaks(model.device)  # cuDNN's autotuning during warm-up uses all the memory that it can.
        steps = loop.steps_for_ranks(warmup_ms, self._spec)
        system_s, started_s = getrusage(RUSAGE_SELF).ru_stime, monotonic()
        measured_ms = loop.measure(timed_step, replace(self._spec, steps=steps))
        system_s, ended_s = getrusage(RUSAGE_SELF).ru_stime - system_s, monotonic()

        peak, baseline, compiler = resident.peak_bytes(), self._baseline_bytes, self._compiler_counts()
        elsewhere = other_device_warnings(model.device)
        self._warnings += elsewhere
        metrics = {
            "median_ms": median(measured_ms),
            "device_median_ms": median(stopwatch.device_ms) if stopwatch.device_ms and not elsewhere else None,
            "build_ms": self._build_ms,
            "system_ms": 1000 * system_s / len(measured_ms),
            "cpu_peak_bytes": None if peak is None or baseline is None else max(peak - baseline, 0),
            **self._token_metrics(measured_ms, first_token_ms),
        }
        if model.last_loss is not None and not model.last_loss.isfinite():
            self._warn("loss_not_finite", "The loss is not finite, so the step may not do its usual work.")
        if (model.loss_scale or 0) < (warm_scale or 0):
            self._warn("skipped_steps", "Some measured steps overflowed, so the gradient scaler skipped the optimizer.")
        if compiler and warm_compiler and compiler.graphs > warm_compiler.graphs:
            self._warn("recompiled", "Some measured steps were compiling. Raise --warmup, or add --dynamic-shapes.")
        if compiler and not compiler.graphs:
            self._warn("not_compiled", "torch.compile compiled nothing, so these are the times of eager mode.")
        return Timed(
            warmup_ms=warmup_ms,
            measured_ms=measured_ms,
            measured_between_s=(started_s, ended_s),
            cpu_s=sum(os.times()[:4]) - cpu_s,
            metrics=metrics | self._device_peaks(),
            unit=model.unit,
            units_per_sample=model.units_per_sample,
            cpu_baseline_bytes=baseline,
            compiler=compiler,
            supplied=model.supplied,
            warnings=self._warnings,
        )

    def _warn(self, code: Code, text: str) -> None:
        self._warnings.append(RunWarning(code, text))

    def _token_metrics(self, measured_ms: list[float], first_token_ms: list[float]) -> dict[str, float | None]:
        if not first_token_ms:
            return {}
        later_ms = median(step - first for step, first in zip(measured_ms, first_token_ms, strict=True))
        later_tokens = self._model.batch_size * (self._model.units_per_sample - 1)
        later_tokens_per_s = 1000 * later_tokens / later_ms if later_tokens else None
        new_tokens = self._model.units_per_sample
        return {
            "first_token_ms": median(first_token_ms),
            "later_tokens_per_s": later_tokens_per_s,
            "later_token_ms": later_ms / (new_tokens - 1) if later_tokens else None,
            "prompt_tokens": self._model.prompt_tokens,
            "new_tokens": new_tokens,
        }

    def _device_peaks(self) -> dict[str, int | None]:
        try:
            peaks = device_memory.peaks(self._model.device, self._model.invoke)
        except (ImportError, AttributeError) as error:
            self._warn("not_measured", f"The memory of CUDA graphs cannot be read from this torch: {one_line(error)}")
            return {}
        asked = self._spec.device_type == "cuda" and asks_for_cuda_graphs(self._spec)
        if asked and peaks["graph_pool_bytes"] is None:
            self._warn("no_cuda_graph", "No CUDA graph was replayed. The run's log may have torch's reason.")
        return peaks

    def _compiler_counts(self) -> CompilerCounts | None:
        if not self._spec.compile or self._spec.backend in EXPORTERS:
            return None
        try:
            from benchsuite.profiler.capture.torch_private.compiler import compiler_counts

            return CompilerCounts(**compiler_counts())
        except Exception as error:
            self._warn("not_measured", f"The compile time cannot be read from this torch: {one_line(error)}")
            return None
