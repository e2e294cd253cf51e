"""Finds the layers whose time changed significantly.

A slower machine affects all layers, but a regression affects few. So for runs that were made at different times, each
layer's change is measured relative to the other layers. docs/statistics.md gives the method.
"""

from dataclasses import dataclass, field
from math import exp, log
from typing import Self

import numpy as np

from benchsuite.analysis.estimate import MAD_TO_SD, Array, Estimate, is_large, margin, pooled_variance
from benchsuite.analysis.layers import LayerTimes, overlapping
from benchsuite.results.comparison import KindChange, LayerChange, LayerSides

# A layer has few replicates, so its variance is mixed with the typical layer's, with these degrees of freedom.
PRIOR_FREEDOM = 6
# The assumed standard deviation of a layer's log time, if each side has only one replicate.
ASSUMED_SD = 0.15
# Limits for a layer's drift between runs, relative to the other layers and in addition to its replicates' variance. If
# the machine's speed changed by more than the upper limit, that change becomes the limit.
MIN_SHIFT, MAX_SHIFT = 0.02, 0.10
# Interleaved workers share the machine's state, but their tensors have different addresses.
PAIRED_SHIFT = 0.01
# Layers count as "few" up to this share of the total weight.
FEW = 0.15
# The machine's speed is estimated from at least this many layers (see `effective_count`).
MIN_ANCHORS = 4
# A machine's speed seldom drifts by more than this factor.
MAX_DRIFT = 1.5
# A replicate's speed is estimated from this many of the largest layers. More would only take longer.
MAX_SPEED_LAYERS = 64
# A layer counts as unchanged within this factor. Load that slows every layer by more also scatters them by this much.
UNCHANGED_WITHIN, LOAD_SCATTER = 1.25, 0.15


@dataclass(frozen=True, kw_only=True)
class Blame:
    """`ratio` is the step's ratio if only these layers had changed.

    `bulk_ratio` is the ratio of the reference layers, or None if absolute times were compared. `well_anchored` means
    that few layers changed, and that normal drift explains the ratio of the many others.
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
    """One large layer among many tiny ones counts as about one."""
    return float(layer_ms.sum() ** 2 / np.square(layer_ms).sum()) if layer_ms.any() else 0.0


def weights_of(layer_ms: Array) -> Array:
    """Each layer's weight. By time, one large layer would decide a median; by count, Python's overhead would."""
    roots = np.sqrt(layer_ms)
    return np.asarray(roots / (roots.sum() or 1))


def speeds(logs: Array, weights: Array) -> Array:
    """How slow the machine was in each row, relative to the other rows."""
    largest = np.argsort(-weights)[:MAX_SPEED_LAYERS]
    found = weighted_median(logs[:, largest] - np.median(logs[:, largest], axis=0), weights[largest])
    return np.asarray(found - found.mean())


class Contrast:
    """The layer times of two sides. Its arrays have an entry for each layer, then one for each kind of layer."""

    def __init__(self, both: LayerTimes, old_rows: int, step_ms: float) -> None:
        self._both, self._groups = both, both.groups()
        self._count = len(both.paths)
        profiled_ms = float(np.median(both.ms[:old_rows].sum(axis=1)))
        # On a CPU, the profiled step is longer. On an accelerator the clean step is, because it includes idle time.
        self._step_ms = max(profiled_ms, step_ms)
        logs = both.logs(profiled_ms)
        self._old, self._new = logs[:old_rows], logs[old_rows:]
        self._old_ms = np.exp(self._old.mean(axis=0))
        self._moved = self._new.mean(axis=0) - self._old.mean(axis=0)
        old_ms, new_ms = both.ms[:old_rows].mean(axis=0), both.ms[old_rows:].mean(axis=0)
        self._weights = weights_of(np.minimum(old_ms, new_ms))
        self.overlap = bool(overlapping(old_ms, new_ms))

    @classmethod
    def of(cls, old: LayerTimes, new: LayerTimes, step_ms: float) -> Self:
        return cls(LayerTimes.stacked([old, new]).folded(len(old.ms)), len(old.ms), step_ms)

    def sides(self) -> LayerSides:
        both, old_rows = self._both, len(self._old)
        old_ms, new_ms = (np.median(rows, axis=0).astype(float).round(6) for rows in np.split(both.ms, [old_rows]))
        return LayerSides(paths=[*both.paths], kinds=[*both.kinds], old_ms=old_ms.tolist(), new_ms=new_ms.tolist())

    @property
    def bulk_ratio(self) -> float:
        """The typical layer's ratio."""
        return exp(float(weighted_median(self._moved[: self._count], self._weights)))

    def range_under_load(self, *, loaded: bool) -> tuple[float, float] | None:
        """The ratios of the layers that matter, if nearly all of them changed much, and by different factors.

        `loaded` says that other processes were seen to use the CPU. Then the factors need not differ.
        """
        moved, bulk = self._moved[: self._count], self.bulk_ratio
        scatter = MAD_TO_SD * float(weighted_median(np.abs(moved - log(bulk)), self._weights))
        if self._weights[np.abs(moved) < log(UNCHANGED_WITHIN)].sum() >= FEW or not is_large(bulk, MAX_DRIFT - 1):
            return None
        ratios = np.exp(moved[self._weights >= self._weights.mean() / 2])
        is_hidden = len(ratios) > 1 and (loaded or scatter > LOAD_SCATTER)
        return (float(ratios.min()), float(ratios.max())) if is_hidden else None

    def paired(self, alpha: float, min_share: float) -> Blame:
        """For old and new rows that were measured together, so that absolute times can be compared."""
        variance, freedom = self._moderated(self._new - self._old)
        return self._blame(None, self._margins(variance / len(self._old), freedom, PAIRED_SHIFT, alpha), min_share)

    def largest(self, min_ratio: float, min_share: float) -> Blame:
        """The differences of absolute times that are this large, without a test."""
        return self._blame(None, np.full(len(self._moved), log(min_ratio)), min_share)

    def by_shares(self, alpha: float, min_share: float) -> Blame:
        return self._against(self._weights, alpha, min_share)

    def explaining(self, step: Estimate, alpha: float, min_share: float) -> Blame:
        """For a step that is known to have changed. In that case, most of the layers may have changed too."""
        moved, layer_ms = self._moved[: self._count], self._old_ms[: self._count]
        bulk = float(weighted_median(moved, self._weights))
        if abs(bulk) <= 2 * step.sd:
            return self.by_shares(alpha, min_share)
        stayed = self._weights * (np.abs(moved) < np.abs(moved - bulk))
        if stayed.sum() >= FEW and effective_count(layer_ms[stayed > 0]) >= MIN_ANCHORS:
            return self._against(stayed, alpha, min_share)
        if stayed.sum() < FEW and effective_count(layer_ms) >= MIN_ANCHORS:
            return self.by_shares(alpha, min_share)
        # There are too few layers to estimate the machine's speed, so compare absolute times.
        variance, freedom = self._moderated(self._old, self._new)
        return self._blame(None, self._margins(variance * self._inverse_rows(), freedom, step.sd, alpha), min_share)

    def _inverse_rows(self) -> float:
        return 1 / len(self._old) + 1 / len(self._new)

    def _against(self, weights: Array, alpha: float, min_share: float) -> Blame:
        moved = self._moved[: self._count]
        bulk = float(weighted_median(moved, weights))
        scatter = MAD_TO_SD * float(weighted_median(np.abs(moved - bulk), weights))
        shift = min(max(scatter, MIN_SHIFT), max(MAX_SHIFT, abs(bulk)))
        centred = (logs - speeds(logs, self._weights)[:, None] for logs in (self._old, self._new))
        variance, freedom = self._moderated(*centred)
        return self._blame(bulk, self._margins(variance * self._inverse_rows(), freedom, shift, alpha), min_share)

    def _moderated(self, *groups: Array) -> tuple[Array, float]:
        variance, freedom = pooled_variance(*groups)
        typical = weighted_median(variance[: self._count], self._weights) if freedom else ASSUMED_SD**2
        total = freedom + PRIOR_FREEDOM
        return (freedom * variance + PRIOR_FREEDOM * typical) / total, total

    def _margins(self, variance: Array, freedom: float, known_sd: float, alpha: float) -> Array:
        """The largest change that noise explains, for each entry. `alpha` is divided among the entries."""
        return margin(np.sqrt(variance), freedom, known_sd, alpha / len(self._moved))

    def _blame(self, bulk: float | None, margins: Array, min_share: float) -> Blame:
        """Lists each layer or kind that differs from the bulk by over `margins`, and by `min_share` of the step."""
        moved = self._moved - (bulk or 0.0)
        delta_ms = self._old_ms * np.expm1(moved)
        significant = (np.abs(moved) > margins) & (np.abs(delta_ms) >= min_share * self._step_ms)
        changed = significant[: self._count].copy()
        layers = [
            LayerChange(path=self._both.paths[column], delta_ms=float(delta_ms[column]), kind=self._both.kinds[column])
            for column in np.flatnonzero(changed).tolist()
        ]
        kinds = []
        for column, (kind, members) in enumerate(self._groups.items(), self._count):
            # One layer can move its kind's sum. The kind counts as changed only if most of its layers changed.
            if significant[column] and np.mean(moved[members] / moved[column] > 0.5) > 0.5:
                kinds.append(KindChange(kind=kind, layers=len(members), delta_ms=float(delta_ms[column])))
                changed[members] = True
        net_share = float(delta_ms[: self._count][changed].sum()) / self._step_ms
        return Blame(
            layers=sorted(layers, key=lambda layer: -abs(layer.delta_ms)),
            kinds=sorted(kinds, key=lambda kind: -abs(kind.delta_ms)),
            ratio=max(1 + net_share, 1e-6) if changed.any() else None,
            bulk_ratio=None if bulk is None else exp(bulk),
            well_anchored=bool(self._weights[changed].sum() <= FEW)
            and effective_count(self._old_ms[: self._count][~changed]) >= MIN_ANCHORS
            and not is_large(exp(bulk or 0.0), MAX_DRIFT - 1),
            contrast=self,
        )
