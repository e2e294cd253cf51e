"""Each benchmark's trend in an index."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from benchsuite.analysis.changes import split_by_settings
from benchsuite.analysis.environment import Benchmark, Facts, Series, settings, telling_apart
from benchsuite.analysis.index import FailedRun, Index, Indexed, Run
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
    lapses: list[FailedRun]
    # If the trend goes by commit: the commit of each run and failure by its id, in the commits' order.
    commits: dict[str, str] | None = None


class Trends:
    def __init__(self, index: Index, changes: Sequence[Change]) -> None:
        self._index = index
        self._change_at = {change.new_id: change for change in changes}
        self._chains: dict[Benchmark, list[list[Run]]] = defaultdict(list)
        self._failures = index.by_benchmark(index.failures())
        for number, runs in index.runs_by_series().items():
            self._chains[index.series[number].benchmark] += split_by_settings(runs)

    def of(self, result: Result) -> Trend | None:
        """Collect all runs of the benchmark on this kind of machine, with any weights, data and settings."""
        index, wanted, chosen = self._index, Series.of(result), settings(result.spec)

        def is_like(run: Indexed) -> bool:
            return run.settings == chosen and wanted.agrees_with(index.series[run.series])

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
        failures = list(filter(is_like, self._failures[wanted.benchmark]))
        if sum(map(len, chains)) + len(failures) < 2:
            return None
        names = telling_apart([self._description(runs[-1]) for runs in chains])
        lines = [
            Line(name, runs, [index.facts_of(run) for run in runs]) for name, runs in zip(names, chains, strict=True)
        ]
        shown: list[Indexed] = [*failures, *(run for runs in chains for run in runs)]
        commits = {run.id: str(index.commit_of(run)) for run in index.in_order(shown)} if index.by_commit else None
        return Trend(lines, [self._change_at[run.id] for run in own if run.id in self._change_at], failures, commits)

    def _description(self, run: Run) -> list[str]:
        work = self._index.series[run.series].workload
        return [*(f"{name} {value}" for name, value in work.items()), run.settings or "default settings"]
