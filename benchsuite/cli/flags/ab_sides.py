"""The flags of `ab`, and the two sides that they describe."""

import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from benchsuite.cli.flags import aliases
from benchsuite.cli.flags.files import merged, results_dir, site_settings
from benchsuite.cli.flags.parser import Parser, common
from benchsuite.cli.flags.runs import axes_of, template_of
from benchsuite.errors import BenchsuiteError, UsageError
from benchsuite.settings.setting import Setting, Settings
from benchsuite.settings.table import MODEL_HELP, SETTINGS, WORK, WORKERS
from benchsuite.settings.values import whole

if TYPE_CHECKING:
    from benchsuite.runner.launch.interleaving import Side

BUDGET_S = 110
EXAMPLES = """
    ab resnet50 --b=--compile
    ab resnet50 --a="--threads 1" --b="--threads 2"
    ab net.py:old --b="--model net.py:new"
    ab hf_Bert -d cuda --b="--python /envs/nightly"
"""
_FOR_BOTH = (
    *common(
        Setting("both", MODEL_HELP, "MODEL", nargs="?"),
        Setting("--a", "flags for side A only", "FLAGS"),
        Setting("--b", "flags for side B only; the ratio is B's time divided by A's", "FLAGS"),
        SETTINGS["threshold"],
        SETTINGS["budget_s"].but(f"total time in seconds (default: {BUDGET_S})", dest="total_s"),
        SETTINGS["json"].but("also write the comparison to this file, in a list"),
    ),
    Setting("--processes", "exactly N pairs of processes (default: until the verdict is sure)", "N", whole(1, 1000)),
    SETTINGS["steps"].but("steps per side in each pair (default: as many as take about two seconds)"),
    SETTINGS["results_dir"].but("where the log of a failed side is kept (default: results)"),
)
_FOR_A_SIDE = (
    Setting("--model", "use another model", "MODEL", common=True),
    Setting("--python", "use another Python, which needs torch but not benchsuite", "PATH", common=True),
    *WORK,
    *WORKERS,
    SETTINGS["profile"].but("also time the layers (default), or only the whole step", common=False),
)


def read_flags(arguments: Sequence[str]) -> Settings:
    """argparse would read the value in `--b --compile` as a separate flag."""
    words = iter(arguments)
    joined = [f"{word}={next(words, '')}" if word in ("--a", "--b") else word for word in words]
    groups = {"the comparison": _FOR_BOTH, "for both sides, or for one side inside --a or --b": _FOR_A_SIDE}
    parser = Parser("ab", 'MODEL [flags] --a="FLAGS" --b="FLAGS"', EXAMPLES, groups)
    return parser.read(list(aliases.spelled_out(joined)))


def _own_flags(name: str, text: str) -> Settings:
    for_both = {"-h", "--help", "--help-all", *(setting.flag for setting in _FOR_BOTH if setting.long_flags)}
    try:
        words = list(aliases.spelled_out(shlex.split(text)))
        for flag in (word.partition("=")[0] for word in words):
            if flag in for_both:
                raise UsageError(f"{flag} is for the whole comparison, so it goes outside --{name}.")
        return Parser("ab", "", "", {"": _FOR_A_SIDE}).read(words)
    except ValueError as error:
        raise UsageError(f"--{name}: {error}") from None


def _interpreter(name: str) -> str:
    """Symbolic links are not resolved, because a virtual environment's Python is a link."""
    from benchsuite.machine.commands import answer_of

    path = Path(name).expanduser()
    found = shutil.which(path / "bin" / "python" if path.is_dir() else path if "/" not in name else path.absolute())
    if found is None:
        raise UsageError(f"--python: there is no interpreter {name}.")
    if answer_of(str(found), "-c", "import sys; print(sys.version_info >= (3, 11))") != "True":
        raise UsageError(f"--python: {found} is not Python 3.11 or newer.")
    return str(Path(found).absolute())


def _side(name: str, settings: Settings, logs: Path) -> "Side":
    from benchsuite.runner.launch.interleaving import Side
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
    """Build the two sides, and create the folder for their logs."""
    from benchsuite.results.store import new_id

    # benchsuite.toml is written for `run`, where settings such as `steps` mean something else.
    wanted = {"results_dir", *(setting.name for setting in _FOR_A_SIDE)}
    site = {name: value for name, value in site_settings().items() if name in wanted}
    logs = results_dir(merged(site, flags)).absolute() / f"ab-{new_id()}"
    a, b = (_side(name, merged(site, flags, _own_flags(name, flags.get(name, ""))), logs) for name in "ab")
    logs.mkdir(parents=True)
    return a, b
