"""A workload is something with a step. This base class times it, profiles it and puts it on ranks.

Each other file here is one kind, and sets `WORKLOAD` to its class. `zoo.registry.workload_of` chooses the file.

The profiler is imported on first use. It needs private interfaces of torch, and timing must work without them.
"""

import math
import os
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from resource import RUSAGE_SELF, getrusage
from statistics import median
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol

import torch
import torch.distributed as dist
from torch import nn

from benchsuite import lockstep
from benchsuite.errors import one_line
from benchsuite.results.memory import Growth
from benchsuite.results.modes import StressPeriod
from benchsuite.results.profile import ProfileRecord
from benchsuite.results.result import Status
from benchsuite.results.spec import RunSpec, asks_for_cuda_graphs
from benchsuite.results.warnings import Code, RunWarning
from benchsuite.runner import loop, messages
from benchsuite.runner.messages import (
    Built,
    CompilerCounts,
    Costs,
    Explained,
    Labels,
    Parts,
    PartTimes,
    RankSteps,
    Recording,
    RunError,
    Setup,
    Timed,
)
from benchsuite.runner.worker import devices, resident
from benchsuite.runner.worker.applying import OptimizersAndLoaders
from benchsuite.runner.worker.stopwatch import EVENT_DEVICES, Stopwatch, other_device_warnings, probe_between_steps
from benchsuite.sandbox.process import much_data
from benchsuite.zoo.precision import read_switches

if TYPE_CHECKING:
    from benchsuite.profiler.capture.tree import Tree
    from benchsuite.profiler.finished import Profile
    from benchsuite.profiler.samples import LayerSampler
    from benchsuite.runner.worker.recording import Recorder

PROCESS_GROUP_BACKENDS = {"cpu": "gloo", "cuda": "nccl"}


class Sampler(Protocol):
    @property
    def failure(self) -> str | None: ...

    def sample(self, steps: int) -> None: ...

    def typical(self) -> PartTimes: ...


class Workload(messages.WorkloadCalls):
    """A subclass defines `prepare`, which sets `module` and `step`. It may also change any of the other attributes."""

    module: nn.Module
    step: Callable[[], object]
    # The tensors that each step reads again, if they are known.
    batch: object = None
    # The time that `prepare` took to build the module, and the size of the process before that.
    build_ms: float
    baseline_bytes: int | None = None
    # The unit of the throughput.
    unit = "samples"
    units_per_sample: float = 1
    min_steps = loop.LEAST_STEPS
    recompiled_advice = "Raise --warmup, or add --dynamic-shapes."

    def __init__(self, spec: RunSpec, device: torch.device, setup: Setup) -> None:
        self.spec, self.device, self.setup = spec, device, setup
        self.labels = Labels(test=spec.test, device=spec.device, batch_size=spec.batch_size, precision=spec.precision)
        # Each reply takes those that have been added since the reply before it.
        self._warnings: list[RunWarning] = []
        self._samplers: dict[Parts, Sampler] = {}
        self._optimizers_and_loaders = OptimizersAndLoaders(spec)

    @abstractmethod
    def prepare(self) -> dict[str, Any]:
        """Make the workload ready for its steps. Returns any further fields of `Built`."""

    def warn(self, code: Code, text: str) -> None:
        self._warnings.append(RunWarning(code, text))

    def _take_warnings(self) -> list[RunWarning]:
        warnings, self._warnings = self._warnings, []
        return warnings

    def build(self) -> Built:
        if self.spec.profile != "none":
            with suppress(Exception):
                from benchsuite.profiler.capture.torch_private.kernel_labels import label_from_now_on

                label_from_now_on()
        fields = self.prepare()
        self.stopwatch = Stopwatch(self.step, self.device)
        if advice := much_data():
            self.warn("writes", advice)
        if self.spec.ranks:
            backends = dict(each.split(":") for each in dist.get_backend_config().split(","))
            fields["backend"] = backends.get(self.device.type) or dist.get_backend()
        return Built(
            **fields,
            labels=self.labels,
            threads=torch.get_num_threads(),
            interop_threads=torch.get_num_interop_threads(),
            switches=read_switches(),
            gpu_libraries=devices.library_versions(),
            build_ms=self.build_ms,
            warnings=self._take_warnings(),
        )

    def join_ranks(self) -> None:
        """Start the process group, if the run has ranks. A script does this itself."""
        if self.spec.ranks:
            dist.init_process_group(
                PROCESS_GROUP_BACKENDS[self.device.type],
                timeout=timedelta(seconds=messages.rank_timeout_s(self.spec)),
                device_id=None if self.device.type == "cpu" else self.device,
            )

    def warm_up(self, warm_ms: float | None = None) -> list[float]:
        self._started_cpu_s = _cpu_seconds()
        if times_ms := loop.warm_up(self.stopwatch, self.spec, warm_ms):
            self.check_settings()
        return times_ms

    def without_effect(self) -> Iterator[tuple[str, str]]:
        """Each flag that has changed nothing in the steps so far, with the reason."""
        yield from self._optimizers_and_loaders.without_effect(self.device)
        if self.spec.compile and (compiler := self.compiler_counts()) and not compiler.graphs:
            yield "--compile", "torch.compile compiled nothing"

    def check_settings(self) -> None:
        """A sweep may give one flag to many models of the zoo, so for these it is no failure."""
        if found := next(self.without_effect(), None):
            status: Status = "failed" if self.spec.kind == "script" or self.spec.location else "unsupported"
            raise RunError(status, f"{found[0]} has no effect on {self.spec.model}: {found[1]}.")

    def run_steps(self, steps: int) -> list[float]:
        return [self.stopwatch() for _ in range(steps)]

    def time(self, warmup_ms: list[float]) -> Timed:
        timed = self.measure(warmup_ms)
        return replace(timed, cpu_s=_cpu_seconds() - self._started_cpu_s, warnings=self._take_warnings())

    def measured_steps(self, steps: int | None) -> list[float]:
        """Run the steps that count. For None, run as many as give a steady time."""
        return loop.measure(self.stopwatch, replace(self.spec, steps=steps))

    def measure(self, warmup_ms: list[float]) -> Timed:
        """Time the steps after warm-up, with their memory and the compiler's work."""
        warm_compiler = self.compiler_counts()
        self.stopwatch.device_ms.clear()
        devices.reset_peaks(self.device)  # cuDNN's autotuning during warm-up uses all the memory that it can.
        steps = loop.steps_for_ranks(warmup_ms, self.spec, self.min_steps)
        before, started_s = getrusage(RUSAGE_SELF), monotonic()
        measured_ms = self.measured_steps(steps)
        after, ended_s = getrusage(RUSAGE_SELF), monotonic()

        peak, baseline, compiler = resident.peak_bytes(), self.baseline_bytes, self.compiler_counts()
        elsewhere, device_ms = other_device_warnings(self.device), self.stopwatch.device_ms
        self._warnings += elsewhere
        metrics = {
            "median_ms": median(measured_ms),
            "device_median_ms": median(device_ms) if device_ms and not elsewhere else None,
            "build_ms": self.build_ms,
            "system_ms": 1000 * (after.ru_stime - before.ru_stime) / len(measured_ms),
            "page_faults": (after.ru_minflt - before.ru_minflt) / len(measured_ms),
            "cpu_peak_bytes": None if peak is None or baseline is None else max(peak - baseline, 0),
        }
        if compiler and not compiler.gave_up and compiler.graphs > (warm_compiler.graphs if warm_compiler else 0):
            self.warn("recompiled", f"Some measured steps were compiling. {self.recompiled_advice}")
        if compiler and compiler.gave_up:
            text = "torch.compile reached its recompile limit, so some or all of the measured steps ran in eager mode."
            self.warn("not_compiled", f"{text} The run's log has the function, and the guard that failed.")
        self.check_settings()
        return Timed(
            warmup_ms=warmup_ms,
            measured_ms=measured_ms,
            measured_between_s=(started_s, ended_s),
            metrics=metrics | self._device_peaks(),
            unit=self.unit,
            units_per_sample=self.units_per_sample,
            cpu_baseline_bytes=baseline,
            compiler=compiler,
            labels=self.labels,
            samples_per_step=self.labels.batch_size,
        )

    def compiler_counts(self) -> CompilerCounts | None:
        """None if neither --compile nor the user's own code has used torch.compile."""
        if "torch._dynamo" not in sys.modules:
            return None
        try:
            from benchsuite.profiler.capture.torch_private.compiler import compiler_counts

            counts = CompilerCounts(**compiler_counts())
        except Exception as error:
            if self.spec.compile:
                self.warn("not_measured", f"The compile time cannot be read from this torch: {one_line(error)}")
            return None
        return counts if self.spec.compile or counts.graphs else None

    def _device_peaks(self) -> dict[str, int | None]:
        try:
            peaks = devices.peaks(self.device, self.step)
        except (ImportError, AttributeError) as error:
            self.warn("not_measured", f"The memory of CUDA graphs cannot be read from this torch: {one_line(error)}")
            return {}
        if self.device.type == "cuda" and asks_for_cuda_graphs(self.spec) and peaks["graph_pool_bytes"] is None:
            self.warn("no_cuda_graph", "No CUDA graph was replayed. The run's log may have torch's reason.")
        return peaks

    def probe(self, steps: int) -> tuple[float, dict[str, float]]:
        return probe_between_steps(self.stopwatch, steps, self.device)

    def stress(self, seconds: float) -> StressPeriod:
        def timed_step() -> float:
            self.stopwatch.device_ms.clear()
            return self.stopwatch()

        def memory() -> dict[str, int | None]:
            allocated = torch.accelerator.memory_allocated(self.device) if self.device.type in EVENT_DEVICES else None
            return {"resident_bytes": resident.size_bytes(), "device_bytes": allocated}

        return loop.stress(timed_step, seconds, memory)

    def find_growth(self, seconds: float) -> Growth | None:
        from benchsuite.profiler.memory.growth import find_growth

        return find_growth(self.step, seconds)

    def explain_out_of_memory(self, seconds: float) -> Explained:
        from benchsuite.runner.worker.out_of_memory import explain

        return explain(self, seconds)

    def record(self, steps: int, nudge: float, same_random_numbers: bool) -> Recording:
        from benchsuite.runner.worker.recording import Recorder

        with (recorder := Recorder(steps, nudge)).attached(same_random_numbers=same_random_numbers):
            try:
                self.build()
                self.start_recording(recorder)
                for _ in range(steps):
                    self.step()
            except RunError as error:
                if not error.script_steps:
                    raise
        return recorder.recording

    def start_recording(self, recorder: "Recorder") -> None:
        """Called once the workload is built."""

    def count_costs(self) -> Costs:
        self.check_settings()
        compiler, peak, baseline = self.compiler_counts(), resident.peak_bytes(), self.baseline_bytes
        peak_bytes = peak and baseline and max(peak - baseline, 0)
        if self.device.type in devices.COUNTING_DEVICES:
            peak_bytes = torch.accelerator.max_memory_reserved(self.device)
        return Costs(compiler.seconds if compiler else None, peak_bytes)

    def tree(self) -> "Tree":
        from benchsuite.profiler.capture.tree import Tree

        return Tree(self.module)

    def _layer_sampler(self) -> "LayerSampler":
        from benchsuite.profiler.samples import LayerSampler

        return LayerSampler(self.tree(), self.step, self.device)

    def new_sampler(self, parts: Parts) -> Sampler:
        if parts == "layers":
            return self._layer_sampler()
        from benchsuite.profiler.samples import OperatorSampler

        return OperatorSampler(self.step, self.device)

    def sample(self, parts: Parts, steps: int) -> None:
        if parts not in self._samplers:
            self._samplers[parts] = self.new_sampler(parts)
        self._samplers[parts].sample(steps)

    def typical_times(self, parts: Parts) -> tuple[PartTimes, list[RunWarning]]:
        sampler = self._samplers[parts]
        if times := sampler.typical():
            return times, []
        cause = sampler.failure or "The step did no work on the device."
        return {}, [RunWarning("incomplete_profile", f"Comparisons cannot name this run's {parts}. {cause}")]

    def run_passes(self, steps: int, passes: dict[str, bool], slow_ms: float) -> "Profile":
        from benchsuite.profiler.api import profile_usual_steps

        return profile_usual_steps(self.module, self.step, steps, self.device, passes, slow_ms, self.batch)

    def profile(
        self, steps: int, trace_file: str | None, slow_ms: float | None
    ) -> tuple[ProfileRecord, list[RunWarning]]:
        passes = dict.fromkeys(self.spec.passes, True) | {"operators": trace_file is not None}
        profile = self.run_passes(steps, passes, slow_ms or math.inf)
        if trace_file and profile._timeline and lockstep.rank() == 0:
            profile.write_trace(trace_file)
        return profile._record, [RunWarning("incomplete_profile", text) for text in profile._warnings]

    def time_rank(self, steps: int) -> RankSteps:
        try:
            sampler = self._layer_sampler()
        except (ImportError, AttributeError) as error:
            return RankSteps([], [], {}, f"The profiler does not work with this torch: {one_line(error)}")
        sampler.sample(steps)
        times = sampler.steps_ms()
        failure = None if len(times) == steps else sampler.failure
        return RankSteps([ms for ms, _ in times], [ms for _, ms in times], sampler.computing_ms(), failure)


def _cpu_seconds() -> float:
    """Of this process and of its children, such as a DataLoader's workers, which are not other work on the machine."""
    seconds = sum(os.times()[:4])
    for children in Path("/proc/self/task").glob("*/children"):
        with suppress(OSError):
            for pid in children.read_text().split():
                ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]
                seconds += sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
    return seconds
