"""A cached index of the results under a folder. Only new and changed files are read."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from itertools import groupby
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple, Self, TypeVar

import msgspec
import numpy as np
from platformdirs import user_cache_path

from benchsuite import __version__
from benchsuite.analysis.environment import (
    Benchmark,
    Facts,
    Key,
    Series,
    effort,
    environment,
    former_benchmark,
    is_quick,
    knows_machine,
    settings,
    uses_mean,
)
from benchsuite.analysis.estimate import Estimate
from benchsuite.analysis.layers import LayerTimes, has_hidden_layers
from benchsuite.analysis.paired import estimate
from benchsuite.errors import UsageError
from benchsuite.results import packed
from benchsuite.results.atomic import write_atomically
from benchsuite.results.result import Probes, Result, Source, batch_factor
from benchsuite.results.spec import RunSpec
from benchsuite.results.store import PLAN, for_comparing, read_checked, result_files, started

# Increase this when a result would be indexed differently.
FORMAT = 8


class Layout(msgspec.Struct, array_like=True):
    """`sampled` is false for the layers of a profile, which are timed differently."""

    paths: list[str]
    kinds: list[str]
    sampled: bool


class Origin(msgspec.Struct, array_like=True):
    """Which code a run measured, and how thoroughly."""

    source: Source | None
    commit_order: tuple[int, int] | None
    tags: dict[str, str]
    effort: str
    is_quick: bool
    shown: Benchmark

    @classmethod
    def of(cls, result: Result) -> Self:
        order = result.kept.commit_order if result.kept else None
        return cls(
            result.source,
            order,
            result.tags,
            effort(result.spec),
            is_quick(result.spec),
            Benchmark.shown(result.spec).on_any_gpu,
        )

    def is_like(self, other: "Origin") -> bool:
        """Whether `other` is from the same branch and tags, is as clean, and was measured in the same way."""
        ours, theirs = self.source, other.source
        if ours and theirs and (ours.branch != theirs.branch or theirs.dirty > ours.dirty):
            return False
        return (self.tags, self.effort) == (other.tags, other.effort)


class Check(msgspec.Struct, array_like=True, gc=False):
    """The short form of a run's `baseline`. `step` is the estimate of its pairs."""

    id: str
    verdict: str
    step: Estimate | None
    could_not_pair: bool


class Indexed(msgspec.Struct, array_like=True, gc=False):
    """A result. The integer fields are row numbers in the index's tables."""

    file: str
    id: str
    started_s: float
    series: int
    settings: str
    device: str
    origin: int

    @property
    def date(self) -> str:
        return f"{datetime.fromtimestamp(self.started_s, UTC):%Y-%m-%dT%H:%M:%SZ}"

    @property
    def kind(self) -> tuple[int, str, str]:
        """Runs of one kind have the same key and the same work."""
        return self.series, self.settings, self.device

    def load(self) -> Result | None:
        """Read the whole result. None if its file has been replaced since."""
        return next((result for result in read_checked(Path(self.file)) if result.id == self.id), None)

    def load_for_comparing(self) -> Result | None:
        result = self.load()
        return result and for_comparing(result)


class Run(Indexed):
    """An `ok` result. `layer_ms` holds float32s. `Index.of` makes the step times of one series comparable."""

    environment: int
    step_ms: float
    layout: int | None
    layer_ms: bytes
    process_ms: tuple[float, ...]
    probes: Probes | None
    check: Check | None
    # The mean of all steps, and that of each process.
    means_ms: tuple[float, ...]
    uses_mean: bool
    # Only for a script.
    samples_per_step: float | None


class FailedRun(Indexed):
    """A result that is not `ok`."""

    status: str
    knows_machine: bool


_Run = TypeVar("_Run", bound=Indexed)


class _File(msgspec.Struct, array_like=True, gc=False):
    stamp: tuple[int, int, int]
    runs: list[Run]
    failures: tuple[FailedRun, ...]

    @property
    def every(self) -> list[Indexed]:
        return [*self.runs, *self.failures]


class Index(msgspec.Struct, dict=True):
    files: dict[str, _File] = {}
    series: list[Series] = []
    environments: list[Facts] = []
    layouts: list[Layout] = []
    origins: list[Origin] = []
    # The benchmarks that have a location, each with its `former_benchmark`.
    located: list[tuple[Benchmark, Benchmark]] = []
    by_commit: bool = False

    @classmethod
    def of(cls, folder: Path, skipped: Callable[[str], None], *, sweeps_only: bool = False) -> Self:
        """Load and update the index. A damaged file is reported to `skipped`, every time.

        `sweeps_only` reads only the sweeps directly in the folder, so it is safe for a folder such as a home directory.
        """
        folder = folder.resolve()
        key = hashlib.sha256(os.fsencode(f"{FORMAT} {__version__} {folder}")).hexdigest()[:24]
        cache = user_cache_path("benchsuite") / f"index-{key}.msgpack"
        try:
            index = msgspec.msgpack.decode(cache.read_bytes(), type=cls)
        except (OSError, ValueError, msgspec.DecodeError):
            index = cls()
        tops = sorted(plan.parent for plan in folder.glob(f"*/{PLAN}")) if sweeps_only else [folder]
        if index._update((name for top in tops for name in result_files(top, skipped)), skipped):
            with suppress(OSError, UnicodeEncodeError):  # The cache only saves time.
                cache.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(cache, msgspec.msgpack.encode(index))
        index.continue_series(())
        for runs in index.runs_by_series().values():
            index._in_one_measure(runs)
        return index

    def continue_series(self, planned: Iterable[RunSpec]) -> None:
        """Give the runs that have no location that of the later runs of their name, if those all have the same."""
        later = defaultdict(set)
        for benchmark, former in (
            *self.located,
            *((Benchmark.of(spec).on_any_gpu, former_benchmark(spec)) for spec in planned),
        ):
            later[former].add(benchmark)
        is_changed = False
        for number, series in enumerate(self.series):
            if len(found := later[series.benchmark] - {series.benchmark}) == 1:
                self.series[number] = series._replace(benchmark=found.pop())
                is_changed = True
        if is_changed:
            first = [self.series.index(series) for series in self.series]
            for run in (run for file in self.files.values() for run in file.every):
                run.series = first[run.series]

    def _in_one_measure(self, runs: list[Run]) -> None:
        """If any thorough run is judged by its mean, all are. A script's times are for the samples of its last run."""
        uses_mean = any(run.uses_mean and not self.origins[run.origin].is_quick for run in runs) or runs[-1].uses_mean
        for run in runs if uses_mean else ():
            factor = batch_factor(run.samples_per_step, runs[-1].samples_per_step)
            run.step_ms, *process_ms = (factor * ms for ms in run.means_ms)
            run.process_ms, run.uses_mean = tuple(process_ms), True

    def _update(self, names: Iterable[str], skipped: Callable[[str], None]) -> bool:
        known, self.files, changed = self.files, {}, False
        self._rows: dict[int, dict[bytes, int]] = {}
        for name in names:
            try:
                status = packed.status_of(name)
                stamp = status.st_mtime_ns, status.st_ctime_ns, status.st_size
                file = known.get(name)
                if file is None or file.stamp != stamp:
                    file, changed = _File(stamp, *self._indexed(name)), True
                self.files[name] = file
            except UsageError as error:
                skipped(str(error))
            except OSError as error:
                skipped(f"{name} cannot be read: {error.strerror}")
        return changed or len(known) != len(self.files)

    def _row(self, table: list[Any], value: object) -> int:
        if id(table) not in self._rows:
            self._rows[id(table)] = {msgspec.msgpack.encode(item): row for row, item in enumerate(table)}
        row = self._rows[id(table)].setdefault(msgspec.msgpack.encode(value), len(table))
        if row == len(table):
            table.append(value)
        return row

    def _indexed(self, file: str) -> tuple[list[Run], tuple[FailedRun, ...]]:
        runs, failures = [], []
        for result in read_checked(Path(file)):
            common: dict[str, Any] = {
                "file": file,
                "id": result.id,
                "started_s": started(result).timestamp(),
                "series": self._row(self.series, Series.of(result)),
                "settings": settings(result.spec),
                "device": result.spec.device,
                "origin": self._row(self.origins, Origin.of(result)),
            }
            if result.spec.location:
                self._row(self.located, (Benchmark.of(result.spec).on_any_gpu, former_benchmark(result.spec)))
            if result.timing:
                runs.append(self._run(result, common))
            else:
                failures.append(FailedRun(**common, status=result.status, knows_machine=knows_machine(result)))
        return runs, tuple(failures)

    def _run(self, result: Result, common: dict[str, Any]) -> Run:
        assert result.timing is not None
        samples = (result.operator_samples if has_hidden_layers(result) else None) or result.layer_samples
        profile, check = result.profile, result.baseline
        layers = LayerTimes.of_samples(samples) if samples else profile and LayerTimes.of_profile(profile)
        layout = layers and Layout(list(layers.paths), list(layers.kinds), samples is not None)
        return Run(
            **common,
            environment=self._row(self.environments, environment(result)),
            step_ms=result.timing.median_ms,
            layout=self._row(self.layouts, layout) if layout else None,
            layer_ms=layers.ms.mean(axis=0).astype(np.float32).tobytes() if layers else b"",
            process_ms=tuple(map(median, result.timing.samples_ms)),
            probes=result.probes,
            means_ms=(replace(result.timing, statistic="mean").step_ms, *map(fmean, result.timing.samples_ms)),
            uses_mean=uses_mean(result),
            samples_per_step=result.samples_per_step if result.spec.kind == "script" else None,
            check=Check(check.id, check.verdict, estimate(check.pairs), bool(check.not_paired)) if check else None,
        )

    def key_of(self, run: Indexed) -> Key:
        series = self.series[run.series]
        return Key(series.benchmark._replace(device=run.device), tuple(series.hardware.items()), run.settings)

    def shown(self, run: Indexed) -> Benchmark:
        return self.origins[run.origin].shown

    def facts_of(self, run: Run) -> Facts:
        return self.environments[run.environment]

    def commit_of(self, run: Indexed) -> str | None:
        source = self.origins[run.origin].source
        return source.commit if source else None

    def node_of(self, run: Run) -> str | None:
        return self.facts_of(run).get("host")

    def times_by_node(self, runs: Iterable[Run]) -> list[tuple[str | None, float]]:
        return [(self.node_of(run), run.step_ms) for run in runs]

    def share_of(self, run: Run, path: str) -> float | None:
        """A layer's share of the time of all the run's layers."""
        paths = self.layouts[run.layout].paths if run.layout is not None else []
        layer_ms = np.frombuffer(run.layer_ms, np.float32)
        return float(layer_ms[paths.index(path)] / layer_ms.sum()) if path in paths else None

    def in_order(self, runs: Iterable[_Run]) -> list[_Run]:
        """Sort by time, or by commit. A commit whose order was not stored has the place of its first run."""
        ordered = sorted(runs, key=lambda run: (run.started_s, run.id))
        if not self.by_commit:
            return ordered
        first_s = {self.commit_of(run): run.started_s for run in reversed(ordered)}

        def place(run: Indexed) -> tuple[float, ...]:
            began_s = first_s[self.commit_of(run)]
            return *(self.origins[run.origin].commit_order or (began_s, 0)), began_s

        return sorted(ordered, key=place)

    def runs_by_series(self) -> dict[int, list[Run]]:
        """Oldest first. A result that was also exported into the folder counts once."""
        runs: dict[int, dict[tuple[float, str], Run]] = defaultdict(dict)
        for file in self.files.values():
            for run in file.runs:
                runs[run.series][run.started_s, run.id] = run
        return {series: self.in_order(unique.values()) for series, unique in runs.items()}

    def runs(self) -> list[Run]:
        return [run for runs in self.runs_by_series().values() for run in runs]

    def failures(self) -> list[FailedRun]:
        """Oldest first, each once."""
        unique = {(run.started_s, run.id): run for file in self.files.values() for run in file.failures}
        return [unique[key] for key in sorted(unique)]

    def by_benchmark(self, runs: Iterable[_Run]) -> dict[Benchmark, list[_Run]]:
        groups = defaultdict(list)
        for run in runs:
            groups[self.series[run.series].benchmark].append(run)
        return groups

    def every_result(self) -> Iterator[Result]:
        """Read one result at a time, to limit memory. A result that was also exported is yielded once."""
        seen = set()
        for name, file in self.files.items():
            wanted = {run.id for run in file.every}
            with suppress(UsageError):  # The file was valid a moment ago, so `resume` has moved it.
                for result in read_checked(Path(name)):
                    if result.id in wanted and result.id not in seen:
                        seen.add(result.id)
                        yield result

    def layers_of(self, runs: Iterable[Run]) -> LayerTimes:
        parts = []
        for number, alike in groupby(runs, lambda run: run.layout):
            assert number is not None
            layout = self.layouts[number]
            ms: Any = np.frombuffer(b"".join(run.layer_ms for run in alike), np.float32)
            parts.append(LayerTimes(layout.paths, layout.kinds, ms.reshape(-1, len(layout.paths))))
        return LayerTimes.stacked(parts)


class Filter(NamedTuple):
    """The runs with all these tags on this branch. `by_commit` drops dirty ones, and sorts the rest by commit."""

    tags: Mapping[str, str] = {}
    branch: str | None = None
    by_commit: bool = False

    def accepts(self, origin: Origin) -> bool:
        source = origin.source
        is_placed = not self.by_commit or bool(source and not source.dirty)
        return (
            self.tags.items() <= origin.tags.items() and self.branch in (None, source and source.branch) and is_placed
        )

    def applied(self, index: Index) -> Index:
        if self == Filter():
            return index
        wanted = list(map(self.accepts, index.origins))
        files = {
            name: _File(
                file.stamp,
                [run for run in file.runs if wanted[run.origin]],
                tuple(run for run in file.failures if wanted[run.origin]),
            )
            for name, file in index.files.items()
        }
        if not any(file.every for file in files.values()):
            raise UsageError(f"No result {self}.")
        return msgspec.structs.replace(index, files=files, by_commit=self.by_commit)

    def __str__(self) -> str:
        parts = [f"has the tag {key}={value}" for key, value in self.tags.items()]
        if self.branch:
            parts.append(f"is of the branch {self.branch}")
        if self.by_commit:
            parts.append("is of a clean commit")
        return " and ".join(parts)
