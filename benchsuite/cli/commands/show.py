"""`benchsuite show`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from benchsuite.cli.flags.parser import Parser, common
from benchsuite.cli.flags.paths import WHERE_SWEEPS_ARE, find_sweep
from benchsuite.cli.output.comparisons import skipped
from benchsuite.cli.output.views import Views
from benchsuite.document.text import as_text
from benchsuite.errors import UsageError
from benchsuite.profiler.render.summary import SCREEN_ROWS
from benchsuite.report.stored import check_sound
from benchsuite.report.text.run import run_text
from benchsuite.report.text.suite import suite_in
from benchsuite.report.text.sweep import sweep_sections
from benchsuite.results import store
from benchsuite.results.result import Result
from benchsuite.results.store import PLAN
from benchsuite.settings.table import SWITCH, VIEWS, Setting

EXAMPLES = """
    show latest
    show latest --view type
    show result.json --within layer1 --order-by flops --top 10
    show latest --advise
"""
FLAGS = common(
    Setting("result", "a result file, a sweep's folder or id, or `latest`", "RESULT"),
    Setting("--all", "show every layer, with its operators if they were recorded", action=SWITCH),
    WHERE_SWEEPS_ARE,
)


def main(arguments: Sequence[str]) -> int:
    groups = {"arguments": FLAGS, "profile views": common(*VIEWS)}
    flags = Parser("show", "RESULT [flags]", EXAMPLES, groups).read(arguments)
    views = Views.of(flags)
    if views and "all" in flags:
        raise UsageError("--all is for the whole report. A query shows every row, and so does --call-graph --min-ms 0.")
    path = Path(flags["result"]).expanduser()
    if path.is_file() or path.suffix == ".json":
        results = store.read(path)
    elif path.is_dir() and not (path / PLAN).exists():
        results = list(find_sweep("latest", {"results_dir": str(path)}).results(skipped).values())
    else:
        results = list(find_sweep(flags["result"], flags).results(skipped).values())
    if not results:
        raise UsageError(f"{flags['result']} holds no result.")
    if views:
        views.write(results, several=len(results) > 1)
    else:
        texts = [run_text(one, None if "all" in flags else SCREEN_ROWS) for one in _sound(results)]
        suite = suite_in(results)
        together = as_text(suite.section(each_run=True) if suite else None, *sweep_sections(results))
        print("\n\n".join(filter(None, [together, *texts])))
    return 0


def _sound(results: list[Result]) -> Iterator[Result]:
    """Among several results, one with a damaged profile is shown without it."""
    for result in results:
        try:
            check_sound(result)
        except UsageError as error:
            if len(results) == 1:
                raise
            skipped(str(error))
            yield replace(result, profile=None)
        else:
            yield result
