"""Measures two settings in pairs of workers. Their steps are interleaved, so noise affects both sides equally."""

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

# The time that one pair spends on clean rounds, and on rounds that time the layers. More rounds cannot remove the
# difference between two processes, so any further time is spent on another pair.
CLEAN_MS, LAYERS_MS = 2000.0, 500.0
# In each round, each side runs one block of steps. A block starts with the other side's data in the caches. That slows
# a step shorter than this, so such a block has one untimed step and then enough steps to fill this time.
BLOCK_MS = 15.0
GPU_PROFILE_STEPS = 5


class SideFailed(BenchsuiteError):
    """One side could not be measured."""


@dataclass(kw_only=True)
class Side:
    """`result` describes the side's machine and model. It has no timing, because this is not an ordinary run."""

    name: str
    spec: RunSpec
    log: Path
    model_file: str | None = None
    python: str | None = None

    def __post_init__(self) -> None:
        self.result = new_result(self.spec, "ok")
        self.warnings: list[RunWarning] = []

    def update_machine(self, **facts: Any) -> None:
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
    """A side's worker in one pair. It is paused while the other side runs, because its idle threads would spin."""

    def __init__(self, side: Side, worker: Worker, core: int | None) -> None:
        self.side, self._worker, self._core = side, worker, core
        self._steps = 1

    def _move_to_core(self) -> None:
        """Cores differ in speed, and a process tends to stay on its core. So both sides start on the same core."""
        if self._core is not None:
            self._worker.ask(messages.MoveToCore(self._core))

    def open(self) -> None:
        side = self.side
        with side.reporting_failure():
            side.update_machine(**vars(self._worker.ask(messages.Open(side.spec, side.spec.device, side.model_file))))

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
            self._move_to_core()
            reply = self._worker.ask(request)
        self._worker.pause()
        return reply

    def warm_up(self) -> float:
        """Returns about how many milliseconds a block of steps will take."""
        times_ms = self.ask(messages.WarmUp()) or self.ask(messages.RunSteps(1))
        step_ms = min(times_ms[-1], median(times_ms))
        self._steps = 1 if step_ms >= BLOCK_MS else 1 + ceil(BLOCK_MS / step_ms)
        return step_ms * self._steps

    def time_block(self) -> float:
        times_ms = self.ask(messages.RunSteps(self._steps))
        return median(times_ms[1:] or times_ms)

    def profile_block(self, parts: messages.Parts) -> None:
        self.ask(messages.Sample(parts, self._steps))

    def measure_gpu(self, *, profiling: bool) -> list[RunWarning]:
        """Run this side alone, because a block of steps is too short for the GPU's sensors. Returns the warnings."""
        side, machine = self.side, self.side.result.machine
        if side.spec.device_type != "cuda" or not (machine and machine.device_uuid):
            return []
        timed, readings = gpu_use.time_with_sensors(self.ask, machine.device_uuid)
        use = gpu_use.from_sensors([timed], [readings], side.spec.batch_size)
        side.result = replace(side.result, gpu=use, memory=summary.memory([timed]))
        warnings = warnings_in(nvidia.throttling(use.throttled_by or ()))
        if profiling:
            profile, profile_warnings = self.ask(messages.MakeProfile(GPU_PROFILE_STEPS))
            use = gpu_use.with_profile(use, profile, median(timed.measured_ms))
            side.result = replace(side.result, gpu=use, profile=profile)
            warnings += profile_warnings
        return warnings


def _balanced(workers: Sequence[_SideWorker], rounds: int) -> Iterator[_SideWorker]:
    """The order A B B A A B B A, in which a steady drift and running twice in a row affect both sides equally."""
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
            core = psutil.Process().cpu_num() if host.affinity() else None  # A core that the scheduler found free.
            for side, server in self._sides:
                with side.reporting_failure():
                    process = stack.enter_context(server.worker(side.log, time.monotonic() + side.spec.timeout_s))
                workers.append(_SideWorker(side, process, core))
            yield workers

    def pair(self) -> Pair:
        """Measure in two new processes, because the steps within one process are not independent."""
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
                times_ms[worker].append(worker.time_block())
            layers = self._layers(workers, min(2 * ceil(LAYERS_MS / round_ms / 2), rounds))
            return Pair(a_ms=times_ms[workers[0]], b_ms=times_ms[workers[1]], layers=layers)

    def _layers(self, workers: Sequence[_SideWorker], rounds: int) -> LayerSamples | None:
        try:
            for worker in workers if self._pairs == 1 else ():
                self.warnings += worker.measure_gpu(profiling=self._profiling)
            if not self._profiling:
                return None
            for worker in _balanced(workers, rounds):
                worker.profile_block(self._parts)
            replies = [worker.ask(messages.TypicalTimes(self._parts)) for worker in workers]
            self.warnings += (warning for _, warnings in replies for warning in warnings)
            return summary.layer_samples([times for times, _ in replies], rounds)
        except SideFailed as error:
            self.warnings.append(RunWarning("incomplete_profile", f"The {self._parts} could not be timed. {error}"))
            self._profiling = False
            return None


@contextmanager
def interleaved(a: Side, b: Side, note: Callable[[str], None]) -> Iterator[Interleaver]:
    """Import each side's libraries and lock its device. Raises SideFailed, as `Interleaver.pair` does."""
    stop = Event()
    with Pool(stop) as first, Pool(stop) as second, ExitStack() as locks:
        same_server = (a.python, a.spec.env) == (b.python, b.spec.env)
        servers = [first.server(a.spec.env, a.python), (first if same_server else second).server(b.spec.env, b.python)]

        def preload(side: Side, server: Server, meanwhile: Callable[[], None]) -> None:
            with side.reporting_failure():
                software = server.preload(None if side.model_file else side.spec.model, side.log, meanwhile)
            side.update_machine(**vars(software))

        if same_server:
            preload(a, servers[0], a.update_machine)
            preload(b, servers[1], b.update_machine)
        else:
            preload(a, servers[0], lambda: preload(b, servers[1], b.update_machine))
        interleaver = Interleaver((a, b), servers)
        with interleaver.workers() as workers:
            for worker in workers:
                worker.open()
        asked = time.monotonic()
        for key, device in sorted({_lock_key(side): side.spec.device for side in (a, b)}.items()):
            locks.enter_context(device_lock(key, device, stop, note, work=f"ab {a.spec.model}"))
        interleaver.waited_s = time.monotonic() - asked
        yield interleaver


def _lock_key(side: Side) -> str:
    machine, device = side.result.machine, side.spec.device
    assert machine is not None
    if side.spec.device_type == "cuda" and machine.device_uuid:
        return machine.device_uuid
    return cpu_key() if device == "cpu" else device
