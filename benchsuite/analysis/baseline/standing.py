"""Goes through a benchmark's earlier runs, to find which of them is its baseline and whether a slowdown is open.

The baseline stays where it is while nothing changes. So small slowdowns add up until they are found.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from math import log, sqrt

import numpy as np

from benchsuite.analysis.compare.stored import Past
from benchsuite.analysis.compare.unpaired import DRIFT, LEAST_EARLIER, LEAST_SD, Earlier
from benchsuite.analysis.estimate import Finding, against_earlier, is_large, of_levels
from benchsuite.analysis.history.index import Index, Run
from benchsuite.results.comparison import Comparison

# The first runs from the baseline on show how much a benchmark varies. Later runs would follow a slow rise.
MOST_USUAL = 10


@dataclass
class Standing:
    """`usual` has runs at the baseline's level, and `later` all runs after the baseline.

    The first `closed` of the later runs cannot be part of an open slowdown: the last of them ended one.
    """

    baseline: Run
    usual: list[Run]
    later: list[Run] = field(default_factory=list)
    closed: int = 0
    open_ratio: float | None = None
    was_slow: bool = False
    note: str | None = None

    @property
    def last(self) -> Run:
        return self.later[-1] if self.later else self.baseline

    def past(self, index: Index) -> Past:
        earlier = [Earlier(run.median_ms, run.probes, index.environments[run.environment]) for run in self.usual]
        return Past(earlier, self.open_ratio, self.was_slow)

    def paired_ratio(self, run: Run) -> float | None:
        return run.check.step.ratio if run.check and run.check.step and run.check.id == self.baseline.id else None

    def level_of(self, run: Run, threshold: float, alpha: float) -> tuple[Finding, float]:
        """From the step times alone."""
        if len(self.usual) >= LEAST_EARLIER:
            usual = against_earlier([earlier.median_ms for earlier in self.usual], run.median_ms, LEAST_SD)
            return usual.finding(threshold, alpha) if is_large(usual.ratio, threshold) else "same", usual.ratio
        step = of_levels(np.array(self.baseline.process_ms), np.array(run.process_ms), drift=DRIFT, known_sd=LEAST_SD)
        return step.finding(threshold, alpha) if step else "inconclusive", run.median_ms / self.baseline.median_ms


def standing_of(
    runs: Sequence[Run], accepted: Collection[str], is_like: Callable[[Run], bool], threshold: float, alpha: float
) -> Standing:
    """`runs` are oldest first. The first that `is_like` the new run replaces another baseline, if it is not slower."""
    start = max((at for at, run in enumerate(runs) if run.id in accepted), default=0)
    standing = Standing(runs[start], [runs[start]])
    for run in runs[start + 1 :]:
        level, ratio = standing.level_of(run, threshold, alpha)
        check = run.check if run.check and run.check.id == standing.baseline.id else None
        finding: str = level
        if check and check.step:
            finding, ratio = check.verdict, check.step.ratio
        elif check and len(standing.usual) < LEAST_EARLIER:  # That verdict knows the layers too, but no history.
            finding = check.verdict
        if finding == "faster":
            standing = Standing(run, [run])
            continue
        standing.later.append(run)
        standing.was_slow = level == "slower"
        if finding == "slower":
            standing.open_ratio = ratio if is_large(ratio, threshold) and ratio > 1 else None
        elif standing.open_ratio and (finding == "same" or ratio < sqrt(standing.open_ratio)):
            standing.open_ratio, standing.closed = None, len(standing.later)
        if finding == "slower" or standing.open_ratio or standing.was_slow or (check and check.verdict == "slower"):
            continue
        if is_like(run) and not is_like(standing.baseline):
            standing = Standing(run, [run])
        elif check and check.could_not_pair:
            standing = Standing(run, [*standing.usual, run][:MOST_USUAL])
        elif len(standing.usual) < MOST_USUAL:
            standing.usual.append(run)
    return standing


def slow_runs(index: Index, standing: Standing, comparison: Comparison) -> list[Run]:
    """The last of the earlier runs that already had this slowdown: the split that fits the two levels best."""
    by_layer = comparison.layers[0].path if comparison.by_layers and comparison.layers else None
    size = log((comparison.layer_ratio if comparison.by_layers else comparison.ratio) or 1)

    def share(run: Run) -> float | None:
        paths = index.layouts[run.layout].paths if run.layout is not None else []
        layer_ms = np.frombuffer(run.layer_ms, np.float32)
        return float(layer_ms[paths.index(by_layer)] / layer_ms.sum()) if by_layer in paths else None

    def score(run: Run) -> float:
        """Above zero if the run is nearer to the slow level."""
        paired = standing.paired_ratio(run)
        if run.check and run.check.id == standing.baseline.id and run.check.verdict == "slower":
            return 1
        if paired and run.check and run.check.verdict == "same":
            return -1
        ratio = paired or run.median_ms / (
            standing.baseline.median_ms if comparison.method == "pairs" else comparison.old_ms or 1
        )
        if by_layer is not None:
            was, now = share(standing.baseline) or 0.0, share(run)
            ratio = 1 if now is None or now >= 1 else (1 - was) / (1 - now) if was < 1 else 1
        return min(max(log(ratio) / size - 0.5, -1), 1)

    def may_be_open(run: Run) -> bool:
        return not (run.check and run.check.id == standing.baseline.id) or score(run) > 0

    last_runs = takewhile(may_be_open, reversed(standing.later[standing.closed :]))
    totals = np.cumsum([0, *map(score, last_runs)]) if size > 0 else np.zeros(1)
    return standing.later[len(standing.later) - int(totals.argmax()) :]
