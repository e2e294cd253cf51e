"""`benchsuite show`."""

from argparse import SUPPRESS
from collections.abc import Sequence
from pathlib import Path

from benchsuite.cli.driving import find_sweep
from benchsuite.cli.parsing import Parser
from benchsuite.cli.query_flags import add_query_flags
from benchsuite.cli.questions import Questions
from benchsuite.errors import UsageError
from benchsuite.profiler.table import SCREEN_ROWS
from benchsuite.report.run import run_text
from benchsuite.report.stored import check_sound
from benchsuite.results import store
from benchsuite.results.gather import PLAN


def main(arguments: Sequence[str]) -> int:
    parser = Parser("show")
    parser.add_argument("result", metavar="RESULT", help="a result file, a sweep's folder or id, or `latest`")
    parser.add_argument("--all", action="store_true", help="every layer, and its operators if they were recorded")
    parser.add_argument("--results-dir", metavar="DIR", help="where to look for a sweep (default: results)")
    add_query_flags(parser.add_argument_group("questions for the profile", argument_default=SUPPRESS).add_argument)
    given = parser.read(arguments)
    questions = Questions.of(vars(given))
    if questions and given.all:
        raise UsageError("--all is for the whole report. A query shows every row, and so does --call-graph --min-ms 0.")
    path = Path(given.result).expanduser()
    if path.is_file() or path.suffix == ".json":
        results = store.read(path)
    elif path.is_dir() and not (path / PLAN).exists():
        results = list(find_sweep("latest", str(path)).results().values())
    else:
        results = list(find_sweep(given.result, given.results_dir).results().values())
    if not results:
        raise UsageError(f"{given.result} holds no result.")
    if questions:
        questions.answer(results, several=len(results) > 1)
    else:
        for result in results:
            check_sound(result)
        print("\n\n".join(run_text(result, None if given.all else SCREEN_ROWS) for result in results))
    return 0
