"""The small pictures in the rows of a table. As plain SVG, they let a sweep's page open without plotly.js."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, log
from statistics import median
from typing import Self

from benchsuite.analysis.history.trends import Trend
from benchsuite.report.overview import tone
from benchsuite.results.comparison import Comparison

SPARK_RUNS = 365
# A sparkline spans at least this ratio, or a steady benchmark's noise would look like a change.
SPARK_SPAN = 1.3
REACHES = (1.05, 1.1, 1.25, 1.5, 2, 4, 10, 100)


def sparkline(trend: Trend) -> tuple[str, list[tuple[float, str]]] | None:
    """The points of the trend's first line in a box of 100 by 20, and each change's position and tone."""
    runs = trend.lines[0].runs[-SPARK_RUNS:]
    if len(runs) < 2:
        return None
    logs = [log(run.median_ms) for run in runs]
    middle, span = (min(logs) + max(logs)) / 2, max(max(logs) - min(logs), log(SPARK_SPAN))
    xs = {run.id: round(100 * at / (len(runs) - 1), 1) for at, run in enumerate(runs)}
    points = " ".join(f"{xs[run.id]},{10 - 18 * (y - middle) / span:.1f}" for run, y in zip(runs, logs, strict=True))
    return points, [(xs[change.new_id], tone(change.verdict)) for change in trend.changes if change.new_id in xs]


@dataclass(frozen=True)
class RatioScale:
    """Logarithmic, from 1 / `reach` to `reach`, so that 2 and 0.5 are equally far from the middle."""

    reach: float

    @classmethod
    def of(cls, comparisons: Sequence[Comparison]) -> Self | None:
        """Wide enough for the typical row. One huge ratio or interval must not squeeze all the others."""
        extents = [
            max(abs(log(value)) for value in (one.ratio, one.layer_ratio, *(one.ci95 or ())) if value)
            for one in comparisons
            if one.ratio
        ]
        if not extents:
            return None
        wanted = exp(min(max(extents), 2 * median(extents)))
        return cls(next((reach for reach in REACHES if reach > wanted), REACHES[-1]))

    def contains(self, ratio: float) -> bool:
        return 1 / self.reach <= ratio <= self.reach

    def place(self, ratio: float) -> str:
        """As a share of the width. A ratio outside the scale is drawn at its edge."""
        return f"{50 + 50 * min(max(log(ratio) / log(self.reach), -1), 1):.1f}%"
