"""The profile of a model that runs in another runtime, from the times that the runtime gives for its nodes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from statistics import median
from time import perf_counter_ns

from torch import nn

from benchsuite.profiler.capture.tree import Tree
from benchsuite.profiler.layer_samples import kind_of
from benchsuite.profiler.passes.compiled import add_fused
from benchsuite.profiler.passes.counting import count
from benchsuite.profiler.passes.totals import Totals
from benchsuite.profiler.scopes import UNATTRIBUTED, Scope
from benchsuite.results.profile import FUSED, Layer, Operator, Owner, ProfileRecord, RuntimeNode
from benchsuite.results.units import NS_PER_MS

_OUTSIDE = Scope(UNATTRIBUTED, "forward", ())


class ExportedProfiler:
    """`step` runs a step with the runtime's profiler on. `read` gives the nodes of each step since its last call."""

    failure: str | None = None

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
        self._wall_ns: list[int] = []

    def sample(self, steps: int) -> None:
        for _ in range(steps):
            started_ns = perf_counter_ns()
            self._step()
            self._wall_ns.append(perf_counter_ns() - started_ns)

    def _place(self, paths: Sequence[str]) -> tuple[Scope, tuple[int, ...]]:
        layers = tuple(sorted({self._layer_of[path] for path in paths if path in self._layer_of}))
        chain = self._tree.shared_chain((), layers)
        return Scope(chain[-1], "forward", chain) if chain else _OUTSIDE, layers

    def _steps(self) -> tuple[list[list[RuntimeNode]], list[int]]:
        """The nodes of each step, and the rest of its time, which the runtime spends between them."""
        steps, wall_ns, self._wall_ns = self._read(), self._wall_ns, []
        if all(nodes is steps[0] for nodes in steps):  # The runtime gave only their mean.
            wall_ns = [sum(wall_ns) // len(steps)] * len(steps)
        return steps, [
            max(wall - sum(node.ns for node in nodes), 0) for nodes, wall in zip(steps, wall_ns, strict=True)
        ]

    def typical(self) -> dict[str, tuple[str, float]]:
        """Like `LayerSampler.typical`."""
        steps, rest_ns = self._steps()
        places = {node.paths: self._place(node.paths) for nodes in steps for node in nodes}
        fused = {scope.layer for scope, layers in places.values() if len(layers) > 1}
        own = [Counter({UNATTRIBUTED: ns}) for ns in rest_ns]
        for spent_ns, nodes in zip(own, steps, strict=True):
            for node in nodes:
                spent_ns[places[node.paths][0].layer] += node.ns
        step_ms, typical = median(each.total() for each in own) / NS_PER_MS, {}
        for layer in sorted(set().union(*own)):
            ms = round(median(each[layer] / each.total() for each in own) * step_ms, 6)
            if layer < 0:
                typical["(unattributed)"] = "(unattributed)", ms
            else:
                typical[self._tree.paths[layer]] = kind_of(self._tree.modules[layer]) + FUSED * (layer in fused), ms
        return typical

    def profile(self, steps: int, clean_step: Callable[[], float]) -> ProfileRecord:
        clean_ms = []
        for _ in range(steps):
            clean_ms.append(clean_step())
            self.sample(1)
        by_step, rest_ns = self._steps()
        ids = {paths: at for at, paths in enumerate(dict.fromkeys(node.paths for nodes in by_step for node in nodes))}
        places = list(map(self._place, ids))
        totals, calls = Totals([*(scope for scope, _ in places), _OUTSIDE], len(self._tree)), [0] * len(ids)
        for nodes, rest in zip(by_step, rest_ns, strict=True):
            spent_ns = [0] * len(ids)
            for node in nodes:
                spent_ns[ids[node.paths]] += node.ns
                calls[ids[node.paths]] += 1
            totals.add([*spent_ns, rest])

        operators = self._operators(by_step, {paths: places[at][0] for paths, at in ids.items()})
        counted = {
            name: values for name, values in self._counts.columns(len(self._tree)).items() if "moved" not in name
        }
        columns = self._tree.columns() | counted | totals.columns(backward=False) | {"calls": self._counts.calls}
        columns |= {"compiled": [True] * len(self._tree), "operators": [operators[at] for at in range(len(self._tree))]}
        is_mean = all(nodes is by_step[0] for nodes in by_step)
        columns = {name: values for name, values in columns.items() if not (is_mean and name.endswith("_sd_ms"))}
        outside_ms = sum(totals.outside_ms().values())
        record = ProfileRecord(
            device="cpu",
            steps=steps,
            step_ms=totals.step_ms,
            step_sd_ms=None if is_mean else totals.step_sd_ms,
            clean_step_ms=median(clean_ms),
            slowdown=totals.step_ms * steps / sum(clean_ms),
            outside_ms=outside_ms,
            unattributed_ms=outside_ms,
            uncounted=sorted(set().union(*self._counts.uncounted.values())),
            outside_operators={"unattributed": operators["unattributed"]},
            layers=[Layer(**dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)],
        )
        add_fused(record, [(*place, calls[at] / steps, totals.scope_ms[at]) for at, place in enumerate(places)])
        return record

    @staticmethod
    def _operators(steps: list[list[RuntimeNode]], scopes: dict[tuple[str, ...], Scope]) -> dict[Owner, list[Operator]]:
        times_ns: dict[tuple[Scope, str], list[int]] = defaultdict(list)
        for node in (node for nodes in steps for node in nodes):
            times_ns[scopes[node.paths], node.name].append(node.ns)
        operators: dict[Owner, list[Operator]] = defaultdict(list)
        for (scope, name), each in sorted(times_ns.items(), key=lambda item: -sum(item[1])):
            calls, ms = len(each) / len(steps), sum(each) / len(steps) / NS_PER_MS
            operators[scope.owner].append(
                Operator(name=name, phase="forward", calls=calls, ms=ms, chain=list(scope.chain))
            )
        return operators
