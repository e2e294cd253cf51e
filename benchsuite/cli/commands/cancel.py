"""`benchsuite cancel`."""

from collections.abc import Sequence

from benchsuite.cli.flags.parser import Parser, common
from benchsuite.cli.flags.paths import SWEEP, WHERE_SWEEPS_ARE, find_sweep
from benchsuite.cli.output.comparisons import skipped, warn
from benchsuite.cli.output.sweeps import Printer, command_for
from benchsuite.sweep import control
from benchsuite.sweep.folder import SweepFolder


def main(arguments: Sequence[str]) -> int:
    flags = Parser("cancel", "SWEEP", "cancel latest", {"arguments": common(SWEEP, WHERE_SWEEPS_ARE)}).read(arguments)
    folder = find_sweep(flags["sweep"], flags)
    unfinished = folder.unfinished()
    if unfinished:
        _cancel(folder, unfinished)
    else:
        print("The sweep has already ended.")
    others = SweepFolder.all_in(folder.path.parent)[:-1] if flags["sweep"] == "latest" else []
    running = list(filter(control.is_running, others))
    for other in running:
        print(f"An earlier sweep is still running. {command_for('cancel', other)} cancels it.")
    return int(bool(running) and not unfinished)


def _cancel(folder: SweepFolder, unfinished: list[int]) -> None:
    if holder := folder.stopped_holder:
        warn(f"Waiting for the benchsuite process that has this sweep. {holder}")
    control.cancel(folder)
    results = folder.results(skipped)
    cancelled = sum(results[index].status == "cancelled" for index in results.keys() & unfinished)
    print(f"Cancelled {cancelled} run(s). {command_for('resume --failed', folder)} runs them again.")
    if len(folder.plan.entries) > 1:
        from benchsuite.report.writing import write_report

        Printer().reported(folder, write_report(folder))
