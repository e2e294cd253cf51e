"""`benchsuite doctor`."""

import shutil
import sys
import textwrap
from collections import Counter
from collections.abc import Sequence

from benchsuite.cli.flags.files import with_site
from benchsuite.cli.flags.parser import Parser, common
from benchsuite.cli.flags.paths import destination
from benchsuite.machine.finding import Finding
from benchsuite.results.units import printable
from benchsuite.settings import values
from benchsuite.settings.table import SETTINGS, SWITCH, Setting
from benchsuite.sweep.planning import fields_of, models_dir_of

INDENT = 23
EXAMPLES = """
    doctor
    doctor -d cuda
    doctor --quick --json findings.json
"""
FLAGS = common(
    Setting("-d --device", "the device whose noise is measured (default: cpu)", "D", values.device),
    SETTINGS["threads"].but("the CPU threads that your runs will use"),
    Setting("--quick", "skip the checks of noise and throttling, which take half a minute", action=SWITCH),
    SETTINGS["models_dir"],
    SETTINGS["json"].but("also write the list of findings to this file"),
)


def _text(finding: Finding) -> str:
    """Wrap the lines on a terminal, but not in a log."""
    width = max(shutil.get_terminal_size().columns - INDENT, 40) if sys.stdout.isatty() else sys.maxsize
    parts = [finding.text, *([f"→ {finding.remedy}"] if finding.remedy else [])]
    lines = (line for part in parts for line in textwrap.wrap(printable(part), width, break_on_hyphens=False))
    return f"{finding.check:<12}{finding.level}".ljust(INDENT) + f"\n{' ' * INDENT}".join(lines)


def main(arguments: Sequence[str]) -> int:
    flags = Parser("doctor", "[flags]", EXAMPLES, {"arguments": FLAGS}).read(arguments)
    json_file, settings = destination(flags.get("json")), with_site(flags)

    from benchsuite.doctor.checks import examine
    from benchsuite.results import store
    from benchsuite.sweep.plan import SlurmOptions

    findings = []
    for finding in examine(
        device=flags.get("device") or settings.get("device", ["cpu"])[0],
        threads=max(settings.get("threads", []), default=None),
        quick=flags.get("quick", False),
        models_dir=models_dir_of(settings),
        slurm=SlurmOptions(**fields_of(SlurmOptions, settings)),
        progress=lambda text: print(text, file=sys.stderr),
    ):
        findings.append(finding)
        print(_text(finding))
    levels = Counter(finding.level for finding in findings)
    warned = ", ".join(dict.fromkeys(finding.check for finding in findings if finding.level == "warning"))
    verdict = f"{levels['warning']} warning(s): {warned}." if warned else "No problem was found."
    if levels["unchecked"]:
        verdict += f" {levels['unchecked']} check(s) could not be made."
    print(f"\n{verdict}")
    if json_file:
        store.export(json_file, findings)
    return 0
