"""The comparison at the end of a sweep that has a baseline."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from benchsuite.analysis.baseline import with_previous
from benchsuite.analysis.index import Index
from benchsuite.analysis.matching import Match, matched
from benchsuite.analysis.stored import compare
from benchsuite.cli.comparing import skipped, status_of, warn
from benchsuite.errors import UsageError
from benchsuite.report.comparison import comparison_text
from benchsuite.report.markdown import comparison_markdown
from benchsuite.results.atomic import write_atomically
from benchsuite.results.gather import gather
from benchsuite.results.result import Result
from benchsuite.results.units import printable
from benchsuite.sweep.folder import SweepFolder


def _matches(folder: SweepFolder, baseline: str, results: Sequence[Result]) -> list[Match]:
    if baseline == "latest":
        return with_previous(results, Index.of(folder.path.parent, skipped))
    own = {result.id for result in results}
    return matched([result for result in gather(Path(baseline), skipped) if result.id not in own], results)


def compare_with_baseline(folder: SweepFolder, results: Sequence[Result]) -> int:
    """Returns the exit status that the comparison calls for."""
    baseline, threshold = folder.plan.baseline, folder.plan.threshold
    assert baseline is not None
    try:
        matches = _matches(folder, baseline, results)
    except UsageError as error:
        warn(f"There is no comparison: {error}")
        return 1
    # A sweep may be a part of its baseline on purpose.
    comparisons = compare([(old, new) for old, new in matches if new], threshold)
    against = "each benchmark's previous run" if baseline == "latest" else baseline
    print(f"\nCompared with {printable(against)}:\n{comparison_text(comparisons, threshold)}")
    if absent := len(matches) - len(comparisons):
        print(f"{absent} benchmark(s) of the baseline are missing from this sweep. `benchsuite compare` lists them.")
    with suppress(OSError):  # Someone else's sweep can be read, though not written.
        write_atomically(folder.comparison, comparison_markdown(comparisons, threshold).encode())
    return status_of(comparisons)
