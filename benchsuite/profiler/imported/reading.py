"""Reads the events of a Chrome trace, and keeps only those that a profile needs."""

import re
import sys
from collections import Counter, defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from benchsuite.errors import UsageError
from benchsuite.profiler.imported.flops import flops_of, has_products
from benchsuite.profiler.imported.parsing import Details, Event, nanoseconds, opened
from benchsuite.profiler.trace.events import Allocation, Kernel, Launch, launch_kind

MAX_EVENTS = 50_000_000
MODULE_PREFIX, STEP_PREFIX = "nn.Module: ", "ProfilerStep#"
BACKWARD_PREFIX = "autograd::engine::evaluate_function: "
# The capitalised names are those of torch 1.
_ON_DEVICE = frozenset(["kernel", "gpu_memcpy", "gpu_memset", "Kernel", "Memcpy", "Memset"])
# The type of device that each kind of launch is for.
_LAUNCHES = {"Runtime": "cuda"} | {
    f"{device}_{layer}": device for device in ("cuda", "xpu", "mtia", "privateuse1") for layer in ("runtime", "driver")
}
_OPERATORS = frozenset(["cpu_op", "Operator", None])
_RANGE_PREFIXES = (STEP_PREFIX, "Optimizer.", "enumerate(DataLoader)#")
# Up to torch 1.9, a node of backward had only its own name.
_OLD_NODE = re.compile(r"(\w+Backward\w*|torch::autograd::(AccumulateGrad|Copy\w+))")
_NO_DETAILS = Details()
# A kernel that is further than this from all of the host's events has a wrong time stamp.
MAX_DISTANCE_NS = 600 * 10**9
# A kernel can start a little before the one ahead of it in its stream has ended.
MAX_OVERLAP_NS = 200_000
# Threads are numbered from 1, in the order in which they appear in the file.
Thread = int


class Span(NamedTuple):
    """`node` is the sequence number of an autograd node that the operator made or ran, or -1."""

    start_ns: int
    end_ns: int
    name: str
    operator_id: int = 0
    node: int = -1


class Product(NamedTuple):
    """An operator that has matrix products. `flops` is None if they cannot be counted."""

    start_ns: int
    end_ns: int
    name: str
    flops: int | None


@dataclass
class ThreadEvents:
    operators: list[Span] = field(default_factory=list)
    modules: list[Span] = field(default_factory=list)
    ranges: list[Span] = field(default_factory=list)
    products: list[Product] = field(default_factory=list)


@dataclass
class Events:
    threads: dict[Thread, ThreadEvents] = field(default_factory=lambda: defaultdict(ThreadEvents))
    kernels: list[Kernel] = field(default_factory=list)
    # By their ids.
    launches: dict[int, Launch] = field(default_factory=dict)
    # By the index of their device. The host's is None.
    allocations: dict[int | None, list[Allocation]] = field(default_factory=lambda: defaultdict(list))
    device_type: str = "cuda"
    has_shapes: bool = False
    # The functions in which compiled code goes on after a graph break.
    resumed: set[str] = field(default_factory=set)
    # How long the profiler ran.
    recorded_ns: int = 0
    # The values beside the events.
    facts: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def device_name(self, index: int) -> str | None:
        devices = self.facts.get("deviceProperties")
        found = (each for each in devices if isinstance(each, dict)) if isinstance(devices, list) else ()
        return next((str(each["name"]) for each in found if each.get("id") == index and "name" in each), None)


def _add(events: Events, event: Event, threads: dict[tuple[Any, Any], Thread]) -> None:
    kind, name, details = event.cat, sys.intern(event.name), event.args or _NO_DETAILS
    thread = threads.setdefault((event.pid, event.tid), len(threads) + 1)
    start_ns = nanoseconds(event.ts)
    end_ns = start_ns + max(nanoseconds(event.dur), 0)
    if not -(2**63) < start_ns <= end_ns < 2**63 and kind not in _ON_DEVICE:
        raise ValueError(name)
    operator_id = int(details.operator_id or details.old_operator_id or 0)
    if kind == "python_function":
        events.threads[thread].modules.append(Span(start_ns, end_ns, sys.intern(name.removeprefix(MODULE_PREFIX))))
    elif kind == "user_annotation" or (kind in _OPERATORS and name.startswith(_RANGE_PREFIXES)):
        events.threads[thread].ranges.append(Span(start_ns, end_ns, name))
    elif kind in _OPERATORS:
        if event.pid == "CUDA functions":
            raise UsageError("it is from torch.autograd.profiler without Kineto, and has no kernels")
        events.threads[thread].operators.append(Span(start_ns, end_ns, name, operator_id, int(details.node)))
        events.has_shapes = events.has_shapes or bool(details.shapes)
        if has_products(name):
            flops = flops_of(name, bytes(details.shapes), bytes(details.values))
            events.threads[thread].products.append(Product(start_ns, end_ns, name, flops))
    elif kind == "Trace":
        events.recorded_ns = end_ns - start_ns
    elif details.correlation is not None and kind in _ON_DEVICE:
        ids = thread if details.stream is None else int(details.stream), int(details.correlation), operator_id
        events.kernels.append(Kernel(start_ns, end_ns, name, *ids, int(details.device)))
    elif details.correlation is not None and kind in _LAUNCHES:
        launch_id, events.device_type = int(details.correlation), _LAUNCHES[kind]
        events.launches[launch_id] = Launch(start_ns, end_ns, launch_id, launch_kind(name) or "other", thread, name)


def _add_allocation(events: Events, event: Event) -> None:
    details = event.args or _NO_DETAILS
    device = int(details.device_index) if details.device_type else None
    events.allocations[device].append(Allocation(nanoseconds(event.ts), int(details.size_bytes)))


def read_events(path: Path) -> Events:
    events, threads, number = Events(), dict[tuple[Any, Any], Thread](), 0
    with opened(path) as file:
        for group in file.events():
            try:
                for number, event in enumerate(group, number + 1):  # noqa: B007, B020
                    if event.ph == "X":
                        if event.cat != "python_function" or event.name.startswith(MODULE_PREFIX):
                            _add(events, event, threads)
                        elif (start := event.name.find("torch_dynamo_resume_in_")) >= 0:
                            events.resumed.add(event.name[start:])
                    elif event.name == "[memory]":
                        _add_allocation(events, event)
            except UsageError as error:
                raise UsageError(f"{path} cannot be used: {error}.") from None
            except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError):
                raise UsageError(f"{path} is not a trace from torch.profiler: event {number:,} is not valid.") from None
            if number > MAX_EVENTS:
                raise UsageError(f"{path} has over {MAX_EVENTS:,} events. Record fewer steps.")
        events.facts = file.facts
    has_operators = any("::" in span.name for thread in events.threads.values() for span in thread.operators)
    if not (events.kernels or has_operators):
        raise UsageError(f"{path} is not a trace from torch.profiler: it has no operator and no kernel.")
    _name_old_nodes(events)
    for thread in events.threads.values():
        for spans in (thread.operators, thread.modules, thread.ranges, thread.products):
            spans.sort(key=lambda span: (span.start_ns, -span.end_ns))
    for allocations in events.allocations.values():
        allocations.sort(key=lambda allocation: allocation.start_ns)
    _drop_misplaced_kernels(events)
    events.kernels.sort()
    _shorten_overlong_kernels(events)
    return events


def _name_old_nodes(events: Events) -> None:
    names = {span.name for thread in events.threads.values() for span in thread.operators}
    if not any(name.startswith(BACKWARD_PREFIX) for name in names) and (old := set(filter(_OLD_NODE.fullmatch, names))):
        for thread in events.threads.values():
            thread.operators = [
                span._replace(name=BACKWARD_PREFIX + span.name) if span.name in old else span
                for span in thread.operators
            ]


def _drop_misplaced_kernels(events: Events) -> None:
    """CUPTI gives a kernel the time 0 if it has lost its time stamp."""
    on_host_ns = [launch.start_ns for launch in events.launches.values()]
    on_host_ns += (span.start_ns for thread in events.threads.values() for span in thread.operators[:1])
    if not on_host_ns:
        return
    first_ns, last_ns = min(on_host_ns), max(on_host_ns)
    kept = [
        kernel
        for kernel in events.kernels
        if first_ns - MAX_DISTANCE_NS < kernel.start_ns < last_ns + MAX_DISTANCE_NS and (kernel.end_ns or first_ns <= 0)
    ]
    if dropped := len(events.kernels) - len(kept):
        events.warnings.append(f"{dropped:,} kernel(s) have an impossible time stamp, and are left out of every time.")
    events.kernels = kept


def _shorten_overlong_kernels(events: Events) -> None:
    """A stream runs one kernel at a time. The branches of a CUDA graph are the exception, and share one launch."""
    kernels, streams, shortened = events.kernels, defaultdict(list), 0
    of_launch = Counter(kernel.launch_id for kernel in kernels)
    for at, kernel in enumerate(kernels):
        streams[kernel.device, kernel.stream].append(at)
    for stream in streams.values():
        for at, following in pairwise(stream):
            if (
                kernels[at].end_ns > kernels[following].start_ns + MAX_OVERLAP_NS
                and of_launch[kernels[at].launch_id] == 1
            ):
                kernels[at], shortened = kernels[at]._replace(end_ns=kernels[following].start_ns), shortened + 1
        if (last := kernels[stream[-1]]).end_ns - last.start_ns > MAX_DISTANCE_NS:
            kernels[stream[-1]], shortened = last._replace(end_ns=last.start_ns), shortened + 1
    if shortened:
        events.warnings.append(
            f"{shortened:,} kernel(s) have an impossible duration. Each ends here when the next of its stream starts."
        )


def job_of(path: Path) -> Any:
    """torch's description of the job that a trace is from. None for any other file."""
    with suppress(UsageError), opened(path) as file:
        if "distributedInfo" not in file.facts and not file.is_list:
            deque(file.events(), maxlen=0)
        return file.facts.get("distributedInfo")
    return None
