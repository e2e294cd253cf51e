"""One side of a paired measurement, and the handle on its worker in one pair."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import ceil, inf
from statistics import fmean, median
from typing import Any

from benchsuite.errors import BenchsuiteError
from benchsuite.runner.launch import script_steps, summary
from benchsuite.runner.launch.handle import Handle, Run
from benchsuite.runner.launch.pool import Processes
from benchsuite.runner.messages import Call, Costs, Reply, RunError, WorkerCalls, call_of

# In each round, each side runs one block of steps. A block starts with the other side's data in the caches. That slows
# a step shorter than this, so such a block has one untimed step and then enough steps to fill this time.
BLOCK_MS = 15.0
# All steps of a script's block count, so it is long enough to hide the first step's slow start.
SCRIPT_BLOCK_MS = 100.0
# The least timed steps in a script's block, and the least blocks that a short script is divided into.
SCRIPT_BLOCK, MIN_BLOCKS = 2, 6
# A page fault takes about this long.
FAULT_MS = 0.001
GPU_PROFILE_STEPS, CPU_PROFILE_STEPS = 5, 2


@dataclass(kw_only=True, eq=False)
class Side(Run):
    """Its result describes the machine and the model. It has no timing, because this is not an ordinary run."""

    name: str

    def __post_init__(self) -> None:
        super().__post_init__()
        # The files of the modules that its first worker imported.
        self.imported: list[str] = []
        # One for each of its workers.
        self.builds_ms: list[float] = []
        self.warmups_ms: list[list[float]] = []
        self.costs: list[Costs] = []
        # Known once a script has come to its end.
        self.script_steps: int | None = None

    @contextmanager
    def reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except RunError as error:
            raise SideFailed(self, error) from None
        except TimeoutError as error:
            cause = ": ".join([f"a pair was not done within {self.spec.timeout_s:g} s", *error.args])
            raise SideFailed(self, RunError("timeout", cause)) from None


class SideFailed(BenchsuiteError):
    """One side could not be measured."""

    def __init__(self, side: Side, error: RunError) -> None:
        log = f" (log: {side.log})" if error.status != "unsupported" and side.log.exists() else ""
        advice = f". {refusal}" if (refusal := side.refused_write()) else ""
        super().__init__(f"Side {side.name}, {side.spec.label}: {error.status}: {error.cause}{advice}{log}")
        self.side, self.error = side, error

    @property
    def is_first_end_of_script(self) -> bool:
        """The pair can then be tried again, with fewer steps."""
        return bool(self.error.script_steps and not self.side.script_steps)


class SideHandle(Handle):
    """Its worker is paused while the other side runs, because its idle threads would spin."""

    def __init__(self, side: Side, processes: Processes, core: int | None) -> None:
        super().__init__(side, processes)
        self.side, self._core, self._is_built = side, core, False
        self.block_steps = 1
        # The blocks that a short script has steps for.
        self.max_blocks = inf
        # Each step that has counted.
        self.timed_ms: list[float] = []

    def send(self, call: Call[Any]) -> None:
        """Cores differ in speed, and a process tends to stay on its core. So both sides start on the same core."""
        self.processes.resume()
        if self._core is not None and self._is_built and not self.side.spec.ranks:
            super().send(move := call_of(WorkerCalls.move_to_core, self._core))
            with self.side.reporting_failure():
                super().receive(move)
        super().send(call)

    def receive(self, call: Call[Reply]) -> list[Reply]:
        with self.side.reporting_failure():
            replies = super().receive(call)
        self.processes.pause()
        return replies

    def finish_building(self) -> None:
        with self.side.reporting_failure():
            super().finish_building()
        self._is_built = True

    def choose_block(self) -> float:
        """Warm up, and choose the steps in a block. Returns about how many milliseconds a block will take."""
        side = self.side
        assert side.built is not None
        tenth = ceil(side.script_steps / 10) if side.script_steps else 0
        times_ms = (self.run_steps(tenth) if tenth else self.warm_up()) or self.run_steps(1)
        side.builds_ms.append(side.built.build_ms)
        side.warmups_ms.append(times_ms)
        if not side.imported and (side.runs_own_code or side.setup.libraries):
            side.imported = self.ask(WorkerCalls.list_imports)
        step_ms = min(times_ms[-1], median(times_ms))
        steps = 1 if step_ms >= BLOCK_MS else 1 + ceil(BLOCK_MS / step_ms)
        if side.script:
            workers, step_ms = side.script.loader_workers or 1, fmean(times_ms[len(times_ms) // 2 :])
            steps = max(ceil(SCRIPT_BLOCK_MS / step_ms), SCRIPT_BLOCK)
            steps = self._unsettled_steps + workers * ceil(steps / workers)
        if side.script_steps:
            left = side.script_steps - tenth - script_steps.OBSERVED_STEPS
            steps = max(min(steps, left // MIN_BLOCKS), 1)
            self.max_blocks = left // steps
        self.block_steps = steps
        return step_ms * steps

    @property
    def _unsettled_steps(self) -> int:
        """The first steps after a pause find an idle device, and in a script perhaps batches that are ready."""
        script = self.side.script
        return max(script.early_batches, bool(self.gpu)) if script else 1

    def time_block(self, extra_rounds: int = 0) -> float:
        """Blocks of one length could always leave out the same of a script's rare steps, so some are longer."""
        script = self.side.script
        extra_steps = extra_rounds * (script.loader_workers or 1) if script and not self.side.script_steps else 0
        times_ms = self.run_steps(self.block_steps + extra_steps)
        settled_ms = times_ms[self._unsettled_steps :] or times_ms
        self.timed_ms += settled_ms
        return fmean(settled_ms) if script else median(settled_ms)

    def page_faults_ms(self) -> float:
        """About how long all page faults of its process have taken."""
        return FAULT_MS * self.ask(WorkerCalls.count_page_faults)

    def measure_alone(self, *, profiling: bool) -> None:
        """Add the profile, and the GPU's metrics. A block of steps is too short for its sensors."""
        side, step_ms = self.side, None
        if side.script_steps:
            return
        if self.gpu:
            timed, readings = self.time_with_sensors(self.gpu)
            side.add_gpu_use([timed], [readings])
            side.result, step_ms = replace(side.result, memory=summary.memory([timed])), median(timed.measured_ms)
        if profiling:
            self.profile(GPU_PROFILE_STEPS if self.gpu else CPU_PROFILE_STEPS, step_ms)
