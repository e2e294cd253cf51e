"""`benchsuite doctor`."""

import shutil
import sys
import textwrap
from argparse import SUPPRESS
from collections import Counter
from collections.abc import Sequence

from benchsuite.cli import parsing
from benchsuite.cli.parsing import Parser
from benchsuite.cli.run_flags import add_models_dir, fields_of, models_dir_of
from benchsuite.cli.settings import destination, merged, site_settings
from benchsuite.machine.finding import Finding
from benchsuite.results.units import printable

INDENT = 23


def _parser() -> Parser:
    parser = Parser("doctor", argument_default=SUPPRESS)
    add = parser.add_argument
    add("-d", "--device", type=parsing.device, help="where to measure the noise (default: cpu)")
    add("--threads", type=parsing.whole(1, 4096), metavar="N", help="as the runs will have it")
    add("--quick", action="store_true", help="leave out the noise and the throttling, which take half a minute")
    add_models_dir(add)
    add("--json", metavar="FILE", help="also write the list of findings here")
    return parser


def _text(finding: Finding) -> str:
    """Folded for a terminal. In a log, each sentence stays on one line."""
    width = max(shutil.get_terminal_size().columns - INDENT, 40) if sys.stdout.isatty() else sys.maxsize
    parts = [finding.text, *([f"→ {finding.remedy}"] if finding.remedy else [])]
    lines = (line for part in parts for line in textwrap.wrap(printable(part), width, break_on_hyphens=False))
    return f"{finding.check:<12}{finding.level}".ljust(INDENT) + f"\n{' ' * INDENT}".join(lines)


def main(arguments: Sequence[str]) -> int:
    flags = vars(_parser().read(arguments))
    json_file, settings = destination(flags.get("json")), merged(site_settings(), flags)

    from benchsuite.doctor.visit import examine
    from benchsuite.results import store
    from benchsuite.sweep.plan import SlurmOptions

    findings = []
    for finding in examine(
        device=flags.get("device") or settings.get("device", ["cpu"])[0],
        threads=settings.get("threads"),
        quick=flags.get("quick", False),
        models_dir=models_dir_of(settings),
        slurm=SlurmOptions(**fields_of(SlurmOptions, settings)),
        progress=lambda text: print(text, file=sys.stderr),
    ):
        findings.append(finding)
        print(_text(finding))
    levels = Counter(finding.level for finding in findings)
    troubled = ", ".join(dict.fromkeys(finding.check for finding in findings if finding.level == "warning"))
    verdict = f"{levels['warning']} warning(s): {troubled}." if troubled else "Nothing that was checked is amiss."
    print(f"\n{verdict}" + f" {levels['unchecked']} check(s) could not be made." * bool(levels["unchecked"]))
    if json_file:
        store.export(json_file, findings)
    return 0
