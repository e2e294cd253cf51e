"""Each benchmark's course through an index, and the result at its end."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from benchsuite.analysis.circumstances import Benchmark, Facts, hardware_name
from benchsuite.analysis.history import untangled
from benchsuite.analysis.index import Index, Lapse, Run, Series, series_of, stored
from benchsuite.analysis.matching import latest
from benchsuite.results.comparison import Change
from benchsuite.results.result import Result


@dataclass(frozen=True)
class Line:
    """Runs that continue each other, with the environment of each. `name` sets it apart from its trend's others."""

    name: str
    runs: list[Run]
    environments: list[Facts]
    changes: list[Change]


@dataclass(frozen=True)
class Trend:
    lines: list[Line]
    lapses: list[Lapse]

    @property
    def changes(self) -> list[Change]:
        """Newest first."""
        return sorted((change for line in self.lines for change in line.changes), key=lambda one: one.date)[::-1]


def last_results(index: Index) -> list[Result]:
    """Of each benchmark, measured or not. Only these files are read."""
    everything: list[Run | Lapse] = [run for runs in index.runs_by_series().values() for run in runs]
    everything = sorted([*everything, *index.lapses()], key=lambda run: run.started_s)
    last = {(run.series, run.settings): run for run in everything}
    return latest([result for run in last.values() if (result := stored(run))])


def _agree(one: Series, other: Series) -> bool:
    """A run that failed early knows less of its machine."""
    return all(other.hardware.get(name, value) == value for name, value in one.hardware.items())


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
        """All runs of its benchmark on its kind of machine, whatever their weights, data and settings."""
        index, wanted = self._index, series_of(result)
        chains = [runs for runs in self._chains[wanted.benchmark] if _agree(wanted, index.series[runs[0].series])]
        lapses = [lapse for lapse in self._lapses[wanted.benchmark] if _agree(wanted, index.series[lapse.series])]
        if not chains or sum(map(len, chains)) + len(lapses) < 2:
            return None
        words = [self._words(runs[-1]) for runs in chains]
        lines = [
            Line(
                ", ".join(word for word in own if not all(word in others for others in words)),
                runs,
                [index.environments[run.environment] for run in runs],
                [self._change_at[run.id] for run in runs if run.id in self._change_at],
            )
            for own, runs in zip(words, chains, strict=True)
        ]
        return Trend(lines, lapses)

    def _words(self, run: Run) -> list[str]:
        series = self._index.series[run.series]
        work = (f"{name} {value}" for name, value in series.workload.items())
        return [*work, hardware_name(series.hardware), run.settings or "default settings"]
