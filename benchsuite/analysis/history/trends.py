"""Each benchmark's course through an index, and the result at its end."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from benchsuite.analysis.environment import Benchmark, Facts, agree, settings, telling_apart
from benchsuite.analysis.history.changes import untangled
from benchsuite.analysis.history.index import Index, Indexed, Lapse, Run, Series, series_of, stored
from benchsuite.results.comparison import Change
from benchsuite.results.result import Result


@dataclass(frozen=True)
class Line:
    """Runs that continue each other, with the environment of each. `name` sets it apart from its trend's others."""

    name: str
    runs: list[Run]
    environments: list[Facts]


@dataclass(frozen=True)
class Trend:
    """The first line is the result's own, and `changes` are those in it, oldest first. The others give it context."""

    lines: list[Line]
    changes: list[Change]
    lapses: list[Lapse]


def _alike(one: Series, other: Series) -> bool:
    return agree(one.hardware, other.hardware) and agree(one.workload, other.workload)


def last_results(index: Index) -> list[Result]:
    """Of each series with each choice of settings, measured or not. Only these files are read.

    A failure that came too early to know its machine or its weights stands for the last run that it could be.
    """
    everything: list[Indexed] = [run for runs in index.runs_by_series().values() for run in runs]
    kept: dict[object, list[Indexed]] = defaultdict(list)
    for run in sorted([*everything, *index.lapses()], key=lambda run: run.started_s):
        series = index.series[run.series]
        rivals = kept[series.benchmark, run.settings, run.device]
        alike = [other for other in rivals if _alike(series, index.series[other.series])]
        gone = [other for other in alike if isinstance(other, Lapse) or isinstance(run, Run) or other is alike[-1]]
        rivals[:] = [*(other for other in rivals if other not in gone), run]
    return [result for runs in kept.values() for run in runs if (result := stored(run))]


class Trends:
    def __init__(self, index: Index, changes: Sequence[Change]) -> None:
        self._index = index
        self._change_at = {change.new_id: change for change in changes}
        self._chains: dict[Benchmark, list[list[Run]]] = defaultdict(list)
        self._lapses: dict[Benchmark, list[Lapse]] = defaultdict(list)
        for number, runs in index.runs_by_series().items():
            self._chains[index.series[number].benchmark] += untangled(runs)
        for lapse in index.lapses():
            self._lapses[index.series[lapse.series].benchmark].append(lapse)

    def of(self, result: Result) -> Trend | None:
        """With all other runs of its benchmark on its kind of machine, whatever their weights, data and settings."""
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
        names = telling_apart([self._words(runs[-1]) for runs in chains])
        lines = [
            Line(name, runs, [index.environments[run.environment] for run in runs])
            for name, runs in zip(names, chains, strict=True)
        ]
        return Trend(lines, [self._change_at[run.id] for run in own if run.id in self._change_at], lapses)

    def _words(self, run: Run) -> list[str]:
        work = self._index.series[run.series].workload
        return [*(f"{name} {value}" for name, value in work.items()), run.settings or "default settings"]
