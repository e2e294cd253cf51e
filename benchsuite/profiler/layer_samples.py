"""Each layer's typical time in one process. A comparison uses one such sample from each process."""

from collections import defaultdict
from collections.abc import Callable
from statistics import median

import torch
from torch import nn

from benchsuite.profiler.capture.backward import backward_in_this_thread
from benchsuite.profiler.capture.tree import Tree
from benchsuite.profiler.passes.compiled import show_compiled_layers
from benchsuite.profiler.passes.timing import TimePass
from benchsuite.profiler.scopes import DATA, OUTSIDE_NAMES
from benchsuite.results.profile import FUSED
from benchsuite.results.units import NS_PER_MS


def kind_of(module: nn.Module) -> str:
    """The module's type. Depthwise and grouped convolutions are separate kinds, because their kernels differ."""
    name = type(module).__name__
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d) and module.groups > 1:
        return f"{'depthwise' if module.groups == module.in_channels else 'grouped'} {name}"
    return name


class LayerSampler:
    """The hooks are attached only during `sample`, so clean steps can run between its calls."""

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

    @property
    def failure(self) -> str | None:
        """The reason, if some steps have no times."""
        return self._timing.failure

    def typical(self) -> dict[str, tuple[str, float]]:
        """Map each layer's path to its kind and its own time in ms, for forward and backward together.

        The time is the layer's median share of a step, multiplied by the median step time. The median share is not
        changed by a stall in one layer of one step, or by a busy machine that slows all layers for several steps.
        """
        steps = list(filter(any, self._timing.own_ns))
        tree, count = self._tree, len(steps)
        totals_ns = list(map(sum, steps))
        shares: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0] * count)
        graphs, scopes = self._timing.tracker.graphs, self._timing.tracker.scopes
        fused = {scopes[scope_id].layer for scope_id, layers in graphs.layers_of.items() if len(layers) > 1}
        for scope_id, (layer, _, _) in enumerate(self._timing.tracker.scopes):
            outside = f"({OUTSIDE_NAMES.get(layer, 'unattributed')})"
            name = (
                (tree.paths[layer], kind_of(tree.modules[layer]) + FUSED * (layer in fused))
                if layer >= 0
                else (outside, outside)
            )
            for number, spent_ns in enumerate(steps):
                if scope_id < len(spent_ns) and spent_ns[scope_id]:
                    shares[name][number] += spent_ns[scope_id] / totals_ns[number]
        step_ms = median(totals_ns) / NS_PER_MS if totals_ns else 0.0
        return {path: (kind, round(median(values) * step_ms, 6)) for (path, kind), values in shares.items()}

    def steps_ms(self) -> list[tuple[float, float]]:
        """Each step's time, and its part in collectives that no computing hides."""
        scope_ids = self._timing.tracker.communication.scope_ids.values()
        return [
            (sum(host_ns) / NS_PER_MS, sum(own_ns[scope_id] for scope_id in scope_ids) / NS_PER_MS)
            for host_ns, own_ns in zip(self._timing.host_ns, self._timing.own_ns, strict=True)
        ]

    def computing_ms(self) -> dict[str, float]:
        """The median time of each layer and each other part, without communication. A loader's is on the host."""
        tracker, steps = self._timing.tracker, list(zip(self._timing.host_ns, self._timing.own_ns, strict=True))
        communicating = set(tracker.communication.scope_ids.values())
        parts: dict[str, list[int]] = defaultdict(lambda: [0] * len(steps))
        for scope_id, scope in enumerate(tracker.scopes):
            name = self._tree.paths[scope.layer] if scope.layer >= 0 else f"({scope.owner})"
            for number, (host_ns, own_ns) in enumerate(() if scope_id in communicating else steps):
                if scope_id < len(own_ns):
                    parts[name][number] += (host_ns if scope.layer == DATA else own_ns)[scope_id]
        return {name: ms for name, spent_ns in parts.items() if (ms := median(spent_ns) / NS_PER_MS)}
