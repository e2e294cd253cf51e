"""Gives a plan's entries their baselines. The choice is made before the sweep, so that no job reads the history."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cache, lru_cache
from pathlib import Path

from benchsuite.analysis.baseline import accepted
from benchsuite.analysis.baseline.latest import Latest
from benchsuite.analysis.compare import matching
from benchsuite.analysis.compare.stored import alike
from benchsuite.analysis.environment import settings
from benchsuite.analysis.history.index import Index
from benchsuite.errors import UsageError
from benchsuite.results.gather import read_checked
from benchsuite.results.result import Result
from benchsuite.results.store import new_result
from benchsuite.sweep.plan import Entry, Plan
from benchsuite.versions.keeping import keep_model

# A job that may measure pairs asks for this many times its usual time, and these minutes more.
PAIRING_FACTOR, PAIRING_MINUTES = 3, 4


def with_baselines(plan: Plan, results_dir: Path, skipped: Callable[[str], None]) -> Plan:
    latest = None
    if plan.baseline == "latest" and results_dir.is_dir():
        index = Index.of(results_dir, skipped)
        latest = Latest(index, accepted.read(results_dir), (), plan.threshold, len(plan.entries))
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
def _given(path: str, created_at: str) -> matching.Latest:
    before_s = datetime.fromisoformat(created_at).timestamp()
    return matching.latest_in(Path(path), lambda _: None, lambda _, started_s: started_s <= before_s)


def baseline_of(plan: Plan, entry: Entry, result: Result) -> Result | None:
    """The candidate with the result's work and kind of machine. It prefers the same settings and GPU."""
    candidates: list[Result] = []
    if plan.baseline != "latest":
        with suppress(UsageError):
            matches = matching.matched(_given(str(plan.baseline), plan.created_at), matching.latest_of([result]))
            candidates += (old for old, new in matches if old and new)
    for file, id in entry.baselines:
        with suppress(UsageError):  # The comparison at the sweep's end reports a damaged file.
            candidates += (old for old in read_checked(Path(file)) if old.id == id)
    return max(
        (old for old in candidates if alike(old, result)),
        key=lambda old: (settings(old.spec) == settings(result.spec), old.spec.device == result.spec.device),
        default=None,
    )
