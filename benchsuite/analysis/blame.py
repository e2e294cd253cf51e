"""Which layers changed beyond doubt.

A machine that slows down moves all layers together, and a regression moves few. So between runs made at different times
each layer is measured against the others, not against the clock. docs/statistics.md gives the method.
"""

from dataclasses import dataclass, field
from math import exp
from typing import Self

import numpy as np

from benchsuite.analysis.estimate import Array, Estimate, is_large, margin, pooled_variance
from benchsuite.analysis.layers import LayerTimes, overlapping
from benchsuite.results.comparison import KindChange, LayerChange, LayerSides

# A layer's own variance rests on a few replicates, so the typical layer's is mixed in, as if it were this many more.
BORROWED_FREEDOM = 6
# The standard deviation of a layer's logarithm where there is one replicate a side, and nothing to measure it by.
LONE_SD = 0.15
# Between runs a layer moves against the others by at least and at most this, beyond what its replicates show.
# A machine that was disturbed by more than that disturbs its layers unevenly by as much.
LEAST_SHIFT, MOST_SHIFT = 0.02, 0.10
# Workers that take turns meet the same machine, but their tensors still lie at other addresses.
PAIRED_SHIFT = 0.01
# The share of the votes up to which layers are "few".
FEW = 0.15
# It takes this many layers to speak for the machine, where one large among many tiny ones counts as about one.
LEAST_ANCHORS = 4
# A machine's speed seldom wanders further than this.
MOST_WANDER = 1.5
# So many of the largest layers tell a replicate's speed as well as all would, and far sooner.
MOST_VOTERS = 64
MAD_TO_SD = 1.4826


@dataclass(frozen=True, kw_only=True)
class Blame:
    """`ratio` is what these changes alone make of the step.

    `bulk_ratio` is how the layers moved that they were measured against, or None if that was the clock.
    `well_anchored` says that few layers moved against many, which the machine's usual wandering explains.
    """

    layers: list[LayerChange] = field(default_factory=list)
    kinds: list[KindChange] = field(default_factory=list)
    ratio: float | None = None
    bulk_ratio: float | None = None
    well_anchored: bool = False
    contrast: "Contrast | None" = field(default=None, compare=False, repr=False)

    @property
    def sides(self) -> LayerSides | None:
        return self.contrast.sides() if self.contrast else None


def weighted_median(values: Array, weights: Array) -> Array:
    """Along the last axis."""
    order = np.argsort(values, axis=-1)
    reached = np.cumsum(weights[order], axis=-1) >= weights.sum() / 2
    middle = np.take_along_axis(order, reached.argmax(axis=-1)[..., None], axis=-1)
    return np.take_along_axis(values, middle, axis=-1)[..., 0]


def effective_count(layer_ms: Array) -> float:
    return float(layer_ms.sum() ** 2 / np.square(layer_ms).sum()) if layer_ms.any() else 0.0


def votes_of(layer_ms: Array) -> Array:
    """Each layer's say in what "the others" did. By time, one large layer would decide; by count, Python's overhead."""
    roots = np.sqrt(layer_ms)
    return np.asarray(roots / (roots.sum() or 1))


def speeds(logs: Array, votes: Array) -> Array:
    """How slow the machine was in each row, as against the other rows."""
    voters = np.argsort(-votes)[:MOST_VOTERS]
    found = weighted_median(logs[:, voters] - np.median(logs[:, voters], axis=0), votes[voters])
    return np.asarray(found - found.mean())


class Contrast:
    """Two sides' layers. Its arrays have an entry for each layer, and then one for each kind of layer."""

    def __init__(self, both: LayerTimes, old_rows: int, step_ms: float) -> None:
        self._both, self._groups = both, both.groups()
        self._count = len(both.paths)
        profiled_ms = float(np.median(both.ms[:old_rows].sum(axis=1)))
        # A profiled step is the longer on a CPU. On an accelerator the clean one is, by the time that it sits idle.
        self._step_ms = max(profiled_ms, step_ms)
        logs = both.logs(profiled_ms)
        self._old, self._new = logs[:old_rows], logs[old_rows:]
        self._old_ms = np.exp(self._old.mean(axis=0))
        self._moved = self._new.mean(axis=0) - self._old.mean(axis=0)
        old_ms, new_ms = both.ms[:old_rows].mean(axis=0), both.ms[old_rows:].mean(axis=0)
        self._votes = votes_of(np.minimum(old_ms, new_ms))
        self.overlap = bool(overlapping(old_ms, new_ms))

    @classmethod
    def of(cls, old: LayerTimes, new: LayerTimes, step_ms: float) -> Self:
        return cls(LayerTimes.stacked([old, new]), len(old.ms), step_ms)

    def sides(self) -> LayerSides:
        both, old_rows = self._both, len(self._old)
        old_ms, new_ms = (np.median(rows, axis=0).astype(float).round(6) for rows in np.split(both.ms, [old_rows]))
        return LayerSides(paths=[*both.paths], kinds=[*both.kinds], old_ms=old_ms.tolist(), new_ms=new_ms.tolist())

    def paired(self, alpha: float, least_share: float) -> Blame:
        """For rows that were measured together, old with new: the clock itself can be trusted."""
        variance, freedom = self._moderated(self._new - self._old)
        return self._blame(None, self._doubt(variance / len(self._old), freedom, PAIRED_SHIFT, alpha), least_share)

    def by_shares(self, alpha: float, least_share: float) -> Blame:
        return self._against(self._votes, alpha, least_share)

    def explaining(self, step: Estimate, alpha: float, least_share: float) -> Blame:
        """For a step that is known to have changed. Then it may be most of the layers that did, and few that stayed."""
        moved, layer_ms = self._moved[: self._count], self._old_ms[: self._count]
        bulk = float(weighted_median(moved, self._votes))
        if abs(bulk) <= 2 * step.sd:
            return self.by_shares(alpha, least_share)
        stayed = self._votes * (np.abs(moved) < np.abs(moved - bulk))
        if stayed.sum() >= FEW and effective_count(layer_ms[stayed > 0]) >= LEAST_ANCHORS:
            return self._against(stayed, alpha, least_share)
        if stayed.sum() < FEW and effective_count(layer_ms) >= LEAST_ANCHORS:
            return self.by_shares(alpha, least_share)
        # Too few layers to speak for the machine, so the clock has to do.
        variance, freedom = self._moderated(self._old, self._new)
        return self._blame(None, self._doubt(variance * self._inverse_rows(), freedom, step.sd, alpha), least_share)

    def _inverse_rows(self) -> float:
        return 1 / len(self._old) + 1 / len(self._new)

    def _against(self, votes: Array, alpha: float, least_share: float) -> Blame:
        moved = self._moved[: self._count]
        bulk = float(weighted_median(moved, votes))
        scatter = MAD_TO_SD * float(weighted_median(np.abs(moved - bulk), votes))
        shift = min(max(scatter, LEAST_SHIFT), max(MOST_SHIFT, abs(bulk)))
        centred = (logs - speeds(logs, self._votes)[:, None] for logs in (self._old, self._new))
        variance, freedom = self._moderated(*centred)
        return self._blame(bulk, self._doubt(variance * self._inverse_rows(), freedom, shift, alpha), least_share)

    def _moderated(self, *groups: Array) -> tuple[Array, float]:
        variance, freedom = pooled_variance(*groups)
        typical = weighted_median(variance[: self._count], self._votes) if freedom else LONE_SD**2
        total = freedom + BORROWED_FREEDOM
        return (freedom * variance + BORROWED_FREEDOM * typical) / total, total

    def _doubt(self, variance: Array, freedom: float, known_sd: float, alpha: float) -> Array:
        """How far each may move by chance, when all of them share `alpha`."""
        return margin(np.sqrt(variance), freedom, known_sd, alpha / len(self._moved))

    def _blame(self, bulk: float | None, doubt: Array, least_share: float) -> Blame:
        """Names each layer or kind that moved further than `doubt` from the bulk, and by `least_share` of the step."""
        moved = self._moved - (bulk or 0.0)
        delta_ms = self._old_ms * np.expm1(moved)
        sure = (np.abs(moved) > doubt) & (np.abs(delta_ms) >= least_share * self._step_ms)
        changed = sure[: self._count].copy()
        layers = [
            LayerChange(path=self._both.paths[column], delta_ms=float(delta_ms[column]), kind=self._both.kinds[column])
            for column in np.flatnonzero(changed).tolist()
        ]
        kinds = []
        for column, (kind, members) in enumerate(self._groups.items(), self._count):
            # One layer can move its kind's sum. The kind has changed only if most of its layers went along.
            if sure[column] and np.mean(moved[members] / moved[column] > 0.5) > 0.5:
                kinds.append(KindChange(kind=kind, layers=len(members), delta_ms=float(delta_ms[column])))
                changed[members] = True
        net_share = float(delta_ms[: self._count][changed].sum()) / self._step_ms
        return Blame(
            layers=sorted(layers, key=lambda layer: -abs(layer.delta_ms)),
            kinds=sorted(kinds, key=lambda kind: -abs(kind.delta_ms)),
            ratio=max(1 + net_share, 1e-6) if changed.any() else None,
            bulk_ratio=None if bulk is None else exp(bulk),
            well_anchored=bool(self._votes[changed].sum() <= FEW)
            and effective_count(self._old_ms[: self._count][~changed]) >= LEAST_ANCHORS
            and not is_large(exp(bulk or 0.0), MOST_WANDER - 1),
            contrast=self,
        )
