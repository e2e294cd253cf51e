"""`benchsuite history`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from benchsuite.cli.flags.files import with_site
from benchsuite.cli.flags.parser import Parser, common
from benchsuite.cli.flags.paths import BY, FILTERS, destination, filter_of, folder_of, refuse_to_replace_inputs
from benchsuite.cli.output.comparisons import export, skipped, threshold_of
from benchsuite.errors import UsageError, did_you_mean
from benchsuite.settings import values
from benchsuite.settings.table import SETTINGS, Setting

if TYPE_CHECKING:
    from benchsuite.analysis.index import Index, Run

EXAMPLES = """
    history
    history results --model resnet50 --since 2026-01-01
    history --model net.py:make --branch main --by commit
"""
FLAGS = common(
    Setting("folder", "searched with all its subfolders (default: results)", "RESULTS_DIR", nargs="?"),
    Setting("--model", "only this model; you can repeat this flag", "MODEL", action="append"),
    Setting("--since", "only changes on or after this day", "YYYY-MM-DD", values.day),
    *FILTERS,
    BY,
    SETTINGS["threshold"],
    SETTINGS["json"].but("also write the list of changes to this file"),
    SETTINGS["results_dir"].but("the same as RESULTS_DIR"),
)


def main(arguments: Sequence[str]) -> int:
    flags = Parser("history", "[RESULTS_DIR] [flags]", EXAMPLES, {"arguments": FLAGS}).read(arguments)
    json_file, settings, since = destination(flags.get("json")), with_site(flags), flags.get("since", "")
    folder, threshold = folder_of(flags), threshold_of(settings)
    refuse_to_replace_inputs(flags | {"folder": str(folder)})

    from benchsuite.analysis.changes import every_change, grouped
    from benchsuite.analysis.index import Index
    from benchsuite.report.text.comparison import commits_text, history_text

    index = filter_of(flags).applied(Index.of(folder, skipped))
    series = _chosen(index, flags.get("model", []), folder)
    found = [change for change in every_change(index, series, threshold) if change.date >= since]
    if index.by_commit:
        print(commits_text(index, series, since) + "\n")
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
    models = {number: index.shown(runs[-1]).model for number, runs in series.items()}
    if unknown := sorted(set(wanted) - set(models.values())):
        name = unknown[0]
        raise UsageError(f"{folder} holds no result of {name!r}.{did_you_mean(name, models.values())}")
    return {number: runs for number, runs in series.items() if not wanted or models[number] in wanted}
