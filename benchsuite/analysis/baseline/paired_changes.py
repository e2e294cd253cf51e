"""Adds the changes that pairs have shown to those that a history's search finds."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from benchsuite.analysis.compare.stored import compare
from benchsuite.analysis.environment import differences
from benchsuite.analysis.estimate import CHANGES, Estimate, is_large
from benchsuite.analysis.history.causes import where
from benchsuite.analysis.history.changes import facts_at, searched_changes
from benchsuite.analysis.history.index import Index, Run
from benchsuite.results.comparison import Change

# The error rate of the test whether a second change has followed one that is still open. It is made on every night.
SECOND_CHANGE_ALPHA = 0.001
# A change that the search finds this many runs from a paired one is the same change.
SAME_WITHIN = 2
_NO_CHANGE = Estimate(0, 0, float("inf"))


def _paired_change(
    index: Index, runs: Sequence[Run], old: Run, previous: Run, at: int, threshold: float
) -> Change | None:
    run = runs[at]
    if not ((before := old.load()) and (after := run.load())):
        return None
    [found] = compare([(before, after)], threshold, benchmarks=after.baseline.benchmarks if after.baseline else 1)
    if found.verdict not in CHANGES or found.method != "pairs" or not found.ratio:
        return None
    facts = differences(index.facts_of(previous), index.facts_of(run))
    return Change(
        **vars(replace(found, differences=[fact for fact in facts if fact.name != "host"])) | facts_at(index, run),
        runs_before=at,
        runs_after=len(runs) - at,
        where=where(found.layers, found.kinds, found.ratio, found.layer_ratio),
        old_commit=index.commit_of(previous),
        new_commit=index.commit_of(run),
    )


def _paired_changes(index: Index, runs: Sequence[Run], threshold: float) -> Iterator[Change]:
    by_id = {run.id: run for run in runs}
    # For each baseline and line of work: the first run of the current level, and the last run.
    levels: dict[object, tuple[Run, Run]] = {}
    for at, run in enumerate(runs):
        if not (run.check and run.check.id in by_id) or run.check.could_not_pair:
            continue
        origin, baseline = index.origins[run.origin], by_id[run.check.id]
        key = baseline.id, origin.source and (origin.source.branch, origin.source.dirty)
        first, previous = levels.get(key, (baseline, baseline))
        step = run.check.step or _NO_CHANGE
        if first is baseline:
            may_differ = bool(run.check.step) and (run.check.verdict in CHANGES or is_large(step.ratio, threshold))
        else:
            assert first.check and first.check.step
            since = step.minus(first.check.step)
            may_differ = run.check.verdict == "same" or (
                since.is_beyond(0, SECOND_CHANGE_ALPHA) and is_large(since.ratio, threshold)
            )
        if may_differ and (change := _paired_change(index, runs, first, previous, at, threshold)):
            yield change
            first = run if run.check.step and is_large(step.ratio, threshold) else baseline
        levels[key] = first, run


def every_change(index: Index, series: dict[int, list[Run]], threshold: float) -> list[Change]:
    """Find the changes that pairs have shown, and those that the search finds elsewhere, oldest first."""
    paired, covered = [], set()
    for runs in series.values():
        for change in _paired_changes(index, runs, threshold):
            paired.append(change)
            near = runs[max(change.runs_before - SAME_WITHIN, 0) : change.runs_before + SAME_WITHIN + 1]
            covered |= {(run.id, change.verdict) for run in near}
    searched = (
        change
        for change in searched_changes(index, series, threshold)
        if (change.new_id, change.verdict) not in covered
    )
    return sorted([*paired, *searched], key=lambda change: change.date)
