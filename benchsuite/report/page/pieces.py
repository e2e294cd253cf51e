"""The parts that the page's views share. The pictures are plain SVG, so a sweep's page opens without plotly.js."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import exp, log
from statistics import median
from typing import Self

from benchsuite.analysis.trends import Trend
from benchsuite.document.blocks import Folded, Preformatted
from benchsuite.document.html import Content, bullets, element, joined
from benchsuite.document.table import Html
from benchsuite.profiler.render.columns import LAYER_COLUMNS
from benchsuite.report import findings
from benchsuite.report.data import Row
from benchsuite.report.overview import tone
from benchsuite.results.comparison import Comparison

SPARK_RUNS = 365
# A sparkline spans at least this ratio, or a steady benchmark's noise would look like a change.
SPARK_SPAN = 1.3
REACHES = (1.05, 1.1, 1.25, 1.5, 2, 4, 10, 100)
MEANINGS = {
    "slower": "The step takes longer by at least the threshold, and noise cannot explain that.",
    "faster": "The step takes less time by at least the threshold, and noise cannot explain that.",
    "same": "Any change is smaller than the threshold.",
    "inconclusive": "The noise is too large to tell whether the step changed by the threshold. More --processes or"
    " `benchsuite ab` can tell.",
    "incomparable": "The two runs did different work.",
    findings.OTHER_MACHINE: "The two runs are from different kinds of machine, so a longer step is no regression.",
    "accepted": "It is slower, and `benchsuite accept` has made that the new baseline.",
    "broken": "It ran in the baseline, and does not run now.",
    "fixed": "It did not run before, and runs now.",
    "added": "It has no baseline yet.",
    "missing": "Only the baseline has it.",
    "unsupported": "It cannot run with these settings or on this machine. That is no failure.",
    **{column.header: column.meaning for column in LAYER_COLUMNS if column.meaning},
}


def explained(words: Iterable[str | None]) -> Html | None:
    """Say what these verdicts, statuses or columns mean."""
    used = set(words)
    terms = [(element("dt", word), element("dd", meaning)) for word, meaning in MEANINGS.items() if word in used]
    return element("dl", terms, class_="meanings") if terms else None


def badge(word: str) -> Html:
    return element("span", word, class_=f"badge {tone(word)}")


def muted(*content: Content) -> Html:
    return element("p", content, class_="muted")


def command(text: str) -> Html:
    return joined(element("code", text), " ", element("button", "Copy", type="button", class_="copy"))


def since(comparison: Comparison) -> Html | None:
    """Say since when a regression is open, and how to find its cause."""
    commands = (joined("To find the cause: ", command(text)) for text in comparison.bisect)
    return bullets([*findings.since_lines(comparison), *commands])


def log_end(row: Row, *, is_open: bool = False) -> Folded | None:
    return Folded("The end of the log", [Preformatted(row.log_end)], is_open) if row.log_end else None


def sparkline(trend: Trend) -> Html | None:
    """Draw the trend's first line in a box of 100 by 20, with a mark at each change."""
    runs = trend.lines[0].runs[-SPARK_RUNS:]
    if len(runs) < 2:
        return None
    logs = [log(run.step_ms) for run in runs]
    middle, span = (min(logs) + max(logs)) / 2, max(max(logs) - min(logs), log(SPARK_SPAN))
    xs = {run.id: round(100 * at / (len(runs) - 1), 1) for at, run in enumerate(runs)}
    points = " ".join(f"{xs[run.id]},{10 - 18 * (y - middle) / span:.1f}" for run, y in zip(runs, logs, strict=True))
    marks = [
        element("path", class_=tone(findings.verdict_word(change)), d=f"M{xs[change.new_id]} 0v20")
        for change in trend.changes
        if change.new_id in xs
    ]
    line, label = element("polyline", points=points), f"{len(marks)} change(s)"
    return element("svg", marks, line, class_="spark", viewBox="-1 0 102 20", role="img", aria_label=label)


@dataclass(frozen=True)
class RatioScale:
    """Logarithmic, from 1 / `reach` to `reach`, so that 2 and 0.5 are equally far from the middle."""

    reach: float

    @classmethod
    def of(cls, comparisons: Sequence[Comparison]) -> Self | None:
        """Choose one wide enough for the typical row. One huge ratio or interval must not squeeze all the others."""
        extents = [
            max(abs(log(value)) for value in (one.ratio, one.layer_ratio, *(one.ci95 or ())) if value)
            for one in comparisons
            if one.ratio
        ]
        if not extents:
            return None
        wanted = exp(min(max(extents), 2 * median(extents)))
        return cls(next((reach for reach in REACHES if reach > wanted), REACHES[-1]))

    def _contains(self, ratio: float) -> bool:
        return 1 / self.reach <= ratio <= self.reach

    def _place(self, ratio: float) -> str:
        """As a share of the width. A ratio outside the scale is drawn at its edge."""
        return f"{50 + 50 * min(max(log(ratio) / log(self.reach), -1), 1):.1f}%"

    def ticks(self) -> Html:
        labels = f"{1 / self.reach:.3g}", "1", str(self.reach)
        return element("div", (element("span", label) for label in labels), class_="ticks")

    def bar(self, comparison: Comparison | None) -> Html | None:
        """Draw the interval as a bar, the layers' ratio as a ring, and the ratio as a dot, or an arrow at the edge."""
        if not (comparison and (ratio := comparison.ratio)):
            return None
        shapes = [element("line", class_="one", x1="50%", x2="50%", y1="-20%", y2="120%")]
        if comparison.ci95:
            low, high = map(self._place, comparison.ci95)
            shapes.append(element("line", class_="interval", x1=low, x2=high, y1="50%", y2="50%"))
        if comparison.layer_ratio and self._contains(comparison.layer_ratio):
            shapes.append(element("circle", class_="layers", cx=self._place(comparison.layer_ratio), cy="50%", r=5))
        if self._contains(ratio):
            shapes.append(element("circle", cx=self._place(ratio), cy="50%", r=3.5))
        else:
            shapes.append(element("text", "▶" if ratio > 1 else "◀", x=self._place(ratio), y="50%"))
        style = f"ratio {tone(findings.verdict_word(comparison)) or 'muted'}"
        return element("svg", shapes, class_=style, role="img", aria_label=findings.ratio_line(comparison))
