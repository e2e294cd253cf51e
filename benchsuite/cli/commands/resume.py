"""`benchsuite resume`."""

from collections.abc import Sequence

from benchsuite import pipeline
from benchsuite.cli.flags.parser import Parser, common
from benchsuite.cli.flags.paths import SWEEP, WHERE_SWEEPS_ARE, destination, find_sweep
from benchsuite.cli.output.sweeps import Printer
from benchsuite.errors import UsageError
from benchsuite.settings.table import SETTINGS, SWITCH, Setting
from benchsuite.sweep.control import executor_of

EXAMPLES = """
    resume latest
    resume latest --failed
"""
FLAGS = common(
    SWEEP,
    Setting("--failed", "also repeat the runs that failed, timed out or were cancelled", action=SWITCH),
    Setting("--no-wait", "return once the Slurm jobs are submitted", action=SWITCH),
    SETTINGS["json"],
    WHERE_SWEEPS_ARE,
)


def main(arguments: Sequence[str]) -> int:
    flags = Parser("resume", "SWEEP [flags]", EXAMPLES, {"arguments": FLAGS}).read(arguments)
    if "json" in flags and "no_wait" in flags:
        raise UsageError("--json needs the results, so it is not allowed with --no-wait.")
    executor, json_file = executor_of(find_sweep(flags["sweep"], flags)), destination(flags.get("json"))
    printer = Printer()
    outcome = pipeline.execute(executor, printer, wait="no_wait" not in flags, redo_failed="failed" in flags)
    return printer.conclude(outcome, json_file)
