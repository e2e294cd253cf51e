"""The time pass: each layer's share of real steps, on the host and, with CUDA, on the device."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from math import inf
from operator import sub
from statistics import fmean, median
from time import perf_counter
from typing import Literal

import torch
from torch import nn

from benchsuite.profiler.capture.clock import IN_DATA, IN_PROFILER
from benchsuite.profiler.capture.devices import synchronizer
from benchsuite.profiler.capture.regions import MOST_REGIONS, RegionsOfStep
from benchsuite.profiler.capture.torch_private import kineto, weights
from benchsuite.profiler.capture.tracer import Tracer, unsupported
from benchsuite.profiler.capture.tracker import Tracker
from benchsuite.profiler.capture.tree import Tree
from benchsuite.profiler.passes import compiled
from benchsuite.profiler.passes.before_backward import LossWatch
from benchsuite.profiler.passes.context import Context
from benchsuite.profiler.passes.page_faults import PageFaults
from benchsuite.profiler.scopes import Columns, Scope
from benchsuite.profiler.step_table import Part, Step, StepTable, mean_count
from benchsuite.profiler.trace.events import Trace
from benchsuite.profiler.trace.kernels import Charge, charges, device_time, has_autotuning
from benchsuite.results.profile import ProfileRecord
from benchsuite.results.units import NS_PER_MS

# The columns that a layer has even if its calls could not be seen.
_STRUCTURE = ("path", "type", "params", "self_params")
MAX_NAMED = 5
NEVER_RAN = "The model was never seen running. Call it as model(...), outside a compiled function."


def _kind_of(module: nn.Module) -> str:
    """The module's type. Depthwise and grouped convolutions are separate kinds, because their kernels differ."""
    name = type(module).__name__
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d) and module.groups > 1:
        return f"{'depthwise' if module.groups == module.in_channels else 'grouped'} {name}"
    return name


def parts_of(tree: Tree) -> list[Part]:
    """The path and the kind of each layer."""
    return list(zip(tree.paths, map(_kind_of, tree.modules), strict=True))


def _some(paths: list[str]) -> str:
    rest = f" and {len(paths) - MAX_NAMED} more" * (len(paths) > MAX_NAMED)
    return ", ".join(path or "the model" for path in paths[:MAX_NAMED]) + rest


def _why_no_kernels(tree: Tree, device: torch.device) -> str | None:
    if device.type != "cuda":
        return unsupported(device)
    if len(tree.accelerators) > 1:
        return f"The model is on several devices ({', '.join(map(str, tree.accelerators))})."
    return "torch.profiler is running, and only one can run at a time." if kineto.tracer_is_busy() else None


def _device_ns_by_region(regions: RegionsOfStep, traces: Sequence[tuple[Trace, list[Charge]]]) -> Counter[int]:
    """A kernel counts for each region that was open when it was launched."""
    by_region: Counter[int] = Counter()
    if not regions.marks:
        return by_region
    ns_by_mark: list[int] = []
    for trace, charged in traces:
        first = len(ns_by_mark)
        ns_by_mark += [0] * len(trace.marks)
        for _, launched_ns, share_ns in charged:
            if launched_ns is not None:
                ns_by_mark[first + trace.mark_at(launched_ns)] += share_ns
    for marks, scope_ids in regions.marks:
        by_region.update(dict.fromkeys(scope_ids, sum(ns_by_mark[marks.start : marks.stop])))
    return by_region


def _add_step(table: StepTable, step: Step, regions: RegionsOfStep) -> None:
    table.add(step)
    table.region_calls.update(regions.calls)
    table.region_host_ns.update(regions.host_ns)


class TimePass:
    """Fills a `StepTable` from live steps.

    Inside `attached`, put each step between `begin` and `end`, or give it to `run`.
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
            StepTable(self.tracker.scopes, str(device), fused=self.tracker.graphs.layers_of, keep_rows=keep_steps)
            for _ in range(3)
        )
        self._awaiting_trace: deque[tuple[Step, RegionsOfStep] | Literal["paused", "dropped"]] = deque()
        self._traces_of_step: list[tuple[Trace, list[Charge]]] = []
        self._paused_scope_id = 0
        # The calls in all steps that have ended.
        self._calls: list[int] = []
        self._other_calls: Counter[Scope] = Counter()
        self._loss = LossWatch(self.tracker)
        if device.type == "cpu":  # An accelerator's loss is the time of its kernels.
            self.tracker.modules.on_loss = self._loss.start

    @property
    def table(self) -> StepTable:
        """The steps that count.

        With CUDA, these are the steps with complete traces. If there are none, the incomplete steps are used.
        Likewise, a step in which cuDNN autotunes counts only if all steps do.
        """
        return next((table for table in (self._steady, self._autotuning) if table.steps), self._incomplete)

    @contextmanager
    def attached(self) -> Iterator[None]:
        """A step that is begun and not ended is dropped."""
        with self.tracker.attached():
            try:
                yield
            finally:
                self._loss.stop()
                self._read_trace()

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
        self._loss.stop()
        before, self._calls = self._calls, self.tracker.calls.copy()
        self.steps += 1
        self.last_step_ms = sum(host_ns) / NS_PER_MS
        if self._tree.in_other_threads:
            self._other_calls = self.tracker.threads.calls(self.tracker)
        step = Step([*map(sub, self._calls, before), *self._calls[len(before) :]], host_ns)
        if self._tracer:
            self._awaiting_trace.append((step, self.tracker.regions.step))
            self._tracer.end()
        elif self._untraced:
            self._incomplete.lost = None
            _add_step(self._incomplete, step, self.tracker.regions.step)
        else:
            _add_step(self._steady, step, self.tracker.regions.step)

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
        """A step that was paused has several traces."""
        self._traces_of_step.append((trace, charges(trace)))
        if (ended := self._awaiting_trace.popleft()) == "paused":
            return
        traces, self._traces_of_step = self._traces_of_step, []
        if isinstance(ended, str):
            return
        step, regions = ended
        collectives = self.tracker.communication.scope_ids
        busy, idle = zip(*(device_time(*each, len(step.host_ns), collectives) for each in traces), strict=True)
        device_ns = busy[0] if len(busy) == 1 else list(map(sum, zip(*busy, strict=True)))
        table = self._steady
        if not all(trace.is_complete for trace, _ in traces):
            table = self._incomplete
        elif torch.backends.cudnn.benchmark and any(has_autotuning(trace) for trace, _ in traces):
            table = self._autotuning
        _add_step(table, step._replace(device_ns=device_ns, idle_ns=sum(idle)), regions)
        table.region_device_ns.update(_device_ns_by_region(regions, traces))
        table.kernel_counts.append(sum(len(trace.kernels) for trace, _ in traces))
        for trace, charged in traces:
            if table is not self._incomplete:
                table.activity.add(trace, charged)
            elif trace.covered and table.lost is not None:
                table.lost.update(trace.scope_id_at(launch.start_ns) for launch in trace.lost)
            else:
                table.lost = None

    def step_has_work(self) -> bool:
        return self.tracker.calls != self._calls or self.tracker.threads.calls(self.tracker) != self._other_calls

    @property
    def failure(self) -> str | None:
        """Why some steps are not complete."""
        return self._tracer.failure if self._tracer else self._untraced

    def record(self) -> ProfileRecord:
        unfollowed = self._tree.hide_unfollowed()
        self._read_trace()
        table, columns = self.table, self._columns()
        record = table.record(columns)
        if self.tracker.backward.ran_unfollowed and record.loss_ms:  # This is only the loss's forward.
            record.unattributed_ms, record.loss_ms = (record.unattributed_ms or 0) + record.loss_ms, None
        record.lost_kernels = self._tracer.lost_kernels if self._tracer else None
        record.loader_workers, record.streams_data = self.tracker.loader_workers, self.tracker.streams_data
        if table.rows and table.model_ran:
            record.samples = table.samples()
        record.graph_breaks = compiled.graph_breaks(self._tree, columns["calls"])
        record.notes += [*self._notes_on_steps(), *self._notes_on_modules(unfollowed)]
        return record

    def _columns(self) -> Columns:
        """The table's columns, corrected for the layers whose calls it could not see."""
        tree, tracker = self._tree, self.tracker
        columns = tree.columns() | self.table.columns(len(tree), backward=tracker.backward.ran)
        calls = columns["calls"]
        for scope, count in self._other_calls.items():
            calls[scope.layer] = mean_count(round(calls[scope.layer] * self.steps) + count, self.steps)
        for layer in tree.compiled:  # Inside a graph, a module is not called.
            calls[layer] = calls[layer] or None
        if tree.in_other_threads:
            columns["other_threads"] = [layer in tree.in_other_threads or None for layer in range(len(tree))]
            tracker.threads.clear_unseen(tracker, columns, lambda name: "forward" in name)
        if tree.hidden:
            called = [scope for scope, count in zip(tracker.scopes, self._calls, strict=False) if count]
            unseen = tree.hidden.keys() - {layer for scope in (*called, *self._other_calls) for layer in scope.chain}
            for name in columns.keys() - _STRUCTURE:
                for layer in unseen:
                    columns[name][layer] = None
        return columns

    def _notes_on_steps(self) -> Iterator[str]:
        table = self.table
        if self.tracker.regions.too_many:
            yield f"Only the first {MOST_REGIONS} names of regions were followed."
        if self.failure and table.is_complete:
            yield f"The profile leaves out {self._incomplete.steps} of its {self.steps} steps. {self.failure}"
        elif self.failure and table.lost is None:
            yield f"No kernel times could be read from {self._device}: layers have host times only. {self.failure}"
        elif self.failure:
            yield f"Some layers have no kernel times, and so the step has no total. {self.failure}"
        if table is self._autotuning:
            yield "cuDNN was autotuning in every step, which is in these times. Profile more steps."
        elif left_out := self._autotuning.steps:
            yield f"The profile leaves out {left_out} step(s) in which cuDNN was autotuning."
        if not (table.model_ran or self._other_calls):
            yield NEVER_RAN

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


def run(context: Context) -> None:
    """The profiled steps are consecutive, so work that happens every second step appears in half of them."""
    timing = TimePass(context.tree, context.device, keep_steps=True)
    faults = PageFaults(timing.tracker)
    # Clean steps before and after cancel a steady drift. On CUDA, the memory pass has already run them all.
    context.settle()
    context.time_clean_steps(context.steps // 2)
    with timing.attached():
        are_mixed = False
        while timing.steps < context.steps:
            before = context.unusual_steps
            is_counted = context.device.type == "cpu" and timing.steps == context.steps - 1
            with faults.counting(timing.last_step_ms or inf) if is_counted else nullcontext():
                step_ms = timing.run(context.step, ends=False)
            is_slow = step_ms - timing.tracker.spent_ns[IN_DATA] / NS_PER_MS > context.slow_step_ms
            if (context.unusual_steps == before and not is_slow) or timing.dropped >= context.steps:
                timing.end()
                are_mixed |= context.unusual_steps != before
            else:
                timing.drop()
    context.time_clean_steps(context.steps)
    context.record = record = timing.record()
    faults.add_to(context)
    # The counting pass runs compiled code eagerly, and so sees every call.
    for layer, calls in enumerate(context.counts.calls if context.counts else ()):
        if layer in context.tree.compiled:
            record.layers[layer].calls = calls
    context.tree.grows = False  # The record's layers are final.
    typical = median if context.device.type == "cuda" else fmean  # The first clean step may still capture a CUDA graph.
    record.clean_step_ms = typical(context.clean_ms)
    record.slowdown = record.step_ms / record.clean_step_ms
    context.warnings[:0] = record.notes  # The most important ones come first.
    if are_mixed:
        context.warnings.append("The profiled steps did different work. FLOPs and memory come from the usual step.")
