"""Where a verdict is made. `verdicts` finds each result's baseline, `compare` compares, and `weigh` decides."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchsuite.analysis.baseline.latest import Baselines, accepted_ids
from benchsuite.analysis.compare.stored import compare
from benchsuite.analysis.history.index import Index
from benchsuite.analysis.matching import Match, latest_in, latest_of, matched
from benchsuite.results.comparison import Comparison
from benchsuite.results.gather import started
from benchsuite.results.result import Result

LATEST = "each benchmark's baseline"
# The baseline is an `ok` run, so the verdict cannot be `fixed`.
RUNS_AGAIN = "It is fixed: its last run was not ok."


class Compared(NamedTuple):
    old: Result | None
    new: Result | None
    comparison: Comparison


def verdicts(
    results: Sequence[Result],
    baseline: str,
    results_dir: Path,
    threshold: float,
    skipped: Callable[[str], None],
    *,
    planned: bool,
    with_missing: bool = False,
) -> list[Compared]:
    """Compare new results with `baseline`, which is a path or "latest".

    If it was `planned` with the sweep, results in that path that started later are ignored.
    """
    if baseline == "latest":
        index = Index.of(results_dir, skipped)
        return against_latest(results, index, results_dir, threshold, with_missing=with_missing)
    own = {result.id for result in results}
    end_s = max(started(result).timestamp() for result in results) if planned and results else math.inf
    old = latest_in(Path(baseline), skipped, lambda id, started_s: id not in own and started_s <= end_s)
    matches = matched(old, latest_of(results))
    return [Compared(*match, found) for match, found in zip(matches, compare(matches, threshold), strict=True)]


def against_latest(
    results: Sequence[Result], index: Index, results_dir: Path, threshold: float, *, with_missing: bool = False
) -> list[Compared]:
    """Compare results with their baselines in a folder. `with_missing` adds what only the previous sweep has."""
    accepted = accepted_ids(results_dir)
    earlier = Baselines(index, accepted, {result.id for result in results}, threshold, len(results))
    baselines = {result.id: baseline for result in results if (baseline := earlier.of(result))}
    matches: list[Match] = []
    for result in results:
        if baseline := baselines.get(result.id):
            matches.append(((baseline.run if result.timing else baseline.last).load_for_comparing(), result))
        else:
            matches.append((None, result))
    if with_missing:
        absent = (run.load_for_comparing() for run in earlier.absent(results, baselines.values()))
        matches += ((old, None) for old in absent if old)

    histories = {id: earlier.history_of(baseline) for id, baseline in baselines.items()}
    compared = []
    for (old, new), comparison in zip(matches, compare(matches, threshold, histories=histories), strict=True):
        since, notes = None, list(comparison.notes)
        baseline = baselines.get(new.id) if new else None
        if old and new and baseline:
            if comparison.alarming:
                since = earlier.since(new, baseline, comparison)
            if baseline.note:
                notes.append(baseline.note)
        if new and new.timing and earlier.failures_before(new, baseline):
            notes.append(RUNS_AGAIN)
        is_accepted = bool(old and new and new.id in accepted)
        compared.append(Compared(old, new, replace(comparison, since=since, notes=notes, accepted=is_accepted)))
    return compared
