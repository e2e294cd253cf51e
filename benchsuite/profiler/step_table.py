"""The table of steps: the calls, host time and device time of each scope in each step.

A live run, an imported trace and an exported model each fill a `StepTable`. A profile and the typical times of the
layers are computed from it. This file imports no torch.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import fields
from itertools import repeat
from operator import add
from statistics import median, median_low
from typing import NamedTuple

import numpy as np

from benchsuite.profiler.scopes import FORWARD, RECOMPUTE, Columns, Scope, both_columns, column, communication_in
from benchsuite.profiler.trace.kernels import Activity
from benchsuite.results.profile import (
    FUSED,
    REGION,
    Fused,
    Layer,
    Phase,
    ProfileRecord,
    Region,
    Samples,
    ScopeSamples,
)
from benchsuite.results.units import NS_PER_MS

# A layer's path and its kind, or an operator's name twice.
Part = tuple[str, str]
_LAYER_FIELDS = [field.name for field in fields(Layer)]
_SERIES = ("forward", "self_forward", "backward", "self_backward")


class Step(NamedTuple):
    """A row of the table. Each list is indexed by scope id, and lacks the scopes that were made after this step."""

    calls: list[int]
    host_ns: list[int]
    device_ns: list[int] | None = None
    idle_ns: int = 0

    @property
    def own_ns(self) -> list[int]:
        """The times that a profile shows: those of the device, if the step ran on one."""
        return self.host_ns if self.device_ns is None else self.device_ns


class _Totals:
    """The mean and spread of the times of the step and of each layer, over any number of rows, in constant memory.

    Value 0 is the whole step. Each layer then has one value for each of `_SERIES`. The sums are of each row's
    difference from the first row, so the variance has no cancellation error.
    """

    def __init__(self, scopes: Sequence[Scope], steps_per_row: int) -> None:
        self.rows = 0
        self._scopes, self._steps_per_row = scopes, steps_per_row
        self._scope_ns = np.zeros(0)
        # The time of the scope `_sources[i]` is added to the value `_targets[i]`.
        self._sources = self._targets = np.zeros(0, np.intp)
        self._first, self._sums, self._squares = np.zeros((3, 1))

    def add(self, spent_ns: list[int], idle_ns: int = 0) -> None:
        if len(spent_ns) > len(self._scope_ns):
            self._include_scopes(len(spent_ns))
        spent = np.fromiter(spent_ns, float, len(spent_ns))
        self._scope_ns += spent
        values = np.bincount(self._targets, spent[self._sources], len(self._sums)).astype(float, copy=False)
        values[0] = sum(spent_ns) + idle_ns
        if self.rows:
            values -= self._first
            self._sums += values
            self._squares += values * values
        else:
            self._first[:] = values
        self.rows += 1

    def _include_scopes(self, count: int) -> None:
        """New scopes, and their layers, took no time in the rows so far."""
        known = len(self._scope_ns)
        sources: list[int] = []
        layers: list[int] = []
        series: list[int] = []
        for scope_id, (layer, phase, chain) in enumerate(self._scopes[known:count], known):
            if layer >= 0:
                inclusive = 0 if phase == "forward" else 2
                layers += (*chain, layer)
                series += [inclusive] * len(chain) + [inclusive + 1]
                sources += [scope_id] * (len(chain) + 1)
        targets = 1 + len(_SERIES) * np.array(layers, np.intp) + np.array(series, np.intp)
        self._scope_ns = np.concatenate((self._scope_ns, np.zeros(count - known)))
        self._sources = np.concatenate((self._sources, np.array(sources, np.intp)))
        self._targets = np.concatenate((self._targets, targets))
        values = np.zeros((3, 1 + self._targets.max(initial=0)))
        values[:, : len(self._sums)] = self._first, self._sums, self._squares
        self._first, self._sums, self._squares = values

    def means_ms(self) -> list[float]:
        return self._per_step_ms(self._first * self.rows + self._sums)

    def sds_ms(self) -> list[float] | None:
        if self.rows < 2 or self._steps_per_row > 1:
            return None
        variances = (self._squares - self._sums * self._sums / self.rows) / (self.rows - 1)
        return (np.sqrt(variances) / NS_PER_MS).tolist()  # type: ignore[no-any-return]

    def scope_ms(self) -> list[float]:
        return self._per_step_ms(self._scope_ns)

    def _per_step_ms(self, totals_ns: np.ndarray) -> list[float]:
        return (totals_ns / (self.rows * self._steps_per_row) / NS_PER_MS).tolist()  # type: ignore[no-any-return]

    def outside_ms(self) -> dict[str, float]:
        """The mean time of each owner outside the model. Times of 0 are left out."""
        outside: dict[str, float] = defaultdict(float)
        for scope, ms in zip(self._scopes, self.scope_ms(), strict=False):
            if scope.layer < 0 and ms:
                outside[str(scope.owner)] += ms
        return dict(outside)


class StepTable:
    """Add a `Step` for each step. Then `columns` gives the layers' values, and `record` makes a profile from them.

    `scopes` and `fused` may grow between steps. `fused` has the layers of each scope whose calls are compiled kernels
    or an exported model's nodes. If only the sum of several steps is known, a row holds `steps_per_row` steps.
    Without `keep_rows`, the table's memory does not grow with the steps.
    """

    def __init__(
        self,
        scopes: Sequence[Scope],
        device: str,
        *,
        fused: Mapping[int, tuple[int, ...]] | None = None,
        steps_per_row: int = 1,
        keep_rows: bool = False,
    ) -> None:
        self.scopes, self.device = scopes, device
        self.steps = 0
        self.rows: list[Step] = []
        # The scopes whose device times are not known. None means all scopes.
        self.lost: set[int] | None = set()
        # By the scope id of each region. These times include the layers and other regions inside it.
        self.region_calls: Counter[int] = Counter()
        self.region_host_ns: Counter[int] = Counter()
        self.region_device_ns: Counter[int] = Counter()
        self.activity = Activity()
        self.kernel_counts: list[int] = []
        self._fused = {} if fused is None else fused
        self._steps_per_row, self._keep_rows = steps_per_row, keep_rows
        self._on_host = device.partition(":")[0] == "cpu"
        self._calls: list[int] = []
        self._host = _Totals(scopes, steps_per_row)
        self._own = self._host if self._on_host else _Totals(scopes, steps_per_row)

    def add(self, step: Step) -> None:
        self.steps += self._steps_per_row
        self._calls = [*map(add, self._calls, step.calls), *step.calls[len(self._calls) :]]
        self._host.add(step.host_ns)
        if step.device_ns is not None:
            self._own.add(step.device_ns, step.idle_ns)
        if self._keep_rows:
            self.rows.append(step)

    @property
    def is_complete(self) -> bool:
        """Whether the time of every scope is known."""
        return self.lost == set()

    @property
    def model_ran(self) -> bool:
        called = (scope for scope, calls in zip(self.scopes, self._calls, strict=False) if calls)
        return any(scope.layer >= 0 and scope.phase == "forward" for scope in called)

    def columns(self, layers: int, *, backward: bool) -> Columns:
        """The calls and times of each layer. There are no times if the model never ran."""
        module_calls = [0 if scope_id in self._fused else calls for scope_id, calls in enumerate(self._calls)]
        calls = column(self.scopes, module_calls, layers, FORWARD, own=True)
        columns: Columns = {"calls": [mean_count(total, self.steps) for total in calls]}
        if not self.model_ran:
            return columns

        def by_series(name: str, values: list[float]) -> Columns:
            values = values[1:] + [0.0] * (1 + len(_SERIES) * layers - len(values))
            shown = _SERIES if backward else _SERIES[:2]
            return {name.format(series): values[number :: len(_SERIES)] for number, series in enumerate(shown)}

        if not self._on_host:
            columns |= by_series("host_{}_ms", self._host.means_ms())
        if self.lost is None:
            return columns
        times = by_series("{}_ms", self._own.means_ms())
        if sds_ms := self._own.sds_ms():
            times |= by_series("{}_sd_ms", sds_ms)
        if any(scope.phase == "recompute" for scope in self.scopes):
            times |= both_columns("recompute_ms", self.scopes, self._own.scope_ms(), layers, RECOMPUTE)
        # If one of its kernels was lost, a layer has no time, and neither have its callers.
        for layer, _, chain in map(self.scopes.__getitem__, self.lost):
            for name, values in times.items():
                for member in (layer,) if name.startswith("self_") and layer >= 0 else chain:
                    values[member] = None
        return columns | times

    def record(self, columns: Columns) -> ProfileRecord:
        """Make the profile. `columns` has those of this table, and at least the layers' paths and types."""
        whole = self._own if self.is_complete else self._host
        sds_ms = whole.sds_ms()
        on_host, outside = self._host.outside_ms(), self._own.outside_ms() if self.is_complete else None
        record = ProfileRecord(
            device=self.device,
            steps=self.steps,
            step_ms=whole.means_ms()[0],
            step_sd_ms=sds_ms[0] if sds_ms else None,
            layers=layers_of(columns),
            host_outside_ms=None if self._on_host else sum(on_host.values()),
            data_ms=on_host.get("data"),
            regions=self._regions(outside),
        )
        if outside is not None:
            self._itemise_outside(record, outside)
        self._add_fused(record)
        return record

    def _regions(self, outside: dict[str, float] | None) -> list[Region]:
        regions = []
        for scope_id in sorted(+self.region_host_ns):
            owner = str(self.scopes[scope_id].owner)
            host_ms = self.region_host_ns[scope_id] / self.steps / NS_PER_MS
            device_ms = None if outside is None else self.region_device_ns[scope_id] / self.steps / NS_PER_MS
            regions.append(
                Region(
                    name=owner.removeprefix(REGION),
                    calls=self.region_calls[scope_id] / self.steps,
                    ms=host_ms if self._on_host else device_ms,
                    self_ms=None if outside is None else outside.get(owner, 0.0),
                    host_ms=None if self._on_host else host_ms,
                )
            )
        return regions

    def _itemise_outside(self, record: ProfileRecord, outside: dict[str, float]) -> None:
        record.loss_ms, record.optimizer_ms = outside.get("loss"), outside.get("optimizer")
        record.communication_ms = communication_in(outside)
        itemised, scope_ms = record.outside_parts, self._own.scope_ms()
        record.unattributed_ms = sum((ms for name, ms in outside.items() if name not in itemised), 0.0)
        if not self.model_ran:  # No layer has a time, although a parameter's gradient may have taken some.
            record.unattributed_ms += sum(
                ms for scope, ms in zip(self.scopes, scope_ms, strict=False) if scope.layer >= 0
            )
        if not self._on_host:
            record.device_idle_ms = max(record.step_ms - sum(scope_ms), 0.0)
            record.idle_ms_by_cause = self.activity.idle_ms_by_cause(self.scopes, self.steps, record.device_idle_ms)
            record.kernel_launches = round(median_low(self.kernel_counts) / self._steps_per_row)
            record.device_activity = self.activity.by_owner(self.scopes, self.steps)
        record.outside_ms = sum(record.outside_parts.values())

    def _add_fused(self, record: ProfileRecord) -> None:
        groups: dict[tuple[int, Phase, tuple[int, ...]], list[int]] = defaultdict(list)
        for scope_id, layers in self._fused.items():
            if len(layers) > 1 and _value_at(self._calls, scope_id):
                groups[self.scopes[scope_id].layer, self.scopes[scope_id].phase, layers].append(scope_id)
        if not groups:
            return
        scope_ms = self._own.scope_ms() if self.is_complete else None
        for (owner, phase, layers), scope_ids in groups.items():
            calls = sum(self._calls[scope_id] for scope_id in scope_ids) / self.steps
            ms = sum(scope_ms[scope_id] for scope_id in scope_ids) if scope_ms else None
            record.fused.append(Fused(owner=owner, phase=phase, layers=list(layers), calls=calls, ms=ms))
            for layer in (owner, *layers):
                record.layers[layer].fused = True
        record.fused.sort(key=lambda group: -(group.ms or 0.0))
        times = [name for name in _LAYER_FIELDS if name.endswith("_ms")]
        for row in record.layers:
            if row.fused and row.total_ms == 0:  # All its work is in another row's time, so 0 would be wrong.
                for name in times:
                    setattr(row, name, None)

    def samples(self) -> Samples:
        """The kept rows, in the form that a result stores."""
        places = []
        series = list(zip(*((row.calls, row.host_ns, row.own_ns) for row in self.rows), strict=True))
        for scope_id, scope in enumerate(self.scopes):
            calls, host_ns, own_ns = ([_value_at(values, scope_id) for values in by_row] for by_row in series)
            if any(host_ns) or any(own_ns):
                places.append(
                    ScopeSamples(
                        owner=scope.owner,
                        phase=scope.phase,
                        chain=list(scope.chain),
                        calls=[0] * len(calls) if scope_id in self._fused else calls,
                        ns=None if self.lost is None or scope_id in self.lost else own_ns,
                        host_ns=None if self._on_host else host_ns,
                    )
                )
        step_ns = [sum(row.own_ns) + row.idle_ns if self.is_complete else sum(row.host_ns) for row in self.rows]
        return Samples(step_ns=step_ns, places=places)

    def parts_by_step(self, layers: Sequence[Part]) -> list[Counter[Part]]:
        """The own nanoseconds of each layer and of each owner outside the model, in each kept row."""
        if not self.is_complete:
            return []
        has_fused = {self.scopes[scope_id].layer for scope_id, members in self._fused.items() if len(members) > 1}
        parts = []
        for scope in self.scopes:
            path, kind = layers[scope.layer] if scope.layer >= 0 else (f"({scope.owner})", f"({scope.owner})")
            parts.append((path, kind + FUSED if scope.layer in has_fused else kind))
        steps = []
        for row in self.rows:
            spent_ns: Counter[Part] = Counter()
            for part, own_ns in zip(parts, row.own_ns, strict=False):
                spent_ns[part] += own_ns // self._steps_per_row
            steps.append(+spent_ns)
        return steps


def typical_times(steps: Sequence[Counter[Part]]) -> dict[str, tuple[str, float]]:
    """Map the name of each part to its kind and its typical time in ms. `steps` has the nanoseconds in each step.

    The time is the part's median share of a step, multiplied by the median step time. The median share is not
    changed by a stall in one part of one step, or by a busy machine that slows all parts for several steps.
    """
    totals = [(step, step.total()) for step in steps if step]
    step_ms = median(total_ns for _, total_ns in totals) / NS_PER_MS if totals else 0.0
    times = {}
    for name, kind in dict.fromkeys(part for step in steps for part in step):
        share = median(step[name, kind] / total_ns for step, total_ns in totals)
        times[name] = kind, round(share * step_ms, 6)
    return times


def layers_of(columns: Columns) -> list[Layer]:
    # Positional arguments: about forty keywords for each layer would double the time of the analysis.
    return list(map(Layer, *(columns.get(name, repeat(None)) for name in _LAYER_FIELDS)))


def mean_count(total: int, steps: int) -> int | float:
    """The mean for a step, as an int if it is a whole number."""
    return total // steps if total % steps == 0 else total / steps


def _value_at(values: list[int], scope_id: int) -> int:
    return values[scope_id] if scope_id < len(values) else 0
