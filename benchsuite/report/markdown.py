"""A comparison as Markdown, for a pull request."""

import re
from collections.abc import Iterable, Sequence

from benchsuite.report import findings
from benchsuite.report.comparison import SUITE_HEADERS
from benchsuite.results.comparison import Comparison
from benchsuite.results.units import printable


def code(text: str) -> str:
    """In a code span nothing is a tag, a link or a mention of someone."""
    text = printable(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    # A reader drops one space from each end, unless spaces are all that there is.
    padded = len(fence) > 1 or not text or (text.strip() and text != text.strip())
    return f"{fence} {text} {fence}" if padded else f"`{text}`"


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headers, ["---"] * len(headers), *([cell.replace("|", r"\|") for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _list(heading: str, lines: Iterable[str]) -> str:
    return "\n".join([heading, "", *(f"- {line}" for line in lines)])


def _is_quiet(comparison: Comparison) -> bool:
    return comparison.verdict in ("same", "inconclusive") and not comparison.memory_growth


def comparison_markdown(comparisons: Sequence[Comparison], threshold: float) -> str:
    """Runs in which nothing was found are folded away."""
    ordered, common = findings.by_urgency(comparisons), findings.everywhere(comparisons)
    quiet = list(filter(_is_quiet, ordered))
    blocks = [f"### Benchmarks: {findings.tally(comparisons, threshold)}"]
    if notable := [one for one in ordered if not _is_quiet(one)]:
        blocks.append(_table(findings.HEADERS, (findings.row(one, code) for one in notable)))
    for one in notable:
        if lines := findings.details(one, common, code):
            blocks.append(_list(f"{code(findings.label(one))}: **{one.verdict}**", lines))
    if lines := findings.environment_lines(comparisons, code):
        blocks.append(_list("**What differs**", lines))
    if rows := findings.suite_rows(comparisons):
        blocks.append(_table(SUITE_HEADERS, rows))
    if quiet:
        rest = _table(findings.HEADERS, (findings.row(one, code) for one in quiet))
        blocks.append(f"<details><summary>{len(quiet)} with no change found</summary>\n\n{rest}\n\n</details>")
    return "\n\n".join(blocks) + "\n"
