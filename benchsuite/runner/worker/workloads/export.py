"""A model that runs in another runtime. The runtime's own profiler gives the times of its layers."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from benchsuite.results.profile import ProfileRecord
from benchsuite.results.spec import EAGER
from benchsuite.results.warnings import RunWarning
from benchsuite.runner.messages import Parts
from benchsuite.runner.worker.workloads import Sampler
from benchsuite.runner.worker.workloads.model import ModelWorkload
from benchsuite.zoo.backends.exporting import Runtime

if TYPE_CHECKING:
    from benchsuite.profiler.exported import ExportedProfiler


class ExportWorkload(ModelWorkload):
    @cached_property
    def _profiler(self) -> "ExportedProfiler":
        """The layers, their FLOPs and their shapes come from the eager model."""
        from benchsuite.profiler.exported import ExportedProfiler

        assert isinstance(self.module, Runtime)
        plain = replace(self.spec.options, quantize="none", **EAGER)
        eager = self.model_class()(self.spec.test, str(self.device), self.model.batch_size, plain)
        recording = self.module.recording(eager.module, eager.example_inputs)
        return ExportedProfiler(eager.module, eager.invoke, recording.step, recording.read)

    def compiler_counts(self) -> None:
        """The result's `export` has the time that exporting took."""

    def new_sampler(self, parts: Parts) -> Sampler:
        return self._profiler

    def profile(
        self, steps: int, trace_file: str | None, slow_ms: float | None
    ) -> tuple[ProfileRecord, list[RunWarning]]:
        lacking = [f"An exported model has no {name} pass." for name in self.spec.passes]
        record = self._profiler.profile(steps, self.stopwatch)
        return record, [RunWarning("incomplete_profile", text) for text in lacking]


WORKLOAD = ExportWorkload
