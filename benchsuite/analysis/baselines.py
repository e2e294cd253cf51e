"""`--baseline latest`: chooses each benchmark's baseline among the earlier runs in a results folder.

The baseline stays where it is while nothing changes. So small slowdowns add up until they are found.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from math import log, sqrt
from operator import attrgetter
from pathlib import Path

import msgspec
import numpy as np

from benchsuite.analysis.environment import Benchmark, Series, agree, environment, is_unseen, settings
from benchsuite.analysis.estimate import ALPHA, is_large
from benchsuite.analysis.evidence import tests_for
from benchsuite.analysis.index import Check, FailedRun, Index, Indexed, Origin, Run
from benchsuite.analysis.ranking import node_note, slow_nodes_over_time
from benchsuite.analysis.unpaired import EarlierRun, History, StepTimes, from_step_times, is_still_slow
from benchsuite.errors import UsageError
from benchsuite.results.comparison import Comparison, Since
from benchsuite.results.result import Result
from benchsuite.results.spec import RunSpec
from benchsuite.results.store import now, started
from benchsuite.results.units import printable

# The runs whose regressions the user has accepted. It is a text file in the results folder.
ACCEPTED = "accepted.txt"
# A planned run gets the baselines of this many kinds of machine and settings, and chooses one when it knows its own.
MAX_CANDIDATES = 12
# The first runs from the baseline on show how much a benchmark varies. Later runs would follow a slow rise.
MAX_USUAL_RUNS = 10


def accepted_ids(results_dir: Path) -> set[str]:
    """Read the ids of the accepted runs. Each is the first word of a line."""
    try:
        text = (results_dir / ACCEPTED).read_text(encoding="utf-8-sig")
    except (FileNotFoundError, NotADirectoryError):
        return set()
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(f"{results_dir / ACCEPTED} is not text in UTF-8. Save it in that encoding.")
    return {word for line in text.splitlines() for word in line.split()[:1]}


def accept(results_dir: Path, labels: Mapping[str, str]) -> None:
    """Add runs to the accepted ones. `labels` describes each run, by its id."""
    path = results_dir / ACCEPTED
    text = "".join(printable(f"{id}  {now()[:10]}  {label}") + "\n" for id, label in labels.items())
    if path.exists() and path.read_bytes()[-1:] not in (b"", b"\n"):  # An editor may drop the last newline.
        text = "\n" + text
    with path.open("a", encoding="utf-8") as file:
        file.write(text)


@dataclass
class Baseline:
    """A benchmark's baseline `run`, and what has happened since. `usual`, `open_ratio` and `was_slow` are its History.

    `later` has all runs after the baseline. The first `closed` of them cannot be part of an open slowdown, because the
    last of those ended one.
    """

    run: Run
    usual: list[Run]
    later: list[Run] = field(default_factory=list)
    closed: int = 0
    open_ratio: float | None = None
    was_slow: bool = False
    note: str | None = None

    @property
    def last(self) -> Run:
        return self.later[-1] if self.later else self.run

    def check_of(self, run: Run) -> Check | None:
        """What that run stored about its baseline, if that was this one."""
        return run.check if run.check and run.check.id == self.run.id else None

    def after(self, run: Run, like: Collection[str], threshold: float, alpha: float) -> "Baseline":
        """Add the next run. Return this baseline, or a new one if that run takes its place.

        `like` has the ids of the runs that are like tonight's. The first of them replaces any other baseline.
        """
        old, new = (StepTimes(each.step_ms, each.process_ms) for each in (self.run, run))
        step = from_step_times(old, new, [each.step_ms for each in self.usual], threshold, alpha)
        check = self.check_of(run)
        finding: str = step.finding
        ratio, estimate = step.ratio, step.estimate
        if check and check.step:
            finding, ratio, estimate = check.verdict, check.step.ratio, check.step
        elif check and step.method == "runs":  # The stored verdict knows the layers too.
            finding = check.verdict
        elif step.method == "history" and not is_large(ratio, threshold):
            finding = "same"
        if finding == "faster":
            return Baseline(run, [run])

        self.later.append(run)
        self.was_slow = step.finding == "slower"
        if finding == "slower":
            # A noisy night may be `slower` only because the slowdown is open. Its ratio is then no new level.
            is_noisy = not (estimate and estimate.is_beyond(0, alpha))
            if not (is_noisy and is_still_slow(ratio, self.open_ratio, threshold)):
                self.open_ratio = ratio if is_large(ratio, threshold) and ratio > 1 else None
        elif self.open_ratio and (finding == "same" or ratio < sqrt(self.open_ratio)):
            self.open_ratio, self.closed = None, len(self.later)
        if finding == "slower" or self.open_ratio or self.was_slow or (check and check.verdict == "slower"):
            return self
        if run.id in like and self.run.id not in like:
            return Baseline(run, [run])
        if len(self.usual) < MAX_USUAL_RUNS:
            self.usual.append(run)
        return Baseline(run, self.usual) if check and check.could_not_pair else self


class Baselines:
    """The baselines in a results folder, for a sweep of so many `benchmarks`.

    `own` has the ids of the new results, which are never a baseline.
    """

    def __init__(
        self, index: Index, accepted: Collection[str], own: Collection[str], threshold: float, benchmarks: int
    ) -> None:
        self._index, self._accepted, self._threshold, self._benchmarks = index, accepted, threshold, max(benchmarks, 1)
        self._runs = index.by_benchmark(run for run in index.runs() if run.id not in own)
        self._failures = index.by_benchmark(run for run in index.failures() if run.id not in own)

    def of(self, result: Result) -> Baseline | None:
        """Choose a result's baseline on the same kind of hardware. Prefer the same work, settings and GPU."""
        if is_unseen(result.spec) and not result.timing:
            result = self._as_last_seen(result)
        index, wanted, origin = self._index, Series.of(result), Origin.of(result)
        if result.machine and not result.machine.device_name and not result.timing:
            wanted.hardware.pop("device", None)  # The run failed before it identified its device.
        started_s = started(result).timestamp()
        earlier = [
            run
            for run in self._runs[wanted.benchmark]
            if run.started_s < started_s and wanted.hardware.items() <= index.series[run.series].hardware.items()
        ]
        if not (runs := self._usable(earlier, origin)):
            return None
        chosen, device, series = settings(result.spec), result.spec.device, {run.series for run in runs}
        same_work = {number: agree(wanted.workload, index.series[number].workload) for number in series}
        best = max(
            runs, key=lambda run: (same_work[run.series], run.settings == chosen, run.device == device, run.started_s)
        )
        found = self._choose([run for run in runs if run.kind == best.kind], origin, environment(result).get("host"))
        # The pairs belong to the baseline that they measured, even if other runs have been added or removed since.
        paired_id = result.baseline.id if result.baseline and result.baseline.pairs else found.run.id
        paired = next((run for run in runs if run.id == paired_id), found.run)
        return found if paired is found.run else replace(found, run=paired, open_ratio=None)

    def candidates(self, planned: Result) -> list[Run]:
        """List the baselines that a run may have, before its machine is known."""
        benchmark, origin = Series.of(planned).benchmark, Origin.of(planned)
        if is_unseen(planned.spec):
            benchmarks = self._may_be(planned.spec)
        else:
            benchmarks = [benchmark]
            if planned.spec.auto_batch:
                benchmarks = [
                    each for each in self._runs if each._replace(batch_size=benchmark.batch_size) == benchmark
                ]
            if ".py:" in planned.spec.model and not self._runs[benchmark]:  # Its own step may decide its test.
                benchmarks.append(benchmark._replace(test="train" if benchmark.test == "eval" else "eval"))
        kinds = defaultdict(list)
        for each in benchmarks:
            for run in self._usable(self._runs[each], origin):
                kinds[run.kind].append(run)
        newest = sorted(kinds.values(), key=lambda runs: -runs[-1].started_s)[:MAX_CANDIDATES]
        return [self._choose(runs, origin, None).run for runs in newest]

    def _usable(self, runs: Iterable[Run], origin: Origin) -> list[Run]:
        """Drop the quick runs. They serve only another quick run, and only if there is nothing better."""
        ordered = sorted(runs, key=lambda run: run.started_s)
        thorough = [run for run in ordered if not self._index.origins[run.origin].is_quick or run.id in self._accepted]
        return ordered if origin.is_quick and not thorough else thorough

    def _choose(self, runs: Sequence[Run], origin: Origin, node: str | None) -> Baseline:
        """Go through a benchmark's earlier runs, oldest first, from the last accepted one on."""
        index = self._index
        if origin.is_quick:
            origin = msgspec.structs.replace(origin, effort=index.origins[runs[-1].origin].effort)
        like = {run.id for run in runs if origin.is_like(index.origins[run.origin])}
        first_s = next((run.started_s for run in runs if run.id in like), runs[-1].started_s)
        runs = [run for run in runs if run.id in like or run.started_s <= first_s]
        slow = slow_nodes_over_time(index.times_by_node(runs), self._threshold, self._benchmarks)
        wanted = [node] if node in slow else {index.node_of(run) for run in runs} - slow.keys()
        runs = [run for run in runs if index.node_of(run) in wanted or run.id in self._accepted] or runs

        start = max((at for at, run in enumerate(runs) if run.id in self._accepted), default=0)
        baseline = Baseline(runs[start], [runs[start]])
        for run in runs[start + 1 :]:
            baseline = baseline.after(run, like, self._threshold, ALPHA / tests_for(self._benchmarks))
        return replace(baseline, note=node_note(node, slow[node])) if node and node in slow else baseline

    def _may_be(self, spec: RunSpec) -> list[Benchmark]:
        """List the benchmarks that a run may turn out to be."""
        name = attrgetter("model", "location", "arguments")
        wanted = name(Benchmark.of(spec))
        return [each for each in self._runs if name(each) == wanted and (spec.auto_test or each.test == spec.test)]

    def _as_last_seen(self, result: Result) -> Result:
        """Give code that failed early the benchmark of its last run that had the same arguments."""
        runs = [(run, each) for each in self._may_be(result.spec) for run in self._runs[each]]
        if not runs:
            return result
        _, last = max(runs, key=lambda pair: (pair[0].settings == settings(result.spec), pair[0].started_s))
        return replace(result, spec=replace(result.spec, test=last.test, batch_size=last.batch_size))

    def history_of(self, baseline: Baseline) -> History:
        usual = [EarlierRun(run.step_ms, run.probes, self._index.facts_of(run)) for run in baseline.usual]
        return History(usual, baseline.open_ratio, baseline.was_slow, baseline.run.uses_mean)

    def failures_before(self, result: Result, baseline: Baseline | None) -> list[FailedRun]:
        """List the failures between the benchmark's last `ok` run and this result."""
        after_s, origin = baseline.last.started_s if baseline else 0, Origin.of(result)
        return [
            run
            for run in self._failures[Series.of(result).benchmark]
            if after_s < run.started_s < started(result).timestamp()
            and run.status != "cancelled"
            and origin.is_like(self._index.origins[run.origin])
        ]

    def since(self, result: Result, baseline: Baseline, comparison: Comparison) -> Since:
        """Find the first run of this result's regression."""
        earlier: Sequence[Indexed]
        if comparison.verdict == "slower":
            earlier = self._slow_runs(baseline, comparison)
        else:
            earlier = self.failures_before(result, baseline)
        if not earlier:
            commit = result.source.commit if result.source else None
            return Since(id=result.id, date=f"{started(result):%Y-%m-%dT%H:%M:%SZ}", commit=commit, runs=1)
        first = earlier[0]
        return Since(id=first.id, date=first.date, commit=self._index.commit_of(first), runs=len(earlier) + 1)

    def _slow_runs(self, baseline: Baseline, comparison: Comparison) -> list[Run]:
        """Find the last of the earlier runs that already had this slowdown: the split that fits two levels best."""
        layer = comparison.layers[0].path if comparison.by_layers and comparison.layers else None
        size = log((comparison.layer_ratio if comparison.by_layers else comparison.ratio) or 1)
        if size <= 0:
            return []
        usual_ms = baseline.run.step_ms if comparison.method == "pairs" else comparison.old_ms or 1

        def score(run: Run) -> float:
            """Above zero if the run is nearer to the slow level."""
            check = baseline.check_of(run)
            if check and check.verdict == "slower":
                return 1
            if check and check.step and check.verdict == "same":
                return -1
            if layer is not None:
                was, now = self._index.share_of(baseline.run, layer) or 0.0, self._index.share_of(run, layer)
                ratio = (1 - was) / (1 - now) if now is not None and now < 1 and was < 1 else 1
            else:
                ratio = check.step.ratio if check and check.step else run.step_ms / usual_ms
            return min(max(log(ratio) / size - 0.5, -1), 1)

        newest_first = reversed(baseline.later[baseline.closed :])
        may_be_open = takewhile(lambda run: not baseline.check_of(run) or score(run) > 0, newest_first)
        count = int(np.cumsum([0, *map(score, may_be_open)]).argmax())
        return baseline.later[len(baseline.later) - count :]

    def absent(self, results: Sequence[Result], baselines: Iterable[Baseline]) -> list[Run]:
        """List the runs of other benchmarks in the sweep that last ran most of these results' benchmarks."""
        sweeps = [Path(baseline.last.file).parent for baseline in baselines]
        if not sweeps:
            return []
        prefix, present = f"{max(sweeps, key=sweeps.count)}/", {Series.of(result).benchmark for result in results}
        present.update(*(self._may_be(result.spec) for result in results if is_unseen(result.spec)))
        last = {benchmark: run for benchmark, runs in self._runs.items() for run in runs if run.file.startswith(prefix)}
        return [run for benchmark, run in last.items() if benchmark not in present]
