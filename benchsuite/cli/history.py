"""`benchsuite history`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from benchsuite.cli import parsing
from benchsuite.cli.comparing import add_threshold, export, skipped, threshold_of
from benchsuite.cli.parsing import Parser
from benchsuite.cli.settings import destination, merged, results_dir, site_settings
from benchsuite.errors import UsageError, did_you_mean

if TYPE_CHECKING:
    from benchsuite.analysis.index import Index, Run


def main(arguments: Sequence[str]) -> int:
    parser = Parser("history")
    parser.add_argument("folder", nargs="?", metavar="RESULTS_DIR", help="searched to any depth (default: results)")
    parser.add_argument("--model", action="append", help="only this model; may be repeated")
    parser.add_argument("--since", type=parsing.day, metavar="YYYY-MM-DD", help="only changes from this day on")
    add_threshold(parser.add_argument)
    parser.add_argument("--json", metavar="FILE", help="also write the list of changes here")
    given = parser.read(arguments)
    json_file = destination(given.json)
    settings = merged(site_settings(), vars(given), {"results_dir": given.folder} if given.folder else {})
    folder, threshold = results_dir(settings), threshold_of(settings)
    if not folder.is_dir():
        raise UsageError(f"There is no folder {folder}. Name the one that holds the results.")

    from benchsuite.analysis import pelt

    with pelt.started() as search:
        from benchsuite.analysis.causes import grouped
        from benchsuite.analysis.history import changes
        from benchsuite.analysis.index import Index
        from benchsuite.report.comparison import history_text

        index = Index.of(folder, skipped)
        series = _chosen(index, given.model or [], folder)
        found = [change for change in changes(index, series, threshold, search) if change.date >= (given.since or "")]
    if found:
        print(history_text(grouped(found)) + "\n")
    results = sum(map(len, series.values()))
    print(f"{len(found):,} change(s) of {100 * threshold:g}% or more in {results:,} results of {len(series):,} series.")
    export(json_file, found)
    return 0


def _chosen(index: "Index", wanted: Sequence[str], folder: Path) -> "dict[int, list[Run]]":
    series = index.runs_by_series()
    if not series:
        raise UsageError(f"{folder} holds no measured result.")
    models = {number: index.series[number].benchmark.model for number in series}
    for name in set(wanted) - set(models.values()):
        raise UsageError(f"{folder} holds no result of {name!r}.{did_you_mean(name, models.values())}")
    return {number: runs for number, runs in series.items() if not wanted or models[number] in wanted}
