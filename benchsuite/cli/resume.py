"""`benchsuite resume`."""

from collections.abc import Sequence

from benchsuite.cli.driving import drive_and_report, find_sweep, sweep_parser
from benchsuite.cli.settings import destination


def main(arguments: Sequence[str]) -> int:
    parser = sweep_parser("resume")
    parser.add_argument("--failed", action="store_true", help="also redo what failed, timed out or was cancelled")
    ending = parser.add_mutually_exclusive_group()
    ending.add_argument("--no-wait", action="store_true", help="return once the Slurm jobs are submitted")
    ending.add_argument("--json", metavar="FILE", help="also write the list of results here")
    given = parser.read(arguments)
    return drive_and_report(
        find_sweep(given.sweep, given.results_dir),
        brief=True,
        json_file=destination(given.json),
        wait=not given.no_wait,
        redo_failed=given.failed,
    )
