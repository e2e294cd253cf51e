"""Finds the stored results that an argument names."""

from pathlib import Path
from typing import TYPE_CHECKING

from benchsuite.cli.flags.files import results_dir, with_site
from benchsuite.errors import UsageError
from benchsuite.settings.setting import Setting, Settings
from benchsuite.settings.table import SETTINGS

if TYPE_CHECKING:
    from benchsuite.sweep.folder import SweepFolder

SWEEP = Setting("sweep", "a sweep's folder or id, or `latest`", "SWEEP")
WHERE_SWEEPS_ARE = SETTINGS["results_dir"].but("where to look for sweeps (default: results)")


def find_sweep(name: str, flags: Settings) -> "SweepFolder":
    from benchsuite.sweep.folder import SweepFolder

    return SweepFolder.find(name, results_dir(with_site(flags)))


def stored_path(name: str, flags: Settings) -> Path:
    """A file, a folder, a sweep's id, or `latest`."""
    if name and Path(name).expanduser().exists():
        return Path(name).expanduser()
    try:
        return find_sweep(name, flags).path
    except UsageError:
        if name == "latest":
            raise
        raise UsageError(f"There is no file, folder or sweep {name!r}.") from None
