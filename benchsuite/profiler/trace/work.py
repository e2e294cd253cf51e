"""The FLOPs, bytes and operators of each scope, as the counting pass finds them."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from benchsuite.profiler.scopes import BACKWARD, EVERY_PHASE, FORWARD, RECOMPUTE, Columns, Scope, both_columns


@dataclass(slots=True)
class Work:
    """What one scope did in the counting pass."""

    flops: int = 0
    moved_bytes: int = 0
    operators: int = 0
    operator_ns: int = 0


@dataclass
class Counts:
    scopes: list[Scope]
    saw_backward: bool = False
    work: dict[int, Work] = field(default_factory=lambda: defaultdict(Work))
    uncounted: dict[int, set[str]] = field(default_factory=lambda: defaultdict(set))
    flops_by_dtype: Counter[Any] = field(default_factory=Counter)
    # The FLOPs of convolutions and recurrent layers.
    cudnn_flops: int = 0
    calls: list[int] = field(default_factory=list)
    shapes: dict[int, tuple[list[list[int]], list[list[int]]]] = field(default_factory=dict)

    def work_by_scope(self) -> list[Work]:
        return [self.work[scope_id] for scope_id in range(len(self.scopes))]

    def columns(self, layers: int) -> Columns:
        work = self.work_by_scope()
        flops = [item.flops for item in work]
        columns = both_columns("forward_flops", self.scopes, flops, layers, FORWARD)
        if self.saw_backward:
            columns |= both_columns("backward_flops", self.scopes, flops, layers, BACKWARD)
            columns |= both_columns("recompute_flops", self.scopes, flops, layers, RECOMPUTE)
        columns |= both_columns("moved_bytes", self.scopes, [item.moved_bytes for item in work], layers, EVERY_PHASE)
        uncounted: list[set[str]] = [set() for _ in range(layers)]
        for scope_id, names in self.uncounted.items():
            for layer in self.scopes[scope_id].chain:
                uncounted[layer] |= names
        columns["uncounted"] = [sorted(names) for names in uncounted]
        shapes = [self.shapes.get(layer, (None, None)) for layer in range(layers)]
        columns["input_shapes"] = [inputs for inputs, _ in shapes]
        columns["output_shapes"] = [outputs for _, outputs in shapes]
        return columns
