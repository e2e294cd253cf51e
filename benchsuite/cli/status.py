"""`benchsuite status`."""

from collections.abc import Sequence

from benchsuite.cli.driving import closing_status, command_for, find_sweep, sweep_parser
from benchsuite.cli.settings import destination
from benchsuite.report.sweep import sweep_text
from benchsuite.results import store
from benchsuite.results.units import printable
from benchsuite.sweep import control


def main(arguments: Sequence[str]) -> int:
    parser = sweep_parser("status")
    parser.add_argument("--json", metavar="FILE", help="write the list of results so far here")
    given = parser.read(arguments)
    json_file = destination(given.json)
    folder = find_sweep(given.sweep, given.results_dir)
    standing = control.standing(folder)
    results = folder.results()
    print(printable(f"Sweep: {folder.path}"))
    print(sweep_text(folder.plan, results, standing.states))
    if standing.trouble:
        print(printable(standing.trouble))
    elif standing.states:
        print("It is still going." if standing.live else f"It has stopped. {command_for('resume', folder)} goes on.")
    if json_file:
        store.export(json_file, results.values())
    if standing.live:
        return int(bool(standing.trouble) or any(result.failed for result in results.values()))
    return closing_status(folder, results)
