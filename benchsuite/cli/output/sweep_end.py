"""Prints a finished sweep's verdicts, and writes its report."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from benchsuite.analysis.baseline.verdicts import LATEST
from benchsuite.cli.output.comparisons import add_to_step_summary, skipped, status_of, warn
from benchsuite.errors import one_line
from benchsuite.report.export.junit import report_junit
from benchsuite.report.export.markdown import comparison_markdown
from benchsuite.report.loading import sweep_report
from benchsuite.report.text.comparison import comparison_text
from benchsuite.results.atomic import write_atomically, write_output
from benchsuite.results.result import Result
from benchsuite.results.units import printable
from benchsuite.sweep.baselines import SweepVerdicts, store_verdicts
from benchsuite.sweep.folder import SweepFolder


def compare_with_baseline(folder: SweepFolder, results: Sequence[Result]) -> int:
    """Store and print the verdicts, and return their exit status."""
    return print_verdicts(folder, store_verdicts(folder, results))


def print_verdicts(folder: SweepFolder, verdicts: SweepVerdicts) -> int:
    """Print the verdicts, write them as Markdown, and return their exit status."""
    plan, comparisons = folder.plan, verdicts.comparisons
    for cause in verdicts.skipped:
        skipped(cause)
    if verdicts.error:
        warn(verdicts.error)
        return 1
    name = LATEST if verdicts.baseline == "latest" else verdicts.baseline
    print(f"\nCompared with {printable(name)}:\n{comparison_text(comparisons, plan.threshold)}")
    if added := sum(one.verdict == "added" for one in comparisons):
        print(f"{added} of {len(verdicts.results)} benchmark(s) had no baseline, so they were not checked.")
    if verdicts.absent and "missing" not in plan.fail_on:
        count = verdicts.absent
        print(f"{count} benchmark(s) of the baseline are missing from this sweep. `benchsuite compare` lists them.")
    if verdicts.baseline == "latest" and any(one.regressions(["slower"]) for one in comparisons):
        print("A slowdown is reported until it is fixed. If it is intended, run `benchsuite accept`.")
    markdown = comparison_markdown(comparisons, plan.threshold)
    add_to_step_summary(markdown)
    with suppress(OSError):  # Another user's sweep can be read, but not written.
        write_atomically(folder.comparison, markdown.encode(errors="backslashreplace"))
    return status_of(comparisons, plan.fail_on)


def write_junit(folder: SweepFolder, path: Path, verdicts: SweepVerdicts | None = None) -> None:
    write_output(path, report_junit(sweep_report(folder, verdicts)).encode())


def write_report(folder: SweepFolder, verdicts: SweepVerdicts | None = None) -> None:
    """Write the report if it is out of date. A failure here changes neither the results nor the exit status."""
    try:
        if not folder.report_is_current():
            from benchsuite.report.page.render import report_html

            if verdicts is None and folder.plan.baseline:
                verdicts = store_verdicts(folder, list(folder.results().values()))
            page = report_html(sweep_report(folder, verdicts))
            write_atomically(folder.report, page.encode(errors="backslashreplace"))
    except Exception as error:
        warn(f"There is no report: {one_line(error)}")
    else:
        print(printable(f"Report: {folder.report}"))
