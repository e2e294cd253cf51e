"""A user's script. Unlike a model's step, its step does not wait for the device: the next batch loads meanwhile."""

import gc
import sys
from collections.abc import Iterator
from dataclasses import fields, replace
from itertools import pairwise
from pathlib import Path
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from benchsuite import lockstep
from benchsuite.profiler.capture.devices import devices_in_use, synchronizer
from benchsuite.profiler.capture.lines import variables_of
from benchsuite.profiler.capture.tree import Tree
from benchsuite.results.modes import Cause
from benchsuite.results.profile import Layer, Line, ProfileRecord
from benchsuite.runner import loop
from benchsuite.runner.messages import Built, RunError, ScriptCalls, Timed
from benchsuite.runner.worker import devices, heap, resident, secrets
from benchsuite.runner.worker.script.model import ScriptModel
from benchsuite.runner.worker.stopwatch import EVENT_DEVICES, recorded
from benchsuite.runner.worker.workloads import Workload

if TYPE_CHECKING:
    from benchsuite.profiler.finished import Profile

MAX_CAPTURING_ROUNDS = 10
# The passes take fewer steps than this.
MAX_STEPS_AHEAD = 500
INPUTS_DIFFER = (
    "The inputs differ from step to step. So there are no FLOPs, and the memory by layer is that of one step."
)
OWN_PROFILER = "The script uses torch.profiler itself, and only one can run at a time. Switch the script's off."
IN_GRAPH = "The script replays a CUDA graph, whose kernels belong to no layer. To see the layers, run it without one."


class ScriptWorkload(Workload, ScriptCalls):
    min_steps = 5
    recompiled_advice = "They are in the mean."

    def prepare(self) -> dict[str, Any]:
        file, copy = (Path(path) if path else None for path in (self.setup.model_file, self.setup.model_copy))
        gc.unfreeze()  # A script's own collections go through torch's objects too.
        self.baseline_bytes = resident.settle()
        heap.fill_holes()
        self.script = script = ScriptModel(self.spec, file, copy, self.setup.main_calls)
        secrets.look_in(script.process.frames)
        self.module, self.step, self.device = script.module, script.invoke, script.device
        self.labels, self.build_ms = script.labels, script.build_ms
        for text in script.warnings:
            self.warn("script", text)
        built: dict[str, Any] = {"script": script.loop, "identity": devices.identity(script.device)}
        if self.spec.ranks:
            from benchsuite.profiler.capture.communication import parallel_of

            if not dist.is_initialized():
                raise RunError(
                    "failed",
                    f"{self.spec.model} does not call init_process_group, so its ranks do not work together."
                    " Leave out --ranks, or give the script the arguments that it needs under torchrun.",
                )
            built["parallel"] = parallel_of(script.module)
        return built

    def build(self) -> Built:
        built = super().build()
        self.check_settings()
        return built

    def without_effect(self) -> Iterator[tuple[str, str]]:
        yield from self.script.settings.without_effect()
        yield from super().without_effect()

    def warm_up(self, warm_ms: float | None = None) -> list[float]:
        times_ms = super().warm_up(warm_ms)
        if self.spec.warmup is None:
            times_ms += [self.stopwatch() for _ in range(self.script.early_batches - len(times_ms))]
        return [self.script.first_step_ms, *times_ms]

    def run_steps(self, steps: int | None) -> list[float]:
        with self.script.counting_samples():
            return self._time_steps(steps)

    def count_samples(self) -> float | None:
        return self.script.samples_per_step()

    def _time_steps(self, steps: int | None) -> list[float]:
        """For None, use the whole budget, so that the mean includes work that comes in few steps."""
        times_ms: list[float] = []
        gpus = [each for each in devices_in_use(self.device) if each.type in EVENT_DEVICES]
        if len(gpus) > 1:  # So that their first events are at the same time.
            synchronizer(self.device)()
        events = [list(map(recorded, gpus))]
        left_ms, workers = 1000 * self.spec.longest_s, self.script.loader_workers or 1

        def is_enough() -> bool:
            if steps is not None:
                return len(times_ms) == steps
            # Each worker of a DataLoader gives a batch in turn, so the waits repeat.
            is_over = left_ms <= 0 or len(times_ms) >= loop.MOST_STEPS
            return is_over and len(times_ms) >= self.min_steps and len(times_ms) % workers == 0

        while not is_enough():
            started_ns = perf_counter_ns()
            self.script.invoke()
            if gpus:
                events.append(list(map(recorded, gpus)))
            elif self.device.type != "cpu":
                torch.accelerator.synchronize(self.device)
            times_ms.append((perf_counter_ns() - started_ns) / 1e6)
            left_ms -= times_ms[-1]
        if not gpus:
            return times_ms
        synchronizer(self.device)()
        ends_ms = [max(map(torch.Event.elapsed_time, events[0], of_step)) for of_step in events]
        return [later - earlier for earlier, later in pairwise(ends_ms)]

    def measured_steps(self, steps: int | None) -> list[float]:
        if steps and not self.spec.steps:
            steps += -steps % (self.script.loader_workers or 1)
        return self.run_steps(steps)

    def measure(self, warmup_ms: list[float]) -> Timed:
        """Steps in which the script captures its CUDA graphs count as warm-up."""
        for _ in range(MAX_CAPTURING_ROUNDS):
            self._warnings.clear()
            captures, first_step = self.script.graphs.captures, self.script.process.steps + 1
            timed, samples = super().measure(warmup_ms), self.count_samples()
            if lockstep.on_all(self.script.graphs.captures == captures):
                break
            warmup_ms = [*warmup_ms, *timed.measured_ms]
        else:
            self.warn("script", "The measured steps include the capturing of CUDA graphs.")
        if self.script.inputs_differ:
            self.warn("script", INPUTS_DIFFER)
        if steps := self.script.optimizer_replaced_after:
            text = f"The script went on with a new optimizer after {steps:,} step(s). Step {first_step:,} is the first"
            self.warn("script", f"{text} that was measured, and --warmup moves it.")
        self.labels = self.script.labels
        return replace(timed, first_step=first_step, labels=self.labels, samples_per_step=samples)

    def tree(self) -> Tree:
        return self.script.tree()

    def run_passes(self, steps: int, passes: dict[str, bool], slow_ms: float) -> "Profile":
        from benchsuite.profiler.api import run_passes
        from benchsuite.profiler.passes.compiled import show_compiled_layers
        from benchsuite.profiler.passes.context import Context
        from benchsuite.profiler.passes.timing import NEVER_RAN

        def step() -> None:
            if not script.run_usual_step():
                context.unusual_steps += 1
            if sys.getprofile() or sys.gettrace():  # Python has then read the variables of the script's functions.
                for frame in script.process.frames:
                    variables_of(frame)

        script = self.script
        show_compiled_layers(tree := script.tree(grows=True), self.step)
        context = Context(tree, step, self.device, steps, script.early_batches, slow_ms)
        context.uses_transforms, context.ends_at_call = script.uses_transforms, self.labels.test == "eval"
        context.why_no_trace = OWN_PROFILER if _has_own_profiler() else None
        replays, profile = script.graphs.replays, run_passes(context, passes)
        if script.inputs_differ:  # Those of one step would be taken for those of the mean step.
            _forget_flops(profile._record)
        if script.graphs.replays > replays:
            for notes in (profile._warnings, profile._record.notes):
                notes[:] = [IN_GRAPH, *(note for note in notes if note != NEVER_RAN)]
        return profile

    def explain_slow_steps(self, first: int, count: int) -> list[Cause]:
        from benchsuite.runner.worker.script.explaining import causes_of_slow_steps

        return causes_of_slow_steps(self.script, first, count)

    def find_lines(self, max_steps: int, seconds: float) -> list[Line]:
        from benchsuite.runner.worker.script.explaining import lines_outside_layers

        return lines_outside_layers(self.script, max_steps, seconds)


def _has_own_profiler() -> bool:
    """Whether the script has a torch.profiler that runs now, or whose schedule starts it soon."""
    from benchsuite.profiler.capture.torch_private import kineto

    return kineto.tracer_is_busy() or any(
        each.schedule(each.step_num + later) != torch.profiler.ProfilerAction.NONE
        for each in gc.get_objects()
        if type(each) is torch.profiler.profile and each.record_steps
        for later in range(MAX_STEPS_AHEAD)
    )


def _forget_flops(record: ProfileRecord) -> None:
    names = [field.name for field in fields(Layer) if field.name.endswith(("_flops", "_per_s", "headroom_ms", "bound"))]
    record.layers[:] = [replace(layer, **dict.fromkeys(names)) for layer in record.layers]  # type: ignore[arg-type]


WORKLOAD = ScriptWorkload
