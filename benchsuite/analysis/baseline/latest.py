"""`--baseline latest`: chooses each benchmark's baseline among the earlier runs in a results folder."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from benchsuite.analysis.baseline.standing import Standing, slow_runs, standing_of
from benchsuite.analysis.environment import Benchmark, agree, environment, is_unseen, settings
from benchsuite.analysis.estimate import ALPHA
from benchsuite.analysis.history.index import Index, Indexed, Lapse, Origin, Run, series_of
from benchsuite.analysis.history.nodes import node_note, slow_nodes
from benchsuite.results.comparison import Comparison, Since
from benchsuite.results.gather import started
from benchsuite.results.result import Result
from benchsuite.results.spec import RunSpec

# A planned run gets the baselines of this many kinds of machine and settings, and chooses one when it knows its own.
MOST_CANDIDATES = 12


def is_like(origin: Origin, other: Origin) -> bool:
    """Whether `other` is from the same branch and tags as `origin`, as clean, and measured in the same way."""
    source, its_source = origin.source, other.source
    if source and its_source and (source.branch != its_source.branch or its_source.dirty > source.dirty):
        return False
    return (origin.tags, origin.effort) == (other.tags, other.effort)


class Latest:
    """`own` has the ids of the new results, which are never a baseline. `among` benchmarks are compared."""

    def __init__(
        self, index: Index, accepted: Collection[str], own: Collection[str], threshold: float, among: int
    ) -> None:
        self._index, self._accepted, self._threshold, self._among = index, accepted, threshold, max(among, 1)
        self._runs: dict[Benchmark, list[Run]] = defaultdict(list)
        self._lapses: dict[Benchmark, list[Lapse]] = defaultdict(list)
        for series, runs in index.runs_by_series().items():
            self._runs[index.series[series].benchmark] += [run for run in runs if run.id not in own]
        for lapse in index.lapses():
            self._lapses[index.series[lapse.series].benchmark] += [lapse] * (lapse.id not in own)

    def _usable(self, runs: Iterable[Run], origin: Origin) -> list[Run]:
        """Quick runs serve only another quick run, and only if there is nothing better."""
        ordered = sorted(runs, key=lambda run: run.started_s)
        thorough = [run for run in ordered if not self._index.origins[run.origin].is_quick or run.id in self._accepted]
        return thorough or ordered * origin.is_quick

    def _standing(self, runs: Sequence[Run], origin: Origin, node: str | None) -> Standing:
        index = self._index
        if origin.is_quick:
            origin = msgspec.structs.replace(origin, effort=index.origins[runs[-1].origin].effort)
        like = {run.id for run in runs if is_like(origin, index.origins[run.origin])}
        first_s = next((run.started_s for run in runs if run.id in like), runs[-1].started_s)
        runs = [run for run in runs if run.id in like or run.started_s <= first_s]
        slow = slow_nodes(index, runs, self._threshold, self._among)
        wanted = [node] if node in slow else {index.node_of(run) for run in runs} - slow.keys()
        runs = [run for run in runs if index.node_of(run) in wanted or run.id in self._accepted] or runs
        found = standing_of(runs, self._accepted, lambda run: run.id in like, self._threshold, ALPHA / 2 / self._among)
        return replace(found, note=node_note(node, slow[node])) if node and node in slow else found

    def _may_be(self, spec: RunSpec) -> list[Benchmark]:
        """The benchmarks that a run may turn out to be."""
        model = Benchmark.of(spec).model
        return [each for each in self._runs if each.model == model and (spec.auto_test or each.test == spec.test)]

    def _as_last_seen(self, result: Result) -> Result:
        """Code that failed early is compared with its last run that had the same arguments."""
        runs = [(run, each) for each in self._may_be(result.spec) for run in self._runs[each]]
        if not runs:
            return result
        _, last = max(runs, key=lambda pair: (pair[0].settings == settings(result.spec), pair[0].started_s))
        spec = replace(
            result.spec, test=last.test, batch_size=last.batch_size, precision=result.spec.precision or last.precision
        )
        return replace(result, spec=spec)

    def of(self, result: Result) -> Standing | None:
        """From the runs on the same kind of hardware. It prefers those with the same work, settings and GPU."""
        if is_unseen(result.spec) and not result.timing:
            result = self._as_last_seen(result)
        index, wanted, started_s, origin = (
            self._index,
            series_of(result),
            started(result).timestamp(),
            Origin.of(result),
        )
        if result.machine and not result.machine.device_name and not result.timing:
            wanted.hardware.pop("device", None)  # The run failed before it identified its device.
        fits = [
            wanted.hardware.items() <= series.hardware.items() and series.benchmark == wanted.benchmark
            for series in index.series
        ]
        runs = self._usable(
            (run for run in self._runs[wanted.benchmark] if run.started_s < started_s and fits[run.series]), origin
        )
        if not runs:
            return None
        chosen = settings(result.spec)
        same_work = {
            series: agree(wanted.workload, index.series[series].workload) for series in {run.series for run in runs}
        }
        best = max(
            runs,
            key=lambda run: (
                same_work[run.series],
                run.settings == chosen,
                run.device == result.spec.device,
                run.started_s,
            ),
        )
        alike = [run for run in runs if _kind(run) == _kind(best)]
        found = self._standing(alike, origin, environment(result).get("host"))
        # The pairs belong to the baseline that they measured, even if other runs have been added or removed since.
        paired_id = result.baseline.id if result.baseline and result.baseline.pairs else found.baseline.id
        paired = next((run for run in runs if run.id == paired_id), found.baseline)
        return found if paired is found.baseline else replace(found, baseline=paired, open_ratio=None)

    def candidates(self, planned: Result) -> list[Run]:
        """The baselines that a run may have, before its machine is known. With --bs auto, its batch is unknown too."""
        benchmark, origin = series_of(planned).benchmark, Origin.of(planned)
        sizes = (other for other in self._runs if other._replace(batch_size=benchmark.batch_size) == benchmark)
        kinds = defaultdict(list)
        benchmarks = list(sizes) if planned.spec.auto_batch else [benchmark]
        if ".py:" in benchmark.model and not self._runs[benchmark]:  # Its own step may decide its test.
            benchmarks.append(benchmark._replace(test="train" if benchmark.test == "eval" else "eval"))
        for each in self._may_be(planned.spec) if is_unseen(planned.spec) else benchmarks:
            for run in self._usable(self._runs[each], origin):
                kinds[_kind(run)].append(run)
        newest = sorted(kinds.values(), key=lambda runs: -runs[-1].started_s)[:MOST_CANDIDATES]
        return [self._standing(runs, origin, None).baseline for runs in newest]

    def failures_before(self, result: Result, standing: Standing | None) -> list[Lapse]:
        """Those after the benchmark's last `ok` run."""
        after_s, origin = standing.last.started_s if standing else 0, Origin.of(result)
        return [
            lapse
            for lapse in self._lapses[series_of(result).benchmark]
            if after_s < lapse.started_s < started(result).timestamp()
            and lapse.status != "cancelled"
            and is_like(origin, self._index.origins[lapse.origin])
        ]

    def since(self, result: Result, standing: Standing, comparison: Comparison) -> Since:
        earlier: Sequence[Indexed]
        if comparison.verdict == "slower":
            earlier = slow_runs(self._index, standing, comparison)
        else:
            earlier = self.failures_before(result, standing)
        if not earlier:
            return Since(
                id=result.id,
                date=f"{started(result):%Y-%m-%dT%H:%M:%SZ}",
                commit=result.source.commit if result.source else None,
                runs=1,
            )
        first = earlier[0]
        date = f"{datetime.fromtimestamp(first.started_s, UTC):%Y-%m-%dT%H:%M:%SZ}"
        return Since(id=first.id, date=date, commit=self._index.commit_of(first), runs=len(earlier) + 1)

    def absent(self, results: Sequence[Result], standings: Iterable[Standing]) -> list[Run]:
        """The runs of other benchmarks in the sweep that last ran most of these results' benchmarks."""
        sweeps = [Path(standing.last.file).parent for standing in standings]
        if not sweeps:
            return []
        prefix, present = f"{max(sweeps, key=sweeps.count)}/", {series_of(result).benchmark for result in results}
        present.update(*(self._may_be(result.spec) for result in results if is_unseen(result.spec)))
        last = {benchmark: run for benchmark, runs in self._runs.items() for run in runs if run.file.startswith(prefix)}
        return [run for benchmark, run in last.items() if benchmark not in present]


def _kind(run: Run) -> tuple[int, str, str]:
    return run.series, run.settings, run.device
