"""Writes the report in a sweep's folder."""

from benchsuite.errors import one_line
from benchsuite.report.loading import sweep_report
from benchsuite.results.atomic import write_atomically
from benchsuite.sweep.baselines import SweepVerdicts, store_verdicts
from benchsuite.sweep.folder import SweepFolder


def write_report(folder: SweepFolder, verdicts: SweepVerdicts | None = None) -> str | None:
    """Write it if it is out of date. Returns the cause of a failure, which must not change the exit status."""
    try:
        if not (folder.is_packed or folder.report_is_current()):
            from benchsuite.report.page.render import report_html

            if verdicts is None and folder.plan.baseline:
                verdicts = store_verdicts(folder, list(folder.results().values()))
            page = report_html(sweep_report(folder, verdicts))
            write_atomically(folder.report, page.encode(errors="backslashreplace"))
    except Exception as error:
        return one_line(error)
    return None
