"""Each benchmark's trend in an index, and its latest result."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchsuite.analysis.environment import Benchmark, Facts, agree, settings, telling_apart
from benchsuite.analysis.history.changes import split_by_settings
from benchsuite.analysis.history.index import Index, Indexed, Lapse, Run, Series, series_of, stored
from benchsuite.results.comparison import Change
from benchsuite.results.result import Result


@dataclass(frozen=True)
class Line:
    """One line of a trend: its runs, and the environment of each. `name` distinguishes it from the other lines."""

    name: str
    runs: list[Run]
    environments: list[Facts]


@dataclass(frozen=True)
class Trend:
    """The first line is the result's own series, and `changes` are its change points, oldest first."""

    lines: list[Line]
    changes: list[Change]
    lapses: list[Lapse]
    # If the trend goes by commit: the commit of each run and lapse by its id, in the commits' order.
    commits: dict[str, str] | None = None


def _alike(one: Series, other: Series) -> bool:
    return agree(one.hardware, other.hardware) and agree(one.workload, other.workload)


def last_results(index: Index) -> Iterator[Result]:
    """The last result of each series and choice of settings, even if it failed. Only these files are read.

    A run that failed before it recorded its machine or its weights replaces the last run that it could match. A quick
    run replaces no thorough one, because that may show an open regression.
    """
    everything: list[Indexed] = [run for runs in index.runs_by_series().values() for run in runs]
    kept: dict[object, list[Indexed]] = defaultdict(list)
    for run in index.in_order([*everything, *index.lapses()]):
        series = index.series[run.series]
        latest = kept[series.benchmark, run.settings, run.device]
        alike = [other for other in latest if _alike(series, index.series[other.series])]
        if index.origins[run.origin].is_quick and not all(index.origins[other.origin].is_quick for other in alike):
            continue
        replaced = [other for other in alike if isinstance(other, Lapse) or isinstance(run, Run) or other is alike[-1]]
        latest[:] = [*(other for other in latest if other not in replaced), run]
    return (result for runs in kept.values() for run in runs if (result := stored(run)))


class Trends:
    def __init__(self, index: Index, changes: Sequence[Change]) -> None:
        self._index = index
        self._change_at = {change.new_id: change for change in changes}
        self._chains: dict[Benchmark, list[list[Run]]] = defaultdict(list)
        self._lapses: dict[Benchmark, list[Lapse]] = defaultdict(list)
        for number, runs in index.runs_by_series().items():
            self._chains[index.series[number].benchmark] += split_by_settings(runs)
        for lapse in index.lapses():
            self._lapses[index.series[lapse.series].benchmark].append(lapse)

    def of(self, result: Result) -> Trend | None:
        """Includes all runs of the benchmark on this kind of machine, with any weights, data and settings."""
        index, wanted, chosen = self._index, series_of(result), settings(result.spec)

        def is_like(run: Indexed) -> bool:
            return run.settings == chosen and _alike(wanted, index.series[run.series])

        every = self._chains[wanted.benchmark]
        own = max(
            (runs for runs in every if any(map(is_like, runs))), key=lambda runs: runs[-1].started_s, default=None
        )
        if own is None:
            return None
        hardware = index.series[own[0].series].hardware
        chains = [
            own,
            *(runs for runs in every if runs is not own and index.series[runs[0].series].hardware == hardware),
        ]
        lapses = list(filter(is_like, self._lapses[wanted.benchmark]))
        if sum(map(len, chains)) + len(lapses) < 2:
            return None
        names = telling_apart([self._description(runs[-1]) for runs in chains])
        lines = [
            Line(name, runs, [index.environments[run.environment] for run in runs])
            for name, runs in zip(names, chains, strict=True)
        ]
        shown: list[Indexed] = [*lapses, *(run for runs in chains for run in runs)]
        commits = {run.id: str(index.commit_of(run)) for run in index.in_order(shown)} if index.by_commit else None
        return Trend(lines, [self._change_at[run.id] for run in own if run.id in self._change_at], lapses, commits)

    def _description(self, run: Run) -> list[str]:
        work = self._index.series[run.series].workload
        return [*(f"{name} {value}" for name, value in work.items()), run.settings or "default settings"]
