"""The record of a per-layer profile. docs/profiling/profiler.md defines each field."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from benchsuite.results.memory import Peak, PeakKind

Bound = Literal["compute", "memory", "overhead", "page faults"]
Opaque = Literal["compiled", "partly compiled", "script", "exported"]
Phase = Literal["forward", "backward", "recompute"]
# Why a device had nothing to do: the host loaded data, had waited for the device, or was too slow. Or the device
# itself paused between kernels that were already launched.
IdleCause = Literal["data", "synchronization", "host", "device"]
# An index into a profile's layers, or work outside the model: "data", "loss", "optimizer", "unattributed", REGION
# followed by the name of a region, or COMMUNICATION followed by the name of a collective.
Owner = int | str
REGION, COMMUNICATION = "region ", "communication "
# Follows the kind of a layer whose own time has kernels that are fused from several layers.
FUSED = " [fused]"
# Among a layer's uncounted operators, stands for all the work in a CUDA graph.
GRAPH_REPLAY = "cuda::graph_replay"
_CONTAINERS = ("Sequential", "ModuleList", "ModuleDict")


def repeated_blocks(types: Mapping[str, str]) -> list[str]:
    """The outermost modules with children whose class is repeated. `types` has the class of each path, in order."""
    parents = {path.rpartition(".")[0] for path in types}
    counts, blocks = Counter(types.values()), list[str]()
    for path, kind in types.items():
        is_inside = blocks and path.startswith(f"{blocks[-1]}.")
        if path and path in parents and counts[kind] > 1 and kind not in _CONTAINERS and not is_inside:
            blocks.append(path)
    return blocks


@dataclass(kw_only=True, slots=True)
class Operator:
    """The outermost calls of one operator in one layer and phase, per step."""

    name: str
    phase: Phase
    calls: float
    ms: float | None
    host_ms: float | None = None
    kernels: list[str] = field(default_factory=list)
    # The layers that were running. If several blocks call one module, its operators are listed once for each block.
    chain: list[int] | None = None
    # For each step: calls, ms and host_ms.
    samples: list[list[float | None]] | None = None
    # Only for a `Site`, and in an imported trace.
    flops: int | None = None


@dataclass(kw_only=True, slots=True)
class Site(Operator):
    """An operator called from one Python stack. `stack` indexes the profile's frames, outermost first."""

    owner: Owner
    stack: list[int]
    allocated_bytes: int | None = None
    net_bytes: int | None = None
    peak_bytes: int | None = None
    output_bytes: int | None = None
    layout_ms: float | None = None
    remark: Literal["attention", "wait"] | None = None


@dataclass(frozen=True, slots=True)
class Frame:
    """A line of Python. `short_file` starts at the file's package."""

    file: str
    short_file: str
    line: int
    function: str
    text: str


@dataclass(frozen=True, slots=True)
class Flow:
    """A layer's own forward operators read the outputs of the layers in `inputs`, and perhaps the model's input."""

    layer: int
    inputs: list[int]
    reads_input: bool


@dataclass(frozen=True, kw_only=True, slots=True)
class Calls:
    """cProfile's call counts and times, for a function or for its calls from one caller."""

    function: int
    primitive_calls: int
    calls: int
    own_s: float
    total_s: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Function:
    """A function of the call graph. In `callers`, `function` is the caller's index."""

    file: str
    line: int
    name: str
    figures: Calls
    callers: list[Calls]


@dataclass(frozen=True, kw_only=True, slots=True)
class ScopeSamples:
    """An owner's calls and own nanoseconds in each step, while the layers in `chain` were running."""

    owner: Owner
    phase: Phase
    chain: list[int]
    calls: list[int]
    ns: list[int] | None
    host_ns: list[int] | None


@dataclass(frozen=True, kw_only=True)
class Samples:
    """The values of each step, from which the layers' means are computed."""

    step_ns: list[int]
    places: list[ScopeSamples]


@dataclass(frozen=True, kw_only=True)
class MemoryCurve:
    """Tensor memory in one traced step, in bytes above its minimum. `at` is the elapsed share of the step."""

    at: list[float]
    held_bytes: list[int]
    owners: list[Owner]
    phases: list[Phase]
    # All that is alive at each point, with the weights.
    bytes_by_kind: dict[PeakKind, list[int]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, slots=True)
class DeviceActivity:
    """How an owner's own code left the device idle, or waited for it. All but the longest gap are means per step."""

    owner: Owner
    idle_ms: float
    longest_gap_ms: float
    synchronizations: float | None
    synchronization_ms: float | None
    copies_to_device: float
    copies_to_host: float
    copy_ms: float
    collective_ms: float


@dataclass(slots=True)
class Layer:
    """One module. Fields that start with `self_` exclude the modules that it called. Null means not measured."""

    path: str
    type: str
    params: int | None
    self_params: int | None
    opaque: Opaque | None = None
    calls: int | float | None = None
    input_shapes: list[list[int]] | None = None
    output_shapes: list[list[int]] | None = None

    forward_ms: float | None = None
    backward_ms: float | None = None
    recompute_ms: float | None = None
    self_forward_ms: float | None = None
    self_backward_ms: float | None = None
    self_recompute_ms: float | None = None
    forward_sd_ms: float | None = None
    backward_sd_ms: float | None = None
    self_forward_sd_ms: float | None = None
    self_backward_sd_ms: float | None = None
    host_forward_ms: float | None = None
    host_backward_ms: float | None = None
    host_self_forward_ms: float | None = None
    host_self_backward_ms: float | None = None

    forward_flops: int | None = None
    backward_flops: int | None = None
    recompute_flops: int | None = None
    self_forward_flops: int | None = None
    self_backward_flops: int | None = None
    self_recompute_flops: int | None = None
    uncounted: list[str] | None = None

    allocated_bytes: int | None = None
    net_bytes: int | None = None
    peak_bytes: int | None = None
    saved_bytes: int | None = None
    self_allocated_bytes: int | None = None
    self_net_bytes: int | None = None
    self_peak_bytes: int | None = None
    self_saved_bytes: int | None = None
    backward_allocated_bytes: int | None = None
    backward_peak_bytes: int | None = None

    moved_bytes: int | None = None
    self_moved_bytes: int | None = None
    flops_per_s: float | None = None
    bytes_per_s: float | None = None
    bound: Bound | None = None
    headroom_ms: float | None = None
    self_headroom_ms: float | None = None

    operators: list[Operator] | None = None
    # True if other threads did some of its work. Its times, FLOPs and memory are then lower bounds.
    other_threads: bool | None = None
    # True inside compiled or exported code whose kernels were followed.
    compiled: bool | None = None
    # True if it shares a kernel with another layer, or if its own time has such a kernel.
    fused: bool | None = None
    self_backward_peak_bytes: int | None = None
    # On a CPU, in one step.
    self_page_faults: int | None = None

    @property
    def step_peak_bytes(self) -> int | None:
        """The higher of its peaks in forward and in backward."""
        return None if self.peak_bytes is None else max(self.peak_bytes, self.backward_peak_bytes or 0)

    @property
    def self_step_peak_bytes(self) -> int | None:
        return None if self.self_peak_bytes is None else max(self.self_peak_bytes, self.self_backward_peak_bytes or 0)

    @property
    def total_ms(self) -> float | None:
        if self.forward_ms is None:
            return self.backward_ms if self.other_threads else None
        return self.forward_ms + (self.backward_ms or 0.0)

    @property
    def self_ms(self) -> float | None:
        if self.self_forward_ms is None:
            return self.self_backward_ms if self.other_threads else None
        return self.self_forward_ms + (self.self_backward_ms or 0.0)

    @property
    def mark(self) -> str:
        """What tables add to its name."""
        return f" [{self.opaque}]" if self.opaque else FUSED * bool(self.fused)

    @property
    def lacks_kernel_times(self) -> bool:
        """Whether it ran on an accelerator, and its time there is not known."""
        return self.host_forward_ms is not None and self.forward_ms is None


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The device's best measured rates on a large matmul and a large copy, and the overhead of one operator."""

    dtype: str
    flops_per_s: float
    bytes_per_s: float
    operator_ms: float
    # True if other programs were using the cores. The real limits are then higher.
    disturbed: bool = False


@dataclass(frozen=True, kw_only=True)
class Region:
    """A named range of the user's code. `self_ms` leaves out the layers, data, optimizer and other regions in it."""

    name: str
    calls: float
    ms: float | None
    self_ms: float | None
    host_ms: float | None = None


@dataclass(frozen=True, kw_only=True)
class Line:
    """A line of Python, as FILE:NUMBER, and its mean time in a step."""

    where: str
    text: str
    ms: float


@dataclass(frozen=True, kw_only=True)
class Fused:
    """The kernels that do the work of these `layers` together. Their time is own time of `owner`, the common parent."""

    owner: int
    phase: Phase
    layers: list[int]
    calls: float
    ms: float | None


class RuntimeNode(NamedTuple):
    """One run of a node of an exported model. `paths` are those of the layers whose work it does. It is not stored."""

    name: str
    paths: tuple[str, ...]
    ns: int


@dataclass(frozen=True, kw_only=True)
class GraphBreak:
    """`where` is FILE:LINE. `layers` are those whose code has that line, or calls it."""

    layers: list[int]
    where: str
    reason: str


@dataclass(kw_only=True)
class ProfileRecord:
    """Means per step. The layers' self times and `outside_ms` add up to `step_ms`."""

    device: str
    steps: int
    step_ms: float
    step_sd_ms: float | None = None
    clean_step_ms: float | None = None
    slowdown: float | None = None
    outside_ms: float | None = None
    loss_ms: float | None = None
    optimizer_ms: float | None = None
    device_idle_ms: float | None = None
    unattributed_ms: float | None = None
    host_outside_ms: float | None = None
    peak_bytes: int | None = None
    uncounted: list[str] | None = None
    limits: Limits | None = None
    outside_operators: dict[str, list[Operator]] | None = None
    notes: list[str] = field(default_factory=list)
    layers: list[Layer]
    overhead_ms: float | None = None
    threads: int | None = None
    cores: float | None = None
    samples: Samples | None = None
    frames: list[Frame] | None = None
    sites: list[Site] | None = None
    flow: list[Flow] | None = None
    call_graph: list[Function] | None = None
    memory_curve: MemoryCurve | None = None
    device_activity: list[DeviceActivity] | None = None
    lost_kernels: int | None = None
    graph_pool_bytes: int | None = None
    operator_calls: int | None = None
    kernel_launches: int | None = None
    # The host's wait for the batches of a DataLoader, and the most workers that one had. Null if none was used.
    data_ms: float | None = None
    loader_workers: int | None = None
    regions: list[Region] = field(default_factory=list)
    unattributed_lines: list[Line] | None = None
    fused: list[Fused] = field(default_factory=list)
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    # The time of each kind of collective that no computing hides, with the wait for other ranks.
    communication_ms: dict[str, float] = field(default_factory=dict)
    # Whether cuDNN chose its algorithms by timing them. Kernels and workspaces then differ between processes.
    autotuned: bool | None = None
    # What a run's slow steps add to the time of a step. The other parts are then those of the usual steps.
    slow_steps_ms: float | None = None
    idle_ms_by_cause: dict[IdleCause, float] | None = None
    # A result stores this as its own `peak`, and null here.
    peak: Peak | None = None
    # On a CPU: the page faults of one step, and the measured time of one.
    page_faults: int | None = None
    page_fault_ns: float | None = None
    # These say which settings may help: the classes of the optimizers that could be fused and are not, whether the
    # model's convolutions are channels-last, and whether the device has instructions for bf16.
    fusable_optimizers: list[str] | None = None
    channels_last: bool | None = None
    has_bf16: bool | None = None
    # Whether a DataLoader reads an IterableDataset.
    streams_data: bool | None = None

    @property
    def outside_parts(self) -> dict[str, float]:
        """The parts of `outside_ms` that were measured. An accelerator's wait for data is part of its idle time."""
        parts = {
            "data": self.data_ms if self.device == "cpu" else None,
            "loss": self.loss_ms,
            "optimizer": self.optimizer_ms,
            **{COMMUNICATION + name: ms for name, ms in self.communication_ms.items()},
            **{REGION + region.name: region.self_ms or None for region in self.regions},
            "device idle": self.device_idle_ms,
            "slow steps": self.slow_steps_ms,
            "unattributed": self.unattributed_ms,
        }
        return {name: ms for name, ms in parts.items() if ms is not None}

    @property
    def usual_step_ms(self) -> float:
        return self.step_ms - (self.slow_steps_ms or 0.0)

    @property
    def device_busy_ms(self) -> float | None:
        return None if self.device_idle_ms is None else self.usual_step_ms - self.device_idle_ms

    def clean_idle_ms_by_owner(self) -> dict[Owner, float] | None:
        """Tracing slows the host but not the kernels, so a clean step has the same gaps, but shorter."""
        if self.device_activity is None or self.device_busy_ms is None:
            return None
        clean_idle_ms = max((self.clean_step_ms or self.step_ms) - self.device_busy_ms, 0.0)
        scale = min(clean_idle_ms / self.device_idle_ms, 1.0) if self.device_idle_ms else 0.0
        return {row.owner: scale * row.idle_ms for row in self.device_activity}
