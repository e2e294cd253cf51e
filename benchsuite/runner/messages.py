"""What the controller can ask a fork server or a worker, and the records in their replies.

Each question is a method of one of the protocols at the end of this file. A call is pickled. A reply is JSON, so that
no object of torch's can reach the controller, which checks the reply against the method's return type.
"""

import json
import signal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from multiprocessing.connection import Connection
from typing import Any, Concatenate, Generic, Literal, ParamSpec, Protocol, TypeVar

from benchsuite import lockstep, masking
from benchsuite.results.memory import FailedAllocation, Growth, Peak
from benchsuite.results.modes import Accuracy, Cause, Export, Rank, StressPeriod
from benchsuite.results.profile import Line, ProfileRecord
from benchsuite.results.result import DataKind, Status, WeightsKind
from benchsuite.results.spec import Parallel, RunSpec, SeenPrecision, Test
from benchsuite.results.warnings import RunWarning
from benchsuite.sandbox import Sandbox

# Names a temporary folder for exported models.
EXPORTS_VARIABLE = "BENCHSUITE_EXPORTS"
# Tells an agent on another node how to reach the controller: ADDRESS PORT KEY.
CONTROLLER_VARIABLE = "BENCHSUITE_CONTROLLER"
# Scripts save checkpoints on SIGUSR1, SIGUSR2 and SIGTERM, so none of those is sent. The first of these makes a worker
# log its stack. The second ends it, and gives a script GRACE_S to clean up.
SHOW_STACK, STOP = signal.SIGURG, signal.SIGVTALRM
GRACE_S = 5.0
# torch's own time limits are this much longer than the run's, so that the controller can name the rank that hangs.
RANK_TIMEOUT_MARGIN_S = 600
EAGER_NOTE = "The prediction is for eager mode. torch.compile usually needs less, and its CUDA graphs need more."
Arguments = ParamSpec("Arguments")
Reply = TypeVar("Reply")
Parts = Literal["layers", "operators"]
# The path of a layer or the name of an operator, to its kind and its milliseconds.
PartTimes = dict[str, tuple[str, float]]


class RunError(Exception):
    """The run ended with this status. If a worker raises it, the controller raises it again.

    `script_steps` is the number of a script's steps, if the script came to its end. With `main_call`, the script must
    start again with that number added to `Setup.main_calls`.
    """

    def __init__(
        self,
        status: Status,
        cause: str,
        traceback: str = "",
        script_steps: int | None = None,
        main_call: int | None = None,
    ) -> None:
        super().__init__(cause)
        self.status: Status = status
        self.cause, self.traceback, self.script_steps, self.main_call = cause, traceback, script_steps, main_call


@dataclass(frozen=True)
class Call(Generic[Reply]):
    """A call of a method in another process. All ranks take part, but only rank 0 replies, unless `of_each_rank`."""

    method: Callable[..., Reply]
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    of_each_rank: bool = False

    @property
    def name(self) -> str:
        return self.method.__name__

    def on(self, target: object) -> Any:
        reply = getattr(target, self.name)(*self.args, **self.kwargs)
        return reply if self.of_each_rank or lockstep.rank() == 0 else None


def call_of(
    method: Callable[Concatenate[Any, Arguments], Reply], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Call[Reply]:
    return Call(method, args, kwargs)


def send_reply(connection: Connection, reply: object, key: str = "reply") -> None:
    if isinstance(reply, RunError):
        key, reply = "failure", vars(reply)
    # The controller masks the log, also after a crash.
    message = {key: reply, "secrets": list(masking.seen_in_code)}
    connection.send_bytes(json.dumps(message, default=asdict).encode())


def server_imports(spec: RunSpec) -> list[str]:
    """The modules that a server imports, to save each of a run's workers the time."""
    modules = []
    if spec.kind == "script" or spec.test == "train" or spec.compile or spec.profile != "none":
        modules.append("torch._dynamo")  # An optimizer would import it inside the first step.
    if spec.profile != "none":
        modules += ["benchsuite.profiler.api", "benchsuite.profiler.samples"]
    if spec.ranks:
        modules += ["benchsuite.runner.worker.ranks", "benchsuite.runner.worker.parallel"]
    return modules


def rank_timeout_s(spec: RunSpec) -> float:
    return spec.timeout_s + (spec.stress_s or 0) + RANK_TIMEOUT_MARGIN_S


@dataclass(frozen=True)
class Imports:
    """Makes a process import another version of some code. `added` takes the place of `dropped` in sys.path.

    A module that would come from under a key of `moved` comes from the same place under its value.
    """

    moved: dict[str, str] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)
    added: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The code that a worker runs.

    `model_file` is the user's own file, if the model is not in the zoo, and `model_copy` is its snapshot. `libraries`
    apply before torch is imported, so they need a fork server of their own.
    """

    model_file: str | None = None
    model_copy: str | None = None
    python: str | None = None
    working_folder: str | None = None
    code: Imports = field(default_factory=Imports)
    libraries: Imports | None = None
    # Each of today's files that this version has otherwise, with the version's own. None if it has no such file.
    other_versions: dict[str, str | None] = field(default_factory=dict)
    # Which of a script's models ends its steps. See `StepEnds`.
    main_calls: tuple[int, ...] = ()
    # The config.json of an hf: model that is not installed. That is enough for a prediction.
    config_file: str | None = None
    # Whether the spec's threads hold against the user's own code. Those that a Slurm job chooses do not.
    keeps_threads: bool = False


@dataclass
class Software:
    python: str
    packages: dict[str, str]
    torch_build: dict[str, str | None]


@dataclass
class DeviceIdentity:
    device_name: str | None = None
    device_uuid: str | None = None
    device_index: int | None = None


@dataclass(kw_only=True)
class Labels:
    """What a workload really does. A script decides all of these, and a user's own step decides its test."""

    test: Test
    device: str
    batch_size: int | None
    precision: SeenPrecision | None


@dataclass(kw_only=True)
class ScriptLoop:
    """How a script's steps end, the most workers of any of its DataLoaders, and the batches that they load ahead."""

    step_ends: str
    loader_workers: int
    early_batches: int
    # The variable of each model that its steps call.
    models: list[str]


@dataclass(kw_only=True)
class Built:
    labels: Labels
    weights: WeightsKind = "custom"
    weights_source: str | None = None
    data: DataKind = "custom"
    data_source: str | None = None
    workload_version: int | None = None
    script: ScriptLoop | None = None
    export: Export | None = None
    # Set if a script chose the device.
    identity: DeviceIdentity | None = None
    threads: int
    interop_threads: int
    switches: dict[str, str | bool]
    gpu_libraries: dict[str, str]
    build_ms: float
    warnings: list[RunWarning]
    # On a rank: how the model is wrapped, and the back end of torch.distributed.
    parallel: Parallel | None = None
    backend: str | None = None


@dataclass
class CompilerCounts:
    """What torch.compile has done in a process so far."""

    seconds: float
    graphs: int
    breaks: dict[str, int]
    hits: int
    misses: int
    # Whether a function was compiled so often that it now runs in eager mode.
    gave_up: bool


@dataclass(kw_only=True)
class Timed:
    """One process's clean steps. The keys of `metrics` are those of results/metrics.py."""

    warmup_ms: list[float]
    measured_ms: list[float]
    measured_between_s: tuple[float, float]
    metrics: dict[str, int | float | None]
    unit: str
    units_per_sample: float
    cpu_s: float = 0.0
    cpu_baseline_bytes: int | None
    compiler: CompilerCounts | None
    warnings: list[RunWarning] = field(default_factory=list)
    # As they were in the measured steps.
    labels: Labels
    # The number of a script's first measured step.
    first_step: int = 1
    # The mean over the measured steps. None if they could not be counted, or if a step has none, as in the collectives.
    samples_per_step: float | None = None
    # Only if a step has no samples.
    units_per_step: float | None = None
    supplied: str | None = None
    # The controller sets this when it has combined the steps of several ranks.
    ranks: list[Rank] = field(default_factory=list)


@dataclass(frozen=True)
class Changes:
    """What a prediction changes in the user's code. Modules have numbers, in the order of their first calls."""

    checkpointed: tuple[int, ...] = ()
    autocast: tuple[int, ...] = ()
    keeps_gradients: bool = False
    # Each DataLoader with the first batch size gets the second.
    loader_batch: tuple[int, int] | None = None


@dataclass(kw_only=True)
class Predicted:
    """One step on fake tensors. `baseline_bytes` is the size of the process after its imports."""

    labels: Labels
    parallel: Parallel | None
    peak: Peak
    reserved_bytes: int
    baseline_bytes: int
    flops: int | None
    notes: list[str]
    # Whether each of a script's last steps left more alive.
    grows: bool
    # The paths and the numbers of the modules that are worth a checkpoint, and of those that the step calls itself.
    blocks: dict[str, int]
    models: dict[str, int]
    # The paths of the modules that FSDP shards on their own.
    shards: list[str]
    # Whether a sample's gradient depends on the other samples of its batch.
    mixes_samples: bool


@dataclass(kw_only=True)
class Recording:
    """What a workload computed in its first steps. Each tensor is reduced to a sketch of a few numbers."""

    batches: list[list[float]] = field(default_factory=list)
    # The inputs and the outputs of each call of a model, until the first backward pass. Each starts with its size.
    calls: list[tuple[list[list[float]], list[list[float]]]] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    # After the first backward pass, by the names of their parameters.
    gradients: list[tuple[str, list[float]]] = field(default_factory=list)
    # How all weights had changed by the last.
    update: list[float] = field(default_factory=list)
    # Of each parameter of the first model, before its first call.
    weights: list[list[float]] = field(default_factory=list)
    has_dropout: bool = False
    # Whether the model draws other random numbers, and whether its data set does.
    model_is_random: bool = False
    data_is_random: bool = False


@dataclass
class Costs:
    """Of a process so far. `peak_bytes` is on its device."""

    compile_s: float | None
    peak_bytes: int | None


@dataclass
class Explained:
    """The first two are None if the workload did not run out of memory again."""

    peak: Peak | None
    failure: FailedAllocation | None
    growth: Growth | None


@dataclass
class RankSteps:
    """The time of each step on one rank, its part in collectives, and the typical time of each other part."""

    step_ms: list[float]
    exposed_ms: list[float]
    parts_ms: dict[str, float]
    failure: str | None = None
    # Only the benchmark of the collectives has these: the name, the bytes and the milliseconds of each.
    collectives: list[tuple[str, int, float]] = field(default_factory=list)


@dataclass
class Progress:
    """How far a rank has come. `waits` is true if it is known to wait for other ranks."""

    collectives: int
    waits: bool
    place: str


@dataclass
class Death:
    rank: int
    exit_code: int
    out_of_memory: bool


@dataclass(kw_only=True)
class Launch:
    """What the agent on one node needs to start its ranks."""

    node: int
    nodes: int
    ranks_per_node: int
    address: str
    store_port: int
    controller_port: int
    key: bytes
    timeout_s: float
    variables: dict[str, str]


class ServerCalls(Protocol):
    """The call of a method that forks is followed by the new process's connection."""

    def preload(self, versions: Imports | None, optional: Sequence[str]) -> Software:
        """Import torch, and the `optional` modules if that works. Only the first call can choose other `versions`."""

    def import_module(self, name: str, is_model: bool) -> bool:
        """Import a module if it exists, or a model of the zoo. Returns whether a fork still works."""

    def fork_server(self) -> int | None:
        """Returns the new server's pid, or None if a fork would not work."""

    def fork_worker(self, log: str, sandbox: Sandbox | None) -> int:
        """Returns the worker's pid."""

    def reap(self, pid: int) -> int:
        """End a child, and return its exit code."""


class WorkerCalls(Protocol):
    """These are about the worker's process."""

    def list_gpus(self) -> list[DeviceIdentity]:
        """In torch's order, which can differ from nvidia-smi's."""

    def identify_device(self, device: str) -> DeviceIdentity:
        """This makes no context on a GPU, which another run may be using."""

    def open(self, spec: RunSpec, device: str, setup: Setup) -> DeviceIdentity:
        """Set the process up for a workload. `device` replaces the spec's `cuda` with one GPU, such as `cuda:1`."""

    def limit_memory(self, host_bytes: int) -> int | None:
        """Returns the limit in bytes on the run's device."""

    def predict_memory(self, spec: RunSpec, setup: Setup, changes: Changes) -> Predicted:
        """Open a workload on fake tensors, and run it. The worker can do nothing else afterwards."""

    def list_imports(self) -> list[str]:
        """The real path of each module that was imported since `Imports` were first applied."""

    def shuffle_heap(self, seed: int) -> None:
        """Give the heap another layout than that of the server's other workers."""

    def count_page_faults(self) -> int:
        """Since the process started."""

    def hold_heap(self) -> None:
        """Keep freed memory from now on."""

    def move_to_core(self, core: int) -> None:
        """Continue on this core, if it is allowed. The thread is not pinned there."""

    def open_store(self, bind_address: str) -> int:
        """As the first node's agent, serve the job's store at this address. Returns its port."""

    def start_ranks(self, launch: Launch) -> Death | None:
        """As a node's agent, start its ranks, which connect to the controller. Returns when they have ended."""


class WorkloadCalls(Protocol):
    """These are about the workload that the worker has opened. Times are in milliseconds."""

    def build(self) -> Built:
        """Build the model and its batch, or run a script's first steps."""

    def warm_up(self, warm_ms: float | None = None) -> list[float]:
        """Run steps until their times have settled, or have come down to `warm_ms`."""

    def run_steps(self, steps: int) -> list[float]:
        """Time this many clean steps."""

    def time(self, warmup_ms: list[float]) -> Timed:
        """Measure, right after `warm_up` has returned these times."""

    def probe(self, steps: int) -> tuple[float, dict[str, float]]:
        """Time the probes between more steps. Returns the median of the step, and of each probe."""

    def stress(self, seconds: float) -> StressPeriod:
        """Run steps for this long, and at least one."""

    def find_growth(self, seconds: float) -> Growth | None:
        """Look for tensors, and then for Python's objects, that stay alive after each step."""

    def explain_out_of_memory(self, seconds: float) -> Explained:
        """In place of `build`. Follow each tensor until an allocation fails, or the steps have run for this long."""

    def record(self, steps: int, nudge: float, same_random_numbers: bool) -> Recording:
        """In place of `build`. Run the first steps from fixed seeds, with each weight changed by up to `nudge`."""

    def count_costs(self) -> Costs:
        """This also raises an error if a setting has had no effect."""

    def sample(self, parts: Parts, steps: int) -> None:
        """Time each layer or operator for some more steps."""

    def typical_times(self, parts: Parts) -> tuple[PartTimes, list[RunWarning]]:
        """Of all steps that were sampled."""

    def profile(
        self, steps: int, trace_file: str | None, slow_ms: float | None
    ) -> tuple[ProfileRecord, list[RunWarning]]:
        """Run the profiler's passes. The time pass leaves out the steps that take longer than `slow_ms`."""

    def time_rank(self, steps: int) -> RankSteps:
        """Divide this rank's time into computing and communication."""


class ModelCalls(Protocol):
    def check_accuracy(self) -> Accuracy:
        """Compare the model's outputs and gradients with those of a higher precision."""

    def find_export(self) -> str:
        """The folder of the exported model."""


class ScriptCalls(Protocol):
    def count_samples(self) -> float | None:
        """The mean number of samples in the steps of `run_steps`, since the last call of this."""

    def explain_slow_steps(self, first: int, count: int) -> list[Cause]:
        """Run the steps with these numbers, and look at the stack meanwhile."""

    def find_lines(self, max_steps: int, seconds: float) -> list[Line]:
        """Find the lines that have the time outside the layers."""


class RankCalls(Protocol):
    """A rank answers these even while it works on another call."""

    def find_progress(self) -> Progress:
        """Say where the main thread is."""

    def stop(self) -> None:
        """End the process. There is no reply."""
