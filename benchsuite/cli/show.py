"""`benchsuite show`."""

from collections.abc import Sequence
from pathlib import Path

from benchsuite.cli.driving import find_sweep
from benchsuite.cli.parsing import Parser
from benchsuite.errors import UsageError
from benchsuite.profiler.table import SCREEN_ROWS
from benchsuite.report.run import run_text
from benchsuite.results import store
from benchsuite.results.gather import PLAN


def main(arguments: Sequence[str]) -> int:
    parser = Parser("show")
    parser.add_argument("result", metavar="RESULT", help="a result file, a sweep's folder or id, or `latest`")
    parser.add_argument("--all", action="store_true", help="every layer, and its operators if they were recorded")
    parser.add_argument("--results-dir", metavar="DIR", help="where to look for a sweep (default: results)")
    given = parser.read(arguments)
    path = Path(given.result).expanduser()
    if path.is_file() or path.suffix == ".json":
        results = store.read(path)
    elif path.is_dir() and not (path / PLAN).exists():
        results = list(find_sweep("latest", str(path)).results().values())
    else:
        results = list(find_sweep(given.result, given.results_dir).results().values())
    if not results:
        raise UsageError(f"{given.result} holds no result.")
    print("\n\n".join(run_text(result, None if given.all else SCREEN_ROWS) for result in results))
    return 0
