"""Finds what new results are compared with: named ones, or each one's last `ok` run on the same kind of hardware."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from benchsuite.analysis.circumstances import Benchmark
from benchsuite.analysis.index import Index, Run, series_of, stored
from benchsuite.analysis.matching import Match, matched
from benchsuite.results.gather import gather, started
from benchsuite.results.result import Result

PREVIOUS = "each benchmark's previous run"


def with_baseline(
    results: Sequence[Result], baseline: str, results_dir: Path, skipped: Callable[[str], None]
) -> list[Match]:
    """`baseline` is a path, or "latest" for the previous runs in `results_dir`."""
    if baseline == "latest":
        return with_previous(results, Index.of(results_dir, skipped))
    own = {result.id for result in results}
    return matched([result for result in gather(Path(baseline), skipped) if result.id not in own], results)


def with_previous(results: Sequence[Result], index: Index) -> list[Match]:
    """None of `results` is the baseline of another. A run of the same work wins over a later one of other work."""
    own = {result.id for result in results}
    runs_of: dict[Benchmark, list[Run]] = defaultdict(list)
    for series, runs in index.runs_by_series().items():
        runs_of[index.series[series].benchmark] += [run for run in runs if run.id not in own]

    def previous(result: Result) -> Result | None:
        wanted, started_s = series_of(result), started(result).timestamp()
        if result.machine and not result.machine.device_name and not result.timing:
            wanted.hardware.pop("device", None)  # It failed before it saw its device.
        earlier = [
            run
            for run in runs_of[wanted.benchmark]
            if run.started_s < started_s and wanted.hardware.items() <= index.series[run.series].hardware.items()
        ]
        if not earlier:
            return None
        run = max(earlier, key=lambda run: (index.series[run.series].workload == wanted.workload, run.started_s))
        return stored(run)

    return [(previous(result), result) for result in results]
