"""Finds the stored results that an argument names."""

from pathlib import Path
from typing import TYPE_CHECKING

from benchsuite.cli.flags.files import results_dir, with_site
from benchsuite.errors import UsageError
from benchsuite.settings.setting import Setting, Settings
from benchsuite.settings.table import SETTINGS
from benchsuite.settings.values import one_of

if TYPE_CHECKING:
    from benchsuite.analysis.history.index import Filter
    from benchsuite.sweep.folder import SweepFolder

SWEEP = Setting("sweep", "a sweep's folder or id, or `latest`", "SWEEP")
WHERE_SWEEPS_ARE = SETTINGS["results_dir"].but("where to look for sweeps (default: results)")
FILTERS = (
    SETTINGS["tag"].but("only runs with this tag; you can repeat this flag"),
    Setting("--branch", "only runs of this git branch", "NAME"),
)
BY = Setting("--by", "put the runs in order by date (default) or by commit", "ORDER", one_of(("date", "commit")))


def filter_of(flags: Settings) -> "Filter":
    from benchsuite.analysis.history.index import Filter

    return Filter(dict(flags.get("tag", ())), flags.get("branch"), flags.get("by") == "commit")


def where_sweeps_are(flags: Settings) -> Path:
    return results_dir(with_site(flags), to_read=True)


def folder_of(flags: Settings) -> Path:
    """The results folder of a command that takes it as an argument, or with --results-dir."""
    if "folder" in flags and flags.get("results_dir", flags["folder"]) != flags["folder"]:
        raise UsageError("Name the folder once: as an argument, or with --results-dir.")
    folder = Path(flags["folder"]).expanduser() if flags.get("folder") else where_sweeps_are(flags)
    if not folder.is_dir():
        raise UsageError(f"There is no folder {folder}. Name the folder that contains the results.")
    return folder


def find_sweep(name: str, flags: Settings) -> "SweepFolder":
    from benchsuite.sweep.folder import SweepFolder

    return SweepFolder.find(name, where_sweeps_are(flags))


def stored_path(name: str, flags: Settings) -> Path:
    """A file, a folder, a sweep's id, or `latest`."""
    from benchsuite.results import packed

    path = Path(name).expanduser()
    if name and (path.exists() or packed.holds(path)):
        return path
    try:
        return find_sweep(name, flags).path
    except UsageError:
        if name == "latest":
            raise
        raise UsageError(f"There is no file, folder or sweep {name!r}.") from None
