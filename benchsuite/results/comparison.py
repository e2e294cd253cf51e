"""The records of comparisons and of changes in a history. docs/regressions.md defines each field."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from benchsuite.results.memory import Part
from benchsuite.results.result import Pair, Verdict
from benchsuite.results.spec import SeenPrecision, Test

# The default of --threshold: smaller changes are ignored.
THRESHOLD = 0.02
Counter = Literal["flops", "parameters", "operators", "kernels", "allocated_bytes", "graph_breaks"]
# What --fail-on can name, and its default.
Regression = Literal["slower", "broken", "memory", "flops", "missing"]
FAIL_ON: tuple[Regression, ...] = ("slower", "broken")
Peak = Literal["cpu_peak_bytes", "device_peak_bytes", "step_peak_bytes", "alive_bytes"]


@dataclass(frozen=True, kw_only=True)
class LayerChange:
    path: str
    delta_ms: float
    kind: str


@dataclass(frozen=True, kw_only=True)
class KindChange:
    """All the layers of one kind, together."""

    kind: str
    layers: int
    delta_ms: float


@dataclass(frozen=True, kw_only=True)
class LayerSides:
    """Every layer's own time on the two sides. The times are not corrected for the machine's drift."""

    paths: list[str]
    kinds: list[str]
    old_ms: list[float]
    new_ms: list[float]

    def __post_init__(self) -> None:
        if not len(self.paths) == len(self.kinds) == len(self.old_ms) == len(self.new_ms):
            raise ValueError("layer_times needs a kind and two times for each path")


@dataclass(frozen=True, kw_only=True)
class Difference:
    name: str
    old: str | None
    new: str | None


@dataclass(frozen=True, kw_only=True)
class MemoryGrowth:
    name: Peak
    old_bytes: int
    new_bytes: int
    # For `alive_bytes`: the parts that grew most, each with the bytes that it gained.
    parts: list[Part] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class MetricChange:
    """One metric on the two sides. It describes the whole step, or `layer` without its children."""

    name: str
    old: float | None
    new: float | None
    layer: str | None = None


@dataclass(frozen=True, kw_only=True)
class CounterChange:
    """An exact count of one step."""

    name: Counter
    old: int
    new: int


@dataclass(frozen=True, kw_only=True)
class Since:
    """The first run of a regression that is still open, and the number of runs from it on."""

    id: str
    date: str
    commit: str | None
    runs: int


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """`ratio` is the new step time divided by the old. `layer_ratio` counts only the changes in `layers`."""

    model: str
    test: Test
    verdict: Verdict
    ratio: float | None = None
    ci95: tuple[float, float] | None = None
    layers: list[LayerChange] = field(default_factory=list)
    kinds: list[KindChange] = field(default_factory=list)
    layer_ratio: float | None = None
    device: str
    batch_size: int | None
    precision: SeenPrecision | None
    compile: bool
    channels_last: bool
    settings: str = ""
    old_ms: float | None = None
    new_ms: float | None = None
    old_id: str | None = None
    new_id: str | None = None
    memory_growth: list[MemoryGrowth] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    pairs: list[Pair] | None = None
    layer_times: LayerSides | None = None
    sides: tuple[str, str] | None = None
    metrics: list[MetricChange] = field(default_factory=list)
    # One for each of `warnings`. Between stored runs, each starts with "old:" or "new:".
    warning_codes: list[str] = field(default_factory=list)
    # Where `ratio` and `ci95` come from.
    method: Literal["runs", "pairs", "history", "probes"] = "runs"
    counters: list[CounterChange] = field(default_factory=list)
    since: Since | None = None
    accepted: bool = False
    bisect: list[str] = field(default_factory=list)
    # Why there is no verdict, if a check of the measurement failed. That counts as `broken`.
    failed_check: str | None = None
    # The --fail-on of the `ab` or `compare` that stored this, so that a later report fails on the same.
    fail_on: tuple[Regression, ...] | None = None

    @property
    def by_layers(self) -> bool:
        """Whether only the layers show the change, because the step's interval contains 1."""
        step_changed = self.ci95 and (self.ci95[0] > 1) == (self.ci95[1] > 1)
        return self.verdict in ("slower", "faster") and self.layer_ratio is not None and not step_changed

    def regressions(self, wanted: Collection[Regression]) -> list[Regression]:
        found = {
            "broken": bool(self.failed_check),
            self.verdict: True,
            "memory": bool(self.memory_growth),
            "flops": any(counter.name == "flops" and counter.new > counter.old for counter in self.counters),
        }
        return [name for name in wanted if found.get(name) and not self.accepted]

    @property
    def alarming(self) -> bool:
        return bool(self.regressions(FAIL_ON))


@dataclass(frozen=True, kw_only=True)
class Change(Comparison):
    """Compares the runs from `date` on with the earlier runs. `old_id` and `new_id` are the two runs at the change."""

    date: str
    hardware: str
    runs_before: int
    runs_after: int
    where: str | None
    old_commit: str | None = None
    new_commit: str | None = None
    # Set if this is no change over time, but a node that is slower than the others.
    node: str | None = None
