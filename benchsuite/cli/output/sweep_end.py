"""Writes a finished sweep's comparison with its baseline, and its report."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from benchsuite.analysis.baseline.verdicts import LATEST, against
from benchsuite.cli.output.comparisons import add_to_step_summary, skipped, status_of, warn
from benchsuite.errors import UsageError, one_line
from benchsuite.report.export.junit import report_junit
from benchsuite.report.export.markdown import comparison_markdown
from benchsuite.report.loading import Loader
from benchsuite.report.text.comparison import comparison_text
from benchsuite.results.atomic import write_atomically, write_output
from benchsuite.results.result import Result
from benchsuite.results.units import printable
from benchsuite.sweep.folder import SweepFolder


def compare_with_baseline(folder: SweepFolder, results: Sequence[Result]) -> int:
    """Print and store the comparison, and return its exit status."""
    plan = folder.plan
    baseline, threshold, with_missing = plan.baseline, plan.threshold, "missing" in plan.fail_on
    assert baseline is not None
    try:
        found = against(
            results, baseline, folder.path.parent, threshold, skipped, planned=True, with_missing=with_missing
        )
    except UsageError as error:
        warn(f"There is no comparison: {error}")
        return 1
    # A sweep may run only some of its baseline's benchmarks.
    comparisons = [one.comparison for one in found if one.new or with_missing]
    name = LATEST if baseline == "latest" else baseline
    print(f"\nCompared with {printable(name)}:\n{comparison_text(comparisons, threshold)}")
    if added := sum(one.verdict == "added" for one in comparisons):
        print(f"{added} of {len(results)} benchmark(s) had no baseline, so they were not checked.")
    if absent := len(found) - len(comparisons):
        print(f"{absent} benchmark(s) of the baseline are missing from this sweep. `benchsuite compare` lists them.")
    if baseline == "latest" and any(one.regressions(["slower"]) for one in comparisons):
        print("A slowdown is reported until it is fixed. If it is intended, run `benchsuite accept`.")
    markdown = comparison_markdown(comparisons, threshold)
    add_to_step_summary(markdown)
    with suppress(OSError):  # Another user's sweep can be read, but not written.
        write_atomically(folder.comparison, markdown.encode(errors="backslashreplace"))
    return status_of(comparisons, plan.fail_on)


def write_junit(folder: SweepFolder, path: Path) -> None:
    report = Loader(skipped=lambda _: None, results_dir=folder.path.parent).load(folder.path)
    write_output(path, report_junit(report).encode())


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
