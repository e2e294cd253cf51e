"""The records of comparisons and of changes in a history. docs/regressions.md defines each field."""

from dataclasses import dataclass, field
from typing import Literal

from benchsuite.results.result import LayerSamples
from benchsuite.results.spec import Precision, Test

# The default of --threshold: smaller changes are ignored.
THRESHOLD = 0.02
Verdict = Literal["slower", "faster", "same", "inconclusive", "incomparable", "broken", "fixed", "added", "missing"]
Peak = Literal["cpu_peak_bytes", "device_peak_bytes", "step_peak_bytes"]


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


@dataclass(frozen=True, kw_only=True)
class MetricChange:
    """One metric on the two sides. It describes the whole step, or `layer` without its children."""

    name: str
    old: float | None
    new: float | None
    layer: str | None = None


@dataclass(frozen=True, kw_only=True)
class Pair:
    """Two workers' step times, one value for each round. A ran first in the even rounds, and B in the odd rounds."""

    a_ms: list[float]
    b_ms: list[float]
    # A's row, and B's.
    layers: LayerSamples | None = None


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
    batch_size: int
    precision: Precision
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

    @property
    def by_layers(self) -> bool:
        """Whether only the layers show the change, because the step's interval contains 1."""
        return self.verdict in ("slower", "faster") and not (self.ci95 and (self.ci95[0] > 1) == (self.ci95[1] > 1))

    @property
    def alarming(self) -> bool:
        return self.verdict in ("slower", "broken")


@dataclass(frozen=True, kw_only=True)
class Change(Comparison):
    """Compares the runs from `date` on with the earlier runs. `old_id` and `new_id` are the two runs at the change."""

    date: str
    hardware: str
    runs_before: int
    runs_after: int
    where: str | None
