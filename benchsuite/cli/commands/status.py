"""`benchsuite status`."""

from collections.abc import Sequence

from benchsuite import pipeline
from benchsuite.cli.flags.outputs import destination
from benchsuite.cli.flags.parser import Parser, common
from benchsuite.cli.flags.stored import SWEEP, WHERE_SWEEPS_ARE, find_sweep, where_sweeps_are
from benchsuite.cli.output.comparisons import skipped
from benchsuite.cli.output.sweep_list import list_sweeps
from benchsuite.cli.output.sweeps import Printer, command_for, table_of
from benchsuite.errors import UsageError
from benchsuite.results import store
from benchsuite.results.units import printable
from benchsuite.settings.table import SETTINGS
from benchsuite.sweep import control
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
