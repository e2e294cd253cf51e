"""Advice on a profile: the causes that are worth removing, and the setting or the change for each."""

from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from typing import Any

from benchsuite.document.text import BOLD, painted
from benchsuite.errors import UsageError
from benchsuite.profiler.advice.candidates import candidates_for
from benchsuite.profiler.advice.diagnoses import CHECKS
from benchsuite.profiler.advice.findings import Finding, ProfiledRun, command_line
from benchsuite.profiler.render.exports import Exportable
from benchsuite.results.profile import ProfileRecord
from benchsuite.results.result import Result
from benchsuite.results.units import printable

# A finding is left out if its remedy would probably save less than this share of the step.
MIN_WORTH = 0.02


@dataclass(repr=False, eq=False)
class Advice(Exportable):
    """Made by `Profile.advise`. `unchecked` maps each kind of finding that was not checked to the reason."""

    step_ms: float
    findings: list[Finding]
    unchecked: dict[str, str]
    # The command that measures the settings and combines them.
    tune: str | None = None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    _data = to_dict

    def text(self, *, color: bool = False) -> str:
        verdict = "the most promising change is first" if self.findings else "nothing stands out"
        paragraphs = [f"Advice on a step of {self.step_ms:,.3f} ms: {verdict}."]
        for number, finding in enumerate(self.findings, 1):
            lines = [*finding.evidence, finding.remedy, *(f"    {line}" for line in (finding.how or "").splitlines())]
            if finding.command:
                lines.append(f"To measure it: {finding.command}")
            title = painted(f"{number}. {finding.title}", BOLD if color else None)
            paragraphs.append("\n   ".join([title, *map(printable, lines)]))
        if self.tune:
            paragraphs.append(printable(f"To measure and combine the settings: {self.tune}"))
        return "\n\n".join([*paragraphs, *self._unchecked_lines()])

    def _unchecked_lines(self) -> list[str]:
        by_reason = defaultdict(list)
        for kind, reason in self.unchecked.items():
            by_reason[reason].append(kind)
        return [f"Not checked: {', '.join(kinds)}. {reason}" for reason, kinds in by_reason.items()]


def advise(profile: ProfileRecord, result: Result | None) -> Advice:
    """What lowers the precision comes last."""
    run, unchecked = ProfiledRun(profile, result), {}
    found = [(each.lowers_precision, each.cause) for each in candidates_for(run) if each.cause]
    for check in CHECKS:
        try:
            if ranked := check(run):
                found.append((False, ranked))
        except UsageError as error:
            unchecked[check.__name__] = str(error)
    findings = [
        replace(each.finding, saves_ms=min(each.finding.saves_ms, run.step_ms))
        for _, each in sorted(found, key=lambda pair: (pair[0], -pair[1].worth_ms))
        if each.worth_ms >= MIN_WORTH * run.step_ms
    ]
    can_tune = run.spec.kind in ("model", "script") and not (result and result.tuning)
    return Advice(run.step_ms, findings, unchecked, command_line("tune", run.spec) if can_tune else None)
