"""The stacks pass: which Python line issued each operator, with the operator's time, FLOPs and memory."""

from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from itertools import starmap
from typing import Any

import torch

from benchsuite.profiler import signs, torch_private
from benchsuite.profiler.devices import synchronizer
from benchsuite.profiler.dispatch import Dispatched, Watcher, size_bytes, tensors_in
from benchsuite.profiler.places import OPTIMIZER, Place
from benchsuite.profiler.python_stack import Frames
from benchsuite.profiler.sites import BETWEEN, Note, NotedStep, sites_of
from benchsuite.profiler.tracer import trace_steps
from benchsuite.profiler.tracker import Tracker
from benchsuite.profiler.tree import Tree
from benchsuite.results.profile import Frame, Site


class _Noter(Watcher):
    def __init__(self, tree: Tree, frames: Frames, device: torch.device) -> None:
        super().__init__(Tracker(tree))
        self.notes: list[Note] = []
        self._frames, self._device = frames, device
        self._attention = signs.AttentionFinder()
        self._first_node = torch_private.next_node_number()
        # For each note, the number of the next autograd node. An operator's own node is made before it is dispatched.
        self._next_nodes: list[int] = []

    def watch(self, call: Dispatched) -> Any:
        if call.name == "aten::detach":  # It does no work, and most are there only because of this watcher.
            return call.run()[0]
        place = self.tracker.places[self.slot()]
        maker = self._maker(place)
        note = Note(call.name, place, maker.stack if maker else self._frames.stack())
        torch_private.leave_mark(len(self.notes))
        self.notes.append(note)
        self._next_nodes.append(torch_private.next_node_number())
        try:
            output, _ = call.run()
        finally:
            torch_private.leave_mark(BETWEEN)
        note.flops = call.flops(output)
        note.output_bytes = 0 if call.is_view else sum(map(size_bytes, tensors_in(output)))
        note.changes_layout = signs.changes_layout(call, output)
        # An optimizer keeps its counters on the host, whatever the device.
        if signs.waits(call, output, self._device) and (place.layer, self._device.type) != (OPTIMIZER, "cpu"):
            note.remark = "wait"
        elif maker and maker.remark == "attention":
            note.remark = "attention"
        if place.phase != "backward":
            self._attention.see(call, output, note)
        return output

    def _maker(self, place: Place) -> Note | None:
        """In backward, the forward operator whose gradient is being computed."""
        running = torch_private.running_node() if place.phase == "backward" else None
        if running is None or running[0] < self._first_node:
            return None
        index = bisect_right(self._next_nodes, running[0]) - running[1]
        maker = self.notes[index] if 0 <= index < len(self.notes) else None
        return maker if maker and maker.place.owner == place.owner else None


def _noted_step(
    tree: Tree, step: Callable[[], object], device: torch.device, frames: Frames, wait: Callable[[], None]
) -> list[Note]:
    noter = _Noter(tree, frames, device)
    torch_private.leave_mark(BETWEEN)
    with noter.watching():
        step()
    wait()
    return noter.notes


def trace_stacks(
    tree: Tree, step: Callable[[], object], device: torch.device, steps: int
) -> tuple[list[Frame], list[Site], str | None]:
    """The last is why the lines have no times on the device, if they have none."""
    frames = Frames(_noted_step.__code__)
    noted_step = partial(_noted_step, tree, step, device, frames)
    with torch_private.traced(device, memory=True) as trace:
        weighed = NotedStep(trace, noted_step(synchronizer(device)))
    done, failure = trace_steps(noted_step, device, steps)
    timed = list(starmap(NotedStep, done))
    sites = sites_of(timed, weighed, on_host=device.type == "cpu")
    for site in sites:
        # These ran eagerly, so their times say nothing of the compiled code.
        if isinstance(site.owner, int) and tree.opaque.get(site.owner) in ("compiled", "partly compiled"):
            site.ms = site.host_ms = site.layout_ms = site.samples = site.remark = None
    return frames.frames, sites, failure
