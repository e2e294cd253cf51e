"""The passes that read torch's own trace: memory, and operators."""

from collections.abc import Callable

import torch

from benchsuite.profiler import torch_private
from benchsuite.profiler.chrome import Timeline
from benchsuite.profiler.graph_pools import add_graph_pools, watch_replays
from benchsuite.profiler.memory import StepMemory, memory_columns, memory_curve, step_peak_bytes
from benchsuite.profiler.operators import operators_by_owner
from benchsuite.profiler.places import FORWARD, Columns, both_columns
from benchsuite.profiler.saved import SavedTensors
from benchsuite.profiler.tracer import trace_steps
from benchsuite.profiler.tracker import MarkingTracker
from benchsuite.profiler.tree import Tree
from benchsuite.results.profile import Operator

Step = Callable[[], object]
_SECOND_STEP = -1  # A mark that is no slot.


def measure_memory(tree: Tree, step: Step, device: torch.device) -> StepMemory:
    """Each layer's memory, and the step's peak and curve, from the second of two steps.

    torch knows the size of a released block only if the same trace saw it allocated, hence the first step. That one
    counts the saved tensors, whose hooks could change when memory is released.
    """
    tracker = MarkingTracker(tree)
    saved = SavedTensors(tracker)
    columns: Columns = {}
    with (
        tracker.attached(),
        watch_replays(lambda: tracker.slot) as replays,
        torch_private.traced(device, memory=True) as trace,
    ):
        tracker.begin_step()
        if _step_with(saved, step) and (tracker.saw_backward or saved.bytes_by_slot):
            by_slot = [saved.bytes_by_slot[slot] for slot in range(len(tracker.places))]
            columns = both_columns("saved_bytes", tracker.places, by_slot, len(tree), FORWARD)
        torch_private.leave_mark(_SECOND_STEP)
        tracker.begin_step()
        step()
        tracker.end_step()
    if not trace.allocations and not replays and device.type != "cpu":
        return StepMemory(columns)  # This device's allocator does not report to the trace.
    start = next(index for index, mark in enumerate(trace.marks) if mark.slot == _SECOND_STEP) + 1
    del trace.marks[:start]
    trace.allocations = [event for event in trace.allocations if event.start_ns >= trace.marks[0].start_ns]
    called = {place.layer for place, calls in zip(tracker.places, tracker.calls, strict=True) if calls}
    columns |= memory_columns(trace, tracker.places, len(tree), called)
    memory = StepMemory(columns, step_peak_bytes(trace), memory_curve(trace, tracker.places))
    return add_graph_pools(memory, replays, tracker.places) if replays else memory


def _step_with(saved: SavedTensors, step: Step) -> bool:
    """False if the step cannot run under saved-tensor hooks, as torch.func's transforms cannot."""
    try:
        with saved:
            step()
    except RuntimeError as error:
        if "saved tensor hooks" not in str(error):
            raise
        step()
        return False
    return True


def trace_operators(
    tree: Tree, step: Step, device: torch.device, steps: int
) -> tuple[dict[int | str, list[Operator]], Timeline, str | None]:
    """The last is why the operators have no times on the device, if they have none."""
    tracker = MarkingTracker(tree)
    tracker.expect_the_usual_calls()

    def tracked_step(wait: Callable[[], None]) -> None:
        tracker.begin_step()
        step()
        wait()
        tracker.end_step()

    with tracker.attached():
        done, failure = trace_steps(tracked_step, device, steps)
    traces = [trace for trace, _ in done]
    names = [path or type(module).__name__ for path, module in zip(tree.paths, tree.modules, strict=True)]
    operators = operators_by_owner(traces, tracker.places, on_host=device.type == "cpu")
    return operators, Timeline(traces, tracker.places, names), failure
