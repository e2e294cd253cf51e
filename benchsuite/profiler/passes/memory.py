"""The memory pass: what each layer allocates and saves for backward, its peak, and what is alive at the step's."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import chain
from weakref import WeakValueDictionary

import torch

from benchsuite.profiler.capture.graph_pools import add_graph_pools, watch_replays
from benchsuite.profiler.capture.torch_private import kineto, table, weights
from benchsuite.profiler.capture.torch_private.hooks import hidden_from_dynamo
from benchsuite.profiler.capture.tracker import Tracker
from benchsuite.profiler.capture.tree import Tree
from benchsuite.profiler.memory.blocks import Block, highest, levels_by_kind
from benchsuite.profiler.memory.traced import ClaimingTracker, replay
from benchsuite.profiler.passes.context import Context
from benchsuite.profiler.scopes import FORWARD, Columns, both_columns
from benchsuite.profiler.trace.memory import StepMemory, memory_columns, memory_curve, step_peak_bytes

Step = Callable[[], object]


class SavedTensors(torch.autograd.graph.saved_tensors_hooks):
    """One pair of hooks for the whole step. A pair for each module would disable checkpointing.

    A storage counts once, for the first layer that saves it. Weights and buffers do not count.
    """

    def __init__(self, tracker: Tracker) -> None:
        table.TENSORS.require()
        super().__init__(self._pack, self._unpack)
        self.bytes_by_scope: Counter[int] = Counter()
        self._tracker = tracker
        self._seen: WeakValueDictionary[int, torch.UntypedStorage] = WeakValueDictionary()
        # For each of those storages: the bytes of each slice that was counted, by its start.
        self._slices: dict[int, dict[int, int]] = {}
        self._leave_out_weights(0, recurse=True)

    def _leave_out_weights(self, layer: int, *, recurse: bool) -> None:
        module = self._tracker.tree.modules[layer]
        for tensor in chain(module.parameters(recurse), module.buffers(recurse)):
            self._new_bytes(tensor)

    def _new_bytes(self, tensor: torch.Tensor) -> int:
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_mkldnn or weights.is_fake(type(tensor)):
            return 0
        if weights.is_sparse(tensor):
            return self._new_bytes(weights.sparse_parts(tensor)[0])
        if tensor.layout == torch.jagged:
            return self._new_bytes(tensor.detach().values())
        if (inner := weights.inner_tensors(tensor)) is not None:
            return sum(map(self._new_bytes, inner))
        storage = tensor.untyped_storage()
        if id(storage) not in self._seen:
            self._seen[id(storage)], self._slices[id(storage)] = storage, {}
        slices, whole = self._slices[id(storage)], storage.nbytes()
        before = min(sum(slices.values()), whole)
        if before == whole or tensor.requires_grad or tensor.is_nested:
            slices[0] = whole
        else:  # A batch that is a slice of the whole dataset does not keep the rest alive.
            start = int(tensor.storage_offset())
            slices[start] = max(slices.get(start, 0), tensor.numel() * tensor.element_size())
        return min(sum(slices.values()), whole) - before

    @hidden_from_dynamo(callees=True)
    def _pack(self, tensor: torch.Tensor) -> torch.Tensor:
        # A weight can appear during the step. For example, FSDP gathers it just before the layer runs.
        self._leave_out_weights(max(self._tracker.scope.layer, 0), recurse=False)
        is_weight = isinstance(weights.base_of(tensor), torch.nn.Parameter)
        self.bytes_by_scope[self._tracker.scope_id] += 0 if is_weight else self._new_bytes(tensor)
        # Without detach, a saved output would refer to its own node and never be freed.
        return tensor.detach()

    @hidden_from_dynamo(callees=True)
    def _unpack(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor


def measure_memory(
    tree: Tree,
    step: Step,
    device: torch.device,
    *,
    with_saved: bool = True,
    batch: object = None,
    ends_at_call: bool = False,
) -> StepMemory:
    """Run two steps, and measure the memory of each layer and of the whole step in the second.

    The first step is needed because torch knows a freed block's size only if a trace saw its allocation. The
    saved tensors are counted in the first step, because their hooks could change when memory is freed.
    """
    # Each event of a trace takes kilobytes. So operators are left out, and each step has a trace of its own.
    only_marks = device.type == "cpu" and table.LIGHT_TRACES.check()
    with_peak = table.ADDRESSES.check()
    traced = partial(kineto.traced, device, memory=True, only_ranges=only_marks, addresses=with_peak)
    tracker = ClaimingTracker(tree, kineto.leave_range_mark if only_marks else kineto.leave_mark, device, batch)
    tracker.ends_at_call = ends_at_call
    alive: dict[int, Block] = {}
    with tracker.attached(), watch_replays(lambda: tracker.scope_id) as replays:
        with traced() as trace:
            tracker.begin_step()
            columns = _saved_columns(tracker, step, with_saved=with_saved)
        replay(trace, tracker, alive)
        alive = tracker.blocks_between_steps(alive)
        with traced() as trace:
            tracker.begin_step()
            step()
            tracker.note_held()
            tracker.end_step()
    if not trace.allocations and not replays and device.type != "cpu":
        return StepMemory(columns)  # This device's allocator does not report to the trace.
    trace.allocations = [event for event in trace.allocations if event.start_ns >= trace.marks[0].start_ns]
    columns = {name: values + [0] * (len(tree) - len(values)) for name, values in columns.items()}  # Newer layers.
    columns |= memory_columns(trace, tracker.scopes, len(tree), tracker.called_layers)
    tracker.threads.clear_unseen(tracker, columns, lambda name: "backward" not in name)
    # Compiled code plans its buffers for a whole graph.
    for layer in tree.compiled - {layer for scope in tracker.called_scopes for layer in scope.chain}:
        for values in columns.values():
            values[layer] = None
    events = replay(trace, tracker, alive) if with_peak else []
    paths = dict(zip(map(id, tree.modules), tree.paths, strict=True))
    start = len(events) - len(trace.allocations)
    curve = memory_curve(trace, tracker.scopes, partial(levels_by_kind, events, start))
    memory = StepMemory(columns, step_peak_bytes(trace), curve, peak=highest(events, paths, start) if events else None)
    memory = memory._replace(fusable_optimizers=tracker.fusable_optimizers())
    return add_graph_pools(memory, replays, tracker.scopes) if replays else memory


def _saved_columns(tracker: Tracker, step: Step, *, with_saved: bool) -> Columns:
    """Run one step."""
    saved = SavedTensors(tracker)
    if not with_saved:
        step()
    if not (with_saved and _step_with(saved, step) and (tracker.backward.ran or saved.bytes_by_scope)):
        return {}
    by_scope = [saved.bytes_by_scope[scope_id] for scope_id in range(len(tracker.scopes))]
    columns = both_columns("saved_bytes", tracker.scopes, by_scope, len(tracker.tree), FORWARD)
    for scope in tracker.tree.saving_unseen:
        columns["self_saved_bytes"][scope.layer] = None
        for layer in scope.chain:
            columns["saved_bytes"][layer] = None
    return columns


def _step_with(saved: SavedTensors, step: Step) -> bool:
    """Run the step. Return False if it does not support saved-tensor hooks, as with torch.func transforms."""
    try:
        with saved:
            step()
    except RuntimeError as error:
        if "saved tensor hooks" not in str(error):
            raise
        step()
        return False
    return True


def run(context: Context) -> None:
    if context.device.type == "cuda":  # After a process's first CUDA trace, CUPTI makes every launch slower.
        context.time_clean_steps(context.steps)
    with_saved = not context.uses_transforms
    memory = measure_memory(
        context.tree,
        context.step,
        context.device,
        with_saved=with_saved,
        batch=context.batch,
        ends_at_call=context.ends_at_call,
    )
    context.columns |= memory.columns
    context.fields.update(
        peak_bytes=memory.peak_bytes,
        memory_curve=memory.curve,
        graph_pool_bytes=memory.graph_pool_bytes,
        peak=memory.peak,
        fusable_optimizers=memory.fusable_optimizers,
    )
    if memory.peak_bytes is None:
        context.warnings.append(f"Layers have no memory values: the allocator of {context.device} reported nothing.")
