"""Measures two sides in pairs of workers. Their steps are interleaved, so noise affects both sides equally."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from threading import Event

import psutil

from benchsuite.machine import host, nvidia
from benchsuite.machine.remedies import is_device_taken
from benchsuite.results.result import Pair
from benchsuite.results.spec import hides_layers
from benchsuite.results.warnings import RunWarning
from benchsuite.runner import messages
from benchsuite.runner.launch import summary
from benchsuite.runner.launch.locks import cpu_key, device_lock
from benchsuite.runner.launch.pool import FirstServer, Pool, Server
from benchsuite.runner.launch.side import Side, SideFailed, SideHandle
from benchsuite.runner.messages import WorkerCalls, WorkloadCalls
from benchsuite.runner.worker import heap

# The time that one pair spends on clean rounds. More rounds cannot remove the difference between two processes, so any
# further time is spent on another pair.
CLEAN_MS = 2000.0
# The rounds that time the layers, as a share of the clean rounds' time.
LAYERS_SHARE = 0.25
# Takes the pairs so far, and the seconds that they took.
IsEnough = Callable[[list[Pair], float], bool]


def _balanced(workers: Sequence[SideHandle], rounds: int) -> Iterator[SideHandle]:
    """The order A B B A A B B A, in which a steady drift and running twice in a row affect both sides equally."""
    for number in range(rounds):
        yield from workers[:: -1 if number % 2 else 1]


def _even(rounds: float) -> int:
    return 2 * math.ceil(rounds / 2)


class Interleaver:
    """Made by `interleaved`. The caller may set the public attributes before the first pair."""

    def __init__(self, servers: dict[Side, Server]) -> None:
        self.pairs: list[Pair] = []
        self.warnings: list[RunWarning] = []
        # Whether the two workers run one after the other, because their device has no room for both.
        self.one_at_a_time = False
        # Whether the first pair also makes each side's profile, and reads the GPU's sensors.
        self.with_metrics = False
        # The time.monotonic() at which a worker is stopped.
        self.deadline = math.inf
        self._servers, self._sides = servers, list(servers)
        self._profiling = all(side.spec.profile != "none" for side in servers)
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
            self.pairs.append(self._pair_that_fits())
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
                if failure.is_first_end_of_script:
                    for side in self._sides:
                        side.script_steps = error.script_steps
                elif (error.status == "oom" or is_device_taken(error.cause)) and not self.one_at_a_time:
                    self.one_at_a_time = True
                else:
                    raise

    def _pair(self) -> Pair:
        self._rounds, order = None, -1 if len(self.pairs) % 2 else 1
        times_ms: dict[Side, list[float]] = {side: [] for side in self._sides}
        layers: dict[Side, messages.PartTimes] = {}
        for sides in [[side] for side in self._sides[::order]] if self.one_at_a_time else [self._sides]:
            with self._workers(sides) as workers:
                rounds, layer_rounds = self._prepare(workers[::order])
                for worker in _balanced(workers, rounds):
                    times_ms[worker.side].append(worker.time_block())
                layers |= self._layers(workers, layer_rounds)
        a, b = self._sides
        samples = summary.layer_samples([layers.get(a, {}), layers.get(b, {})], layer_rounds)
        return Pair(a_ms=times_ms[a], b_ms=times_ms[b], layers=samples)

    def _prepare(self, workers: Sequence[SideHandle]) -> tuple[int, int]:
        # With --allow-writes, two scripts that start at once could write the same files.
        is_script = any(side.spec.kind == "script" for side in self._sides)
        for together in [[worker] for worker in workers] if is_script else [workers]:
            for worker in together:
                worker.begin_building()
            for worker in together:
                worker.finish_building()
        specs = [side.spec for side in self._sides]
        if not any(heap.is_chosen(spec.env) for spec in specs):
            for worker in workers:
                worker.ask(WorkerCalls.hold_heap)
        round_ms = sum(worker.choose_block() for worker in workers) * 2 / len(workers)
        if self._rounds is None:
            affordable = min(CLEAN_MS, 1000 * specs[0].budget_s) / round_ms
            rounds = _even(max(spec.steps or 0 for spec in specs) or affordable)
            self._rounds = rounds, min(_even(LAYERS_SHARE * affordable), rounds)
            if (most := min(worker.max_blocks for worker in workers)) < sum(self._rounds):
                layer_rounds = min(self._rounds[1], _even(max(most, 1) / 6))
                self._rounds = max(int(most - layer_rounds) // 2 * 2, 2), layer_rounds
        return self._rounds

    def _layers(self, workers: Sequence[SideHandle], rounds: int) -> dict[Side, messages.PartTimes]:
        try:
            if self.with_metrics and not self.pairs:
                for worker in workers:
                    worker.measure_alone(profiling=self._profiling)
            if not self._profiling:
                return {}
            for worker in _balanced(workers, rounds):
                worker.ask(WorkloadCalls.sample, self._parts, worker.block_steps)
            replies = {worker.side: worker.ask(WorkloadCalls.typical_times, self._parts) for worker in workers}
            for _, warnings in replies.values():
                self.warnings += warnings
            return {side: times for side, (times, _) in replies.items()}
        except SideFailed as error:
            if error.is_first_end_of_script:
                raise
            self.warnings.append(RunWarning("incomplete_profile", f"The {self._parts} could not be timed. {error}"))
            self._profiling = False
            return {}


@contextmanager
def interleaved(sides: Sequence[Side], pool: Pool) -> Iterator[Interleaver]:
    """Import each side's libraries. A side whose libraries are the usual ones uses `pool`. Raises SideFailed."""
    with ExitStack() as stack:
        servers: dict[Side, FirstServer] = {}
        shared, sharing = None, []
        for side in sides[::-1]:
            wanted = side.spec.env, side.setup.python, side.spec.kind == "script"
            if side.setup.libraries is None and shared in (None, wanted):
                shared, servers[side] = wanted, side.first_server(pool)
                sharing.append(side)
            else:
                servers[side] = side.first_server(stack.enter_context(Pool(pool.stop, pool.assets)))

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
