"""`benchsuite show`."""

from collections.abc import Sequence
from pathlib import Path

from benchsuite.cli.flags.parser import Parser, common
from benchsuite.cli.flags.stored import WHERE_SWEEPS_ARE, find_sweep
from benchsuite.cli.output.comparisons import skipped
from benchsuite.cli.output.views import Views
from benchsuite.errors import UsageError
from benchsuite.profiler.render.summary import SCREEN_ROWS
from benchsuite.report.stored import check_sound
from benchsuite.report.text.run import run_text
from benchsuite.results import store
from benchsuite.results.gather import PLAN
from benchsuite.settings.setting import SWITCH, Setting
from benchsuite.settings.table import VIEWS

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
        for result in results:
            check_sound(result)
        print("\n\n".join(run_text(result, None if "all" in flags else SCREEN_ROWS) for result in results))
    return 0
