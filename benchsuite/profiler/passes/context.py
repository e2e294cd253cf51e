"""The inputs of a pass, and the containers for its results."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from benchsuite import lockstep
from benchsuite.profiler.capture.devices import wall_ms
from benchsuite.profiler.capture.tree import Tree
from benchsuite.profiler.render.chrome import Timeline
from benchsuite.profiler.scopes import Columns
from benchsuite.profiler.trace.work import Counts
from benchsuite.results.profile import ProfileRecord


@dataclass
class Context:
    tree: Tree
    step: Callable[[], object]
    device: torch.device
    steps: int
    # After a wait, a DataLoader's workers have batches ready. This many steps use those up.
    settling_steps: int = 0
    # The time pass leaves out a step that takes longer than this, apart from its wait for data.
    slow_step_ms: float = math.inf
    # Set if no pass may start torch's profiler.
    why_no_trace: str | None = None
    # torch.func raises an error under the hooks that count saved tensors, and a script could not go on after it.
    uses_transforms: bool = False
    # True if a step ends when the model returns, so that it starts with the work on the last outputs.
    ends_at_call: bool = False
    # Tensors that count as inputs, even if no module is called with them.
    batch: object = None
    # A script's step adds 1 if it did not do the usual work, as when it also evaluated the model.
    unusual_steps: int = 0
    # A pass adds fields of each `Layer` to `columns`, and fields of the `ProfileRecord` to `fields`.
    columns: Columns = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)
    # Each says what a pass could not measure, and why.
    warnings: list[str] = field(default_factory=list)

    # What a pass puts here lasts until the last pass has ended.
    until_end: ExitStack = field(default_factory=ExitStack)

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
