"""Measures a script's clean steps."""

import os
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from resource import RUSAGE_SELF, getrusage
from statistics import median
from time import monotonic, perf_counter_ns

import torch

from benchsuite import lockstep
from benchsuite.profiler.capture.devices import devices_in_use, synchronizer
from benchsuite.profiler.capture.torch_private.compiler import compiler_counts
from benchsuite.results.spec import RunSpec
from benchsuite.results.warnings import RunWarning
from benchsuite.runner import loop
from benchsuite.runner.messages import CompilerCounts, Timed
from benchsuite.runner.worker import device_memory, resident
from benchsuite.runner.worker.script.model import ScriptModel
from benchsuite.runner.worker.stopwatch import EVENT_DEVICES, Stopwatch, other_device_warnings, recorded

LEAST_STEPS = 5
MOST_CAPTURING_ROUNDS = 10


class ScriptTimer:
    """Unlike a model's step, a script's step does not wait for the device: its next batch loads meanwhile."""

    def __init__(self, model: ScriptModel, spec: RunSpec, baseline_bytes: int | None) -> None:
        self.stopwatch = Stopwatch(model.invoke, model.device)
        self._model, self._spec, self._baseline_bytes = model, spec, baseline_bytes

    def warm_up(self) -> list[float]:
        times_ms = loop.warm_up(self.stopwatch, self._spec)
        if self._spec.warmup is None:
            times_ms += [self.stopwatch() for _ in range(self._model.early_batches - len(times_ms))]
        return [self._model.first_step_ms, *times_ms]

    def run_steps(self, steps: int | None) -> list[float]:
        """For None, use the whole budget, so that the mean includes work that comes in few steps."""
        times_ms: list[float] = []
        device = self._model.device
        gpus = [each for each in devices_in_use(device) if each.type in EVENT_DEVICES]
        if len(gpus) > 1:  # So that their first events are at the same time.
            synchronizer(device)()
        events = [list(map(recorded, gpus))]
        left_ms, workers = 1000 * self._spec.budget_s, self._model.loader_workers or 1

        def is_enough() -> bool:
            if steps is not None:
                return len(times_ms) == steps
            # Each worker of a DataLoader gives a batch in turn, so the waits repeat.
            is_over = left_ms <= 0 or len(times_ms) >= loop.MOST_STEPS
            return is_over and len(times_ms) >= LEAST_STEPS and len(times_ms) % workers == 0

        while not is_enough():
            started_ns = perf_counter_ns()
            self._model.invoke()
            if gpus:
                events.append(list(map(recorded, gpus)))
            elif device.type != "cpu":
                torch.accelerator.synchronize(device)
            times_ms.append((perf_counter_ns() - started_ns) / 1e6)
            left_ms -= times_ms[-1]
        if not gpus:
            return times_ms
        synchronizer(device)()
        ends_ms = [max(map(torch.Event.elapsed_time, events[0], of_step)) for of_step in events]
        return [later - earlier for earlier, later in pairwise(ends_ms)]

    def time(self) -> Timed:
        cpu_s, warmup_ms = _cpu_seconds(), self.warm_up()
        for _ in range(MOST_CAPTURING_ROUNDS):
            captures, timed = self._model.graphs.captures, self._measured(warmup_ms, cpu_s)
            if lockstep.on_all(self._model.graphs.captures == captures):
                return timed
            warmup_ms = [*warmup_ms, *timed.measured_ms]  # The script was still capturing its CUDA graphs.
        capturing = RunWarning("script", "The measured steps include the capturing of CUDA graphs.")
        return replace(timed, warnings=[*timed.warnings, capturing])

    def _measured(self, warmup_ms: list[float], cpu_s: float) -> Timed:
        device = self._model.device
        warm_graphs, first_step = compiler_counts()["graphs"], self._model.process.steps + 1
        device_memory.reset_peaks(device)
        steps, workers = loop.steps_for_ranks(warmup_ms, self._spec, LEAST_STEPS), self._model.loader_workers or 1
        if steps and not self._spec.steps:
            steps += -steps % workers
        system_s, started_s = getrusage(RUSAGE_SELF).ru_stime, monotonic()
        with self._model.checking_labels():
            measured_ms = self.run_steps(steps)
        system_s, ended_s = getrusage(RUSAGE_SELF).ru_stime - system_s, monotonic()

        peak, baseline, compiler = resident.peak_bytes(), self._baseline_bytes, CompilerCounts(**compiler_counts())
        metrics = {
            "median_ms": median(measured_ms),
            "build_ms": self._model.build_ms,
            "system_ms": 1000 * system_s / len(measured_ms),
            "cpu_peak_bytes": None if peak is None or baseline is None else max(peak - baseline, 0),
        }
        recompiled = RunWarning("recompiled", "Some measured steps were compiling. They are in the mean.")
        return Timed(
            warmup_ms=warmup_ms,
            measured_ms=measured_ms,
            measured_between_s=(started_s, ended_s),
            cpu_s=_cpu_seconds() - cpu_s,
            metrics=metrics | device_memory.peaks(device, self._model.invoke),
            unit="samples",
            units_per_sample=1,
            cpu_baseline_bytes=baseline,
            compiler=compiler if compiler.graphs else None,
            warnings=[recompiled] * (compiler.graphs > warm_graphs) + other_device_warnings(device),
            first_step=first_step,
            script=self._model.seen,
        )


def _cpu_seconds() -> float:
    """Of this process and of its children, such as a DataLoader's workers, which are not other work on the machine."""
    seconds = sum(os.times()[:4])
    for children in Path("/proc/self/task").glob("*/children"):
        with suppress(OSError):
            for pid in children.read_text().split():
                ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]
                seconds += sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
    return seconds
