"""Advice as records and as text."""

from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import Any

from benchsuite.document.text import BOLD, painted
from benchsuite.profiler.render.exports import Exportable
from benchsuite.results.units import printable, scaled


@dataclass(frozen=True, kw_only=True)
class Finding:
    """`saves_ms` is the most that a step could save. Findings overlap, so their savings do not add up."""

    kind: str = ""
    title: str
    evidence: list[str]
    remedy: str
    saves_ms: float
    saves_bytes: int | None = None
    command: str

    def _saving(self, step_ms: float) -> str:
        memory = f", and {scaled(self.saves_bytes, 'B')}" if self.saves_bytes else ""
        return f"{self.saves_ms:,.3f} ms ({self.saves_ms / step_ms:.0%} of the step){memory}"


@dataclass(repr=False, eq=False)
class Advice(Exportable):
    """Made by `Profile.advise`. `unchecked` maps each kind of finding that was not checked to the reason."""

    step_ms: float
    findings: list[Finding]
    unchecked: dict[str, str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    _data = to_dict

    def _lines(self, finding: Finding) -> list[str]:
        saving = finding._saving(self.step_ms)
        lines = [
            *finding.evidence,
            f"Could save at most {saving}. {finding.remedy}",
            f"To measure it: {finding.command}",
        ]
        return list(map(printable, lines))

    def text(self, *, color: bool = False) -> str:
        verdict = "the savings below overlap, so do not add them together" if self.findings else "nothing stands out"
        paragraphs = [f"Advice on a step of {self.step_ms:,.3f} ms: {verdict}."]
        for number, finding in enumerate(self.findings, 1):
            title = painted(f"{number}. {finding.title}", BOLD if color else None)
            paragraphs.append("\n   ".join([title, *self._lines(finding)]))
        return "\n\n".join([*paragraphs, *self._unchecked_lines()])

    def _unchecked_lines(self) -> list[str]:
        by_reason = defaultdict(list)
        for kind, reason in self.unchecked.items():
            by_reason[reason].append(kind)
        return [f"Not checked: {', '.join(kinds)}. {reason}" for reason, kinds in by_reason.items()]
