"""`benchsuite report`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from benchsuite.cli.flags.files import results_dir, with_site
from benchsuite.cli.flags.parser import Parser, common
from benchsuite.cli.flags.paths import (
    BY,
    FILTERS,
    WHERE_SWEEPS_ARE,
    destination,
    filter_of,
    refuse_to_replace_inputs,
    stored_path,
)
from benchsuite.cli.output.comparisons import skipped, threshold_of
from benchsuite.errors import UsageError
from benchsuite.results.atomic import write_output
from benchsuite.results.units import printable
from benchsuite.settings import values
from benchsuite.settings.table import SETTINGS, Setting

if TYPE_CHECKING:
    from benchsuite.report.data import ReportData

FORMATS = ("html", "md", "csv", "junit", "prometheus", "torchbench")
_SUFFIXES = {
    ".html": "html",
    ".htm": "html",
    ".md": "md",
    ".markdown": "md",
    ".csv": "csv",
    ".xml": "junit",
    ".prom": "prometheus",
}
EXAMPLES = """
    report latest
    report results -o history.html
    report latest --baseline old.json -o report.md
"""
FLAGS = common(
    Setting("path", "a result file, a sweep, `latest`, a results folder, or the --json file of a comparison", "PATH"),
    Setting("-o --output", "a .html, .md, .csv, JUnit .xml or Prometheus .prom file (default: report.html)", "FILE"),
    Setting(
        "--format",
        f"{', '.join(FORMATS)}; without -o, only html goes to a file",
        "F",
        values.one_of(FORMATS),
    ),
    Setting("--baseline", "results to compare with (default: the sweep's baseline, or `latest`)", "OLD"),
    SETTINGS["threshold"],
    *FILTERS,
    BY,
    WHERE_SWEEPS_ARE,
)


def _format_of(output: Path | None) -> str:
    if output and output.suffix.lower() not in _SUFFIXES:
        raise UsageError(
            f"{output.name} has no known suffix. Use .html, .md, .csv, .xml or .prom, or give --format torchbench."
        )
    return _SUFFIXES[output.suffix.lower()] if output else "html"


def _rendered(report: "ReportData", form: str) -> str:
    from benchsuite.report.export.junit import report_junit
    from benchsuite.report.export.markdown import report_markdown
    from benchsuite.report.export.prometheus import report_prometheus
    from benchsuite.report.export.spreadsheet import report_csv
    from benchsuite.report.export.torchbench import report_torchbench
    from benchsuite.report.page.render import report_html

    renderers = {"html": report_html, "md": report_markdown, "csv": report_csv, "torchbench": report_torchbench}
    return (renderers | {"junit": report_junit, "prometheus": report_prometheus})[form](report)


def main(arguments: Sequence[str]) -> int:
    flags = Parser("report", "PATH [flags]", EXAMPLES, {"arguments": FLAGS}).read(arguments)
    output = destination(flags.get("output"), "-o")
    form = flags.get("format") or _format_of(output)
    output = output or destination("report.html" if form == "html" else None, "-o")
    path = stored_path(flags["path"], flags)
    if output:
        refuse_to_replace_inputs({"output": str(output)}, keep_json=True)
    baseline = flags.get("baseline")
    if baseline not in (None, "latest"):
        baseline = str(stored_path(str(baseline), flags))
    settings = with_site(flags)

    from benchsuite.report.loading import Loader

    loader = Loader(
        skipped=skipped,
        results_dir=results_dir(settings, to_read=True) if baseline == "latest" else path,
        baseline=baseline,
        threshold=flags.get("threshold"),
        usual_threshold=threshold_of(settings),
        only=filter_of(flags),
        trends=form in ("html", "md"),
    )
    text = _rendered(loader.load(path), form)
    if output is None:
        sys.stdout.write(text)
    else:
        write_output(output, text.encode(errors="backslashreplace"))
        print(printable(f"Report: {output}"), file=sys.stdout if output.is_file() else sys.stderr)
    return 0
