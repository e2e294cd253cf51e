"""The change points of every series in an index, and the causes that they share."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from functools import cache

import numpy as np

from benchsuite.analysis import cuts
from benchsuite.analysis.blame import Blame, Contrast
from benchsuite.analysis.circumstances import hardware_name
from benchsuite.analysis.estimate import ALPHA, Estimate, of_levels
from benchsuite.analysis.index import Index, Run
from benchsuite.analysis.judgement import Judgement, judge
from benchsuite.analysis.layers import LayerTimes
from benchsuite.results.comparison import Change, Difference

# Here the replicates are whole runs, which already hold the drift between runs. What is left is that of whole seasons.
DRIFT, LEAST_SD = 0.02, 0.002
# So many runs on each side of a change are asked about its layers, and about its environment.
LAYER_RUNS, ENVIRONMENT_RUNS = 20, 5
# A fact belongs to a side if this share of those runs have it. That forgives a change point that is one run off, and
# drops what changes every night.
STEADY = 0.8


def changes(index: Index, series: dict[int, list[Run]], threshold: float) -> list[Change]:
    """Oldest first. Every gap between two runs is a chance of a false alarm, and they all share ALPHA."""
    alpha = ALPHA / max(sum(map(len, series.values())), 1)
    found = [
        change
        for runs in series.values()
        if len(runs) >= 2 * cuts.LEAST_RUNS
        for change in _Series(index, runs, threshold, alpha).changes()
    ]
    return sorted(found, key=lambda change: change.date)


class _Series:
    def __init__(self, index: Index, runs: Sequence[Run], threshold: float, alpha: float) -> None:
        self._index, self._runs, self._threshold, self._alpha = index, runs, threshold, alpha
        self._step_ms = np.array([run.median_ms for run in runs])
        # Layers that were timed in another way would look changed, so only the latest way counts.
        sampled = {at: index.layouts[run.layout].sampled for at, run in enumerate(runs) if run.layout is not None}
        latest = sampled[max(sampled)] if sampled else None
        self._with_layers = [at for at, way in sampled.items() if way == latest]
        self._layers = LayerTimes.stacked([index.layers_of(runs[at]) for at in self._with_layers]) if sampled else None

    def _candidates(self) -> list[int]:
        """The clearest first, and none too near a clearer one."""
        jumps = list(cuts.in_steps(self._step_ms).items())
        if self._layers and len(self._with_layers) >= 2 * cuts.LEAST_RUNS:
            in_shares = cuts.in_shares(self._layers, self._threshold)
            jumps += [(self._with_layers[row], jump) for row, jump in in_shares.items()]
        kept: list[int] = []
        for cut, _ in sorted(jumps, key=lambda item: -item[1]):
            if all(abs(cut - other) >= cuts.LEAST_RUNS for other in kept):
                kept.append(cut)
        return kept

    def changes(self) -> Iterator[Change]:
        """Drop the least clear candidate that fails, which gives its neighbours more runs, until none fails."""
        candidates, tested = self._candidates(), cache(self._tested)
        while True:
            edges = [0, *sorted(candidates), len(self._runs)]
            spans = {span[1]: span for span in zip(edges, edges[1:], edges[2:], strict=False)}
            failing = (cut for cut in candidates[::-1] if tested(*spans[cut])[1].finding not in ("slower", "faster"))
            if (weakest := next(failing, None)) is None:
                break
            candidates.remove(weakest)
        for span in spans.values():
            yield self._change(*span, *tested(*span))

    def _tested(self, start: int, cut: int, end: int) -> tuple[Estimate, Judgement]:
        before, after = self._step_ms[start:cut], self._step_ms[cut:end]
        step = of_levels(before, after, drift=DRIFT, known_sd=LEAST_SD)
        assert step is not None
        first, middle, last = (bisect_left(self._with_layers, at) for at in (start, cut, end))
        first, last = max(first, middle - LAYER_RUNS), min(last, middle + LAYER_RUNS)
        contrast = None
        if self._layers and min(middle - first, last - middle) >= cuts.LEAST_RUNS:
            contrast = Contrast(self._layers.rows(slice(first, last)), middle - first, float(np.median(before)))
        return step, judge(step, contrast, self._threshold, self._alpha)

    def _change(self, start: int, cut: int, end: int, step: Estimate, judgement: Judgement) -> Change:
        runs, blame = self._runs, judgement.blame
        series = self._index.series[runs[cut].series]
        before = self._steady(runs[max(start, cut - ENVIRONMENT_RUNS) : cut])
        after = self._steady(runs[cut : min(end, cut + ENVIRONMENT_RUNS)])
        differences = [
            Difference(name=name, old=before.get(name), new=after.get(name))
            for name in after | before
            if before.get(name) != after.get(name) and "" not in (before.get(name), after.get(name))
        ]
        return Change(
            **series.benchmark._asdict(),
            verdict=judgement.finding,
            ratio=step.ratio,
            ci95=step.interval(),
            layers=blame.layers,
            kinds=blame.kinds,
            layer_ratio=blame.ratio,
            old_ms=float(np.median(self._step_ms[start:cut])),
            new_ms=float(np.median(self._step_ms[cut:end])),
            old_id=runs[cut - 1].id,
            new_id=runs[cut].id,
            differences=differences,
            notes=[judgement.note] if judgement.note else [],
            date=datetime.fromtimestamp(runs[cut].started_s, UTC).isoformat(timespec="seconds").replace("+00:00", "Z"),
            hardware=hardware_name(series.hardware),
            runs_before=cut - start,
            runs_after=end - cut,
            where=_where(blame),
        )

    def _steady(self, runs: Sequence[Run]) -> dict[str, str | None]:
        """Each fact's usual value in these runs: None if it is usually absent, and "" if it has no usual value."""
        environments = [self._index.environments[run.environment] for run in runs]
        steady = {}
        for name in dict.fromkeys(name for facts in environments for name in facts):
            [(value, count)] = Counter(facts.get(name) for facts in environments).most_common(1)
            steady[name] = value if count >= STEADY * len(runs) else ""
        return steady


def _where(blame: Blame) -> str | None:
    """The kind of layer that changed most."""
    by_kind: dict[str, float] = {}
    for layer in blame.layers:
        by_kind[layer.kind] = by_kind.get(layer.kind, 0.0) + layer.delta_ms
    by_kind |= {kind.kind: kind.delta_ms for kind in blame.kinds}
    return max(by_kind, key=lambda kind: abs(by_kind[kind]), default=None)


def grouped(found: Sequence[Change]) -> list[list[Change]]:
    """Changes share a cause if they went the same way, in the same kind of layer, on the same kind of machine, and
    either with the same change of environment or, without one, on the same day."""
    groups: dict[object, list[Change]] = {}
    for change in found:
        occasion = change.differences[0] if change.differences else change.date[:10]
        groups.setdefault((change.verdict, change.where, change.hardware, occasion), []).append(change)
    return list(groups.values())
