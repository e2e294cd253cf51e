"""`benchsuite prune`."""

from collections.abc import Sequence

from benchsuite.cli.flags.parser import Parser, common
from benchsuite.cli.flags.paths import WHERE_SWEEPS_ARE, folder_of
from benchsuite.cli.output.comparisons import skipped
from benchsuite.errors import UsageError
from benchsuite.results.store import PLAN
from benchsuite.results.units import printable, scaled
from benchsuite.settings import values
from benchsuite.settings.table import SWITCH, Setting
from benchsuite.sweep.folder import SweepFolder
from benchsuite.sweep.packing import shrink

EXAMPLES = """
    prune --older-than 90d --dry-run
    prune results --older-than 90d
    prune --older-than 1d --pack-only
"""
FLAGS = common(
    Setting("folder", "a folder of sweeps, or one sweep (default: results)", "RESULTS_DIR", nargs="?"),
    Setting("--older-than", "only sweeps that began this long ago, such as 90d or 12h", "AGE", values.age),
    Setting("--pack-only", "compress the sweeps, but keep all their detail", action=SWITCH),
    Setting("--dry-run", "only say how much space this would free", action=SWITCH),
    WHERE_SWEEPS_ARE,
)


def main(arguments: Sequence[str]) -> int:
    flags = Parser("prune", "[RESULTS_DIR] --older-than AGE [flags]", EXAMPLES, {"arguments": FLAGS}).read(arguments)
    if "older_than" not in flags:
        raise UsageError("Say which sweeps to prune, for example with --older-than 90d.")
    path, prune, dry_run = folder_of(flags), "pack_only" not in flags, "dry_run" in flags
    folders = [SweepFolder(path)] if (path / PLAN).is_file() else SweepFolder.all_in(path)
    if not folders:
        raise UsageError(f"There is no sweep in {path}.")
    failures, sizes = [], []

    def fail(cause: str) -> None:
        failures.append(cause)
        skipped(cause)

    for folder, freed_bytes in shrink(folders, flags["older_than"], fail, prune=prune, dry_run=dry_run):
        sizes.append(freed_bytes)
        print(printable(f"{folder.path.name}: {scaled(freed_bytes, 'B')}"))
    count, total = f"{len(sizes):,} of {len(folders):,} sweep(s)", scaled(sum(sizes), "B")
    if dry_run:
        print(f"This would {'prune' if prune else 'pack'} {count} and free {total}. Nothing was changed.")
    else:
        print(f"{'Pruned' if prune else 'Packed'} {count} and freed {total}.")
    return int(bool(failures))
