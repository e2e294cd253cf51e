"""`benchsuite status`."""

from collections.abc import Sequence

from benchsuite.cli.flags.files import destination
from benchsuite.cli.flags.parser import Parser, common
from benchsuite.cli.flags.stored import SWEEP, WHERE_SWEEPS_ARE, find_sweep
from benchsuite.cli.output.sweeps import command_for, finish_sweep
from benchsuite.report.text.sweep import sweep_text
from benchsuite.results import store
from benchsuite.results.units import printable
from benchsuite.settings.table import SETTINGS
from benchsuite.sweep import control

EXAMPLES = """
    status latest
    status latest --json so-far.json
"""
FLAGS = common(SWEEP, SETTINGS["json"].but("write the results so far to this file"), WHERE_SWEEPS_ARE)


def main(arguments: Sequence[str]) -> int:
    flags = Parser("status", "SWEEP [flags]", EXAMPLES, {"arguments": FLAGS}).read(arguments)
    json_file = destination(flags.get("json"))
    folder = find_sweep(flags["sweep"], flags)
    state = control.state_of(folder)
    results = folder.results()
    print(printable(f"Sweep: {folder.path}"))
    print(sweep_text(folder.plan, results, state.states))
    if state.error:
        print(printable(state.error))
    elif state.states:
        print("It is still running." if state.live else f"It has stopped. {command_for('resume', folder)} resumes it.")
    if json_file:
        store.export(json_file, results.values())
    if state.live:
        return int(bool(state.error) or any(result.failed for result in results.values()))
    return finish_sweep(folder, results)
