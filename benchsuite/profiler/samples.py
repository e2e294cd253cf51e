"""The typical time of each layer or operator in one process. A comparison uses one such sample from each process."""

import re
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable
from statistics import median

import torch

from benchsuite.profiler.capture.backward import backward_in_this_thread
from benchsuite.profiler.capture.torch_private import compiler, kineto
from benchsuite.profiler.capture.tracer import trace_steps
from benchsuite.profiler.capture.tree import Tree
from benchsuite.profiler.passes.compiled import show_compiled_layers
from benchsuite.profiler.passes.timing import TimePass, parts_of
from benchsuite.profiler.scopes import DATA
from benchsuite.profiler.step_table import Part, Step, typical_times
from benchsuite.profiler.trace.events import OperatorCall, Trace
from benchsuite.profiler.trace.kernels import charges
from benchsuite.results.units import NS_PER_MS

BETWEEN = "(between operators)"
# Inductor numbers its kernels, so one added kernel would rename all later ones.
_SERIAL_NUMBER = re.compile(r"^((?:inductor::cpp|triton)_\w*?)_\d+$")


class Sampler(ABC):
    """Times the parts of a step. Nothing is attached outside `sample`, so clean steps can run between its calls."""

    # The reason, if some steps have no times.
    failure: str | None = None

    @abstractmethod
    def sample(self, steps: int) -> None:
        """Run and time this many more steps."""

    @abstractmethod
    def parts_by_step(self) -> list[Counter[Part]]:
        """The nanoseconds of each part in each step that has times."""

    def typical(self) -> dict[str, tuple[str, float]]:
        return typical_times(self.parts_by_step())


class LayerSampler(Sampler):
    """A layer's time is its own time, for forward and backward together."""

    def __init__(self, tree: Tree, step: Callable[[], object], device: torch.device) -> None:
        self._tree, self._step = tree, step
        show_compiled_layers(tree, step)
        if device.type == "cuda" and torch.backends.cudnn.benchmark:
            with backward_in_this_thread():
                step()
        self._timing = TimePass(self._tree, device, keep_steps=True)

    def sample(self, steps: int) -> None:
        with self._timing.attached():
            for _ in range(steps):
                self._timing.run(self._step)
        self.failure = self._timing.failure

    def parts_by_step(self) -> list[Counter[Part]]:
        return self._timing.table.parts_by_step(parts_of(self._tree))

    def _complete_rows(self) -> list[Step]:
        table = self._timing.table
        return table.rows if table.is_complete else []

    def steps_ms(self) -> list[tuple[float, float]]:
        """Each step's time, and its part in collectives that no computing hides."""
        scope_ids = self._timing.tracker.communication.scope_ids.values()
        return [
            (sum(row.host_ns) / NS_PER_MS, sum(row.own_ns[scope_id] for scope_id in scope_ids) / NS_PER_MS)
            for row in self._complete_rows()
        ]

    def computing_ms(self) -> dict[str, float]:
        """The median time of each layer and each other part, without communication. A loader's is on the host."""
        tracker, rows = self._timing.tracker, self._complete_rows()
        communicating = set(tracker.communication.scope_ids.values())
        parts: dict[str, list[int]] = defaultdict(lambda: [0] * len(rows))
        for number, row in enumerate(rows):
            for scope_id, scope in enumerate(tracker.scopes[: len(row.host_ns)]):
                if scope_id not in communicating:
                    name = self._tree.paths[scope.layer] if scope.layer >= 0 else f"({scope.owner})"
                    parts[name][number] += (row.host_ns if scope.layer == DATA else row.own_ns)[scope_id]
        return {name: ms for name, spent_ns in parts.items() if (ms := median(spent_ns) / NS_PER_MS)}


def _plain(name: str) -> str:
    return _SERIAL_NUMBER.sub(r"\1", name)


def own_times(trace: Trace, *, on_host: bool) -> Counter[str]:
    """Nanoseconds by name: the time of each kernel on a device, or the own time of each operator on the host."""
    spent: Counter[str] = Counter()
    if not on_host:
        for kernel, _, share_ns in charges(trace):
            spent[_plain(kernel.name)] += share_ns
        return spent
    spent[BETWEEN] = trace.marks[-1].start_ns - trace.marks[0].start_ns
    running: list[OperatorCall] = []
    for call in trace.calls:
        while running and running[-1].end_ns <= call.start_ns:
            running.pop()
        if running and call.end_ns > running[-1].end_ns:
            continue  # It runs on another thread, in parallel with a call that is already counted.
        spent[_plain(call.name)] += call.end_ns - call.start_ns
        spent[_plain(running[-1].name) if running else BETWEEN] -= call.end_ns - call.start_ns
        running.append(call)
    return +spent


class OperatorSampler(Sampler):
    """An operator's kind is its name."""

    def __init__(self, step: Callable[[], object], device: torch.device) -> None:
        self._step, self._device = step, device
        self._steps: list[Counter[str]] = []

    def sample(self, steps: int) -> None:
        def marked_step(wait: Callable[[], None]) -> None:
            kineto.leave_mark(0)
            self._step()
            wait()
            kineto.leave_mark(0)

        with compiler.compiled_kernels_named():
            done, self.failure = trace_steps(marked_step, self._device, steps)
        self._steps += (own_times(trace, on_host=self._device.type == "cpu") for trace, _ in done if trace.is_complete)

    def parts_by_step(self) -> list[Counter[Part]]:
        return [Counter({(name, name): ns for name, ns in step.items()}) for step in self._steps]
