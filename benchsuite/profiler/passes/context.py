"""The inputs of a pass, and the containers for its results."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from benchsuite import lockstep
from benchsuite.profiler.capture.devices import wall_ms
from benchsuite.profiler.capture.tree import Tree
from benchsuite.profiler.render.chrome import Timeline
from benchsuite.profiler.scopes import BACKWARD, EVERY_PHASE, FORWARD, RECOMPUTE, Columns, Scope, both_columns
from benchsuite.results.profile import ProfileRecord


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


@dataclass
class Context:
    tree: Tree
    step: Callable[[], object]
    device: torch.device
    steps: int
    # After a wait, a DataLoader's workers have batches ready. This many steps use those up.
    settling_steps: int = 0
    # A script's step adds 1 if it did not do the usual work, as when it also evaluated the model.
    unusual_steps: int = 0
    # A pass adds fields of each `Layer` to `columns`, and fields of the `ProfileRecord` to `fields`.
    columns: Columns = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)
    # Each says what a pass could not measure, and why.
    warnings: list[str] = field(default_factory=list)

    # What later passes read from earlier ones. The time pass makes the record.
    record: ProfileRecord | None = None
    counts: Counts | None = None
    timeline: Timeline | None = None
    clean_ms: list[float] = field(default_factory=list)

    def recorded_steps(self) -> int:
        """Fewer than `steps`, if the time pass had to leave some out."""
        return lockstep.of_first_rank(self.record.steps if self.record else self.steps)

    def settle(self) -> None:
        for _ in range(self.settling_steps):
            self.step()

    def time_clean_steps(self, total: int) -> None:
        """Run steps with nothing attached, until `clean_ms` has `total` times."""
        retries = total - len(self.clean_ms)
        while len(self.clean_ms) < total:
            unusual_steps = self.unusual_steps
            step_ms = wall_ms(self.step, self.device)
            if self.unusual_steps == unusual_steps or not retries:
                self.clean_ms.append(step_ms)
            else:
                retries -= 1

    def update_record(self) -> None:
        """Move `columns` and `fields` into the record, once there is one. Layers that were not seen get no values."""
        if self.record is None:
            return
        layers = self.record.layers
        never_ran = layers[0].calls is not None and not any(layer.calls for layer in layers)
        if never_ran:
            self.columns = {}
        for name, values in self.columns.items():
            # A column is shorter if the model built a module after that pass.
            for layer, value in zip(layers, values, strict=False):
                if layer.calls is not None or layers[0].calls is None:
                    setattr(layer, name, value)
        for name, value in self.fields.items():
            setattr(self.record, name, value)
        self.columns, self.fields = {}, {}
