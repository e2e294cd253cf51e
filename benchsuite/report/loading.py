"""Loads a report's data: a run, a list of runs, a sweep, a results folder, or stored comparisons."""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from pathlib import Path
from stat import S_IROTH
from statistics import fmean

from benchsuite.analysis.baselines import accepted_ids
from benchsuite.analysis.changes import every_change
from benchsuite.analysis.environment import Benchmark, Key, settings
from benchsuite.analysis.index import Filter, Index
from benchsuite.analysis.matching import last_results
from benchsuite.analysis.trends import Trends
from benchsuite.analysis.verdict import LATEST, Compared, against_latest, verdicts
from benchsuite.errors import UsageError
from benchsuite.masking import masked_output
from benchsuite.report.data import ReportData, Row, with_tags
from benchsuite.report.stored import check_sound
from benchsuite.report.text.suite import Suite, named_sides, suite_of
from benchsuite.results.comparison import FAIL_ON, THRESHOLD, Change
from benchsuite.results.result import Result
from benchsuite.results.spec import RunSpec
from benchsuite.results.store import PLAN, each_result, started, stored_comparisons
from benchsuite.sweep.baselines import SweepVerdicts, sweep_verdicts
from benchsuite.sweep.folder import SweepFolder

# In a results folder, a benchmark that last ran this long before the newest run is stale.
STALE_AFTER = timedelta(days=8)
LOG_LINES, LOG_BYTES = 30, 6000


@dataclass(kw_only=True)
class Loader:
    """`baseline` is a path or "latest". It and `threshold` are None unless the user gave them for this report.

    `skipped` is called for each file that is left out. Without `trends`, a history is not searched for changes.
    """

    skipped: Callable[[str], None]
    results_dir: Path
    baseline: str | None = None
    threshold: float | None = None
    usual_threshold: float = THRESHOLD
    trends: bool = True
    only: Filter = field(default_factory=Filter)
    # A sweep's verdicts, if they have been made already.
    verdicts: SweepVerdicts | None = None
    _notes: list[str] = field(default_factory=list)

    def load(self, path: Path) -> ReportData:
        if self.only != Filter() and (not path.is_dir() or (path / PLAN).is_file()):
            raise UsageError("--tag, --branch and --by are for a results folder with many sweeps.")
        if (path / PLAN).is_file():
            report = self._sweep(SweepFolder(path.resolve()))
        else:
            report = self._folder(path) if path.is_dir() else self._file(path)
        return replace(report, rows=with_tags(report.rows), notes=list(dict.fromkeys(self._notes)))

    def _skip(self, cause: str) -> None:
        if f"Skipped: {cause}" not in self._notes:
            self._notes.append(f"Skipped: {cause}")
            self.skipped(cause)

    def _row(self, result: Result, file: Path | None) -> Row:
        try:
            check_sound(result)
        except UsageError as error:
            self._skip(str(error))
            result = replace(result, profile=None)
        return Row(spec=result.spec, result=_with_mean_samples(result), log_end=_log_end(result, file))

    def _report(self, title: str, rows: list[Row], usual_threshold: float) -> ReportData:
        return ReportData(
            title=title, rows=rows, threshold=usual_threshold if self.threshold is None else self.threshold
        )

    def _file(self, path: Path) -> ReportData:
        if comparisons := stored_comparisons(path):
            if self.baseline or self.threshold is not None:
                raise UsageError(f"{path} holds finished comparisons, so --baseline and --threshold cannot apply.")
            rows = [Row(comparison=one) for one in comparisons]
            fail_on, suite = comparisons[0].fail_on or FAIL_ON, suite_of(comparisons)
            return ReportData(title=path.name, rows=rows, threshold=None, fail_on=fail_on, suite=suite)
        results = list(each_result(path, self._skip))
        for result in results:
            check_sound(result)
        rows = [Row(spec=one.spec, result=one, log_end=_log_end(one, path)) for one in results]
        report = self._report(path.name, rows, self.usual_threshold)
        beside = path.resolve().parent
        return self._with_given_baseline(report, beside.parent if (beside / PLAN).is_file() else self.results_dir)

    def _sweep(self, folder: SweepFolder) -> ReportData:
        plan = folder.plan
        rows = [Row(spec=entry.spec) for entry in plan.entries]
        for index in sorted(folder.finished()):
            try:
                rows[index] = self._row(folder.result(index), folder.result_path(index))
            except UsageError as error:
                self._skip(str(error))
        report = replace(self._report(f"Sweep {plan.id}", rows, plan.threshold), fail_on=plan.fail_on)
        if self.baseline:
            return self._with_given_baseline(report, folder.path.parent)
        found = self.verdicts or sweep_verdicts(folder, report.results, _threshold(report))
        for cause in found.skipped:
            self._skip(cause)
        if found.error:
            self._notes.append(found.error)
        if found.absent:
            self._notes.append(f"{found.absent} benchmark(s) of the baseline have no result in this sweep.")
        return _compared(report, found.compared, found.baseline)

    def _folder(self, path: Path) -> ReportData:
        whole = Index.of(path, self._skip)
        index = self.only.applied(whole)
        files = {run.id: Path(run.file) for run in (*index.runs(), *index.failures())}
        rows = [self._row(result, files.get(result.id)) for result in last_results(index)]
        if not rows:
            raise UsageError(f"{path} holds no result.")
        stale_before = max(started(row.result) for row in rows if row.result) - STALE_AFTER
        rows = [replace(row, stale=bool(row.result and started(row.result) < stale_before)) for row in rows]
        last = [row.result for row in rows if row.result]
        rows += self._without_result(path, last, stale_before)
        rows.sort(key=lambda row: row.benchmark.order)
        report = self._report(f"History of {path.resolve().name}/", rows, self.usual_threshold)
        report = replace(report, every_result=index.every_result, sweeps=_sweeps_of(report.results, index, files))
        if self.trends:
            found = _marked(every_change(index, index.runs_by_series(), _threshold(report)), index, accepted_ids(path))
            trends = Trends(index, found)
            rows = [replace(row, trend=trends.of(row.result) if row.result else None) for row in rows]
            report = replace(report, rows=rows, changes=found)
        if self.baseline in (None, "latest"):
            compared = against_latest(report.results, whole, path, _threshold(report))
            old = against_latest([one for one in last if started(one) < stale_before], whole, path, _threshold(report))
            return _compared(report, [*compared, *(one for one in old if one.comparison.alarming)], "latest")
        return self._with_given_baseline(report, path)

    def _without_result(self, path: Path, last: Sequence[Result], since: datetime) -> Iterator[Row]:
        """Yield the runs that a recent sweep planned and did not make, unless a later sweep has made them."""
        made: dict[object, datetime] = {}
        for result in sorted(last, key=started):
            made[_planned_as(result.spec)] = started(result)
        for folder in reversed(SweepFolder.all_in(path)):
            try:
                if folder.created < since:
                    break
                specs = [folder.plan.entries[index].spec for index in folder.unfinished()]
            except (UsageError, OSError) as error:
                self._skip(str(error))
                continue
            for spec in specs:
                is_wanted = self.only.tags.items() <= folder.plan.tags.items()
                if is_wanted and made.get(_planned_as(spec), since) < folder.created:
                    made[_planned_as(spec)] = folder.created
                    yield Row(spec=spec)

    def _with_given_baseline(self, report: ReportData, results_dir: Path) -> ReportData:
        if self.baseline is None:
            return report
        found = verdicts(report.results, self.baseline, results_dir, _threshold(report), self._skip, planned=False)
        if len(report.rows) == 1:  # One run against a sweep does not make the rest missing.
            found = [one for one in found if one.new]
        if not any(one.old for one in found):
            raise UsageError(f"--baseline {self.baseline}: there is no other result to compare with.")
        return _compared(report, found, self.baseline)


def sweep_report(folder: SweepFolder, verdicts: SweepVerdicts | None = None) -> ReportData:
    """Load a sweep's report. The files that are left out are named only in its notes."""
    return Loader(skipped=lambda _: None, results_dir=folder.path.parent, verdicts=verdicts).load(folder.path)


def _planned_as(spec: RunSpec) -> object:
    """What a run and its plan have in common. The user's own code may decide its test and its batch size."""
    benchmark = Benchmark.of(spec)
    if spec.auto_batch or spec.location:
        benchmark = benchmark._replace(batch_size=None, test="eval" if spec.location else spec.test)
    return benchmark, settings(replace(spec, threads=None))


def _marked(changes: Sequence[Change], index: Index, accepted: Container[str]) -> list[Change]:
    """A slowdown is accepted if the user has accepted a run of its benchmark that had it."""
    runs = {run.id: run for run in index.runs()}
    accepted_s = {run.kind: run.started_s for run in index.in_order(runs.values()) if run.id in accepted}

    def is_accepted(change: Change) -> bool:
        first = runs.get(change.new_id or "")
        return change.verdict == "slower" and first is not None and first.started_s <= accepted_s.get(first.kind, 0)

    return [replace(change, accepted=is_accepted(change)) for change in changes]


def _sweeps_of(last: Sequence[Result], index: Index, files: Mapping[str, Path]) -> list[list[Result]]:
    """A table of ranks, back ends or nodes needs runs of one sweep, even if a later run has replaced one of them."""
    sweeps: dict[Path, list[Result]] = defaultdict(list)
    for result in sorted(last, key=started, reverse=True):
        sweeps[files[result.id].parent].append(result)
    models = {str(folder): {Benchmark.of(one.spec).model for one in results} for folder, results in sweeps.items()}
    known = {result.id for result in last}
    for run in index.runs():
        folder = run.file.rpartition("/")[0]
        is_replaced = run.id not in known and index.series[run.series].benchmark.model in models.get(folder, ())
        if is_replaced and Path(folder, PLAN).exists() and (replaced := run.load_for_comparing()):
            sweeps[Path(folder)].append(replaced)
    return list(sweeps.values())


def _last_traceback(text: str) -> str:
    """The rest of a private log is what the user's code printed, which may be anything."""
    found = re.findall(r"^(?:Traceback|Stack|Current thread \w+) \(most recent call \w+\):\n(?:  .*\n)+", text, re.M)
    return str(found[-1]) if found else ""


def _log_end(result: Result, file: Path | None) -> str:
    """Only from beside the result. The path in its error could name any file."""
    if not (file and result.failed):
        return ""
    with suppress(OSError):
        if not (log := file.parent / "logs" / f"{file.stem}.log").is_symlink() and log.is_file():
            with log.open("rb") as text:
                text.seek(max(log.stat().st_size - LOG_BYTES, 0))
                end = text.read().decode(errors="replace")
            if not log.stat().st_mode & S_IROTH:
                end = _last_traceback(end)
            return masked_output("\n".join(end.splitlines()[-LOG_LINES:]))
    return ""


def _with_mean_samples(result: Result) -> Result:
    """A report shows no single steps. They can take most of a result's memory, so one mean replaces them."""
    if not (result.profile and (samples := result.profile.samples)):
        return result

    def mean(values: list[int] | None) -> list[int] | None:
        return values and [round(fmean(values))]

    places = [replace(one, calls=[], ns=mean(one.ns), host_ns=mean(one.host_ns)) for one in samples.places]
    return replace(result, profile=replace(result.profile, samples=replace(samples, places=places)))


def _threshold(report: ReportData) -> float:
    assert report.threshold is not None
    return report.threshold


def _compared(report: ReportData, found: Sequence[Compared], baseline: str) -> ReportData:
    if not any(one.old for one in found):
        return report
    of_result = {(new.id, Key.of(new)): comparison for old, new, comparison in found if new and (old or new.timing)}
    rows = [
        replace(row, comparison=of_result.get((row.result.id, Key.of(row.result)))) if row.result else row
        for row in report.rows
    ]
    rows += (Row(comparison=one.comparison) for one in found if not one.new)
    against = LATEST if baseline == "latest" else baseline
    names = named_sides([(against, [one.old for one in found if one.old]), (report.title, report.results)])
    return replace(report, rows=rows, against=against, suite=Suite.of_comparisons(names, found))
