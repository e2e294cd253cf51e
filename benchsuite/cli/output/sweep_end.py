"""Writes a finished sweep's comparison with its baseline, and its report."""

from collections.abc import Sequence
from contextlib import suppress

from benchsuite.analysis.baseline import PREVIOUS, with_baseline
from benchsuite.analysis.compare.stored import compare
from benchsuite.cli.output.comparisons import skipped, status_of, warn
from benchsuite.errors import UsageError, one_line
from benchsuite.report.export.markdown import comparison_markdown
from benchsuite.report.loading import Loader
from benchsuite.report.text.comparison import comparison_text
from benchsuite.results.atomic import write_atomically
from benchsuite.results.result import Result
from benchsuite.results.units import printable
from benchsuite.sweep.folder import SweepFolder


def compare_with_baseline(folder: SweepFolder, results: Sequence[Result]) -> int:
    """Print and store the comparison, and return its exit status."""
    baseline, threshold = folder.plan.baseline, folder.plan.threshold
    assert baseline is not None
    try:
        matches = with_baseline(results, baseline, folder.path.parent, skipped, planned=True)
    except UsageError as error:
        warn(f"There is no comparison: {error}")
        return 1
    # A sweep may run only some of its baseline's benchmarks.
    comparisons = compare([(old, new) for old, new in matches if new], threshold)
    against = PREVIOUS if baseline == "latest" else baseline
    print(f"\nCompared with {printable(against)}:\n{comparison_text(comparisons, threshold)}")
    if absent := len(matches) - len(comparisons):
        print(f"{absent} benchmark(s) of the baseline are missing from this sweep. `benchsuite compare` lists them.")
    with suppress(OSError):  # Another user's sweep can be read, but not written.
        write_atomically(
            folder.comparison, comparison_markdown(comparisons, threshold).encode(errors="backslashreplace")
        )
    return status_of(comparisons)


def write_report(folder: SweepFolder) -> None:
    """Write the report if it is out of date. A failure here changes neither the results nor the exit status."""
    try:
        if not folder.report_is_current():
            from benchsuite.report.page.render import report_html

            report = Loader(skipped=lambda _: None, results_dir=folder.path.parent).load(folder.path)
            write_atomically(folder.report, report_html(report).encode(errors="backslashreplace"))
    except Exception as error:
        warn(f"There is no report: {one_line(error)}")
    else:
        print(printable(f"Report: {folder.report}"))
