"""Measures two sides in pairs of workers. Their steps are interleaved, so noise affects both sides equally."""

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import fmean
from threading import Event
from typing import NamedTuple

import psutil

from benchsuite.machine import host, nvidia
from benchsuite.machine.remedies import is_device_taken
from benchsuite.results.result import Pair, batch_factor
from benchsuite.results.spec import hides_layers
from benchsuite.results.warnings import RunWarning
from benchsuite.runner import messages
from benchsuite.runner.launch import summary
from benchsuite.runner.launch.locks import cpu_key, device_lock
from benchsuite.runner.launch.pool import FirstServer, Pool, Server
from benchsuite.runner.launch.side import Side, SideFailed, SideHandle
from benchsuite.runner.messages import ScriptCalls, WorkerCalls, WorkloadCalls
from benchsuite.runner.worker import heap

# The time that one pair spends on clean rounds. More rounds cannot remove the difference between two processes, so any
# further time is spent on another pair.
CLEAN_MS = 2000.0
# The rounds that time the layers, as a share of the clean rounds' time.
LAYERS_SHARE = 0.25
# If page faults take this share of a side's time, the pair also has rounds without them.
MIN_FAULT_SHARE = 0.01
# If a script takes this long before it calls its model, two that start together save more than they lose.
SLOW_START_MS = 4000
# Takes the pairs so far, and the seconds that they took.
IsEnough = Callable[[list[Pair], float], bool]


def _balanced(workers: Sequence[SideHandle], rounds: int) -> Iterator[SideHandle]:
    """The order A B B A A B B A, in which a steady drift and running twice in a row affect both sides equally."""
    for number in range(rounds):
        yield from workers[:: -1 if number % 2 else 1]


def _even(rounds: float) -> int:
    return 2 * math.ceil(rounds / 2)


def _time_blocks(workers: Sequence[SideHandle], rounds: int) -> dict[SideHandle, list[float]]:
    times_ms: dict[SideHandle, list[float]] = {worker: [] for worker in workers}
    for number in range(rounds):
        extra = random.randrange(2)
        for worker in workers[:: -1 if number % 2 else 1]:
            times_ms[worker].append(worker.time_block(extra))
    return times_ms


def _starts_alone(side: Side) -> bool:
    """Two scripts could write the same files. And on a CPU, their first steps would fight for the cores."""
    starts_slowly = bool(side.builds_ms) and side.builds_ms[-1] > SLOW_START_MS
    return bool(side.spec.allow_writes or side.spec.ranks) or (side.spec.device_type == "cpu" and not starts_slowly)


class _Rounds(NamedTuple):
    """One side's part of a `Pair`."""

    block_ms: list[float]
    mean_ms: float
    samples: float | None
    held_ms: list[float]


class Interleaver:
    """Made by `interleaved`. The caller may set the public attributes before the first pair."""

    def __init__(self, servers: dict[Side, Server]) -> None:
        self.pairs: list[Pair] = []
        self.warnings: list[RunWarning] = []
        # Whether the two workers run one after the other, because their device has no room for both.
        self.one_at_a_time = False
        # Whether the first pair also makes each side's profile, and reads the GPU's sensors.
        self.with_metrics = False
        # Whether a pair with page faults also has rounds without them, which make its ratio steadier.
        self.without_faults = True
        # The time.monotonic() at which a worker is stopped.
        self.deadline = math.inf
        self._servers, self._sides = servers, list(servers)
        # Whether a script's ratio is for each sample. With other arguments, the user asks about whole steps.
        starts = [(side.spec.script_args, side.spec.env, side.spec.ranks) for side in servers]
        self.per_sample = starts[0] == starts[-1]
        # Whether the pairs also time the layers.
        self.profiling = all(side.spec.profile != "none" for side in servers)
        self._parts: messages.Parts = "operators" if any(hides_layers(side.spec) for side in servers) else "layers"
        # The clean rounds of the current pair, and its rounds that time the layers.
        self._rounds: tuple[int, int] | None = None

    @contextmanager
    def _workers(self, sides: Sequence[Side]) -> Iterator[list[SideHandle]]:
        with ExitStack() as stack:
            workers = []
            core = psutil.Process().cpu_num() if host.affinity() else None  # A core that the scheduler found free.
            for side in sides:
                deadline = min(time.monotonic() + side.spec.timeout_s, self.deadline)
                with side.reporting_failure():
                    processes = stack.enter_context(side.processes(self._servers[side], deadline))
                workers.append(SideHandle(side, processes, core))
            yield workers

    @contextmanager
    def devices_locked(self, note: Callable[[str], None]) -> Iterator[None]:
        for side in self._sides:
            with self._workers([side]) as [worker]:
                side.update_machine(**vars(worker.ask(WorkerCalls.identify_device, side.device or side.spec.device)))
        with ExitStack() as locks:
            keys = {_lock_key(side): side.spec.device for side in self._sides}
            if any(side.spec.ranks and side.spec.device_type == "cuda" for side in self._sides):
                keys |= {gpu.uuid: "cuda" for gpu in nvidia.visible()}
            for key, device in sorted(keys.items()):
                locks.enter_context(device_lock(key, device, Event(), note, work=f"ab {self._sides[0].spec.model}"))
            yield

    def try_out(self) -> None:
        """Only build and warm up each side. Raises SideFailed."""
        for side in self._sides:
            with self._workers([side]) as workers:
                self._prepare(workers)

    def measure(self, is_enough: IsEnough, after_each: Callable[[list[Pair]], None] = lambda _: None) -> list[Pair]:
        """Measure pairs until there are enough, or the next one might not end before the deadline."""
        began = time.monotonic()
        while True:
            pair = self._pair_that_fits()
            self.pairs.append(pair)
            after_each(self.pairs)
            seconds = time.monotonic() - began
            if is_enough(self.pairs, seconds) or began + seconds * (1 + 1.5 / len(self.pairs)) > self.deadline:
                return self.pairs

    def _pair_that_fits(self) -> Pair:
        """Measure in two new processes, because the steps within one process are not independent."""
        while True:
            try:
                return self._pair()
            except SideFailed as failure:
                error = failure.error
                if error.main_call:
                    failure.side.use_main_call(error.main_call)
                    failure.side.script_steps = None
                    self.pairs.clear()  # Their steps were others.
                elif failure.is_first_end_of_script:
                    for side in self._sides:
                        side.script_steps = error.script_steps
                elif (error.status == "oom" or is_device_taken(error.cause)) and not self.one_at_a_time:
                    self.one_at_a_time = True
                else:
                    raise

    def _pair(self) -> Pair:
        self._rounds, order = None, -1 if len(self.pairs) % 2 else 1
        a, b = self._sides
        rounds_of: dict[Side, _Rounds] = {}
        layers: dict[Side, messages.PartTimes] = {}
        for sides in [[side] for side in self._sides[::order]] if self.one_at_a_time else [self._sides]:
            with self._workers(sides) as workers:
                rounds, layer_rounds = self._prepare(workers[::order])
                rounds_of |= self._clean_rounds(workers, rounds)
                layers |= self._layers(workers, layer_rounds)
        of_a, of_b = rounds_of[a], rounds_of[b]
        is_per_sample = self.per_sample and batch_factor(of_a.samples, of_b.samples) != 1
        return Pair(
            a_ms=of_a.block_ms,
            b_ms=of_b.block_ms,
            layers=summary.layer_samples([layers.get(a, {}), layers.get(b, {})], layer_rounds),
            statistic="mean" if a.script or b.script else "median",
            mean_ms=None if a.script or b.script else (of_a.mean_ms, of_b.mean_ms),
            without_faults_ms=(of_a.held_ms, of_b.held_ms) if of_a.held_ms and of_b.held_ms else None,
            samples=(of_a.samples or 0, of_b.samples or 0) if is_per_sample else None,
        )

    def _clean_rounds(self, workers: Sequence[SideHandle], rounds: int) -> dict[Side, _Rounds]:
        """Time the steps as a plain process has them. If page faults matter, time more steps without them."""
        if workers[0].side.script and not workers[0].side.script_steps:
            # Each pair sees another part of the script's rare steps.
            skipped = 1 + random.randrange(rounds * workers[0].block_steps // 4 + 1)
            for worker in workers:
                worker.run_steps(skipped)
                worker.ask(ScriptCalls.count_samples)
        for worker in workers:
            worker.timed_ms.clear()
        faults_ms = [worker.page_faults_ms() for worker in workers]
        plain, found, has_faults = _time_blocks(workers, rounds), {}, False
        for worker, before_ms in zip(workers, faults_ms, strict=True):
            has_faults |= worker.page_faults_ms() - before_ms > MIN_FAULT_SHARE * sum(worker.timed_ms)
            samples = worker.ask(ScriptCalls.count_samples) if worker.side.script else None
            worker.side.costs.append(worker.ask(WorkloadCalls.count_costs))
            found[worker.side] = _Rounds(plain[worker], fmean(worker.timed_ms), samples, [])
        if any(heap.is_chosen(side.spec.env) for side in self._sides):
            return found
        for worker in workers:
            worker.ask(WorkerCalls.hold_heap)
        if (
            has_faults
            and self.without_faults
            and not (self.one_at_a_time or any(side.script_steps or side.spec.ranks for side in self._sides))
        ):
            _time_blocks(workers, 1)  # The heap grows once more.
            for worker, held_ms in _time_blocks(workers, rounds).items():
                found[worker.side].held_ms.extend(held_ms)
        return found

    def _prepare(self, workers: Sequence[SideHandle]) -> tuple[int, int]:
        is_script = any(side.spec.kind == "script" for side in self._sides)
        is_apart = is_script and any(map(_starts_alone, self._sides))
        for together in [[worker] for worker in workers] if is_apart else [workers]:
            for worker in together:
                worker.begin_building()
            for worker in together:
                worker.finish_building()
        specs = [side.spec for side in self._sides]
        round_ms = sum(worker.choose_block() for worker in workers) * 2 / len(workers)
        if self._rounds is None:
            affordable = min(math.inf if is_script else CLEAN_MS, 1000 * specs[0].longest_s) / round_ms
            rounds = _even(max(spec.steps or 0 for spec in specs) or affordable)
            self._rounds = rounds, min(_even(LAYERS_SHARE * min(affordable, CLEAN_MS / round_ms)), rounds)
            if (most := min(worker.max_blocks for worker in workers)) < sum(self._rounds):
                layer_rounds = min(self._rounds[1], _even(max(most, 1) / 6))
                self._rounds = max(int(most - layer_rounds) // 2 * 2, 2), layer_rounds
        return self._rounds

    @contextmanager
    def _profiling_may_fail(self) -> Iterator[None]:
        try:
            yield
        except SideFailed as error:
            if error.is_first_end_of_script or error.error.main_call:
                raise
            self.warnings.append(RunWarning("incomplete_profile", f"The {self._parts} could not be timed. {error}"))
            self.profiling = False

    def _layers(self, workers: Sequence[SideHandle], rounds: int) -> dict[Side, messages.PartTimes]:
        with self._profiling_may_fail():
            if self.with_metrics and not self.pairs:
                for worker in workers:
                    worker.measure_alone(profiling=self.profiling)
            if self.profiling:
                for worker in _balanced(workers, rounds):
                    worker.ask(WorkloadCalls.sample, self._parts, worker.block_steps)
                replies = {worker.side: worker.ask(WorkloadCalls.typical_times, self._parts) for worker in workers}
                for _, warnings in replies.values():
                    self.warnings += warnings
                return {side: times for side, (times, _) in replies.items()}
        return {}


@contextmanager
def interleaved(sides: Sequence[Side], pool: Pool, other_pool: Pool | None = None) -> Iterator[Interleaver]:
    """Import each side's libraries. A side whose libraries are the usual ones uses `pool`. Raises SideFailed.

    The first side uses `other_pool`, or a new one, if it cannot share a server with the last.
    """
    with ExitStack() as stack:
        servers: dict[Side, FirstServer] = {}
        shared, sharing = None, []
        for side in sides[::-1]:
            wanted = side.spec.env, side.setup.python, side.spec.kind == "script"
            if side.setup.libraries is None and shared in (None, wanted):
                shared, servers[side] = wanted, side.first_server(pool)
                sharing.append(side)
            else:
                servers[side] = side.first_server(other_pool or stack.enter_context(Pool(pool.stop, pool.assets)))

        def preload(side: Side, *others: Side) -> None:
            """Two servers import at the same time."""
            at_once = bool(others) and servers[others[0]] is not servers[side]
            with side.reporting_failure():
                side.preload(servers[side], partial(preload, *others) if at_once else None)
            if others and not at_once:
                preload(*others)

        # If one side fails while the other imports, that reply is never read. So the pool's server is the inner one.
        preload(*sorted(sides, key=sharing.__contains__))
        yield Interleaver({side: _with_model(side, servers[side]) for side in sides})


def _with_model(side: Side, server: FirstServer) -> Server:
    with side.reporting_failure():
        return side.model_server(server)


def _lock_key(side: Side) -> str:
    machine, device = side.result.machine, side.spec.device
    assert machine is not None
    if side.spec.device_type == "cuda" and machine.device_uuid:
        return machine.device_uuid
    return cpu_key() if device == "cpu" else device
