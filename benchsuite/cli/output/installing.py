"""What `install` prints while it works and when it is done."""

import sys
from collections.abc import Mapping

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn

from benchsuite.document.table import Table
from benchsuite.document.text import as_text
from benchsuite.results.units import first_few, printable, scaled
from benchsuite.zoo.assets import Asset, File, home
from benchsuite.zoo.loading import installer
from benchsuite.zoo.loading.download import Downloader, sources_of
from benchsuite.zoo.loading.download.errors import shown
from benchsuite.zoo.loading.installer import Outcome

MODELS_NAMED = 3
# Each asset, and the models that use it.
Users = Mapping[Asset, list[str]]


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
