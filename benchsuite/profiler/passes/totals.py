"""The mean and spread of each layer's time over any number of steps, in constant memory."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from math import sqrt
from operator import mul

from benchsuite.profiler.scopes import OUTSIDE_NAMES, RECOMPUTE, Columns, Scope, both_columns
from benchsuite.results.units import NS_PER_MS

# Steps are added to the totals in batches of this size, which is much faster than one by one.
BATCH_STEPS = 50
_FORWARD, _BACKWARD = ("forward", "self_forward"), ("backward", "self_backward")
_SERIES = _FORWARD + _BACKWARD


class Totals:
    """The sums are integer nanoseconds, so they are exact and the variance has no cancellation error."""

    def __init__(self, scopes: Sequence[Scope], layers: int) -> None:
        self.steps = 0
        self._scopes, self._layers = scopes, layers
        self._waiting: list[list[int]] = []
        self._scope_sums: list[int] = []
        self._sums = {series: [0] * layers for series in _SERIES}
        self._squares = {series: [0] * layers for series in _SERIES}
        self._step_sum = self._step_squares = 0

    def add(self, spent_ns: list[int], idle_ns: int = 0) -> None:
        self.steps += 1
        step_ns = sum(spent_ns) + idle_ns
        self._step_sum += step_ns
        self._step_squares += step_ns * step_ns
        self._waiting.append(spent_ns)
        if len(self._waiting) == BATCH_STEPS:
            self._fold()

    def _fold(self) -> None:
        if not self._waiting:
            return
        by_scope = list(zip_longest(*self._waiting, fillvalue=0))
        self._waiting.clear()
        sums = list(map(sum, by_scope))
        squares = [sum(map(mul, values, values)) for values in by_scope]
        self._scope_sums = list(map(sum, zip_longest(self._scope_sums, sums, fillvalue=0)))
        groups: dict[str, dict[int, list[int]]] = {series: defaultdict(list) for series in _SERIES}
        for scope_id, (layer, phase, chain) in enumerate(self._scopes[: len(sums)]):
            if layer >= 0 and sums[scope_id]:
                inclusive, own = _FORWARD if phase == "forward" else _BACKWARD
                groups[own][layer].append(scope_id)
                by_layer = groups[inclusive]
                for member in chain:
                    by_layer[member].append(scope_id)
        for series, by_layer in groups.items():
            layer_sums, layer_squares = self._sums[series], self._squares[series]
            for layer, scope_ids in by_layer.items():
                if len(scope_ids) == 1:
                    layer_sums[layer] += sums[scope_ids[0]]
                    layer_squares[layer] += squares[scope_ids[0]]
                else:
                    values = list(map(sum, zip(*map(by_scope.__getitem__, scope_ids), strict=True)))
                    layer_sums[layer] += sum(values)
                    layer_squares[layer] += sum(map(mul, values, values))

    @property
    def step_ms(self) -> float:
        return self._step_sum / self.steps / NS_PER_MS

    @property
    def busy_ms(self) -> float:
        """The step without the device's idle time."""
        self._fold()
        return sum(self._scope_sums) / self.steps / NS_PER_MS

    @property
    def step_sd_ms(self) -> float | None:
        return self._sd_ms([self._step_sum], [self._step_squares])[0] if self.steps > 1 else None

    def _sd_ms(self, sums: list[int], squares: list[int]) -> list[float]:
        n = self.steps
        scale = 1 / sqrt(n * (n - 1)) / NS_PER_MS
        return [sqrt(n * square - total * total) * scale for total, square in zip(sums, squares, strict=True)]

    def columns(self, *, backward: bool, host: bool = False) -> Columns:
        """With `host`, return only the means, under the `host_` field names."""
        self._fold()
        columns: Columns = {}
        scale = 1 / self.steps / NS_PER_MS
        for series, sums in self._sums.items():
            if backward or series.endswith("forward"):
                columns[f"host_{series}_ms" if host else f"{series}_ms"] = [total * scale for total in sums]
                if self.steps > 1 and not host:
                    columns[f"{series}_sd_ms"] = self._sd_ms(sums, self._squares[series])
        if not host and any(scope.phase == "recompute" for scope in self._scopes):
            means = [total * scale for total in self._scope_sums]
            columns |= both_columns("recompute_ms", self._scopes, means, self._layers, RECOMPUTE)
        return columns

    def outside_ms(self) -> dict[str, float]:
        """The mean time of the loss, the optimizer and the unattributed rest. Times of 0 are left out."""
        self._fold()
        outside: dict[str, float] = defaultdict(float)
        for scope, total in zip(self._scopes, self._scope_sums, strict=False):
            if scope.layer < 0 and total:
                outside[OUTSIDE_NAMES.get(scope.layer, "unattributed")] += total / self.steps / NS_PER_MS
        return dict(outside)
