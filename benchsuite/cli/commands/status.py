"""`benchsuite status`."""

from collections.abc import Sequence
from pathlib import Path

from benchsuite import pipeline
from benchsuite.cli.flags.parser import Parser, common
from benchsuite.cli.flags.paths import SWEEP, WHERE_SWEEPS_ARE, destination, find_sweep, where_sweeps_are
from benchsuite.cli.output.comparisons import skipped
from benchsuite.cli.output.sweeps import Printer, command_for, table_of
from benchsuite.document.table import Table
from benchsuite.document.text import as_text
from benchsuite.errors import UsageError, one_line
from benchsuite.report.text.tuning import tuning_text
from benchsuite.results import store
from benchsuite.results.units import first_few, printable
from benchsuite.settings.table import SETTINGS
from benchsuite.sweep import control
from benchsuite.sweep.folder import SweepFolder
from benchsuite.sweep.listener import Outcome

EXAMPLES = """
    status
    status latest
    status latest --json so-far.json
"""
FLAGS = common(
    SWEEP.but(f"{SWEEP.help} (default: list the sweeps)", nargs="?"),
    SETTINGS["json"].but("write the results so far to this file"),
    WHERE_SWEEPS_ARE,
)
LISTED = 20
MODELS_NAMED = 3


def main(arguments: Sequence[str]) -> int:
    flags = Parser("status", "[SWEEP] [flags]", EXAMPLES, {"arguments": FLAGS}).read(arguments)
    json_file = destination(flags.get("json"))
    if "sweep" not in flags:
        if json_file:
            raise UsageError("--json writes the results of one sweep. Name the sweep.")
        list_sweeps(where_sweeps_are(flags))
        return 0
    folder = find_sweep(flags["sweep"], flags)
    state = control.state_of(folder)
    results = folder.results(skipped)
    print(printable(f"Sweep: {folder.path}"))
    print(table_of(folder, results, state.states))
    for tuned in (result for result in results.values() if result.tuning):
        print(f"\n{tuning_text(tuned)}\n")
    if state.error:
        print(printable(state.error))
    elif state.live and (holder := folder.stopped_holder):
        print(printable(f"A benchsuite process still has this sweep. {holder}"))
    elif state.states:
        print("It is still running." if state.live else f"It has stopped. {command_for('resume', folder)} resumes it.")
    if not state.live:
        printer = Printer()
        return printer.conclude(pipeline.finish(Outcome(folder, results), printer), json_file)
    if json_file:
        store.export(json_file, results.values())
    return int(bool(state.error) or any(result.failed for result in results.values()))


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
