"""Finds the baseline of new results: given results, or the last `ok` run on the same kind of hardware."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from benchsuite.analysis.compare.matching import Match, latest_in, latest_of, matched
from benchsuite.analysis.environment import Benchmark, agree, settings
from benchsuite.analysis.history.index import Index, Run, series_of, stored
from benchsuite.results.gather import for_comparing, started
from benchsuite.results.result import Result

PREVIOUS = "each benchmark's previous run"


def with_baseline(
    results: Sequence[Result], baseline: str, results_dir: Path, skipped: Callable[[str], None], *, planned: bool
) -> list[Match]:
    """`baseline` is a path, or "latest" for the previous runs in `results_dir`.

    If the baseline was `planned` with the sweep, results that started after the sweep are ignored.
    """
    if baseline == "latest":
        return with_previous(results, Index.of(results_dir, skipped))
    own = {result.id for result in results}
    end_s = max(started(result).timestamp() for result in results) if planned and results else math.inf
    old = latest_in(Path(baseline), skipped, lambda id, started_s: id not in own and started_s <= end_s)
    return matched(old, latest_of(results))


def with_previous(results: Sequence[Result], index: Index) -> list[Match]:
    """Prefers a run with the same work, settings and GPU to a later one. Never chooses one of `results`."""
    own = {result.id for result in results}
    runs_of: dict[Benchmark, list[Run]] = defaultdict(list)
    for series, runs in index.runs_by_series().items():
        runs_of[index.series[series].benchmark] += [run for run in runs if run.id not in own]

    def previous(result: Result) -> Result | None:
        wanted, started_s = series_of(result), started(result).timestamp()
        if result.machine and not result.machine.device_name and not result.timing:
            wanted.hardware.pop("device", None)  # The run failed before it identified its device.
        earlier = [
            run
            for run in runs_of[wanted.benchmark]
            if run.started_s < started_s and wanted.hardware.items() <= index.series[run.series].hardware.items()
        ]

        def similarity(run: Run) -> tuple[bool, bool, bool, float]:
            same_work = agree(wanted.workload, index.series[run.series].workload)
            return same_work, run.settings == settings(result.spec), run.device == result.spec.device, run.started_s

        found = stored(max(earlier, key=similarity)) if earlier else None
        return found and for_comparing(found)

    return [(previous(result), result) for result in results]
