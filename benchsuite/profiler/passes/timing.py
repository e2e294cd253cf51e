"""The time pass: each layer's share of real steps, on the host and, with CUDA, on the device."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from itertools import repeat
from statistics import fmean, median, median_low
from time import perf_counter
from typing import Literal, NamedTuple

import torch

from benchsuite.profiler.capture.clock import IN_LOSS, IN_PROFILER
from benchsuite.profiler.capture.devices import synchronizer
from benchsuite.profiler.capture.outside.regions import MOST_REGIONS, RegionsOfStep
from benchsuite.profiler.capture.torch_private import kineto, weights
from benchsuite.profiler.capture.tracer import Tracer, unsupported
from benchsuite.profiler.capture.tracker import Tracker
from benchsuite.profiler.capture.tree import Tree
from benchsuite.profiler.passes import compiled
from benchsuite.profiler.passes.before_backward import LossWatch
from benchsuite.profiler.passes.context import Context
from benchsuite.profiler.passes.region_totals import RegionTotals
from benchsuite.profiler.passes.totals import Totals
from benchsuite.profiler.scopes import FORWARD, Columns, Scope, column, communication_in
from benchsuite.profiler.trace.activity import Activity, has_autotuning
from benchsuite.profiler.trace.events import Trace
from benchsuite.profiler.trace.kernels import Charge, charges, device_time
from benchsuite.results.profile import REGION, Layer, ProfileRecord, Samples, ScopeSamples
from benchsuite.results.units import NS_PER_MS

_FIELDS = [field.name for field in fields(Layer)]
_STRUCTURE = ("path", "type", "params", "self_params")
MAX_NAMED = 5
NEVER_RAN = "The model was never seen running. Call it as model(...), outside a compiled function."


class _Step(NamedTuple):
    """Each list is indexed by scope id. The calls are running totals."""

    calls_before: list[int]
    calls: list[int]
    host_ns: list[int]
    busy_ns: list[int]
    regions: RegionsOfStep
    idle_ns: int = 0


class _Steps:
    """Totals over several steps. `lost` has the scopes whose device times are unknown. None means all scopes."""

    def __init__(self, scopes: list[Scope], layers: int, *, keep_steps: bool) -> None:
        self.on_host, self.on_device = Totals(scopes, layers), Totals(scopes, layers)
        self.regions, self.activity = RegionTotals(), Activity()
        self.kernel_counts: list[int] = []
        self.kept: list[_Step] | None = [] if keep_steps else None
        self.lost: set[int] | None = set()

    def add(self, step: _Step) -> None:
        self.on_host.add(step.host_ns)
        self.regions.add(step.regions)
        if self.kept is not None:
            self.kept.append(step)


def _some(paths: list[str]) -> str:
    rest = f" and {len(paths) - MAX_NAMED} more" * (len(paths) > MAX_NAMED)
    return ", ".join(path or "the model" for path in paths[:MAX_NAMED]) + rest


def _why_no_kernels(tree: Tree, device: torch.device) -> str | None:
    if device.type != "cuda":
        return unsupported(device)
    if len(tree.accelerators) > 1:
        return f"The model is on several devices ({', '.join(map(str, tree.accelerators))})."
    return "torch.profiler is running, and only one can run at a time." if kineto.tracer_is_busy() else None


class TimePass:
    """Inside `attached`, put each step between `begin` and `end`, or give it to `run`.

    With CUDA, only steps with complete traces count. If there are none, the incomplete steps are used. Likewise,
    a step in which cuDNN autotunes counts only if all steps do.
    """

    def __init__(self, tree: Tree, device: torch.device, *, keep_steps: bool = False) -> None:
        self.steps = self.dropped = 0
        # The latest step's time on the host.
        self.last_step_ms = 0.0
        self._tree, self._device = tree, device
        self._untraced = _why_no_kernels(tree, device)
        traces_kernels = device.type == "cuda" and not self._untraced
        self._tracer = Tracer(device, self._add_trace, operators=False) if traces_kernels else None
        self._wait = self._tracer.wait if self._tracer else synchronizer(device)
        self.tracker = Tracker(tree, self._tracer.mark if self._tracer else None, kernels=True)
        self.tracker.modules.prepare_child_scopes()
        self._steady, self._autotuning, self._incomplete = (
            _Steps(self.tracker.scopes, len(tree), keep_steps=keep_steps) for _ in range(3)
        )
        self._incomplete.lost = set() if self._tracer else None
        self._awaiting_trace: deque[_Step | Literal["paused", "dropped"]] = deque()
        self._traces_of_step: list[tuple[Trace, list[Charge]]] = []
        self._paused_scope_id = 0
        self._calls: list[int] = []
        self._other_calls: Counter[Scope] = Counter()
        self._layer_count = len(tree)
        self._loss = LossWatch(self.tracker)
        if device.type == "cpu":  # An accelerator's loss is the time of its kernels.
            self.tracker.modules.on_loss = self._loss.start

    @property
    def _complete(self) -> _Steps:
        return self._autotuning if self._autotuning.on_host.steps and not self._steady.on_host.steps else self._steady

    @contextmanager
    def attached(self) -> Iterator[None]:
        """A step that is begun and not ended is dropped."""
        with self.tracker.attached():
            try:
                yield
            finally:
                self._loss.stop()
                self._include_new_layers()
                self._read_trace()

    def _include_new_layers(self) -> None:
        if len(self._tree.modules) > self._layer_count:
            self._layer_count = len(self._tree)
            for steps in (self._steady, self._autotuning, self._incomplete):
                steps.on_host.include_layers(self._layer_count)
                steps.on_device.include_layers(self._layer_count)

    def _read_trace(self) -> None:
        if self._tracer:
            self._tracer.close()

    def _begin_trace(self) -> None:
        if self._tracer:
            self._tracer.begin()
        else:
            self._wait()

    def begin(self) -> None:
        self._begin_trace()
        self.tracker.begin_step()

    def pause(self) -> None:
        """Leave the time until `resume` out of the running step. Meanwhile, the pass need not be attached."""
        self._wait()
        self.tracker.regions.count_open()
        self._paused_scope_id = self.tracker.scope_id
        self.tracker.switch(IN_PROFILER)
        if self._tracer:
            self._awaiting_trace.append("paused")
            self._tracer.end()

    def resume(self) -> None:
        self._begin_trace()
        self.tracker.switch(self._paused_scope_id)

    def end(self) -> None:
        self._wait()
        host_ns = self.tracker.end_step()
        before, self._calls = self._calls, self.tracker.calls.copy()
        self.steps += 1
        self.last_step_ms = sum(host_ns) / NS_PER_MS
        self._include_new_layers()
        self._loss.end_step(host_ns[IN_LOSS])
        if self._tree.in_other_threads:
            self._other_calls = self.tracker.threads.calls(self.tracker)
        step = _Step(before, self._calls, host_ns, [], self.tracker.regions.step)
        if self._tracer:
            self._awaiting_trace.append(step)
            self._tracer.end()
        elif self._untraced:
            self._incomplete.add(step)
        else:
            self._steady.add(step._replace(busy_ns=host_ns))

    def run(self, step: Callable[[], object], *, ends: bool = True) -> float:
        """One step. Returns its milliseconds on the wall clock. Without `ends`, call `end` or `drop` next."""
        self.begin()
        started = perf_counter()
        step()
        self._wait()
        elapsed_ms = 1000 * (perf_counter() - started)
        if ends:
            self.end()
        return elapsed_ms

    def drop(self) -> None:
        """End the step, and do not count it."""
        self.tracker.end_step()
        self._loss.stop()
        self.dropped += 1
        calls = self.tracker.calls
        calls[:] = self._calls + [0] * (len(calls) - len(self._calls))
        if self._tracer:
            self._awaiting_trace.append("dropped")
            self._tracer.end()

    def _add_trace(self, trace: Trace) -> None:
        self._traces_of_step.append((trace, charges(trace)))
        if (step := self._awaiting_trace.popleft()) == "paused":
            return
        traces, self._traces_of_step = self._traces_of_step, []
        if isinstance(step, str):
            return
        collectives = self.tracker.communication.scope_ids
        busy, idle = zip(*(device_time(*each, len(step.host_ns), collectives) for each in traces), strict=True)
        busy_ns, idle_ns = busy[0] if len(busy) == 1 else list(map(sum, zip(*busy, strict=True))), sum(idle)
        totals = self._steady
        if not all(trace.is_complete for trace, _ in traces):
            totals = self._incomplete
        elif torch.backends.cudnn.benchmark and any(has_autotuning(trace) for trace, _ in traces):
            totals = self._autotuning
        totals.add(step._replace(busy_ns=busy_ns, idle_ns=idle_ns))
        totals.on_device.add(busy_ns, idle_ns)
        totals.regions.add_kernels(step.regions, traces)
        if totals is not self._incomplete:
            totals.activity.steps += 1
            totals.kernel_counts.append(sum(len(trace.kernels) for trace, _ in traces))
        for trace, charged in traces:
            if totals is not self._incomplete:
                totals.activity.add(trace, charged)
            elif trace.covered and totals.lost is not None:
                totals.lost.update(trace.scope_id_at(launch.start_ns) for launch in trace.lost)
            else:
                totals.lost = None

    def step_has_work(self) -> bool:
        return self.tracker.calls != self._calls or self.tracker.threads.calls(self.tracker) != self._other_calls

    @property
    def own_ns(self) -> list[list[int]]:
        """The nanoseconds of each scope in each complete step that was kept. With CUDA, these are device times."""
        return [step.busy_ns for step in self._complete.kept or ()]

    @property
    def host_ns(self) -> list[list[int]]:
        """Like `own_ns`, but always on the host."""
        return [step.host_ns for step in self._complete.kept or ()]

    @property
    def failure(self) -> str | None:
        """Why some steps are not complete."""
        return self._tracer.failure if self._tracer else self._untraced

    def record(self) -> ProfileRecord:
        unfollowed, in_kernels = self._tree.hide_unfollowed(), self.tracker.graphs.layers_of
        self._include_new_layers()
        self._read_trace()
        backward, on_host = self.tracker.backward.ran, self._device.type == "cpu"
        totals = self._complete if self._complete.on_host.steps else self._incomplete
        timed = totals.on_host if on_host else totals.on_device
        calls = column(self.tracker.scopes, self._calls, len(self._tree), FORWARD, own=True)
        model_ran = any(calls)
        for scope_id in in_kernels:  # These count kernels.
            if (scope := self.tracker.scopes[scope_id]).phase == "forward" and scope_id < len(self._calls):
                calls[scope.layer] -= self._calls[scope_id]
        for scope, count in self._other_calls.items():
            calls[scope.layer] += count
        columns = self._tree.columns()
        columns["calls"] = [n // self.steps if n % self.steps == 0 else n / self.steps for n in calls]
        for layer in self._tree.compiled:  # Inside a graph, a module is not called.
            columns["calls"][layer] = columns["calls"][layer] or None
        if model_ran and not on_host:
            columns |= totals.on_host.columns(backward=backward, host=True)
        if model_ran and totals.lost is not None:
            columns |= self._without(totals.lost, timed.columns(backward=backward))
        if in_other_threads := self._tree.in_other_threads:
            columns["other_threads"] = [layer in in_other_threads or None for layer in range(len(calls))]
            self.tracker.threads.clear_unseen(self.tracker, columns, lambda name: "forward" in name)
        whole = timed if totals is self._complete else totals.on_host
        record = ProfileRecord(
            device=str(self._device),
            steps=whole.steps,
            step_ms=whole.step_ms,
            step_sd_ms=whole.step_sd_ms,
            layers=self._layers(columns),
            lost_kernels=self._tracer.lost_kernels if self._tracer else None,
        )
        if totals.kept and model_ran:
            record.samples = self._samples(totals.kept, totals.lost)
        if not on_host:
            record.host_outside_ms = sum(totals.on_host.outside_ms().values())
        outside = timed.outside_ms() if totals is self._complete else None
        scope_ids, record.loader_workers = self.tracker.regions.scope_ids, self.tracker.loader_workers
        record.regions = totals.regions.regions(scope_ids, whole.steps, outside, on_host=on_host)
        if record.loader_workers is not None:
            record.data_ms = totals.on_host.outside_ms().get("data")
        if outside is not None:
            if not model_ran:
                named = {name: ms for name, ms in outside.items() if name == "data" or name.startswith(REGION)}
                outside = named | {"unattributed": timed.busy_ms - sum(named.values())}
            self._itemise_outside(record, outside)
        if self.tracker.regions.too_many:
            record.notes.append(f"Only the first {MOST_REGIONS} names of regions were followed.")
        if self.failure:
            record.notes.append(f"{self._what_is_missing(totals)} {self.failure}")
        if totals is self._autotuning:
            record.notes.append("cuDNN was autotuning in every step, which is in these times. Profile more steps.")
        elif left_out := self._autotuning.on_host.steps:
            record.notes.append(f"The profile leaves out {left_out} step(s) in which cuDNN was autotuning.")
        if in_kernels:
            own_ms = timed.scope_ms if totals is self._complete else []
            kernels = [
                (
                    self.tracker.scopes[at],
                    layers,
                    self._calls[at] / self.steps,
                    own_ms[at] if at < len(own_ms) else None,
                )
                for at, layers in in_kernels.items()
                if at < len(self._calls)
            ]
            compiled.add_fused(record, kernels)
        record.graph_breaks = compiled.graph_breaks(self._tree, dict(enumerate(calls)))
        if not (model_ran or any(calls)):
            record.notes.append(NEVER_RAN)
        record.notes += self._notes_on_modules(unfollowed)
        return record

    def _notes_on_modules(self, unfollowed: list[str]) -> Iterator[str]:
        tree = self._tree
        if layers := sorted(tree.in_other_threads):
            callers = {parent for layer in layers for parent in tree.parents[layer][:1]}
            yield (
                f"Other threads did work for {_some([tree.paths[layer] for layer in layers if layer not in callers])}."
                " For these layers and their parents, FLOPs, times and memory are lower bounds. Times, memory and"
                " operators come only from the profiled thread, where a wait counts for the layer that waits."
            )
        if unfollowed:
            yield (
                f"The model built or replaced {_some(unfollowed)} while it was profiled. Any work in these modules"
                " counts for their callers."
            )
        if frozen := [tree.paths[layer] for layer in tree.opaque if weights.is_frozen(tree.modules[layer])]:
            yield f"The weights of {_some(frozen)} are frozen into constants, so they are not counted as parameters."

    def _what_is_missing(self, totals: _Steps) -> str:
        if totals is self._complete:
            return f"The profile leaves out {self._incomplete.on_host.steps} of its {self.steps} steps."
        if totals.lost is None:
            return f"No kernel times could be read from {self._device}: layers have host times only."
        return "Some layers have no kernel times, and so the step has no total."

    def _without(self, lost: set[int], columns: Columns) -> Columns:
        """Set a time to None if one of its kernels was lost, both for the layer and for its callers."""
        for layer, _, chain in map(self.tracker.scopes.__getitem__, lost):
            for name, values in columns.items():
                for member in (layer,) if name.startswith("self_") and layer >= 0 else chain:
                    values[member] = None
        return columns

    def _samples(self, steps: list[_Step], lost: set[int] | None) -> Samples:
        scopes = []
        series = list(zip(*steps, strict=True))[:4]
        for scope_id, scope in enumerate(self.tracker.scopes):
            calls_before, calls, host_ns, busy_ns = (
                [values[scope_id] if scope_id < len(values) else 0 for values in by_step] for by_step in series
            )
            if any(host_ns) or any(busy_ns):
                scopes.append(
                    ScopeSamples(
                        owner=scope.owner,
                        phase=scope.phase,
                        chain=list(scope.chain),
                        calls=[
                            (after - before) * (scope_id not in self.tracker.graphs.layers_of)
                            for before, after in zip(calls_before, calls, strict=True)
                        ],
                        ns=None if lost is None or scope_id in lost else busy_ns,
                        host_ns=None if self._device.type == "cpu" else host_ns,
                    )
                )
        step_ns = [sum(step.busy_ns) + step.idle_ns if lost == set() else sum(step.host_ns) for step in steps]
        return Samples(step_ns=step_ns, places=scopes)

    def _layers(self, columns: Columns) -> list[Layer]:
        called = (scope.chain for scope, calls in zip(self.tracker.scopes, self._calls, strict=False) if calls)
        unseen = (
            self._tree.hidden.keys() - set().union(*called, *(s.chain for s in self._other_calls))
            if self._tree.hidden
            else ()
        )
        # Positional arguments: about forty keywords for each layer would double the time of the analysis.
        layers = list(map(Layer, *(columns.get(name, repeat(None)) for name in _FIELDS)))
        for index in unseen:
            layers[index] = Layer(**{name: columns[name][index] for name in _STRUCTURE})
        return layers

    def _itemise_outside(self, record: ProfileRecord, outside: dict[str, float]) -> None:
        if self.tracker.backward.ran:
            record.loss_ms = outside.pop("loss", None)
        record.optimizer_ms = outside.pop("optimizer", None)
        record.communication_ms = communication_in(outside)
        itemised = record.outside_parts
        record.unattributed_ms = sum((ms for name, ms in outside.items() if name not in itemised), 0.0)
        record.outside_ms = sum(record.outside_parts.values())
        if self._device.type != "cpu":
            record.device_idle_ms = max(record.step_ms - self._complete.on_device.busy_ms, 0.0)
            record.kernel_launches = median_low(counts) if (counts := self._complete.kernel_counts) else None
            record.device_activity = self._complete.activity.by_owner(self.tracker.scopes)
            record.outside_ms += record.device_idle_ms


def run(context: Context) -> None:
    """The profiled steps are consecutive, so work that happens every second step appears in half of them."""
    timing = TimePass(context.tree, context.device, keep_steps=True)
    # Clean steps before and after cancel a steady drift. On CUDA, the memory pass has already run them all.
    context.settle()
    context.time_clean_steps(context.steps // 2)
    with timing.attached():
        profiled_ms, are_mixed = [], False
        while timing.steps < context.steps:
            before = context.unusual_steps
            step_ms = timing.run(context.step, ends=False)
            if context.unusual_steps == before or timing.dropped >= context.steps:
                timing.end()
                are_mixed |= context.unusual_steps != before
                profiled_ms.append(step_ms)
            else:
                timing.drop()
    context.time_clean_steps(context.steps)
    context.record = record = timing.record()
    # The counting pass runs compiled code eagerly, and so sees every call.
    for layer, calls in enumerate(context.counts.calls if context.counts else ()):
        if layer in context.tree.compiled:
            record.layers[layer].calls = calls
    context.tree.grows = False  # The record's layers are final.
    typical = median if context.device.type == "cuda" else fmean  # The first clean step may still capture a CUDA graph.
    record.clean_step_ms, record.slowdown = median(context.clean_ms), typical(profiled_ms) / typical(context.clean_ms)
    context.warnings[:0] = record.notes  # The most important ones come first.
    if are_mixed:
        context.warnings.append("The profiled steps did different work. FLOPs and memory come from the usual step.")
