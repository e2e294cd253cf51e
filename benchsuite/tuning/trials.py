"""Runs combinations of candidates: in pairs to time them, and alone to record what they compute."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from math import exp
from pathlib import Path
from textwrap import shorten

import msgspec

from benchsuite.analysis.paired import estimate, log_ratio, side_times_ms
from benchsuite.masking import masked
from benchsuite.profiler.advice.candidates import Candidate
from benchsuite.results.atomic import write_atomically
from benchsuite.results.result import Pair
from benchsuite.results.spec import RunSpec
from benchsuite.results.tuning import TIME_IS_UP, Gain
from benchsuite.runner.launch.handle import Handle
from benchsuite.runner.launch.interleaving import interleaved
from benchsuite.runner.launch.measure import RunContext
from benchsuite.runner.launch.pool import Pool
from benchsuite.runner.launch.side import Side, SideFailed
from benchsuite.runner.messages import Recording, RunError, WorkloadCalls

Combination = tuple[Candidate, ...]
# The seconds of steps in a pair that only chooses, and in one that confirms.
QUICK_S, CAREFUL_S = 1.0, 1.5
PAIRS_WITH_LAYERS = 2
MAX_CAUSE = 240


@dataclass(frozen=True, kw_only=True)
class Trial:
    """B against A. `failure` is set if not even one pair was measured."""

    speedups: list[float] = field(default_factory=list)
    speedup: float | None = None
    ci95: tuple[float, float] | None = None
    failure: str | None = None
    seconds: float = 0.0
    step_ms: tuple[float, float] | None = None
    peak_bytes: tuple[int, int] | None = None
    # What B's first process spent on compiling or exporting.
    compile_s: float | None = None
    gains: list[Gain] = field(default_factory=list)


@dataclass(kw_only=True)
class Journal:
    """The trials so far, with which a stopped search goes on. They hold only for the code and the machine in `key`."""

    key: str
    seconds: float = 0.0
    trials: dict[str, Trial] = field(default_factory=dict)

    @classmethod
    def read(cls, file: Path, key: str) -> "Journal":
        with suppress(FileNotFoundError, msgspec.DecodeError):
            if (journal := msgspec.json.decode(file.read_bytes(), type=cls)).key == key:
                return journal
        return cls(key=key)


def flags_of(combination: Combination) -> list[str]:
    return [word for candidate in combination for word in candidate.flags]


def cause_of(error: RunError) -> str:
    if error.status == "timeout":
        return TIME_IS_UP
    is_refusal = error.status == "unsupported" or " has no effect on " in error.cause
    return shorten(
        masked(error.cause if is_refusal else f"it fails: {error.cause}"), MAX_CAUSE, placeholder=" …"
    ).rstrip(".")


def _gains(pairs: Sequence[Pair], step_ms: tuple[float, float]) -> list[Gain]:
    """From each layer's share of its side's step, because the layers were timed at another moment."""
    sampled, by_kind = [pair.layers for pair in pairs if pair.layers], dict[str, float]()
    for layers in sampled:
        a_scale, b_scale = (ms / (sum(row) or 1) for ms, row in zip(step_ms, layers.self_ms, strict=True))
        for kind, a_ms, b_ms in zip(layers.kinds, *layers.self_ms, strict=True):
            by_kind[kind] = by_kind.get(kind, 0.0) + (a_scale * a_ms - b_scale * b_ms) / len(sampled)
    return [Gain(kind=kind, ms=ms) for kind, ms in sorted(by_kind.items(), key=lambda item: -item[1]) if ms > 0]


def _summary(pairs: Sequence[Pair], a: Side, b: Side, seconds: float) -> Trial:
    step = estimate(pairs)
    speedup = 1 / (step.ratio if step else exp(log_ratio(pairs[0])))
    a_ms, peaks = side_times_ms(pairs)[0], [max(each.peak_bytes or 0 for each in side.costs) for side in (a, b)]
    export = b.built and b.built.export
    return Trial(
        speedups=[exp(-log_ratio(pair)) for pair in pairs],
        speedup=speedup,
        ci95=(1 / step.interval()[1], 1 / step.interval()[0]) if step else None,
        seconds=seconds,
        step_ms=(a_ms, a_ms / speedup),
        peak_bytes=(peaks[0], peaks[1]) if all(peaks) else None,
        compile_s=export.seconds if export else b.costs[0].compile_s,
        gains=_gains(pairs, (a_ms, a_ms / speedup)),
    )


class Trials:
    """Use it as a context manager. `started_s` is when the search began, as if it had never been stopped."""

    def __init__(self, spec: RunSpec, context: RunContext, pool: Pool, file: Path, key: str, started_s: float) -> None:
        self.spec, self._context, self._pool, self._file = spec, context, pool, file
        self._journal = Journal.read(file, key)
        self.started_s = started_s - self._journal.seconds
        # What the pairs learn about a script is kept for the later ones.
        self._setup = context.setup
        self._script_steps: int | None = None
        self._pools: dict[str, Pool] = {}
        self._open_pools = ExitStack()

    def __enter__(self) -> "Trials":
        self._pool.close()
        return self

    def __exit__(self, *_: object) -> None:
        self._open_pools.close()

    def spec_with(self, combination: Combination) -> RunSpec:
        """All processes order their sets alike, so that a script does the same work in each."""
        spec = replace(self.spec, env={"PYTHONHASHSEED": "0"} | self.spec.env, steps=None)
        for candidate in combination:
            spec = candidate.applied_to(spec)
        return spec

    def _side(self, name: str, combination: Combination, budget_s: float = QUICK_S) -> Side:
        context, spec = self._context, replace(self.spec_with(combination), budget_s=budget_s)
        setup = replace(self._setup, keeps_threads=context.setup.keeps_threads or spec.threads != self.spec.threads)
        side = Side(name=name, spec=spec, log=context.log, setup=setup, device=context.device)
        side.script_steps = self._script_steps
        return side

    def _pool_of(self, side: Side) -> Pool:
        """Each set of variables keeps its server, whose imports take seconds."""
        if (key := repr(side.spec.env)) not in self._pools:
            self._pools[key] = self._open_pools.enter_context(Pool(self._pool.stop, self._pool.assets))
        return self._pools[key]

    def compare(
        self,
        old: Combination,
        new: Combination,
        is_enough: Callable[[list[float], float], bool],
        deadline: float,
        *,
        careful: bool = False,
    ) -> Trial:
        """`is_enough` gets the speed-up of each pair so far, and their seconds."""
        if (key := repr((flags_of(old), flags_of(new), careful))) in self._journal.trials:
            return self._journal.trials[key]
        if (started_s := time.monotonic()) >= deadline:
            return Trial(failure=TIME_IS_UP)
        a, b = (self._side(name, each, CAREFUL_S if careful else QUICK_S) for name, each in (("A", old), ("B", new)))
        pairs: list[Pair] = []
        failure = None

        def after_each(so_far: list[Pair]) -> None:
            interleaver.profiling &= len(so_far) < PAIRS_WITH_LAYERS

        try:
            with interleaved((a, b), self._pool_of(b), self._pool_of(a)) as interleaver:
                interleaver.deadline, pairs = deadline, interleaver.pairs
                interleaver.profiling &= careful
                interleaver.without_faults = False  # Fewer page faults are a real gain.
                interleaver.measure(
                    lambda _, seconds: is_enough([exp(-log_ratio(each)) for each in pairs], seconds), after_each
                )
        except SideFailed as error:
            failure = cause_of(error.error)
        self._setup, self._script_steps = a.setup, a.script_steps
        seconds = time.monotonic() - started_s
        is_measured = pairs and failure in (None, TIME_IS_UP)
        trial = _summary(pairs, a, b, seconds) if is_measured else Trial(failure=failure, seconds=seconds)
        self._journal.trials[key], self._journal.seconds = trial, time.monotonic() - self.started_s
        write_atomically(self._file, json.dumps(asdict(self._journal)).encode())
        return trial

    @contextmanager
    def _worker(self, combination: Combination, deadline: float) -> Iterator[Handle]:
        side = self._side("B", combination)
        try:
            side.preload(first := side.first_server(self._pool_of(side)), lambda: None)
            with side.processes(side.model_server(first), deadline) as processes:
                (worker := Handle(side, processes)).open()
                yield worker
        except TimeoutError:
            raise RunError("timeout", TIME_IS_UP) from None

    def record(self, combination: Combination, steps: int, nudge: float, is_random: bool, deadline: float) -> Recording:
        """Raises RunError."""
        while True:
            try:
                with self._worker(combination, deadline) as worker:
                    return worker.ask(WorkloadCalls.record, steps, nudge, is_random)
            except RunError as error:
                if not error.main_call:
                    raise
                self._setup = replace(self._setup, main_calls=(*self._setup.main_calls, error.main_call))

    def keep_export(self, combination: Combination, folder: str) -> None:
        with self._worker(combination, time.monotonic() + self.spec.timeout_s) as worker:
            worker.ask(WorkloadCalls.build)
            worker.keep_export(folder)
