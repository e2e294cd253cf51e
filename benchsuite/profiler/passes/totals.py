"""The mean and spread of each layer's time over any number of steps, in constant memory."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from benchsuite.profiler.scopes import OUTSIDE_NAMES, RECOMPUTE, Columns, Scope, both_columns
from benchsuite.results.units import NS_PER_MS

_SERIES = ("forward", "self_forward", "backward", "self_backward")


class Totals:
    """Keeps one value for each layer in each of `_SERIES`, and a last one for the whole step.

    The sums are of each step's difference from the first step, so the variance has no cancellation error.
    """

    def __init__(self, scopes: Sequence[Scope], layers: int) -> None:
        self.steps = 0
        self._scopes, self._layers = scopes, layers
        self._scope_ns = np.zeros(0)
        # The time of the scope `_sources[i]` is added to the value `_targets[i]`.
        self._sources = self._targets = np.zeros(0, np.intp)
        self._first, self._sums, self._squares = np.zeros((3, len(_SERIES) * layers + 1))

    def add(self, spent_ns: list[int], idle_ns: int = 0) -> None:
        if len(spent_ns) > len(self._scope_ns):
            self._include_scopes(len(spent_ns))
        spent = np.array(spent_ns, float)
        self._scope_ns += spent
        values = np.bincount(self._targets, spent[self._sources], len(self._sums)).astype(float, copy=False)
        values[-1] = sum(spent_ns) + idle_ns
        if self.steps:
            values -= self._first
            self._sums += values
            self._squares += values * values
        else:
            self._first[:] = values
        self.steps += 1

    def include_layers(self, layers: int) -> None:
        """The model has built more modules. They took no time in the steps so far."""
        old = self._layers
        values = np.stack((self._first, self._sums, self._squares))
        self._first, self._sums, self._squares = np.insert(
            values, np.repeat(old * np.arange(1, len(_SERIES) + 1), layers - old), 0.0, axis=1
        )
        self._targets, self._layers = self._targets // old * layers + self._targets % old, layers

    def _include_scopes(self, count: int) -> None:
        known, layers = len(self._scope_ns), self._layers
        sources: list[int] = []
        targets: list[int] = []
        for scope_id, (layer, phase, chain) in enumerate(self._scopes[known:count], known):
            if layer >= 0:
                start = 0 if phase == "forward" else 2 * layers
                targets += [start + member for member in chain] if start else chain
                targets.append(start + layers + layer)
                sources += [scope_id] * (len(chain) + 1)
        self._scope_ns = np.concatenate((self._scope_ns, np.zeros(count - known)))
        self._sources = np.concatenate((self._sources, np.array(sources, np.intp)))
        self._targets = np.concatenate((self._targets, np.array(targets, np.intp)))

    def _means_ms(self) -> list[float]:
        return ((self._first * self.steps + self._sums) / self.steps / NS_PER_MS).tolist()  # type: ignore[no-any-return]

    def _sds_ms(self) -> list[float]:
        variances = (self._squares - self._sums * self._sums / self.steps) / (self.steps - 1)
        return (np.sqrt(variances) / NS_PER_MS).tolist()  # type: ignore[no-any-return]

    @property
    def step_ms(self) -> float:
        return float(self._first[-1] + self._sums[-1] / self.steps) / NS_PER_MS

    @property
    def scope_ms(self) -> list[float]:
        return (self._scope_ns / self.steps / NS_PER_MS).tolist()  # type: ignore[no-any-return]

    @property
    def busy_ms(self) -> float:
        """The step without the device's idle time."""
        return float(self._scope_ns.sum()) / self.steps / NS_PER_MS

    @property
    def step_sd_ms(self) -> float | None:
        return self._sds_ms()[-1] if self.steps > 1 else None

    def columns(self, *, backward: bool, host: bool = False) -> Columns:
        """With `host`, return only the means, under the `host_` field names."""
        names = {"host_{}_ms" if host else "{}_ms": self._means_ms()}
        if self.steps > 1 and not host:
            names["{}_sd_ms"] = self._sds_ms()
        columns = {
            name.format(series): values[number * self._layers : (number + 1) * self._layers]
            for name, values in names.items()
            for number, series in enumerate(_SERIES if backward else _SERIES[:2])
        }
        if not host and any(scope.phase == "recompute" for scope in self._scopes):
            columns |= both_columns("recompute_ms", self._scopes, self.scope_ms, self._layers, RECOMPUTE)
        return columns

    def outside_ms(self) -> dict[str, float]:
        """The mean time of each owner outside the model. Times of 0 are left out."""
        outside: dict[str, float] = defaultdict(float)
        for scope, total in zip(self._scopes, self._scope_ns.tolist(), strict=False):
            if scope.layer < 0 and total:
                outside[OUTSIDE_NAMES.get(scope.layer, "unattributed")] += total / self.steps / NS_PER_MS
        return dict(outside)
