"""One side of a paired measurement, and its worker in one pair."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from math import ceil, inf
from pathlib import Path
from statistics import fmean, median
from typing import Any

from benchsuite.errors import BenchsuiteError
from benchsuite.machine import host, nvidia
from benchsuite.machine.finding import warnings_in
from benchsuite.results.masked import remember_secrets
from benchsuite.results.result import Status
from benchsuite.results.spec import RunSpec
from benchsuite.results.store import new_result
from benchsuite.results.warnings import RunWarning
from benchsuite.runner import messages
from benchsuite.runner.launch import gpu_use, logs, script_steps, summary
from benchsuite.runner.launch.pool import RunError
from benchsuite.runner.launch.ranks.group import AnyWorker

# In each round, each side runs one block of steps. A block starts with the other side's data in the caches. That slows
# a step shorter than this, so such a block has one untimed step and then enough steps to fill this time.
BLOCK_MS = 15.0
# The least timed steps in a script's block, and the least blocks that a short script is divided into.
SCRIPT_BLOCK, LEAST_BLOCKS = 2, 6
GPU_PROFILE_STEPS, CPU_PROFILE_STEPS = 5, 2


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a side runs. `libraries` apply before torch is imported, so they need a fork server of their own."""

    model_file: str | None = None
    model_copy: str | None = None
    python: str | None = None
    working_folder: str | None = None
    code: messages.Imports = field(default_factory=messages.Imports)
    libraries: messages.Imports | None = None


class SideFailed(BenchsuiteError):
    """One side could not be measured."""

    def __init__(self, side: "Side", status: Status, cause: str, script_steps: int | None = None) -> None:
        log = f" (log: {side.log})" if status != "unsupported" and side.log.exists() else ""
        refusal = logs.refused_write(side.log) if side.runs_own_code else None
        advice = f". {refusal}" if refusal else ""
        super().__init__(f"Side {side.name}, {side.spec.label}: {status}: {cause}{advice}{log}")
        self.side, self.cause, self.script_steps = side, cause, script_steps
        self.status: Status = status


@dataclass(kw_only=True, eq=False)
class Side:
    """`result` describes the side's machine and model. It has no timing, because this is not an ordinary run.

    `device` replaces the spec's `cuda` with one GPU.
    """

    name: str
    spec: RunSpec
    log: Path
    setup: Setup = field(default_factory=Setup)
    device: str | None = None

    def __post_init__(self) -> None:
        remember_secrets(self.spec)
        self.result = new_result(self.spec, "ok")
        self.warnings: list[RunWarning] = []
        # The files of the modules that its first worker imported.
        self.imported: list[str] = []
        # One for each of its workers.
        self.builds_ms: list[float] = []
        self.warmups_ms: list[list[float]] = []
        # Known once a script has come to its end.
        self.script_steps: int | None = None

    @property
    def runs_own_code(self) -> bool:
        """Of the user, or from a checkout. Released packages are no such code, in any version."""
        setup, libraries = self.setup, self.setup.libraries or messages.Imports()
        checkouts = {*libraries.moved.values()} - {*(libraries.added if libraries.dropped else ())}
        return bool(self.spec.kind == "script" or setup.model_file or setup.code.moved or checkouts)

    def update_machine(self, **facts: Any) -> None:
        machine = self.result.machine or host.describe(self.spec.env, None)
        self.result = replace(self.result, machine=replace(machine, **facts))

    @contextmanager
    def reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except RunError as error:
            raise SideFailed(self, error.status, str(error), error.script_steps) from None
        except TimeoutError as error:
            cause = ": ".join([f"a pair was not done within {self.spec.timeout_s:g} s", *error.args])
            raise SideFailed(self, "timeout", cause) from None


class SideWorker:
    """It is paused while the other side runs, because its idle threads would spin."""

    def __init__(self, side: Side, worker: AnyWorker, core: int | None) -> None:
        self.side, self._worker, self._core = side, worker, core
        self._steps = 1
        self._seen: messages.Seen | None = None
        # The blocks that a short script has steps for.
        self.most_blocks = inf

    def _move_to_core(self) -> None:
        """Cores differ in speed, and a process tends to stay on its core. So both sides start on the same core."""
        if self._core is not None and not self.side.spec.ranks:
            self._worker.ask(messages.MoveToCore(self._core))

    def identify_device(self) -> None:
        """This makes no context on a GPU, which another run may be using."""
        side = self.side
        with side.reporting_failure():
            side.update_machine(**vars(self._worker.ask(messages.IdentifyDevice(side.device or side.spec.device))))

    def open(self) -> None:
        side, setup = self.side, self.side.setup
        device, files = side.device or side.spec.device, (setup.model_file, setup.model_copy)
        request = messages.Open(side.spec, device, *files, setup.code, setup.working_folder)
        with side.reporting_failure():
            side.update_machine(**vars(self._worker.ask(request)))

    def begin_building(self) -> None:
        self.open()
        self._worker.send(messages.Build())

    def finish_building(self) -> None:
        side = self.side
        with side.reporting_failure():
            built = self._worker.reply_to(messages.Build())
        self._worker.pause()
        side.result = summary.with_build(side.result, built)
        side.warnings += built.warnings
        side.builds_ms.append(built.build_ms)
        self._seen = built.script

    def ask(self, request: messages.Request[messages.Reply]) -> messages.Reply:
        with self.side.reporting_failure():
            self._worker.resume()
            self._move_to_core()
            reply = self._worker.ask(request)
        self._worker.pause()
        return reply

    def warm_up(self) -> float:
        """Returns about how many milliseconds a block of steps will take."""
        side = self.side
        tenth = side.script_steps and ceil(side.script_steps / 10)
        times_ms = self.ask(messages.RunSteps(tenth) if tenth else messages.WarmUp()) or self.ask(messages.RunSteps(1))
        side.warmups_ms.append(times_ms)
        if not side.imported and (side.setup.code.moved or side.setup.libraries):
            side.imported = self.ask(messages.ListImports())
        step_ms = min(times_ms[-1], median(times_ms))
        self._steps = 1 if step_ms >= BLOCK_MS else 1 + ceil(BLOCK_MS / step_ms)
        if seen := self._seen:
            workers = seen.loader_workers or 1
            self._steps = self._unsettled + workers * ceil(max(self._steps, SCRIPT_BLOCK) / workers)
        if tenth and side.script_steps:
            left = side.script_steps - tenth - script_steps.OBSERVED_STEPS
            self._steps = max(min(self._steps, left // LEAST_BLOCKS), 1)
            self.most_blocks = left // self._steps
        return step_ms * self._steps

    @property
    def _unsettled(self) -> int:
        """A script's first steps after a pause find an idle device, and perhaps batches that are ready."""
        return max(self._seen.early_batches, 1) if self._seen else 0

    def time_block(self) -> float:
        times_ms = self.ask(messages.RunSteps(self._steps))
        if self._seen:
            return fmean(times_ms[self._unsettled :] or times_ms)
        return median(times_ms[1:] or times_ms)

    def profile_block(self, parts: messages.Parts) -> None:
        self.ask(messages.Sample(parts, self._steps))

    def measure_alone(self, *, profiling: bool) -> list[RunWarning]:
        """Add the profile, and the GPU's metrics. A block of steps is too short for its sensors. Returns warnings."""
        side, machine, warnings, step_ms = self.side, self.side.result.machine, [], None
        if side.script_steps:
            return []
        if side.spec.device_type == "cuda" and machine and machine.device_uuid:
            timed, readings = gpu_use.time_with_sensors(self.ask, machine.device_uuid)
            use, step_ms = (
                gpu_use.from_sensors([timed], [readings], side.result.spec.batch_size),
                median(timed.measured_ms),
            )
            side.result = replace(side.result, gpu=use, memory=summary.memory([timed]))
            warnings = warnings_in(nvidia.throttling(use.throttled_by or ()))
        if profiling:
            profile, profile_warnings = self.ask(
                messages.MakeProfile(GPU_PROFILE_STEPS if step_ms else CPU_PROFILE_STEPS)
            )
            side.result = replace(side.result, profile=profile)
            if side.result.gpu and step_ms:
                side.result = replace(side.result, gpu=gpu_use.with_profile(side.result.gpu, profile, step_ms))
            warnings += profile_warnings
        return warnings
