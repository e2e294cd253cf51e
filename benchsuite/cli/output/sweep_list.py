"""Lists the sweeps in a results folder."""

from pathlib import Path

from benchsuite.cli.output.comparisons import skipped
from benchsuite.document.table import Table
from benchsuite.document.text import as_text
from benchsuite.errors import UsageError, one_line
from benchsuite.results.units import first_few, printable
from benchsuite.sweep import control
from benchsuite.sweep.folder import SweepFolder

LISTED = 20
MODELS_NAMED = 3


def _row(folder: SweepFolder) -> list[str]:
    state, plan = control.state_of(folder), folder.plan
    ended = "pruned" if folder.pruned.exists() else "packed" if folder.is_packed else "ended"
    word = "unknown" if state.error else "running" if state.live else "stopped" if folder.unfinished() else ended
    models = list(dict.fromkeys(entry.spec.model for entry in plan.entries))
    done = f"{len(folder.finished()):,} of {len(plan.entries):,}"
    return [folder.path.name, word, done, "Slurm" if plan.slurm else "local", first_few(models, MODELS_NAMED)]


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
        print(as_text(Table.of_rows(["Sweep", "State", "Finished runs", "Where", "Models"], rows)))
    left_out = f" The oldest {len(folders) - len(shown):,} are not listed." if len(folders) > len(shown) else ""
    print(printable(f"{len(folders):,} sweep(s) in {results_dir}.{left_out}"))
