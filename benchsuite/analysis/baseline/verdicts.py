"""Compares new results with their baselines: given results, or the latest in a results folder."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchsuite.analysis.baseline import accepted
from benchsuite.analysis.baseline.latest import Latest
from benchsuite.analysis.compare.matching import Match, latest_in, latest_of, matched
from benchsuite.analysis.compare.stored import compare
from benchsuite.analysis.history.index import Index, Run, stored
from benchsuite.results.comparison import Comparison
from benchsuite.results.gather import for_comparing, started
from benchsuite.results.result import Result

LATEST = "each benchmark's baseline"
# The baseline is an `ok` run, so the verdict cannot be `fixed`.
RUNS_AGAIN = "It is fixed: its last run was not ok."


class Compared(NamedTuple):
    old: Result | None
    new: Result | None
    comparison: Comparison


def against(
    results: Sequence[Result],
    baseline: str,
    results_dir: Path,
    threshold: float,
    skipped: Callable[[str], None],
    *,
    planned: bool,
    with_missing: bool = False,
) -> list[Compared]:
    """`baseline` is a path, or "latest". If it was `planned` with the sweep, later results in that path are ignored."""
    if baseline == "latest":
        return against_latest(
            results, Index.of(results_dir, skipped), results_dir, threshold, with_missing=with_missing
        )
    own = {result.id for result in results}
    end_s = max(started(result).timestamp() for result in results) if planned and results else math.inf
    old = latest_in(Path(baseline), skipped, lambda id, started_s: id not in own and started_s <= end_s)
    matches = matched(old, latest_of(results))
    return [Compared(*match, found) for match, found in zip(matches, compare(matches, threshold), strict=True)]


def _loaded(run: Run) -> Result | None:
    result = stored(run)
    return result and for_comparing(result)


def against_latest(
    results: Sequence[Result], index: Index, results_dir: Path, threshold: float, *, with_missing: bool = False
) -> list[Compared]:
    """`with_missing` adds the benchmarks that only the previous sweep has."""
    known = accepted.read(results_dir)
    latest = Latest(index, known, {result.id for result in results}, threshold, len(results))
    standings = {result.id: standing for result in results if (standing := latest.of(result))}
    matches: list[Match] = []
    for result in results:
        standing = standings.get(result.id)
        matches.append((_loaded(standing.baseline if result.timing else standing.last) if standing else None, result))
    if with_missing:
        matches += ((old, None) for run in latest.absent(results, standings.values()) if (old := _loaded(run)))
    pasts = {id: standing.past(index) for id, standing in standings.items()}
    compared = []
    for (old, new), comparison in zip(matches, compare(matches, threshold, pasts=pasts), strict=True):
        found = comparison
        if old and new:
            standing = standings[new.id]
            found = replace(found, since=latest.since(new, standing, found) if found.alarming else None)
            found = replace(found, accepted=new.id in known, notes=[*found.notes, *filter(None, [standing.note])])
        if new and new.timing and latest.failures_before(new, standings.get(new.id)):
            found = replace(found, notes=[*found.notes, RUNS_AGAIN])
        compared.append(Compared(old, new, found))
    return compared
