"""The record of one run. docs/results.md defines each field.

Stored results must open in every later release: add fields with defaults, and never rename or remove one.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from statistics import fmean, median
from typing import Any, Final, Literal, Self

from benchsuite.results.memory import FailedAllocation, Peak
from benchsuite.results.modes import (
    Accuracy,
    BatchSearch,
    Collective,
    Compilation,
    Distributed,
    Export,
    GpuUse,
    ScriptSteps,
    Stress,
    TraceTotals,
)
from benchsuite.results.profile import ProfileRecord
from benchsuite.results.spec import RunSpec
from benchsuite.results.tuning import Tuning

SCHEMA_VERSION: Final = 1
Status = Literal["ok", "failed", "oom", "timeout", "crashed", "cancelled", "unsupported"]
WeightsKind = Literal["pretrained", "random", "custom"]
DataKind = Literal["standard", "synthetic", "custom"]
Verdict = Literal["slower", "faster", "same", "inconclusive", "incomparable", "broken", "fixed", "added", "missing"]
# Which value of its steps is the time of a step. The mean includes the work that comes in few steps.
Statistic = Literal["median", "mean"]
STATISTICS: dict[Statistic, Callable[[Iterable[float]], float]] = {"median": median, "mean": fmean}


@dataclass(frozen=True, kw_only=True)
class Timing:
    """Step times, measured with no profiler attached. Each process counts as one independent sample."""

    median_ms: float
    ci95_ms: tuple[float, float] | None
    samples_ms: list[list[float]]
    device_median_ms: float | None
    samples_per_s: float | None
    first_step_ms: float | None
    build_ms: float | None
    warmup_steps: list[int]
    system_ms: float | None = None
    throughput: float | None = None
    throughput_unit: str | None = None
    first_token_ms: float | None = None
    later_tokens_per_s: float | None = None
    # Of all measured steps. Unlike the median, it includes work that comes in few steps.
    mean_ms: float | None = None
    # Of all measured steps. Null if there are fewer than 2, 10 and 100.
    p50_ms: float | None = None
    p90_ms: float | None = None
    p99_ms: float | None = None
    later_token_ms: float | None = None
    prompt_tokens: float | None = None
    new_tokens: float | None = None
    # `ci95_ms`, the throughput and every verdict are about `step_ms`.
    statistic: Statistic = "median"
    # For a script: the samples of all ranks that were counted in the measured steps, divided by those steps.
    samples_per_step: float | None = None
    # The mean for a step.
    page_faults: float | None = None

    @property
    def step_ms(self) -> float:
        if self.statistic == "median":
            return self.median_ms
        return self.mean_ms or fmean(ms for steps in self.samples_ms for ms in steps)

    @property
    def process_ms(self) -> list[float]:
        """The time of a step in each process."""
        return list(map(STATISTICS[self.statistic], self.samples_ms))

    def scaled(self, factor: float) -> Self:
        """The same timing, if every step took so many times as long."""
        times: dict[str, Any] = {name: getattr(self, name) for name in ("median_ms", "mean_ms", "system_ms")}
        samples_ms = [[factor * ms for ms in steps] for steps in self.samples_ms]
        return replace(self, samples_ms=samples_ms, **{name: ms and factor * ms for name, ms in times.items()})


def batch_factor(old: float | None, new: float | None) -> float:
    """Multiply a script's old step time by this, to compare the times for each sample."""
    return new / old if old and new and abs(new / old - 1) > 0.01 else 1.0


def percentiles(times_ms: Iterable[float]) -> dict[str, Any]:
    """The fields of `Timing`. Each is the time of a real step: the least that so many percent did not exceed."""
    ordered = sorted(times_ms)
    return {
        f"p{percent}_ms": ordered[-(-len(ordered) * percent // 100) - 1]
        if len(ordered) >= 100 // (100 - percent)
        else None
        for percent in (50, 90, 99)
    }


@dataclass(frozen=True, kw_only=True)
class Memory:
    """`cpu_peak_bytes` is a worker's peak resident memory above `cpu_baseline_bytes`, its size after imports."""

    cpu_peak_bytes: int | None
    cpu_baseline_bytes: int | None
    device_peak_bytes: int | None
    device_reserved_bytes: int | None = None
    graph_pool_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class LayerSamples:
    """Each layer's typical own time, forward and backward together: a row per process, and a column per path."""

    paths: list[str]
    kinds: list[str]
    self_ms: list[list[float]]
    steps: int

    def __post_init__(self) -> None:
        if {len(self.kinds), *map(len, self.self_ms)} != {len(self.paths)}:
            raise ValueError("layer_samples needs a kind and a time for each path")


@dataclass(frozen=True, kw_only=True)
class Pair:
    """Two workers' step times, one value for each round. A ran first in the even rounds, and B in the odd rounds."""

    a_ms: list[float]
    b_ms: list[float]
    # A's row, and B's.
    layers: LayerSamples | None = None
    # A script's rounds are judged by their mean. For a model, each round is the median of its steps.
    statistic: Statistic = "median"
    # For a model: the mean of all timed steps of A, and of B.
    mean_ms: tuple[float, float] | None = None
    # Further rounds of A and of B, in which glibc kept all freed memory. They have no page faults.
    without_faults_ms: tuple[list[float], list[float]] | None = None
    # The samples in a step of A and of B, if a script's versions differ in that. The ratio is then for each sample.
    samples: tuple[float, float] | None = None


@dataclass(frozen=True, kw_only=True)
class BaselineCheck:
    """What a run with --baseline found. In its pairs, A is the baseline's code and packages, and B is its own."""

    id: str
    verdict: Verdict
    threshold: float
    # The number of benchmarks that shared the chance of a false alarm.
    benchmarks: int
    pairs: list[Pair] = field(default_factory=list)
    seconds: float | None = None
    # Why there are no pairs, although the code or the packages differ.
    not_paired: str | None = None
    notes: list[str] = field(default_factory=list)
    # Set if the code that ran as the baseline was not the baseline's. There are then no pairs.
    mismatch: str | None = None


@dataclass(frozen=True, kw_only=True)
class Probes:
    """Fixed pieces of work that were timed between steps. Each list has one median for each process."""

    step_ms: list[float]
    probe_ms: dict[str, list[float]]

    def __post_init__(self) -> None:
        if not all(
            len(times) == len(self.step_ms) > 0 < min(times) for times in (self.step_ms, *self.probe_ms.values())
        ):
            raise ValueError("probes need a time above zero for each process")


@dataclass(frozen=True, kw_only=True)
class Source:
    """The state of the repository that holds the model's file. `branch` is null for a detached HEAD."""

    commit: str
    dirty: bool
    branch: str | None


@dataclass(frozen=True, kw_only=True)
class Code:
    """A folder of source code: a commit, plus a `copy` in the cache of the files that are not in that commit."""

    folder: str
    commit: str | None
    copy: str | None


@dataclass(frozen=True, kw_only=True)
class Kept:
    """What is needed to run the same code and packages again."""

    model: Code | None = None
    # The folders of editable installs and of PYTHONPATH.
    libraries: list[Code] = field(default_factory=list)
    # Each folder of installed packages, with the name of its copy in the cache. Null if they were not looked at.
    packages: dict[str, str] | None = None
    # Sorts commits: the time of `source.commit` in seconds, and its number of ancestors.
    commit_order: tuple[int, int] | None = None


@dataclass(frozen=True, kw_only=True)
class Gpu:
    name: str
    uuid: str
    driver: str
    memory_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class SlurmJob:
    """The job that made the run. `shared_node` says whether other jobs were seen on its node."""

    job_id: str
    node: str | None
    partition: str | None
    cpus: int | None
    restarts: int
    shared_node: bool | None


@dataclass(frozen=True, kw_only=True)
class Machine:
    """Where the run took place. The fields from `python` on come from a worker, and are null if none started."""

    hostname: str
    cpu: str | None
    physical_cores: int | None
    logical_cores: int | None
    affinity: list[int] | None
    cpu_quota_cores: float | None
    memory_bytes: int
    available_memory_bytes: int
    load: float
    os: str
    gpus: list[Gpu] | None
    slurm: SlurmJob | None
    env: dict[str, str]
    python: str | None = None
    packages: dict[str, str] | None = None
    torch_build: dict[str, str | None] | None = None
    threads: int | None = None
    interop_threads: int | None = None
    device_name: str | None = None
    device_uuid: str | None = None
    switches: dict[str, str | bool] | None = None
    git_commit: str | None = None
    device_index: int | None = None


@dataclass(frozen=True, kw_only=True)
class Result:
    """One run of one model. Null means not measured."""

    schema_version: Literal[1]
    id: str
    started_at: str
    status: Status
    spec: RunSpec
    error: str | None = None
    duration_s: float | None = None
    benchsuite_version: str | None = None
    workload_version: int | None = None
    weights: WeightsKind | None = None
    weights_source: str | None = None
    data: DataKind | None = None
    data_source: str | None = None
    timing: Timing | None = None
    memory: Memory | None = None
    machine: Machine | None = None
    warnings: list[str] = field(default_factory=list)
    trace_file: str | None = None
    profile: ProfileRecord | None = None
    layer_samples: LayerSamples | None = None
    operator_samples: LayerSamples | None = None
    compilation: Compilation | None = None
    accuracy: Accuracy | None = None
    batch_search: BatchSearch | None = None
    stress: Stress | None = None
    gpu: GpuUse | None = None
    # One for each of `warnings`. Results of release 0.1.0 have none.
    warning_codes: list[str] = field(default_factory=list)
    source: Source | None = None
    tags: dict[str, str] = field(default_factory=dict)
    kept: Kept | None = None
    probes: Probes | None = None
    baseline: BaselineCheck | None = None
    # The loss and the optimizer of a training step, if benchsuite supplied them for the user's own module.
    supplied: str | None = None
    script: ScriptSteps | None = None
    export: Export | None = None
    imported: TraceTotals | None = None
    distributed: Distributed | None = None
    collectives: list[Collective] | None = None
    # What is alive at the step's peak, or at the allocation that failed.
    peak: Peak | None = None
    failed_allocation: FailedAllocation | None = None
    # Of the processes that had finished when the run ran out of memory. No verdict uses it.
    partial_timing: Timing | None = None
    # Only from `tune`. All other fields describe the unchanged run.
    tuning: Tuning | None = None

    def with_profile(self, profile: ProfileRecord) -> Self:
        return replace(self, profile=replace(profile, peak=None), peak=profile.peak)

    @property
    def samples_per_step(self) -> float | None:
        return (self.timing and self.timing.samples_per_step) or self.spec.global_batch_size

    @property
    def failed(self) -> bool:
        """`unsupported` is not a failure, unless a Slurm job could not use the GPU that it was given."""
        if self.status != "unsupported":
            return self.status != "ok"
        machine = self.machine
        return bool(machine and machine.slurm and self.spec.device_type == "cuda" and not machine.device_name)
