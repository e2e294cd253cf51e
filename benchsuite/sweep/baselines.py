"""A sweep's baselines and its verdicts.

The plan gets its baselines before the sweep, so that no job reads the history. A job only measures pairs with its
baseline. The verdicts are made at the sweep's end, because they depend on all its results.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cache, lru_cache
from pathlib import Path
from typing import get_args

from benchsuite.analysis import matching
from benchsuite.analysis.baselines import Baselines, accepted_ids
from benchsuite.analysis.environment import Key, are_comparable, settings
from benchsuite.analysis.index import Index
from benchsuite.analysis.verdict import Compared, against_latest, verdicts
from benchsuite.errors import UsageError
from benchsuite.results.comparison import Comparison
from benchsuite.results.result import Result
from benchsuite.results.spec import RunSpec, Test
from benchsuite.results.store import new_result, read_checked, set_verdict
from benchsuite.sweep.folder import SweepFolder
from benchsuite.sweep.plan import Entry, Plan
from benchsuite.versions.keeping import keep_model

# A job that may measure pairs asks for this many times its usual time, and these minutes more.
PAIRING_FACTOR, PAIRING_MINUTES = 3, 4


def _possible_specs(plan: Plan) -> Iterator[RunSpec]:
    """The user's own code may decide its test."""
    for spec in (entry.spec for entry in plan.entries if entry.spec.location):
        yield from (replace(spec, test=test) for test in get_args(Test))


def with_baselines(plan: Plan, results_dir: Path, skipped: Callable[[str], None]) -> Plan:
    """Give each entry the candidates for its baseline, and the time to measure pairs."""
    latest = None
    if plan.baseline == "latest" and results_dir.is_dir():
        index = Index.of(results_dir, skipped)
        index.continue_series(_possible_specs(plan))
        latest = Baselines(index, accepted_ids(results_dir), (), plan.threshold, len(plan.entries))
    source_of = cache(lambda model, file: keep_model(model, file)[1])

    def chosen(entry: Entry) -> Entry:
        if latest:
            source = source_of(entry.spec.model, entry.model_file)
            runs = latest.candidates(replace(new_result(entry.spec, "ok"), source=source, tags=plan.tags))
            entry = replace(entry, baselines=[(run.file, run.id) for run in runs])
        if entry.baselines or plan.baseline != "latest":
            return replace(entry, minutes=PAIRING_FACTOR * entry.minutes + PAIRING_MINUTES)
        return entry

    return replace(plan, entries=list(map(chosen, plan.entries)))


@lru_cache(maxsize=1)
def _given(path: str, created_at: str) -> dict[Key, Result]:
    before_s = datetime.fromisoformat(created_at).timestamp()
    return matching.latest_in(Path(path), lambda _: None, lambda _, started_s: started_s <= before_s)


def baseline_of(plan: Plan, entry: Entry, result: Result) -> Result | None:
    """Choose the candidate with the result's work and kind of machine. Prefer the same settings and GPU."""
    candidates: list[Result] = []
    if plan.baseline != "latest":
        with suppress(UsageError):
            matches = matching.matched(_given(str(plan.baseline), plan.created_at), matching.latest_of([result]))
            candidates += (old for old, new in matches if old and new)
    for file, id in entry.baselines:
        with suppress(UsageError):  # The comparison at the sweep's end reports a damaged file.
            candidates += (old for old in read_checked(Path(file)) if old.id == id)
    return max(
        (old for old in candidates if are_comparable(old, result)),
        key=lambda old: (settings(old.spec) == settings(result.spec), old.spec.device == result.spec.device),
        default=None,
    )


@dataclass(frozen=True, kw_only=True)
class SweepVerdicts:
    """The verdicts on a sweep's `results`. `baseline` is a path or "latest"."""

    baseline: str
    results: Sequence[Result]
    compared: list[Compared] = field(default_factory=list)
    # How many benchmarks only the baseline has. They are in `compared` only with --fail-on missing.
    absent: int = 0
    # Why files were left out, and why there are no verdicts at all.
    skipped: list[str] = field(default_factory=list)
    error: str | None = None

    @property
    def comparisons(self) -> list[Comparison]:
        return [one.comparison for one in self.compared]


def sweep_verdicts(folder: SweepFolder, results: Sequence[Result], threshold: float) -> SweepVerdicts:
    """Compare a sweep with the baseline of its plan. If that has none, compare it with the sweeps beside it."""
    plan, results_dir, skipped = folder.plan, folder.path.parent, list[str]()
    found = SweepVerdicts(baseline=plan.baseline or "latest", results=results, skipped=skipped)
    with_missing = "missing" in plan.fail_on
    try:
        if plan.baseline:
            compared = verdicts(
                results, plan.baseline, results_dir, threshold, skipped.append, planned=True, with_missing=with_missing
            )
        else:  # The rest of that folder may hold other files than results.
            index = Index.of(results_dir, skipped.append, sweeps_only=True)
            compared = against_latest(results, index, results_dir, threshold)
    except UsageError as error:
        return replace(found, error=f"There is no comparison: {error}")
    # A sweep may deliberately run only a part of its baseline.
    present = [one for one in compared if one.new]
    return replace(found, compared=compared if with_missing else present, absent=len(compared) - len(present))


def store_verdicts(folder: SweepFolder, results: Sequence[Result]) -> SweepVerdicts:
    """Make a finished sweep's verdicts, and store each in its result as `baseline.verdict`.

    The returned `results` have them too.
    """
    found = sweep_verdicts(folder, results, folder.plan.threshold)
    verdict_of = {new.id: comparison.verdict for _, new, comparison in found.compared if new}
    changed = {}
    for result in results:
        if result.baseline and (verdict := verdict_of.get(result.id)) and verdict != result.baseline.verdict:
            changed[result.id] = replace(result, baseline=replace(result.baseline, verdict=verdict))
    if changed:
        for index in folder.finished():
            with suppress(OSError):  # Another user's sweep can be read, but not written.
                set_verdict(folder.result_path(index), {id: verdict_of[id] for id in changed})
    return replace(found, results=[changed.get(result.id, result) for result in results])
