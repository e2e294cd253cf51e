"""Lists the sweeps in a results folder."""

from pathlib import Path

from benchsuite.cli.output.comparisons import skipped
from benchsuite.errors import UsageError, one_line
from benchsuite.report.text.tables import table
from benchsuite.results.units import printable
from benchsuite.sweep import control
from benchsuite.sweep.folder import SweepFolder

LISTED = 20
MODELS_NAMED = 3


def _row(folder: SweepFolder) -> list[str]:
    state, plan = control.state_of(folder), folder.plan
    ended = "pruned" if folder.pruned.exists() else "packed" if folder.is_packed else "ended"
    word = "unknown" if state.error else "running" if state.live else "stopped" if folder.unfinished() else ended
    models = list(dict.fromkeys(entry.spec.model for entry in plan.entries))
    more = f" and {len(models) - MODELS_NAMED} more" if len(models) > MODELS_NAMED else ""
    done = f"{len(folder.finished()):,} of {len(plan.entries):,}"
    return [folder.path.name, word, done, "Slurm" if plan.slurm else "local", ", ".join(models[:MODELS_NAMED]) + more]


def list_sweeps(results_dir: Path) -> None:
    """The latest sweeps, and each earlier one that is running."""
    folders = SweepFolder.all_in(results_dir)
    shown = [*filter(control.is_running, folders[:-LISTED]), *folders[-LISTED:]]
    rows = []
    for folder in shown:
        try:
            rows.append(_row(folder))
        except (UsageError, OSError) as error:
            skipped(one_line(error))
    if rows:
        print(table(["Sweep", "State", "Finished runs", "Where", "Models"], rows))
    left_out = f" The oldest {len(folders) - len(shown):,} are not listed." if len(folders) > len(shown) else ""
    print(printable(f"{len(folders):,} sweep(s) in {results_dir}.{left_out}"))
