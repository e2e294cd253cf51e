"""The requests that the controller sends to a fork server or a worker, and their replies.

A request is pickled. A reply is JSON, so that no object of torch's can reach the controller, which checks its type.
"""

import json
import signal
from dataclasses import asdict, dataclass, field
from multiprocessing.connection import Connection
from typing import Any, Generic, Literal, TypeVar

from benchsuite import masking
from benchsuite.results.modes import Accuracy, Cause, Export, Rank, Stress
from benchsuite.results.profile import Line, ProfileRecord
from benchsuite.results.result import DataKind, Status, WeightsKind
from benchsuite.results.spec import Parallel, Precision, RunSpec, Test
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
Reply = TypeVar("Reply")
Parts = Literal["layers", "operators"]
# The path of a layer or the name of an operator, to its kind and its milliseconds.
PartTimes = dict[str, tuple[str, float]]


class Request(Generic[Reply]):
    """The type argument is the type of the reply."""


@dataclass
class Failure:
    """Sent in place of any reply."""

    status: Status
    error: str
    traceback: str = ""
    # The number of its steps, if a script came to its end.
    script_steps: int | None = None


class ScriptStopped(Exception):
    """Raised in a worker. `steps` is set if the script came to its end, and the cause if it raised an exception."""

    def __init__(self, message: str, steps: int | None = None) -> None:
        super().__init__(message)
        self.steps = steps


def send_reply(connection: Connection, reply: object, key: str = "reply") -> None:
    key = "failure" if isinstance(reply, Failure) else key
    # The controller masks the log, also after a crash.
    message = {key: reply, "secrets": list(masking.seen_in_code)}
    connection.send_bytes(json.dumps(message, default=asdict).encode())


@dataclass(frozen=True)
class Imports:
    """Makes a process import another version of some code. `added` takes the place of `dropped` in sys.path.

    A module that would come from under a key of `moved` comes from the same place under its value.
    """

    moved: dict[str, str] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)
    added: list[str] = field(default_factory=list)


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
class Seen:
    """What a script's first steps showed."""

    test: Test
    device: str
    batch_size: int | None
    precision: Precision | None
    step_ends: str
    loader_workers: int
    early_batches: int


@dataclass(kw_only=True)
class Built:
    weights: WeightsKind = "custom"
    weights_source: str | None = None
    data: DataKind = "custom"
    data_source: str | None = None
    workload_version: int | None = None
    # As the model has them. A user's own step decides its test, and a model for TorchBench its batch size.
    test: Test | None = None
    batch_size: int | None = None
    script: Seen | None = None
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


@dataclass(kw_only=True)
class Timed:
    """One process's clean steps. The keys of `metrics` are those of results/metrics.py."""

    warmup_ms: list[float]
    measured_ms: list[float]
    measured_between_s: tuple[float, float]
    metrics: dict[str, int | float | None]
    unit: str
    units_per_sample: float
    cpu_s: float
    cpu_baseline_bytes: int | None
    compiler: CompilerCounts | None
    warnings: list[RunWarning]
    # The number of a script's first measured step.
    first_step: int = 1
    # A script's labels, as they were in the measured steps.
    script: "Seen | None" = None
    supplied: str | None = None
    # The controller sets this when it has combined the steps of several ranks.
    ranks: list[Rank] = field(default_factory=list)


@dataclass
class RankSteps:
    """The time of each step on one rank, its part in collectives, and the typical time of each other part."""

    step_ms: list[float]
    exposed_ms: list[float]
    parts_ms: dict[str, float]
    failure: str | None = None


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


@dataclass
class Preload(Request[Software]):
    """To the first server: import torch. Only its first request can have `imports`."""

    imports: Imports | None = None


@dataclass
class ForkServer(Request[int | None]):
    """To a server, followed by the new server's connection. The reply is its pid, or None if a fork would not work."""


@dataclass(frozen=True)
class Import(Request[bool]):
    """To a new server: import a module if it exists, or a model of the zoo. The reply is whether a fork still works."""

    name: str
    is_model: bool = False


@dataclass
class Fork(Request[int]):
    """To the server, followed by the new worker's connection. The reply is the worker's pid."""

    log: str
    sandbox: Sandbox | None = None


@dataclass
class Reap(Request[int]):
    """To the server: end a worker. The reply is its exit code."""

    pid: int


class ListGpus(Request[list[DeviceIdentity]]):
    """In torch's order, which can differ from nvidia-smi's."""


@dataclass
class IdentifyDevice(Request[DeviceIdentity]):
    device: str


@dataclass
class Open(Request[DeviceIdentity]):
    """Set the process up. `device` replaces the spec's `cuda` with one GPU, such as `cuda:1`.

    `model_file` is the user's own file, if the model is not in the zoo, and `model_copy` is its snapshot.
    """

    spec: RunSpec
    device: str
    model_file: str | None = None
    model_copy: str | None = None
    imports: Imports | None = None
    working_folder: str | None = None


@dataclass
class LimitMemory(Request[int | None]):
    """The reply is the limit in bytes on the run's device."""

    host_bytes: int


class Build(Request[Built]):
    """Build the model and its batch."""


class Time(Request[Timed]):
    """Warm up, and then measure."""


class WarmUp(Request[list[float]]):
    """The reply has each step's milliseconds."""


@dataclass
class RunSteps(Request[list[float]]):
    steps: int


@dataclass
class RunProbes(Request[tuple[float, dict[str, float]]]):
    """Time the probes between more steps. The reply has the median milliseconds of the step, and of each probe."""

    steps: int


class ListImports(Request[list[str]]):
    """The real path of each module that was imported since `Imports` were first applied."""


class HoldHeap(Request[None]):
    """Keep freed memory from now on."""


@dataclass
class MoveToCore(Request[None]):
    """Continue on this core, if it is allowed. The thread is not pinned there."""

    core: int


@dataclass
class Sample(Request[None]):
    """Time each layer or operator for some more steps."""

    parts: Parts
    steps: int


@dataclass
class TypicalTimes(Request[tuple[PartTimes, list[RunWarning]]]):
    """Of all steps that were sampled."""

    parts: Parts


@dataclass
class RunStress(Request[Stress]):
    seconds: float


class CheckAccuracy(Request[Accuracy]):
    """Compare the model's outputs and gradients with those of a higher precision."""


@dataclass
class MakeProfile(Request[tuple[ProfileRecord, list[RunWarning]]]):
    steps: int
    trace_file: str | None = None


@dataclass
class ExplainSlowSteps(Request[list[Cause]]):
    """Run a script's steps with these numbers, and look at its stack meanwhile."""

    first: int
    count: int


@dataclass
class FindLines(Request[list[Line]]):
    """Find the lines of a script that have the time outside its layers."""

    most_steps: int
    seconds: float


@dataclass
class EnterSandbox(Request[None]):
    """To a remote agent, before `Preload`."""

    sandbox: Sandbox | None


@dataclass
class OpenStore(Request[int]):
    """To the first node's agent: serve the job's store at this address. The reply is its port."""

    bind_address: str


@dataclass(kw_only=True)
class Launch(Request[Death | None]):
    """To each node's agent: start its ranks, which connect to the controller. It replies when they have ended."""

    node: int
    nodes: int
    ranks_per_node: int
    address: str
    store_port: int
    controller_port: int
    key: bytes
    timeout_s: float
    variables: dict[str, str]


class Identify(Request[tuple[int, str]]):
    """The first request to a rank or to a remote agent. The reply has its rank or its node's number, and its host."""


class Stop(Request[None]):
    """To a rank, at any time: end. There is no reply."""


class FindProgress(Request[Progress]):
    """A rank answers this even while it works on another request."""


@dataclass
class Silently(Request[None]):
    """To a rank: take part in this request, but leave the reply to rank 0."""

    request: Request[Any]


@dataclass
class SampleRank(Request[RankSteps]):
    steps: int


@dataclass
class TimeCollectives(Request[list[tuple[str, int, float]]]):
    """The reply has the name, the bytes and the milliseconds of each collective at each size."""

    seconds: float
