"""The flags of `ab`, and the two sides that they describe."""

import shlex
import shutil
from argparse import SUPPRESS, BooleanOptionalAction
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from benchsuite.cli import aliases, parsing
from benchsuite.cli.comparing import add_threshold
from benchsuite.cli.parsing import Parser, whole
from benchsuite.cli.run_flags import MODEL_HELP, add_process_flags, add_workload_flags, axes_of, template_of
from benchsuite.cli.settings import Settings, merged, results_dir, site_settings
from benchsuite.errors import BenchsuiteError, UsageError

if TYPE_CHECKING:
    from benchsuite.runner.turns import Side

BUDGET_S = 110
# A site's file is written for `run`, where these mean something else.
_NOT_FROM_THE_SITE = (
    "steps",
    "budget_s",
    "processes",
    "accuracy",
    "stress_s",
    "metrics",
    "stacks",
    "flow",
    "call_graph",
)


def _add_side_flags(add: Callable[..., object]) -> None:
    add("--model", help="another model")
    add("--python", metavar="PATH", help="another interpreter, which needs torch but not benchsuite")
    add_workload_flags(add)
    add_process_flags(add)
    add("--profile", action=BooleanOptionalAction, help="time the layers too (default), or the step only")


def ab_parser() -> Parser:
    parser = Parser("ab", argument_default=SUPPRESS, usage='%(prog)s MODEL [flags] --a="FLAGS" --b="FLAGS"')
    parser.add_argument("both", nargs="?", metavar="MODEL", help=MODEL_HELP)
    add = parser.add_argument
    add("--a", metavar="FLAGS", help='side A\'s own flags, such as --a="--threads 1"')
    add("--b", metavar="FLAGS", help="side B's. The ratio is B's time over A's")
    add_threshold(add)
    add("--budget", dest="total_s", type=parsing.seconds, metavar="S", help=f"seconds in all (default {BUDGET_S})")
    add("--processes", type=whole(1, 1000), metavar="N", help="exactly N pairs (default: until clear, or the budget)")
    add("--steps", type=whole(1, 10**6), metavar="N", help="rounds for each pair (default: two seconds' worth)")
    add("--json", metavar="FILE", help="also write the comparison here, in a list")
    add("--results-dir", metavar="DIR", help="where a failed side's log is kept (default: results)")
    _add_side_flags(parser.add_argument_group("for both sides, or within --a or --b for one").add_argument)
    return parser


def read_flags(arguments: Sequence[str]) -> Settings:
    """argparse would take the value in `--b --compile` for a flag of its own."""
    words = iter(arguments)
    joined = [f"{word}={next(words, '')}" if word in ("--a", "--b") else word for word in words]
    return vars(ab_parser().read(list(aliases.spelled_out(joined))))


def _own_flags(name: str, text: str) -> Settings:
    parser = Parser("ab", argument_default=SUPPRESS, add_help=False)
    _add_side_flags(parser.add_argument)
    for_the_whole = ab_parser().flags.keys() - parser.flags.keys()
    try:
        words = list(aliases.spelled_out(shlex.split(text)))
        for flag in (word.partition("=")[0] for word in words):
            if flag in for_the_whole:
                raise UsageError(f"{flag} is for the whole comparison, so it goes outside --{name}.")
        return vars(parser.read(words))
    except ValueError as error:
        raise UsageError(f"--{name}: {error}") from None


def _interpreter(name: str) -> str:
    """Links are not followed: a virtual environment is one."""
    from benchsuite.machine.commands import answer_of

    path = Path(name).expanduser()
    found = shutil.which(path / "bin" / "python" if path.is_dir() else path if "/" not in name else path.absolute())
    if found is None:
        raise UsageError(f"--python: there is no interpreter {name}.")
    if answer_of(str(found), "-c", "import sys; print(sys.version_info >= (3, 11))") != "True":
        raise UsageError(f"--python: {found} is not Python 3.11 or newer.")
    return str(Path(found).absolute())


def _side(name: str, settings: Settings, logs: Path) -> "Side":
    from benchsuite.runner.turns import Side
    from benchsuite.sweep.plan import make_plan

    model = settings.get("model") or settings.get("both")
    if not model:
        raise UsageError(f"Name a model, or give one with --model in --{name}.")
    entries = make_plan(axes_of([model], settings, ["eval"]), template_of(settings)).entries
    if len(entries) > 1:
        raise UsageError(f"Side {name.upper()} is {len(entries)} runs. Give it one test, device, batch and precision.")
    if entries[0].spec.auto_batch:
        raise UsageError("`ab` needs a number for --bs: both sides are in memory at once. `run --bs auto` finds one.")
    if entries[0].unsupported:
        raise BenchsuiteError(entries[0].unsupported)
    return Side(
        name=name.upper(),
        spec=entries[0].spec,
        log=logs / f"{name}.log",
        model_file=entries[0].model_file,
        python=_interpreter(settings["python"]) if "python" in settings else None,
    )


def sides_of(flags: Settings) -> "tuple[Side, Side]":
    """Makes the folder for their logs."""
    from benchsuite.results.store import new_id

    site = {key: value for key, value in site_settings().items() if key not in _NOT_FROM_THE_SITE}
    logs = results_dir(merged(site, flags)).absolute() / f"ab-{new_id()}"
    a, b = (_side(name, merged(site, flags, _own_flags(name, flags.get(name, ""))), logs) for name in "ab")
    logs.mkdir(parents=True)
    return a, b
