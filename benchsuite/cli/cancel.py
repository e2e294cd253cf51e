"""`benchsuite cancel`."""

from collections.abc import Sequence

from benchsuite.cli.driving import command_for, find_sweep, sweep_parser
from benchsuite.sweep import control


def main(arguments: Sequence[str]) -> int:
    given = sweep_parser("cancel").read(arguments)
    folder = find_sweep(given.sweep, given.results_dir)
    unfinished = folder.unfinished()
    if not unfinished:
        print("The sweep has already ended.")
        return 0
    control.cancel(folder)
    cancelled = sum(folder.result(index).status == "cancelled" for index in folder.finished().intersection(unfinished))
    print(f"Cancelled {cancelled} run(s). {command_for('resume --failed', folder)} would redo them.")
    if len(folder.plan.entries) > 1:
        from benchsuite.cli.ending import leave_report

        leave_report(folder)
    return 0
