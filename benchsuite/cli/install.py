"""`benchsuite install`."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from importlib.util import find_spec

from benchsuite.cli.parsing import Parser
from benchsuite.cli.selection import without
from benchsuite.errors import BenchsuiteError
from benchsuite.zoo import registry
from benchsuite.zoo.assets import Asset


def _parser() -> Parser:
    parser = Parser("install")
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help="default: all")
    add("--skip", nargs="+", action="extend", default=[], metavar="MODEL", help="leave these out")
    add("-v", "--verbose", action="store_true", help="show each file's source, size and destination")
    add("--dry-run", action="store_true", help="list what would be downloaded")
    add("--strict", action="store_true", help="fail unless everything is installed, even if a host is out of reach")
    add("--check-only", action="store_true", help="check the libraries and installed files, and download nothing")
    add("--continue_on_fail", "--continue-on-fail", action="store_true", help="accepted: everything is always tried")
    return parser


def main(arguments: Sequence[str]) -> int:
    given = _parser().read(arguments)
    models = without(given.models or registry.names(), given.skip)
    users: dict[Asset, list[str]] = defaultdict(list)
    for model in models:
        for asset in registry.needs_of(model).assets:
            users[asset].append(model)

    from benchsuite.cli import install_report

    if given.dry_run:
        install_report.print_sizes(users, verbose=given.verbose)
        return 0
    libraries = dict.fromkeys(["torch", *(registry.metadata_of(model).library for model in models)])
    lacking = ", ".join(library for library in libraries if find_spec(library) is None)
    advice = f"{lacking} must be installed to run these models: `pip install -r requirements.txt`"
    outcomes = install_report.visit_all(users, verbose=given.verbose, check_only=given.check_only)
    install_report.print_outcomes(users, outcomes)
    if lacking and given.check_only:
        raise BenchsuiteError(advice)
    if lacking:
        print(f"Warning: {advice}", file=sys.stderr)

    states = [outcome.state for outcome in outcomes.values()]
    missing = sum(not outcome.usable for outcome in outcomes.values())
    if "failed" in states or "damaged" in states or (missing and given.strict):
        raise BenchsuiteError(f"{missing} of {len(states)} could not be installed or are not whole.")
    if states and missing == len(states) and not given.check_only:
        raise BenchsuiteError("Nothing that was asked for is installed.")
    return 0
