"""Each layer's typical time in one process. Comparisons are made from these, one from each process."""

from collections import defaultdict
from collections.abc import Callable
from statistics import median

import torch
from torch import nn

from benchsuite.profiler.capture.tree import Tree
from benchsuite.profiler.passes.timing import TimePass
from benchsuite.profiler.scopes import OUTSIDE_NAMES
from benchsuite.results.units import NS_PER_MS


def kind_of(module: nn.Module) -> str:
    """Its type, told apart further where one type runs on quite different kernels."""
    name = type(module).__name__
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d) and module.groups > 1:
        return f"{'depthwise' if module.groups == module.in_channels else 'grouped'} {name}"
    return name


class LayerSampler:
    """Attached only during `sample`, so that clean steps may come between."""

    def __init__(self, model: nn.Module, step: Callable[[], object], device: torch.device) -> None:
        self._tree, self._step = Tree(model), step
        self._timing = TimePass(self._tree, device, keep_steps=True)

    def sample(self, steps: int) -> None:
        with self._timing.attached():
            for _ in range(steps):
                self._timing.run(self._step)

    @property
    def failure(self) -> str | None:
        """Why steps had no times, if some had none."""
        return self._timing.failure

    def typical(self) -> dict[str, tuple[str, float]]:
        """A path, to its kind and its own milliseconds in forward and backward together.

        That is its median share of a step, times the median step. A stall hits one layer of one step, and a busy spell
        all layers of several; neither moves the median share.
        """
        steps = list(filter(any, self._timing.own_ns))
        tree, count = self._tree, len(steps)
        totals_ns = list(map(sum, steps))
        shares: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0] * count)
        for scope_id, (layer, _, _) in enumerate(self._timing.tracker.scopes):
            outside = f"({OUTSIDE_NAMES.get(layer, 'unattributed')})"
            name = (tree.paths[layer], kind_of(tree.modules[layer])) if layer >= 0 else (outside, outside)
            for number, spent_ns in enumerate(steps):
                if scope_id < len(spent_ns) and spent_ns[scope_id]:
                    shares[name][number] += spent_ns[scope_id] / totals_ns[number]
        step_ms = median(totals_ns) / NS_PER_MS if totals_ns else 0.0
        return {path: (kind, round(median(values) * step_ms, 6)) for (path, kind), values in shares.items()}
