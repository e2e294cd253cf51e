"""Markdown helpers that escape the user's text, and a comparison as Markdown for a pull request."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from benchsuite.report import findings
from benchsuite.report.text.comparison import SUITE_HEADERS
from benchsuite.results.comparison import Comparison, Difference
from benchsuite.results.units import printable

_PLAIN = re.compile(r"[A-Z]([A-Za-z0-9 ,'%+-]|[.:](?= |$|[0-9]))*")


def _fence(text: str) -> str:
    return "`" * (1 + max(map(len, re.findall("`+", text)), default=0))


def fenced(text: str) -> str:
    fence = _fence(text).ljust(3, "`")
    return f"{fence}text\n{text}\n{fence}"


def code(text: str) -> str:
    """In a code span nothing is a tag, a link or a mention of someone."""
    text = printable(text)
    fence = _fence(text)
    # Markdown drops one space from each end, unless the text is only spaces.
    padded = len(fence) > 1 or not text or (text.strip() and text != text.strip())
    return f"{fence} {text} {fence}" if padded else f"`{text}`"


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headers, ["---"] * len(headers), *([cell.replace("|", r"\|") for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def bullets(heading: str, lines: Iterable[str]) -> str:
    return "\n".join([heading, "", *(f"- {line}" for line in lines)]).rstrip()


def details(comparison: Comparison, shared: Sequence[Difference]) -> list[str]:
    """A note may name a layer."""
    notes = [note if _PLAIN.fullmatch(note) else code(note) for note in comparison.notes]
    return findings.details(replace(comparison, notes=notes), shared, code)


def _is_quiet(comparison: Comparison) -> bool:
    return comparison.verdict in ("same", "inconclusive") and not (comparison.memory_growth or comparison.counters)


def comparison_markdown(comparisons: Sequence[Comparison], threshold: float) -> str:
    """Runs in which nothing was found are folded away."""
    ordered, common = findings.by_urgency(comparisons), findings.everywhere(comparisons)
    quiet = list(filter(_is_quiet, ordered))
    blocks = [f"### Benchmarks: {findings.tally(comparisons, threshold)}"]
    if len(comparisons) == 1:
        blocks += findings.side_lines(comparisons[0], code)
    if notable := [one for one in ordered if not _is_quiet(one)]:
        blocks.append(table(findings.HEADERS, (findings.row(one, code) for one in notable)))
    for one in notable:
        if lines := details(one, common):
            blocks.append(bullets(f"{code(findings.label(one))}: **{one.verdict}**", lines))
    if lines := findings.environment_lines(comparisons, code):
        blocks.append(bullets("**What differs**", lines))
    if rows := findings.suite_rows(comparisons):
        blocks.append(table(SUITE_HEADERS, rows))
    if quiet:
        rest = table(findings.HEADERS, (findings.row(one, code) for one in quiet))
        blocks.append(f"<details><summary>{len(quiet)} with no change found</summary>\n\n{rest}\n\n</details>")
    return "\n\n".join(blocks) + "\n"
