"""The controller's handle on a worker or on the ranks of a job. A run uses one at a time, and a pair uses two."""

import random
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Concatenate

from benchsuite.machine import host, libraries, nvidia, sensors
from benchsuite.machine.finding import warnings_in
from benchsuite.results.masked import remember_secrets
from benchsuite.results.result import Machine
from benchsuite.results.spec import RunSpec
from benchsuite.results.store import new_result
from benchsuite.results.warnings import Code, RunWarning
from benchsuite.runner import messages
from benchsuite.runner.launch import gpu_use, logs, summary
from benchsuite.runner.launch.pool import FirstServer, Pool, Processes, Server
from benchsuite.runner.launch.ranks import RankGroup
from benchsuite.runner.messages import (
    Arguments,
    Call,
    ModelCalls,
    Reply,
    RunError,
    Setup,
    Timed,
    WorkerCalls,
    WorkloadCalls,
    call_of,
)
from benchsuite.sandbox import Sandbox
from benchsuite.zoo.loading.metadata import read_metadata
from benchsuite.zoo.registry import kind_of, metadata_of

_BUILD = Call(WorkloadCalls.build, of_each_rank=True)


@dataclass(kw_only=True, eq=False)
class Run:
    """What to measure, and what its workers have found so far. So a failure loses nothing that is already known.

    `device` replaces the spec's `cuda` with one GPU. `trace` is where a trace of the operators goes.
    """

    spec: RunSpec
    log: Path
    setup: Setup = field(default_factory=Setup)
    device: str | None = None
    trace: Path | None = None
    git_commit: str | None = None

    def __post_init__(self) -> None:
        remember_secrets(self.spec)
        self.result = new_result(self.spec, "ok")
        self.warnings: list[RunWarning] = []
        # Of the latest worker.
        self.built: messages.Built | None = None
        # If it is set, a worker whose steps are this fast is warm.
        self.warm_ms: float | None = None

    @property
    def runs_own_code(self) -> bool:
        """Of the user, or from a checkout. Released packages are no such code, in any version."""
        setup, imports = self.setup, self.setup.libraries or messages.Imports()
        checkouts = {*imports.moved.values()} - {*(imports.added if imports.dropped else ())}
        return bool(self.spec.kind == "script" or setup.model_file or setup.code.moved or checkouts)

    @property
    def script(self) -> messages.ScriptLoop | None:
        return self.built.script if self.built else None

    def warn(self, code: Code, text: str) -> None:
        self.warnings.append(RunWarning(code, text))

    def use_main_call(self, number: int) -> None:
        self.setup = replace(self.setup, main_calls=(*self.setup.main_calls, number))

    def check_threads(self) -> None:
        if self.setup.keeps_threads and self.built and self.built.threads != self.spec.threads:
            cause = f"--threads has no effect on {self.spec.model}: a library changes them to {self.built.threads}."
            raise RunError("failed", cause)

    def refused_write(self) -> str | None:
        return logs.refused_write(self.log) if self.runs_own_code else None

    def update_machine(self, **facts: Any) -> Machine:
        machine = replace(self.result.machine or host.describe(self.spec.env, self.git_commit), **facts)
        self.result = replace(self.result, machine=machine)
        return machine

    def first_server(self, pool: Pool) -> FirstServer:
        python = self.setup.python or self.spec.interpreter
        return pool.server(self.spec.env, python, for_script=self.spec.kind == "script")

    def preload(self, server: FirstServer, meanwhile: Callable[[], object] | None = None) -> None:
        """Import torch. Unless there is other work to do meanwhile, describe the host."""
        optional = messages.server_imports(self.spec)
        software = server.preload(self.log, meanwhile or self.update_machine, self.setup.libraries, optional)
        self.update_machine(**vars(software))

    def _check_libraries(self) -> None:
        if kind_of(self.spec.model) or not self.result.machine:
            return
        if own_file := self.setup.model_copy or self.setup.model_file:
            folder = Path(own_file).parent
            needs = read_metadata(folder).needs if (folder / "metadata.toml").exists() else []
        else:
            needs = metadata_of(self.spec.model).requirements
        if unmet := next(libraries.unmet(self.spec.model, needs, (self.result.machine.packages or {}).get), None):
            raise RunError("unsupported", unmet.text)

    def model_server(self, first: FirstServer) -> Server:
        """No server imports a user's code."""
        self._check_libraries()
        if self.runs_own_code or kind_of(self.spec.model):
            return first
        return first.for_model(self.spec.model, self.log, only_library=bool(self.setup.config_file))

    @contextmanager
    def processes(self, server: Server, deadline: float) -> Iterator[Processes]:
        """Start a worker, or the ranks."""
        sandbox = self._sandbox() if self.runs_own_code else None
        with ExitStack() as stack:
            if self.spec.ranks:
                group = RankGroup(server, self.log, deadline)
                group.start(self.spec, sandbox, stack)
                yield group
            else:
                yield stack.enter_context(server.worker(self.log, deadline, sandbox))

    def _sandbox(self) -> Sandbox:
        """The user's code may print anything, so only its owner can read the log."""
        modes = {self.log: 0o600, self.trace: 0o666} if self.trace else {self.log: 0o600}
        for file, mode in modes.items():
            with suppress(OSError):
                file.touch(mode)
        return Sandbox(
            allowed=self.spec.allow_writes,
            own=list(map(str, modes)),
            variables=list(self.spec.env),
            other_versions=self.setup.other_versions,
        )

    def add_gpu_use(self, processes: list[Timed], readings: list[sensors.Readings]) -> None:
        use = gpu_use.from_sensors(processes, readings, self.result.spec.batch_size)
        self.result = replace(self.result, gpu=use)
        self.warnings += warnings_in(nvidia.throttling(use.throttled_by or ()))


class Handle:
    """Its methods raise RunError if a process fails or dies, and TimeoutError at the deadline."""

    def __init__(self, run: Run, processes: Processes) -> None:
        self.run, self.processes = run, processes
        self._devices: list[messages.DeviceIdentity] = []

    def send(self, call: Call[Any]) -> None:
        self.processes.send(call)

    def receive(self, call: Call[Reply]) -> list[Reply]:
        return self.processes.replies_to(call)

    def ask(
        self, method: Callable[Concatenate[Any, Arguments], Reply], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Reply:
        """Call a method of a protocol in messages.py. With ranks, the reply is that of rank 0."""
        self.send(call := call_of(method, *args, **kwargs))
        return self.receive(call)[0]

    def ask_each_rank(
        self, method: Callable[Concatenate[Any, Arguments], Reply], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> list[Reply]:
        self.send(call := Call(method, args, kwargs, of_each_rank=True))
        return self.receive(call)

    def open(self, spec: RunSpec | None = None) -> None:
        run = self.run
        self._devices = self.ask_each_rank(WorkerCalls.open, spec or run.spec, run.device or run.spec.device, run.setup)
        if not run.built:  # A script may have chosen another GPU since.
            run.update_machine(**vars(self._devices[0]))

    def build(self) -> None:
        self.begin_building()
        self.finish_building()

    def begin_building(self) -> None:
        if not self.run.spec.ranks:
            self.ask(WorkerCalls.shuffle_heap, random.getrandbits(32))
        self.open()
        self.send(_BUILD)

    def finish_building(self) -> None:
        run, replies = self.run, self.receive(_BUILD)
        self._devices = [each.identity or device for each, device in zip(replies, self._devices, strict=True)]
        run.built = built = summary.built(replies)
        run.result = summary.with_build(run.result, built)
        run.warnings += built.warnings
        run.check_threads()

    @property
    def gpu(self) -> str | None:
        """The UUID of the GPU on which the workload was built."""
        return self._devices[0].device_uuid if self.run.result.spec.device_type == "cuda" else None

    def keep_export(self, folder: str) -> None:
        """Copy the exported model to a folder that does not exist yet."""
        shutil.copytree(self.ask(ModelCalls.find_export), folder, ignore=shutil.ignore_patterns("*.json"))

    def warm_up(self) -> list[float]:
        return summary.steps_ms(self.ask_each_rank(WorkloadCalls.warm_up, self.run.warm_ms))

    def run_steps(self, steps: int) -> list[float]:
        return summary.steps_ms(self.ask_each_rank(WorkloadCalls.run_steps, steps))

    def time(self, on_warm: Callable[[list[float]], None] = lambda _: None) -> Timed:
        """Warm up, and then measure. `on_warm` gets the times of the warm-up."""
        on_warm(warmup_ms := self.warm_up())
        replies, hosts = self.ask_each_rank(WorkloadCalls.time, warmup_ms), self.processes.hosts
        timed = summary.timed(replies, hosts, self._devices) if hosts else replies[0]
        self.run.result = summary.with_labels(self.run.result, timed.labels)
        return timed

    def time_with_sensors(
        self, gpu: str, on_warm: Callable[[list[float]], None] = lambda _: None
    ) -> tuple[Timed, sensors.Readings]:
        """Also returns the readings of the GPU's sensors during the measured steps."""
        with sensors.sampling(gpu) as readings:
            timed = self.time(on_warm)
        return timed, readings.between(*timed.measured_between_s)

    def profile(self, steps: int, step_ms: float | None, slow_ms: float | None = None) -> None:
        """Add the profile to the result. `step_ms` is the time of a clean step, which the GPU's metrics need."""
        run, trace = self.run, self.run.trace
        profile, warnings = self.ask(WorkloadCalls.profile, steps, str(trace) if trace else None, slow_ms)
        trace_file = trace.name if trace and trace.exists() and trace.stat().st_size else None
        run.result = replace(run.result.with_profile(summary.shortened(profile)), trace_file=trace_file)
        run.warnings += warnings
        if run.result.gpu and step_ms:
            run.result = replace(run.result, gpu=gpu_use.with_profile(run.result.gpu, profile, step_ms))
