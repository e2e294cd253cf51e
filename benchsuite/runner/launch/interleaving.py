"""Two settings, measured by pairs of live workers that take turns, so that both meet the same machine."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path
from statistics import median
from threading import Event
from typing import Any

import psutil

from benchsuite.errors import BenchsuiteError
from benchsuite.machine import host, nvidia
from benchsuite.machine.finding import warnings_in
from benchsuite.results.comparison import Pair
from benchsuite.results.result import LayerSamples
from benchsuite.results.spec import RunSpec
from benchsuite.results.store import new_result
from benchsuite.results.warnings import RunWarning
from benchsuite.runner import messages
from benchsuite.runner.launch import gpu_use, summary
from benchsuite.runner.launch.locks import cpu_key, device_lock
from benchsuite.runner.launch.pool import Pool, RunError, Server, Worker
from benchsuite.runner.worker import heap

# What one pair spends on clean rounds, and on rounds that time the layers. No number of rounds removes what two
# processes differ by, so further time goes to another pair.
CLEAN_MS, LAYERS_MS = 2000.0, 500.0
# A turn starts with the other side's data in the caches. A step shorter than this would feel it, and so gets one
# untimed step and then as many as fill this time.
TURN_MS = 15.0
GPU_PROFILE_STEPS = 5


class SideFailed(BenchsuiteError):
    """One side gave no figures."""


@dataclass(kw_only=True)
class Side:
    """`result` gathers what the side runs on. It never holds timing, since turns are no ordinary run."""

    name: str
    spec: RunSpec
    log: Path
    model_file: str | None = None
    python: str | None = None

    def __post_init__(self) -> None:
        self.result = new_result(self.spec, "ok")
        self.warnings: list[RunWarning] = []

    def learn(self, **facts: Any) -> None:
        machine = self.result.machine or host.describe(self.spec.env, None)
        self.result = replace(self.result, machine=replace(machine, **facts))

    @contextmanager
    def reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except (RunError, TimeoutError) as error:
            status = error.status if isinstance(error, RunError) else "timeout"
            cause = str(error) or f"a pair was not done within {self.spec.timeout_s:g} s"
            log = f" (log: {self.log})" if status != "unsupported" and self.log.exists() else ""
            raise SideFailed(f"Side {self.name}, {self.spec.label}: {status}: {cause}{log}") from None


class _SideWorker:
    """A side's worker in one pair. Outside its turns it is frozen, or its idle threads would spin on the cores."""

    def __init__(self, side: Side, worker: Worker, core: int | None) -> None:
        self.side, self._worker, self._core = side, worker, core
        self._steps = 1

    def _move(self) -> None:
        """Cores differ in speed, and a process stays on the one that it had. So both sides start each turn on one."""
        if self._core is not None:
            self._worker.ask(messages.MoveToCore(self._core))

    def open(self) -> None:
        side = self.side
        with side.reporting_failure():
            side.learn(**vars(self._worker.ask(messages.Open(side.spec, side.spec.device, side.model_file))))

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

    def ask(self, request: messages.Request[messages.Reply]) -> messages.Reply:
        with self.side.reporting_failure():
            self._worker.resume()
            self._move()
            reply = self._worker.ask(request)
        self._worker.pause()
        return reply

    def warm_up(self) -> float:
        """Returns about how many milliseconds a turn will take."""
        times_ms = self.ask(messages.WarmUp()) or self.ask(messages.RunSteps(1))
        step_ms = min(times_ms[-1], median(times_ms))
        self._steps = 1 if step_ms >= TURN_MS else 1 + ceil(TURN_MS / step_ms)
        return step_ms * self._steps

    def timed_turn(self) -> float:
        times_ms = self.ask(messages.RunSteps(self._steps))
        return median(times_ms[1:] or times_ms)

    def profiled_turn(self, parts: messages.Parts) -> None:
        self.ask(messages.Sample(parts, self._steps))

    def measure_gpu(self, *, profiling: bool) -> list[RunWarning]:
        """A short run by itself, since turns are too short for a GPU's sensors. Returns its warnings."""
        side, machine = self.side, self.side.result.machine
        if side.spec.device_type != "cuda" or not (machine and machine.device_uuid):
            return []
        timed, readings = gpu_use.time_with_sensors(self.ask, machine.device_uuid)
        use = gpu_use.from_sensors([timed], [readings], side.spec.batch_size)
        side.result = replace(side.result, gpu=use, memory=summary.memory([timed]))
        warnings = warnings_in(nvidia.throttling(use.throttled_by or ()))
        if profiling:
            profile, of_profile = self.ask(messages.MakeProfile(GPU_PROFILE_STEPS))
            use = gpu_use.with_profile(use, profile, median(timed.measured_ms))
            side.result = replace(side.result, gpu=use, profile=profile)
            warnings += of_profile
        return warnings


def _balanced(workers: Sequence[_SideWorker], rounds: int) -> Iterator[_SideWorker]:
    """A B B A A B B A: a steady drift, and the gain of going twice running, fall on both alike."""
    for number in range(rounds):
        yield from workers[:: -1 if number % 2 else 1]


class Interleaver:
    """Made by `interleaved`."""

    def __init__(self, sides: Sequence[Side], servers: Sequence[Server]) -> None:
        self.warnings: list[RunWarning] = []
        self.waited_s = 0.0
        self._sides = list(zip(sides, servers, strict=True))
        self._profiling = all(side.spec.profile != "none" for side in sides)
        self._parts: messages.Parts = "operators" if any(side.spec.compile for side in sides) else "layers"
        self._pairs = 0

    @contextmanager
    def workers(self) -> Iterator[list[_SideWorker]]:
        with ExitStack() as stack:
            workers = []
            core = psutil.Process().cpu_num() if host.affinity() else None  # One that the scheduler found free.
            for side, server in self._sides:
                with side.reporting_failure():
                    process = stack.enter_context(server.worker(side.log, time.monotonic() + side.spec.timeout_s))
                workers.append(_SideWorker(side, process, core))
            yield workers

    def pair(self) -> Pair:
        """Two new processes: steps within one are not independent."""
        self._pairs += 1
        with self.workers() as workers:
            in_order = workers[:: 1 if self._pairs % 2 else -1]
            for worker in in_order:
                worker.begin_building()
            for worker in in_order:
                worker.finish_building()
            if not any(heap.is_chosen(worker.side.spec.env) for worker in workers):
                for worker in workers:
                    worker.ask(messages.HoldHeap())
            round_ms = sum(worker.warm_up() for worker in in_order)
            steps = max(worker.side.spec.steps or 0 for worker in workers)
            rounds = 2 * ceil((steps or CLEAN_MS / round_ms) / 2)
            times_ms: dict[_SideWorker, list[float]] = {worker: [] for worker in workers}
            for worker in _balanced(workers, rounds):
                times_ms[worker].append(worker.timed_turn())
            layers = self._layers(workers, min(2 * ceil(LAYERS_MS / round_ms / 2), rounds))
            return Pair(a_ms=times_ms[workers[0]], b_ms=times_ms[workers[1]], layers=layers)

    def _layers(self, workers: Sequence[_SideWorker], rounds: int) -> LayerSamples | None:
        try:
            for worker in workers if self._pairs == 1 else ():
                self.warnings += worker.measure_gpu(profiling=self._profiling)
            if not self._profiling:
                return None
            for worker in _balanced(workers, rounds):
                worker.profiled_turn(self._parts)
            replies = [worker.ask(messages.TypicalTimes(self._parts)) for worker in workers]
            self.warnings += (warning for _, warnings in replies for warning in warnings)
            return summary.layer_samples([times for times, _ in replies], rounds)
        except SideFailed as error:
            self.warnings.append(RunWarning("incomplete_profile", f"The {self._parts} could not be timed. {error}"))
            self._profiling = False
            return None


@contextmanager
def interleaved(a: Side, b: Side, note: Callable[[str], None]) -> Iterator[Interleaver]:
    """Imports each side's libraries and takes its device. Raises SideFailed, as `Interleaver.pair` does."""
    stop = Event()
    with Pool(stop) as first, Pool(stop) as second, ExitStack() as locks:
        alike = (a.python, a.spec.env) == (b.python, b.spec.env)
        servers = [first.server(a.spec.env, a.python), (first if alike else second).server(b.spec.env, b.python)]

        def preload(side: Side, server: Server, meanwhile: Callable[[], None]) -> None:
            with side.reporting_failure():
                side.learn(**vars(server.preload(None if side.model_file else side.spec.model, side.log, meanwhile)))

        if alike:
            preload(a, servers[0], a.learn)
            preload(b, servers[1], b.learn)
        else:
            preload(a, servers[0], lambda: preload(b, servers[1], b.learn))
        made = Interleaver((a, b), servers)
        with made.workers() as workers:
            for worker in workers:
                worker.open()
        asked = time.monotonic()
        for key, device in sorted({_lock_key(side): side.spec.device for side in (a, b)}.items()):
            locks.enter_context(device_lock(key, device, stop, note))
        made.waited_s = time.monotonic() - asked
        yield made


def _lock_key(side: Side) -> str:
    machine, device = side.result.machine, side.spec.device
    assert machine is not None
    if side.spec.device_type == "cuda" and machine.device_uuid:
        return machine.device_uuid
    return cpu_key() if device == "cpu" else device
