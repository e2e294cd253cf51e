"""The mean and spread of each layer's time over any number of steps, in constant memory."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from math import sqrt
from operator import mul

from benchsuite.profiler.places import (
    OUTSIDE_NAMES,
    RECOMPUTE,
    Columns,
    Place,
    both_columns,
)

# Steps are folded into the totals this many at a time, which is far cheaper than one by one.
BATCH_STEPS = 50
NS_PER_MS = 1_000_000
_FORWARD, _BACKWARD = ("forward", "self_forward"), ("backward", "self_backward")
_SERIES = _FORWARD + _BACKWARD


class Tally:
    """Sums are of whole nanoseconds, so they are exact and the variance suffers no cancellation."""

    def __init__(self, places: Sequence[Place], layers: int) -> None:
        self.steps = 0
        self._places, self._layers = places, layers
        self._waiting: list[list[int]] = []
        self._slot_sums: list[int] = []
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
        by_slot = list(zip_longest(*self._waiting, fillvalue=0))
        self._waiting.clear()
        sums = list(map(sum, by_slot))
        squares = [sum(map(mul, values, values)) for values in by_slot]
        self._slot_sums = list(map(sum, zip_longest(self._slot_sums, sums, fillvalue=0)))
        groups: dict[str, dict[int, list[int]]] = {series: defaultdict(list) for series in _SERIES}
        for slot, (layer, phase, chain) in enumerate(self._places[: len(sums)]):
            if layer >= 0 and sums[slot]:
                inclusive, own = _FORWARD if phase == "forward" else _BACKWARD
                groups[own][layer].append(slot)
                by_layer = groups[inclusive]
                for member in chain:
                    by_layer[member].append(slot)
        for series, by_layer in groups.items():
            layer_sums, layer_squares = self._sums[series], self._squares[series]
            for layer, slots in by_layer.items():
                if len(slots) == 1:
                    layer_sums[layer] += sums[slots[0]]
                    layer_squares[layer] += squares[slots[0]]
                else:
                    values = list(map(sum, zip(*map(by_slot.__getitem__, slots), strict=True)))
                    layer_sums[layer] += sum(values)
                    layer_squares[layer] += sum(map(mul, values, values))

    @property
    def step_ms(self) -> float:
        return self._step_sum / self.steps / NS_PER_MS

    @property
    def busy_ms(self) -> float:
        """The step without the device's idle time."""
        self._fold()
        return sum(self._slot_sums) / self.steps / NS_PER_MS

    @property
    def step_sd_ms(self) -> float | None:
        return self._sd_ms([self._step_sum], [self._step_squares])[0] if self.steps > 1 else None

    def _sd_ms(self, sums: list[int], squares: list[int]) -> list[float]:
        n = self.steps
        scale = 1 / sqrt(n * (n - 1)) / NS_PER_MS
        return [sqrt(n * square - total * total) * scale for total, square in zip(sums, squares, strict=True)]

    def columns(self, *, backward: bool, host: bool = False) -> Columns:
        """With `host`, only the means, under the names that the host's times have on an accelerator."""
        self._fold()
        columns: Columns = {}
        scale = 1 / self.steps / NS_PER_MS
        for series, sums in self._sums.items():
            if backward or series.endswith("forward"):
                columns[f"host_{series}_ms" if host else f"{series}_ms"] = [total * scale for total in sums]
                if self.steps > 1 and not host:
                    columns[f"{series}_sd_ms"] = self._sd_ms(sums, self._squares[series])
        if not host and any(place.phase == "recompute" for place in self._places):
            means = [total * scale for total in self._slot_sums]
            columns |= both_columns("recompute_ms", self._places, means, self._layers, RECOMPUTE)
        return columns

    def outside_ms(self) -> dict[str, float]:
        """The mean time of the loss, the optimizer and the unattributed rest. One that took none is left out."""
        self._fold()
        outside: dict[str, float] = defaultdict(float)
        for place, total in zip(self._places, self._slot_sums, strict=False):
            if place.layer < 0 and total:
                outside[OUTSIDE_NAMES.get(place.layer, "unattributed")] += total / self.steps / NS_PER_MS
        return dict(outside)
