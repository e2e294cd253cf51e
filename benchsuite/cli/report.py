"""`benchsuite report`."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from benchsuite.cli.comparing import add_threshold, skipped, stored_path, threshold_of
from benchsuite.cli.parsing import Parser, one_of
from benchsuite.cli.settings import destination, merged, results_dir, site_settings
from benchsuite.errors import UsageError
from benchsuite.results.atomic import write_output
from benchsuite.results.units import printable

if TYPE_CHECKING:
    from benchsuite.report.subject import Subject

FORMATS = ("html", "md", "csv", "torchbench")
_SUFFIXES = {".html": "html", ".htm": "html", ".md": "md", ".markdown": "md", ".csv": "csv"}


def _parser() -> Parser:
    parser = Parser("report")
    add = parser.add_argument
    add(
        "path",
        metavar="PATH",
        help="a result file, a sweep's folder or id, `latest`, a results folder, or the --json of a comparison",
    )
    add("-o", "--output", metavar="FILE", help=".html, .md or .csv (default: report.html; other formats are printed)")
    add("--format", type=one_of(FORMATS), help="html, md, csv, or torchbench for its metrics file")
    add("--baseline", metavar="OLD", help="results to compare with (default: the sweep's own, or the previous runs)")
    add_threshold(add)
    add("--results-dir", metavar="DIR", help="where to look for a sweep's id (default: results)")
    return parser


def _format_of(output: Path | None) -> str:
    if output and output.suffix.lower() not in _SUFFIXES:
        raise UsageError(f"{output.name} names no format. End it with .html, .md or .csv, or give --format torchbench.")
    return _SUFFIXES[output.suffix.lower()] if output else "html"


def _spare(output: Path) -> None:
    """Results, plans, comparisons and traces are all JSON. Of JSON files, only an earlier metrics file is replaced."""
    if not output.is_file():
        return
    try:
        content = json.loads(output.read_bytes())
    except (ValueError, RecursionError):
        return
    if not (isinstance(content, dict) and "metrics" in content):
        raise UsageError(f"-o: {output} holds stored data, which a report must not replace.")


def _rendered(subject: "Subject", form: str) -> str:
    from benchsuite.report.digest import report_markdown
    from benchsuite.report.page.render import report_html
    from benchsuite.report.sheet import report_csv
    from benchsuite.report.torchbench import report_torchbench

    return {"html": report_html, "md": report_markdown, "csv": report_csv, "torchbench": report_torchbench}[form](
        subject
    )


def main(arguments: Sequence[str]) -> int:
    given = _parser().read(arguments)
    output = destination(given.output, "-o")
    form = given.format or _format_of(output)
    output = output or destination("report.html" if form == "html" else None, "-o")
    path = stored_path(given.path, given.results_dir)
    if output:
        _spare(output)
    baseline = given.baseline
    if baseline not in (None, "latest"):
        baseline = str(stored_path(baseline, given.results_dir))
    settings = merged(site_settings(), {"results_dir": given.results_dir} if given.results_dir else {})

    from benchsuite.report.loading import Loader

    loader = Loader(
        skipped=skipped,
        results_dir=results_dir(settings) if baseline == "latest" else path,
        baseline=baseline,
        threshold=getattr(given, "threshold", None),
        usual_threshold=threshold_of(settings),
        trends=form in ("html", "md"),
    )
    text = _rendered(loader.load(path), form)
    if output is None:
        sys.stdout.write(text)
    else:
        write_output(output, text.encode())
        print(printable(f"Report: {output}"), file=sys.stdout if output.is_file() else sys.stderr)
    return 0
