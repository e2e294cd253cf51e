"""The result of `bisect` as text."""

from collections.abc import Callable

from benchsuite.pairing.bisection import Bisection, short
from benchsuite.report import findings
from benchsuite.results.units import printable, span

MAX_CANDIDATES = 20


def bisection_text(found: Bisection, about: Callable[[str], str]) -> str:
    """`about` describes a commit or a version."""
    if found.first_bad:
        lines = [f"First bad: {found.first_bad} {about(found.first_bad)}"]
    elif found.range:
        lines = [f"The cause is after {short(found.range[0])}, and at or before {short(found.range[1])}."]
        if found.candidates:
            lines.append("Some of these had to be skipped, so any of them may be the first bad one:")
        lines += (f"  {short(name)} {about(name)}" for name in found.candidates[:MAX_CANDIDATES])
        if rest := found.candidates[MAX_CANDIDATES:]:
            lines.append(f"  and {len(rest)} more, which --json lists")
    else:
        lines = ["There is nothing to search for."]
    if found.error:
        lines.append(f"It fails with: {found.error}")
    if found.ratio:
        against = f" to {short(found.range[0])}" if found.range else ""
        lines.append(f"Ratio{against}: {found.ratio:.3f} (95% interval {span(found.ci95)})")
    lines += [*found.notes, *(f"  {line}" for line in findings.layer_lines(found))]
    return "\n".join(map(printable, lines))
