"""`benchsuite install`."""

import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence
from importlib.util import find_spec

from benchsuite.cli.parsing import Parser
from benchsuite.cli.run_flags import add_models_dir, models_dir_of
from benchsuite.cli.selection import without
from benchsuite.cli.settings import merged, site_settings
from benchsuite.errors import BenchsuiteError, UsageError
from benchsuite.results.units import printable
from benchsuite.zoo import registry
from benchsuite.zoo.assets import Asset
from benchsuite.zoo.hooks import Needs
from benchsuite.zoo.named import pins


def _parser() -> Parser:
    parser = Parser("install")
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help="default: all but the suite `large`")
    add_models_dir(add)
    add("--skip", nargs="+", action="extend", default=[], metavar="MODEL", help="leave these out")
    add("-v", "--verbose", action="store_true", help="show each file's source, size and destination")
    add("--dry-run", action="store_true", help="list what would be downloaded")
    add("--strict", action="store_true", help="fail unless everything is installed, even if a host is out of reach")
    add("--check-only", action="store_true", help="check the libraries and installed files, and download nothing")
    add("--continue_on_fail", "--continue-on-fail", action="store_true", help="accepted: everything is always tried")
    return parser


def _pinned(model: str, given: Namespace) -> Needs:
    from benchsuite.zoo.named.look_up import look_up

    if given.check_only:
        raise BenchsuiteError(f"{model} is not installed.")
    needs = look_up(model)
    if not given.dry_run:
        pins.write(model, needs)
    return needs


def main(arguments: Sequence[str]) -> int:
    given = _parser().read(arguments)
    private = models_dir_of(merged(site_settings(), {"models_dir": given.models_dir} if given.models_dir else {}))
    models = without(given.models or registry.installed_by_default(private), given.skip, private)
    users: dict[Asset, list[str]] = defaultdict(list)
    unknown = []
    for model in models:
        try:
            if pins.is_library_name(model) and not pins.path_of(model).exists():
                needs = _pinned(model, given)
            else:
                needs = registry.needs_of(model, private)
        except BenchsuiteError as error:
            if len(models) == 1 or isinstance(error, UsageError):
                raise
            print(printable(f"Error: {error}"), file=sys.stderr)
            unknown.append(model)
            continue
        for asset in needs.assets:
            users[asset].append(model)

    from benchsuite.cli import install_report

    if given.dry_run:
        install_report.print_sizes(users, verbose=given.verbose)
        return 1 if unknown else 0
    libraries = dict.fromkeys(["torch", *(registry.metadata_of(model, private).library for model in models)])
    lacking = ", ".join(library for library in libraries if find_spec(library.partition(".")[0]) is None)
    advice = f"{lacking} must be installed to run these models: `pip install -r requirements.txt`"
    outcomes = install_report.visit_all(users, verbose=given.verbose, check_only=given.check_only)
    install_report.print_outcomes(users, outcomes)
    if lacking and given.check_only:
        raise BenchsuiteError(advice)
    if lacking:
        print(f"Warning: {advice}", file=sys.stderr)

    if unknown:
        raise BenchsuiteError(f"{', '.join(unknown)} could not be installed.")
    states = [outcome.state for outcome in outcomes.values()]
    missing = sum(not outcome.usable for outcome in outcomes.values())
    if "failed" in states or "damaged" in states or (missing and given.strict):
        raise BenchsuiteError(f"{missing} of {len(states)} could not be installed or are not whole.")
    if states and missing == len(states) and not given.check_only:
        raise BenchsuiteError("Nothing that was asked for is installed.")
    return 0
