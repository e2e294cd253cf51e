"""The outcome of one check of the machine. `doctor` prints them all, and a run keeps the warnings."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from benchsuite.results.warnings import Check, RunWarning


@dataclass(frozen=True)
class Finding:
    """`unchecked` means that the tool for the check is missing or did not answer, so the outcome is unknown."""

    check: Check
    level: Literal["ok", "warning", "unchecked"]
    text: str
    remedy: str | None = None


def warnings_in(findings: Iterable[Finding]) -> list[RunWarning]:
    return [RunWarning(one.check, f"{one.text} {one.remedy}") for one in findings if one.level == "warning"]
