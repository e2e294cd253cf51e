"""`benchsuite install`."""

import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn

from benchsuite.cli.flags.files import with_site
from benchsuite.cli.flags.parser import Parser, common
from benchsuite.cli.flags.torchbench import INSTALL, translated
from benchsuite.document.table import Table
from benchsuite.document.text import as_text
from benchsuite.errors import BenchsuiteError, UsageError
from benchsuite.results.units import first_few, printable, scaled
from benchsuite.settings.table import SETTINGS, SWITCH, Setting, Settings
from benchsuite.sweep.planning import models_dir_of, without
from benchsuite.zoo import registry
from benchsuite.zoo.assets import Asset, File, home
from benchsuite.zoo.loading import installer, pins
from benchsuite.zoo.loading.download import Downloader, shown, sources_of
from benchsuite.zoo.loading.hooks import Needs
from benchsuite.zoo.loading.installer import Outcome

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
MODELS_NAMED = 3
# Each asset, and the models that use it.
Users = Mapping[Asset, list[str]]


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

    if "dry_run" in flags:
        print_sizes(users, verbose="verbose" in flags)
        return 1 if unknown else 0
    libraries = _libraries(models, private, flags)
    missing_libraries = ", ".join(library for library in libraries if find_spec(library.partition(".")[0]) is None)
    advice = f"{missing_libraries} must be installed to run these models: `pip install -r requirements.txt`"
    outcomes = install_all(users, verbose="verbose" in flags, check_only="check_only" in flags)
    print_outcomes(users, outcomes)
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


def _print_files(asset: Asset) -> None:
    for file in asset.files:
        source = shown(str(sources_of(asset, file)[0]))
        target = asset.path if asset.member else asset.folder / file.name
        print(printable(f"{asset.name}: {source} ({scaled(file.size_bytes, 'B')}) -> {target}"))


def _print_table(users: Users, states: Mapping[Asset, str]) -> None:
    rows = []
    for asset, models in users.items():
        kind = "dataset" if asset.is_dataset else "weights"
        rows.append([asset.name, kind, scaled(asset.size_bytes, "B"), states[asset], first_few(models, MODELS_NAMED)])
    print(as_text(Table.of_rows(["Asset", "Kind", "Size", "State", "For"], rows, right=["Size"])))


def print_sizes(users: Users, *, verbose: bool) -> None:
    missing = [asset for asset in users if not asset.is_installed()]
    for asset in missing if verbose else ():
        _print_files(asset)
    _print_table(users, {asset: "to download" if asset in missing else "already installed" for asset in users})
    print(_total(missing))


def _total(missing: list[Asset]) -> str:
    return printable(f"{scaled(sum(asset.size_bytes for asset in missing), 'B')} to download into {home()}")


def install_all(users: Users, *, verbose: bool, check_only: bool) -> dict[Asset, Outcome]:
    downloader = Downloader()
    outcomes = {}
    if not check_only and (missing := [asset for asset in users if not asset.is_installed()]):
        names = printable(", ".join(asset.name for asset in missing))
        print(f"{_total(missing)}: {names}", file=sys.stderr, flush=True)
    for asset in users:
        if verbose:
            _print_files(asset)
        outcomes[asset] = installer.check(asset) if check_only else _install_with_bar(asset, downloader)
    return outcomes


def _install_with_bar(asset: Asset, downloader: Downloader) -> Outcome:
    name = TextColumn("{task.description}", markup=False)
    columns = name, BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    live = sys.stderr.isatty()
    bar = Progress(*columns, console=Console(stderr=True), transient=True)
    task = bar.add_task(asset.name)

    def advance(file: File, done_bytes: int) -> None:
        bar.update(task, completed=done_bytes, total=file.size_bytes)
        if live:
            bar.start()

    try:
        outcome = installer.install(asset, downloader, advance)
    finally:
        if live:
            bar.stop()
    if outcome.state == "installed":
        print(f"Installed {asset.name}.", file=sys.stderr)
    return outcome


def print_outcomes(users: Users, outcomes: Mapping[Asset, Outcome]) -> None:
    for asset, outcome in outcomes.items():
        if outcome.cause:
            instead = "synthetic data" if asset.is_dataset else "random weights"
            if asset.has_tokenizer:
                instead += " and, without its tokenizer, synthetic data"
            level = "Warning" if outcome.state == "unreachable" else "Error"
            consequence = f"Runs of {', '.join(users[asset])} will use {instead}."
            if outcome.state == "damaged":
                consequence = "Run install again to replace it."
            print(printable(f"{level}: {asset.name}: {outcome.cause}. {consequence}"), file=sys.stderr)
    print()
    _print_table(users, {asset: outcome.state for asset, outcome in outcomes.items()})
