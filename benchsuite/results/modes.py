"""The parts of a result that exist only if their mode was asked for. docs/results.md defines each field."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Literal

from benchsuite.results.memory import Growth
from benchsuite.results.spec import Parallel

CacheUse = Literal["cold", "partly cached", "cached"]
# fmt: off
Work = Literal[
    "compiling", "checkpoint", "garbage collection", "data loading", "evaluation", "logging", "other",
    "the usual work", "forward", "backward", "optimizer",
]
# fmt: on
# The bus bandwidth divided by the algorithm's, for a number of ranks.
BUS_FACTORS: dict[str, Callable[[int], float]] = {
    "all_reduce": lambda ranks: 2 * (ranks - 1) / ranks,
    "all_gather": lambda ranks: (ranks - 1) / ranks,
    "reduce_scatter": lambda ranks: (ranks - 1) / ranks,
    "all_to_all": lambda ranks: (ranks - 1) / ranks,
    "broadcast": lambda _: 1,
}
# A slow step takes this many times the median, and at least this much longer.
SLOW_FACTOR, SLOW_BY_MS = 1.5, 2.0


@dataclass(frozen=True, kw_only=True)
class Compilation:
    """What the first process compiled. `cached_s` is the later processes' time, if all their graphs were cached."""

    seconds: float
    cache: CacheUse | None
    cached_s: float | None
    graphs: int
    graph_breaks: int
    break_reasons: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class Export:
    """An exported or quantised model. `precisions` counts its matrix products and convolutions by what really ran."""

    library: str
    seconds: float
    size_bytes: int
    precisions: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class Deviation:
    """One tensor's error, relative to the norm of its reference. Null if the tensor is not finite."""

    tensor: str
    error: float | None
    tolerance: float


@dataclass(frozen=True, kw_only=True)
class Accuracy:
    """`worst` lists the tensors with the largest errors, relative to their tolerances."""

    passed: bool
    reference: Literal["fp32", "fp64"]
    judged: int
    unjudged: int
    failed: int
    worst: list[Deviation]
    # With the reference, for the first output. `top1` is the share of so many `predictions` that are the same.
    cosine: float | None = None
    top1: float | None = None
    predictions: int | None = None
    # If the check failed: the first layer whose output departs from the reference's.
    first_layer: str | None = None

    @property
    def agreement(self) -> str:
        parts = [] if self.top1 is None else [f"{self.top1:.1%} of {self.predictions:,} top-1 predictions are the same"]
        return "; ".join(parts + ([] if self.cosine is None else [f"cosine similarity {self.cosine:.6f}"]))

    @property
    def summary(self) -> str:
        if not self.worst:
            return f"none of {self.unjudged} floating-point tensor(s) is steady enough under rounding to be judged"
        worst = self.worst[0]
        error = "is not finite or has another shape" if worst.error is None else f"is off by {worst.error:.2g}"
        return (
            f"{self.judged - self.failed} of {self.judged} tensor(s) agree with eager {self.reference}"
            + (f", and {self.unjudged} more cannot be judged" if self.unjudged else "")
            + f"; the worst, {worst.tensor}, {error} (tolerance {worst.tolerance:.2g})"
            + (
                ""
                if self.first_layer is None
                else f"; the first layer that departs is {self.first_layer or 'the model'}"
            )
        )


BatchLimit = Literal["memory", "time", "error", "cap", "host_memory"]


@dataclass(frozen=True, kw_only=True)
class BatchSearch:
    """`limit` says why the search ended."""

    fitted: list[int]
    too_large: list[int]
    limit: BatchLimit
    memory_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class StressPeriod:
    steps: int
    median_ms: float
    resident_bytes: int | None
    device_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class Stress:
    """`stretches` lists periods of about equal length, in order. Memory is read at the end of each period."""

    seconds: float
    stretches: list[StressPeriod]
    growth: Growth | None = None


@dataclass(frozen=True, kw_only=True)
class Cause:
    """Work that added `ms` to each of a `share` of the steps. `where` is FILE:LINE, or empty."""

    work: Work
    where: str
    text: str
    share: float
    ms: float

    @property
    def description(self) -> str:
        line = f", at {self.where}: {self.text}" if self.where else ""
        work = "other work" if self.work == "other" else self.work
        return f"{work} adds {self.ms:,.1f} ms to {self.share:.1%} of the steps{line}"


@dataclass(frozen=True, kw_only=True)
class ScriptSteps:
    """`slow_steps` is null if slow steps added too little time to look for their causes."""

    ends_at: str
    slow_steps: list[Cause] | None = None
    # The variable of each model that the steps call.
    models: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class TraceTotals:
    """Of a whole imported trace. `unlaunched` counts the device activities whose launch is not in it."""

    file: str
    device_activities: int
    busy_ms: float | None
    module_frames: int
    unlaunched: int
    device_name: str | None = None
    # These two are for one step. The FLOPs include those outside the layers. The time includes what computing hides.
    step_flops: int | None = None
    communication_ms: float | None = None
    # How many compiled functions go on after a graph break. Only a trace with stacks shows them.
    graph_breaks: int | None = None


@dataclass(frozen=True, kw_only=True)
class Rank:
    """Its compute, communication and waiting add up to a step. `peak_bytes` is on its own device."""

    rank: int
    hostname: str | None
    compute_ms: float | None = None
    communication_ms: float | None = None
    waiting_ms: float | None = None
    peak_bytes: int | None = None
    device_name: str | None = None
    device_uuid: str | None = None


@dataclass(frozen=True, kw_only=True)
class Delay:
    """How much longer the straggler computes than the others. `layer` is null if no one part stands out."""

    ms: float
    layer: str | None = None
    layer_ms: float | None = None


@dataclass(frozen=True, kw_only=True)
class Distributed:
    """`straggler` is a rank, or null if none stands out."""

    parallel: Parallel | None
    backend: str | None
    straggler: int | None = None
    ranks: list[Rank]
    delay: Delay | None = None

    def __post_init__(self) -> None:
        if not self.ranks or self.straggler not in (None, *(each.rank for each in self.ranks)):
            raise ValueError("distributed needs ranks, and its straggler must be one of them")


@dataclass(frozen=True, kw_only=True)
class Collective:
    """One collective at one size. The size and both bandwidths are defined as in nccl-tests."""

    name: str
    size_bytes: int
    ms: float
    algorithm_bytes_per_s: float
    bus_bytes_per_s: float


def slow_steps(times_ms: Sequence[float]) -> list[int]:
    usual_ms = median(times_ms)
    return [at for at, ms in enumerate(times_ms) if ms > max(SLOW_FACTOR * usual_ms, usual_ms + SLOW_BY_MS)]


def added_by_slow_steps(times_ms: Sequence[float]) -> float:
    """The milliseconds by which they exceed the median, in all."""
    usual_ms = median(times_ms)
    return sum(times_ms[at] - usual_ms for at in slow_steps(times_ms))


@dataclass(frozen=True, kw_only=True)
class GpuUse:
    """Per clean step. The fields up to `copies_to_host` come from the profile, and the rest from NVML."""

    busy_ms: float | None = None
    busy_share: float | None = None
    flops_share: float | None = None
    bandwidth_share: float | None = None
    synchronizations: float | None = None
    copies_to_device: float | None = None
    copies_to_host: float | None = None

    power_w: float | None = None
    power_limit_w: float | None = None
    energy_per_step_j: float | None = None
    energy_per_sample_j: float | None = None
    sm_clock_mhz: float | None = None
    lowest_sm_clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    temperature_c: float | None = None
    throttled_share: float | None = None
    throttled_by: list[str] | None = None
    # Why the power is null, if it is.
    no_power: str | None = None
