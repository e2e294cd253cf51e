"""The time pass: each layer's share of real steps, on the host and, with CUDA, on the device."""

from contextlib import ExitStack
from dataclasses import fields
from itertools import pairwise, repeat
from typing import NamedTuple

import torch

from benchsuite.profiler import torch_private
from benchsuite.profiler.devices import synchronizer
from benchsuite.profiler.events import Trace
from benchsuite.profiler.kernels import device_time
from benchsuite.profiler.places import FORWARD, Columns, column
from benchsuite.profiler.tally import Tally
from benchsuite.profiler.tracker import MarkingTracker, Tracker
from benchsuite.profiler.tree import Tree
from benchsuite.results.profile import Layer, PlaceSamples, ProfileRecord, Samples

_FIELDS = [field.name for field in fields(Layer)]
_STRUCTURE = ("path", "type", "params", "self_params")


class _Step(NamedTuple):
    """By slot. `calls` is a running total."""

    calls: list[int]
    host_ns: list[int]
    busy_ns: list[int]
    idle_ns: int


class TimePass:
    """Attach `tracker`, then put each step between `begin` and `end`."""

    def __init__(self, tree: Tree, device: torch.device, *, keep_steps: bool = False) -> None:
        self._tree, self._device = tree, device
        self._synchronize = synchronizer(device)
        self._traces_kernels = (
            device.type == "cuda" and len(tree.accelerators) < 2 and not torch_private.tracer_is_busy()
        )
        self.tracker = MarkingTracker(tree) if self._traces_kernels else Tracker(tree)
        self.tracker.expect_the_usual_calls()
        self._on_host = Tally(self.tracker.places, len(tree))
        self._on_device = Tally(self.tracker.places, len(tree))
        self._saw_kernels = False
        self._tracing = ExitStack()
        self._trace = Trace()
        self._calls: list[int] = []
        self._kept: list[_Step] | None = [] if keep_steps else None

    @property
    def steps(self) -> int:
        return self._on_host.steps

    def begin(self) -> None:
        self._synchronize()
        if self._traces_kernels:
            self._trace = self._tracing.enter_context(torch_private.traced(self._device))
        self.tracker.begin_step()

    def end(self) -> list[int]:
        """Returns each slot's nanoseconds in this step: with CUDA the device's, and none if they cannot be read."""
        self._synchronize()
        spent_ns = self.tracker.end_step()
        self._on_host.add(spent_ns)
        self._calls = self.tracker.calls.copy()
        busy_ns, idle_ns = spent_ns if self._device.type == "cpu" else [], 0
        if self._traces_kernels:
            self._tracing.close()
            busy_ns, idle_ns = device_time(self._trace, len(spent_ns))
            self._on_device.add(busy_ns, idle_ns)
            self._saw_kernels |= bool(self._trace.kernels)
        if self._kept is not None:
            self._kept.append(_Step(self._calls, spent_ns, busy_ns, idle_ns))
        return busy_ns

    def abandon(self) -> None:
        """Drop the step that was begun, if any."""
        self._tracing.close()

    def step_has_work(self) -> bool:
        return self.tracker.calls != self._calls

    def record(self, others: Columns) -> ProfileRecord:
        """The profile, with the columns of the other passes beside the times."""
        backward = self.tracker.saw_backward
        on_host = self._device.type == "cpu"
        tally = self._on_host if on_host else self._on_device if self._saw_kernels else None
        calls = column(self.tracker.places, self._calls, len(self._tree), FORWARD, own=True)
        model_ran = any(calls)
        columns = (others if model_ran else {}) | self._tree.columns()
        columns["calls"] = [n // self.steps if n % self.steps == 0 else n / self.steps for n in calls]
        if model_ran and not on_host:
            columns |= self._on_host.columns(backward=backward, host=True)
        if model_ran and tally:
            columns |= tally.columns(backward=backward)
        whole = tally or self._on_host
        record = ProfileRecord(
            device=str(self._device),
            steps=self.steps,
            step_ms=whole.step_ms,
            step_sd_ms=whole.step_sd_ms,
            layers=self._layers(columns),
        )
        if self._kept and model_ran:
            record.samples = self._samples(self._kept, timed=tally is not None)
        if not on_host:
            record.host_outside_ms = sum(self._on_host.outside_ms().values())
        if tally:
            self._itemise_outside(record, tally.outside_ms() if model_ran else {"unattributed": tally.busy_ms})
        else:
            record.notes.append(f"No kernel times could be read from {self._device}: layers have host times only.")
        if not model_ran:
            record.notes.append(
                "The model was never seen running. Call it as model(...), in this thread, outside a compiled function."
            )
        return record

    def _samples(self, steps: list[_Step], *, timed: bool) -> Samples:
        places = []
        series = list(zip(*steps, strict=True))[:3]
        for slot, place in enumerate(self.tracker.places):
            calls, host_ns, busy_ns = (
                [values[slot] if slot < len(values) else 0 for values in by_step] for by_step in series
            )
            if any(host_ns):
                places.append(
                    PlaceSamples(
                        owner=place.owner,
                        phase=place.phase,
                        chain=list(place.chain),
                        calls=[after - before for before, after in pairwise([0, *calls])],
                        ns=busy_ns if timed else None,
                        host_ns=None if self._device.type == "cpu" else host_ns,
                    )
                )
        step_ns = [sum(step.busy_ns) + step.idle_ns if timed else sum(step.host_ns) for step in steps]
        return Samples(step_ns=step_ns, places=places)

    def _layers(self, columns: Columns) -> list[Layer]:
        called = (place.chain for place, calls in zip(self.tracker.places, self._calls, strict=False) if calls)
        unseen = self._tree.hidden.keys() - set().union(*called) if self._tree.hidden else ()
        # By position: matching some forty keywords for each layer would cost as much as the rest of the analysis.
        layers = list(map(Layer, *(columns.get(name, repeat(None)) for name in _FIELDS)))
        for index in unseen:
            layers[index] = Layer(**{name: columns[name][index] for name in _STRUCTURE})
        return layers

    def _itemise_outside(self, record: ProfileRecord, outside: dict[str, float]) -> None:
        if self.tracker.saw_backward:
            record.loss_ms = outside.pop("loss", None)
        record.optimizer_ms = outside.pop("optimizer", None)
        record.unattributed_ms = sum(outside.values(), 0.0)
        record.outside_ms = (record.loss_ms or 0.0) + (record.optimizer_ms or 0.0) + record.unattributed_ms
        if self._device.type != "cpu":
            record.device_idle_ms = record.step_ms - self._on_device.busy_ms
            record.outside_ms += record.device_idle_ms
