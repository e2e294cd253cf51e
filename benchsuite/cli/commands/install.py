"""`benchsuite install`."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

from benchsuite.cli.flags.files import with_site
from benchsuite.cli.flags.parser import Parser, common
from benchsuite.cli.flags.torchbench import INSTALL, translated
from benchsuite.errors import BenchsuiteError, UsageError
from benchsuite.results.units import printable
from benchsuite.settings.setting import SWITCH, Setting, Settings
from benchsuite.settings.table import SETTINGS
from benchsuite.sweep.planning import models_dir_of, without
from benchsuite.zoo import registry
from benchsuite.zoo.assets import Asset
from benchsuite.zoo.loading import pins
from benchsuite.zoo.loading.hooks import Needs

EXAMPLES = """
    install --verbose
    install resnet50 hf_Bert
    install --dry-run
"""
FLAGS = (
    *common(
        Setting("models", "default: all models, except the suite `large`", "MODEL", nargs="*"),
        SETTINGS["skip"],
        Setting("-v --verbose", "show each file's source, size and destination", action=SWITCH),
        Setting("--dry-run", "list what would be downloaded", action=SWITCH),
        Setting("--strict", "also fail if a download server cannot be reached", action=SWITCH),
        Setting("--check-only", "check the libraries and the installed files, and download nothing", action=SWITCH),
        SETTINGS["models_dir"],
    ),
    Setting("--continue_on_fail --continue-on-fail", "has no effect: a failure never stops the rest", action=SWITCH),
    Setting("--torch", "check only for numpy and torch, and not for the models' libraries", action=SWITCH),
    Setting("--numpy", "check only for numpy", action=SWITCH),
)


def _pinned(model: str, flags: Settings) -> Needs:
    from benchsuite.zoo.named.look_up import look_up

    if "check_only" in flags:
        raise BenchsuiteError(f"{model} is not installed.")
    needs = look_up(model)
    if "dry_run" not in flags:
        pins.write(model, needs)
    return needs


def _read(arguments: Sequence[str]) -> Settings:
    """As in TorchBench, --skip may have no model, so that a script can write `--skip $MODELS`."""
    pairs = pairwise([*translated(arguments, INSTALL), "--"])
    words = [word for word, following in pairs if not (word == "--skip" and following.startswith("-"))]
    return Parser("install", "[MODEL ...] [flags]", EXAMPLES, {"arguments": FLAGS}).read(words)


def _libraries(models: Sequence[str], private: Path | None, flags: Settings) -> list[str]:
    if "numpy" in flags or "torch" in flags:
        return ["numpy"] if "numpy" in flags else ["numpy", "torch"]
    return list(dict.fromkeys(["torch", *(registry.metadata_of(model, private).library for model in models)]))


def main(arguments: Sequence[str]) -> int:
    flags = _read(arguments)
    private = models_dir_of(with_site(flags))
    models = without(flags.get("models") or registry.installed_by_default(private), flags.get("skip", []), private)
    users: dict[Asset, list[str]] = defaultdict(list)
    unknown = []
    for model in models:
        try:
            if pins.is_library_name(model) and not pins.path_of(model).exists():
                needs = _pinned(model, flags)
            else:
                needs = registry.needs_of(model, private)
        except BenchsuiteError as error:
            if len(models) == 1 or isinstance(error, UsageError):
                raise
            print(printable(f"Error: {error}"), file=sys.stderr)
            unknown.append(model)
            continue
        for asset in needs.assets:
            users[asset].append(model)

    from benchsuite.cli.output import installing

    if "dry_run" in flags:
        installing.print_sizes(users, verbose="verbose" in flags)
        return 1 if unknown else 0
    libraries = _libraries(models, private, flags)
    missing_libraries = ", ".join(library for library in libraries if find_spec(library.partition(".")[0]) is None)
    advice = f"{missing_libraries} must be installed to run these models: `pip install -r requirements.txt`"
    outcomes = installing.install_all(users, verbose="verbose" in flags, check_only="check_only" in flags)
    installing.print_outcomes(users, outcomes)
    if missing_libraries and "check_only" in flags:
        raise BenchsuiteError(advice)
    if missing_libraries:
        print(f"Warning: {advice}", file=sys.stderr)

    if unknown:
        raise BenchsuiteError(f"{', '.join(unknown)} could not be installed.")
    states = [outcome.state for outcome in outcomes.values()]
    missing = sum(not outcome.usable for outcome in outcomes.values())
    if "failed" in states or "damaged" in states or (missing and "strict" in flags):
        raise BenchsuiteError(f"{missing} of {len(states)} could not be installed or are damaged.")
    if states and missing == len(states) and "check_only" not in flags:
        raise BenchsuiteError("Nothing that was asked for is installed.")
    return 0
