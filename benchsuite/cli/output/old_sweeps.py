"""Packs or prunes the old sweeps beside a new one, as --pack-after and --prune-after say."""

import math
import os
import time
from contextlib import suppress

from benchsuite.cli.output.comparisons import warn
from benchsuite.errors import UsageError
from benchsuite.results.store import PLAN
from benchsuite.results.units import scaled
from benchsuite.settings.table import Settings
from benchsuite.sweep.folder import SweepFolder
from benchsuite.sweep.packing import shrink

PACK_AFTER_S = 4 * 86400
# No further sweep is begun after this long. The next command goes on.
TIME_LIMIT_S = 60


def _is_own(folder: SweepFolder, min_runs: int) -> bool:
    with suppress(UsageError, OSError):
        own = not folder.path.is_symlink() and (folder.path / PLAN).stat().st_uid == os.getuid()
        return own and (folder.is_packed or len(folder.plan.entries) >= min_runs)
    return False


def shrink_old_sweeps(new: SweepFolder, settings: Settings) -> None:
    """Prune and pack the sweeps that are old enough. A failure changes neither the results nor the exit status."""
    ends = time.monotonic() + TIME_LIMIT_S
    for name, verb, default_s in (("prune_after", "Pruned", math.inf), ("pack_after", "Packed", PACK_AFTER_S)):
        # By default, a single run neither packs nor is packed: its user is waiting, and may keep its path.
        age_s, min_runs = settings.get(name, default_s), 1 if name in settings else 2
        if age_s == math.inf or len(new.plan.entries) < min_runs:
            continue
        others = (folder for folder in SweepFolder.all_in(new.path.parent) if folder.path != new.path)
        due = (folder for folder in others if time.monotonic() < ends and _is_own(folder, min_runs))
        done = shrink(
            due,
            age_s,
            lambda cause: warn(f"An old sweep stays as it is: {cause}"),
            prune=verb == "Pruned",
            is_asked=name in settings,
        )
        if sizes := [freed_bytes for _, freed_bytes in done]:
            print(f"{verb} {len(sizes):,} old sweep(s), which freed {scaled(sum(sizes), 'B')}.")
