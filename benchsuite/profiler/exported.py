"""The profile of a model that runs in another runtime, from the times that the runtime gives for its nodes."""

from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean
from time import perf_counter_ns

from torch import nn

from benchsuite.profiler.capture.tree import Tree
from benchsuite.profiler.passes.counting import count
from benchsuite.profiler.passes.timing import parts_of
from benchsuite.profiler.samples import Sampler
from benchsuite.profiler.scopes import OUTSIDE, Scope
from benchsuite.profiler.step_table import Part, Step, StepTable
from benchsuite.profiler.trace.operators import OperatorTable, split_by_owner
from benchsuite.results.profile import ProfileRecord, RuntimeNode


class ExportedProfiler(Sampler):
    """`step` runs a step with the runtime's profiler on. `read` gives the nodes of each step since its last call."""

    def __init__(
        self,
        eager: nn.Module,
        eager_step: Callable[[], object],
        step: Callable[[], object],
        read: Callable[[], list[list[RuntimeNode]]],
    ) -> None:
        self._tree, self._step, self._read = Tree(eager), step, read
        self._counts = count(self._tree, eager_step)
        self._layer_of = {path: layer for layer, path in enumerate(self._tree.paths)}
        # A shared module has several paths.
        for path, module in eager.named_modules(remove_duplicate=False):
            self._layer_of.setdefault(path, self._tree.layer_of.get(id(module), 0))
        # The times of the steps that have not been read yet.
        self._wall_ns: list[int] = []
        self._table = StepTable([], "cpu")

    def sample(self, steps: int) -> None:
        for _ in range(steps):
            started_ns = perf_counter_ns()
            self._step()
            self._wall_ns.append(perf_counter_ns() - started_ns)

    def _place(self, paths: Sequence[str]) -> tuple[Scope, tuple[int, ...]]:
        layers = tuple(sorted({self._layer_of[path] for path in paths if path in self._layer_of}))
        chain = self._tree.shared_chain((), layers)
        return Scope(chain[-1], "forward", chain) if chain else OUTSIDE, layers

    def _read_steps(self) -> OperatorTable:
        """Replace the table with one of the steps since the last call, and return their operators."""
        steps, wall_ns, self._wall_ns = self._read(), self._wall_ns, []
        all_paths = dict.fromkeys(node.paths for nodes in steps for node in nodes)
        ids = {paths: scope_id for scope_id, paths in enumerate(all_paths)}
        places = list(map(self._place, ids))
        # The last scope gets the time that the runtime spends between the nodes.
        scopes = [*(scope for scope, _ in places), OUTSIDE]
        fused = {scope_id: layers for scope_id, (_, layers) in enumerate(places)}
        # A runtime that gives only the mean of the steps repeats one list.
        per_row = len(steps) if all(nodes is steps[0] for nodes in steps) else 1
        self._table = StepTable(scopes, "cpu", fused=fused, steps_per_row=per_row, keep_rows=True)
        operators = OperatorTable(scopes, len(steps), on_host=True, summed=True)
        for first in range(0, len(steps), per_row):
            calls, spent_ns = [0] * len(scopes), [0] * len(scopes)
            for node in steps[first] * per_row:
                calls[ids[node.paths]] += 1
                spent_ns[ids[node.paths]] += node.ns
                operators.add_call(ids[node.paths], node.name, node.ns)
            spent_ns[-1] = max(sum(wall_ns[first : first + per_row]) - sum(spent_ns), 0)
            self._table.add(Step(calls, spent_ns))
        return operators

    def parts_by_step(self) -> list[Counter[Part]]:
        """If nothing was sampled after `profile`, its steps are used."""
        if self._wall_ns:
            self._read_steps()
        return self._table.parts_by_step(parts_of(self._tree))

    def profile(self, steps: int, clean_step: Callable[[], float]) -> ProfileRecord:
        clean_ms = []
        for _ in range(steps):
            clean_ms.append(clean_step())
            self.sample(1)
        layers = len(self._tree)
        operators, outside = split_by_owner(self._read_steps().by_owner(), layers)
        counted = {name: values for name, values in self._counts.columns(layers).items() if "moved" not in name}
        columns = self._tree.columns() | counted | self._table.columns(layers, backward=False)
        columns |= {"calls": self._counts.calls, "compiled": [True] * layers, "operators": operators}
        record = self._table.record(columns)
        record.clean_step_ms, record.slowdown = fmean(clean_ms), record.step_ms / fmean(clean_ms)
        record.uncounted = sorted(set().union(*self._counts.uncounted.values()))
        record.outside_operators = {"unattributed": []} | outside
        return record
