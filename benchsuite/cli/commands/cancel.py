"""`benchsuite cancel`."""

from collections.abc import Sequence

from benchsuite.cli.flags.parser import Parser, common
from benchsuite.cli.flags.stored import SWEEP, WHERE_SWEEPS_ARE, find_sweep
from benchsuite.cli.output.sweeps import command_for
from benchsuite.sweep import control


def main(arguments: Sequence[str]) -> int:
    flags = Parser("cancel", "SWEEP", "cancel latest", {"arguments": common(SWEEP, WHERE_SWEEPS_ARE)}).read(arguments)
    folder = find_sweep(flags["sweep"], flags)
    unfinished = folder.unfinished()
    if not unfinished:
        print("The sweep has already ended.")
        return 0
    control.cancel(folder)
    cancelled = sum(folder.result(index).status == "cancelled" for index in folder.finished().intersection(unfinished))
    print(f"Cancelled {cancelled} run(s). {command_for('resume --failed', folder)} runs them again.")
    if len(folder.plan.entries) > 1:
        from benchsuite.cli.output.sweep_end import write_report

        write_report(folder)
    return 0
