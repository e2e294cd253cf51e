"""The outcome of one check of the machine. `doctor` prints them all, and a run keeps the warnings."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """`unchecked` means that the facility is missing or did not answer, which says nothing either way."""

    check: str
    level: Literal["ok", "warning", "unchecked"]
    text: str
    remedy: str | None = None


def warnings_in(findings: Iterable[Finding]) -> list[str]:
    return [f"{finding.text} {finding.remedy}" for finding in findings if finding.level == "warning"]
