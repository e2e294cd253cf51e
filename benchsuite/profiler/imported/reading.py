"""Reads the events of a Chrome trace as a stream, and keeps only those that a profile needs."""

import gzip
import re
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

import ijson

from benchsuite.errors import UsageError
from benchsuite.profiler.trace.events import Kernel, Launch, launch_kind

MAX_EVENTS = 50_000_000
MODULE_PREFIX, STEP_PREFIX = "nn.Module: ", "ProfilerStep#"
# The capitalised names are those of torch 1.
_ON_DEVICE = frozenset(["kernel", "gpu_memcpy", "gpu_memset", "Kernel", "Memcpy", "Memset"])
_LAUNCHES = frozenset(["cuda_runtime", "cuda_driver", "Runtime"])
_OPERATORS = frozenset(["cpu_op", "Operator"])
_RANGE_PREFIXES = (STEP_PREFIX, "Optimizer.", "enumerate(DataLoader)#")
_NOT_FINITE = re.compile(rb": ?-?(?:inf|Infinity|nan|NaN)(?=[,\s}])")
# Threads are numbered from 1, in the order in which they appear in the file.
Thread = int


class Span(NamedTuple):
    """`node` is the sequence number of an autograd node that the operator made or ran, or -1."""

    start_ns: int
    end_ns: int
    name: str
    operator_id: int = 0
    node: int = -1


@dataclass
class ThreadEvents:
    operators: list[Span] = field(default_factory=list)
    modules: list[Span] = field(default_factory=list)
    ranges: list[Span] = field(default_factory=list)


@dataclass
class Events:
    threads: dict[Thread, ThreadEvents] = field(default_factory=lambda: defaultdict(ThreadEvents))
    kernels: list[Kernel] = field(default_factory=list)
    # By their ids.
    launches: dict[int, Launch] = field(default_factory=dict)


class _Finite:
    """Kineto writes a rate as `inf` if its kernel took no time, and may write names that are not UTF-8."""

    def __init__(self, file: IO[bytes] | gzip.GzipFile) -> None:
        self._file, self._rest = file, b""

    def read(self, size: int) -> bytes:
        """Never ends inside such a value, unless the file does."""
        if size == 0:
            return b""
        text = self._rest + self._file.read(max(size - len(self._rest), 1))
        end = text.rfind(b",") + 1 or len(text)
        self._rest = text[end:]
        return _NOT_FINITE.sub(b":0", text[:end]).decode(errors="replace").encode()


@contextmanager
def _opened(path: Path) -> Iterator[_Finite]:
    """By its content, because a browser may unpack a file and keep its name."""
    with path.open("rb") as file:
        start = file.read(3)
        file.seek(3 if start == b"\xef\xbb\xbf" else 0)
        try:
            yield _Finite(gzip.GzipFile(fileobj=file) if start.startswith(b"\x1f\x8b") else file)
        except (EOFError, ijson.JSONError, zlib.error, gzip.BadGzipFile, UnicodeDecodeError) as error:
            text = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
            if isinstance(error, EOFError) or "premature EOF" in text or "Incomplete JSON" in text:
                raise UsageError(
                    f"{path} is cut short. The profiler may have been stopped while it wrote it."
                ) from None
            raise UsageError(f"{path} is not a trace in UTF-8 JSON: {text.strip().splitlines()[0]}") from None


def _add(events: Events, event: dict[str, Any], threads: dict[tuple[Any, Any], Thread]) -> None:
    kind, name = event.get("cat"), event["name"]
    if kind == "python_function" and not name.startswith(MODULE_PREFIX):
        return
    thread = threads.setdefault((event.get("pid"), event.get("tid")), len(threads) + 1)
    details, start_ns, name = event.get("args") or {}, int(1000 * (event["ts"] + 0)), sys.intern(name)
    end_ns = max(int(1000 * (event["ts"] + event["dur"])), start_ns)
    if not -(2**63) < start_ns <= end_ns < 2**63:
        raise ValueError(name)
    operator_id = int(details.get("External id") or details.get("external id") or 0)
    if kind in _ON_DEVICE and "correlation" in details:
        launch_id, device = int(details["correlation"]), int(details.get("device", 0))
        events.kernels.append(Kernel(start_ns, end_ns, name, 0, launch_id, operator_id, device))
    elif kind in _LAUNCHES and "correlation" in details:
        launch_id = int(details["correlation"])
        events.launches[launch_id] = Launch(start_ns, end_ns, launch_id, launch_kind(name) or "other", thread, name)
    elif kind == "user_annotation" or (kind in _OPERATORS and name.startswith(_RANGE_PREFIXES)):
        events.threads[thread].ranges.append(Span(start_ns, end_ns, name))
    elif kind in _OPERATORS:
        node = int(details.get("Sequence number", -1))
        events.threads[thread].operators.append(Span(start_ns, end_ns, name, operator_id, node))
    elif kind == "python_function":
        events.threads[thread].modules.append(Span(start_ns, end_ns, sys.intern(name.removeprefix(MODULE_PREFIX))))


def read_events(path: Path) -> Events:
    events, threads = Events(), dict[tuple[Any, Any], Thread]()
    with _opened(path) as file:
        for number, event in enumerate(ijson.items(file, "traceEvents.item"), 1):
            if number > MAX_EVENTS:
                raise UsageError(f"{path} has over {MAX_EVENTS:,} events. Record fewer steps.")
            try:
                if event.get("ph") == "X":
                    _add(events, event, threads)
            except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError):
                raise UsageError(f"{path} is not a trace from torch.profiler: event {number:,} is not valid.") from None
    if not (events.kernels or any(thread.operators for thread in events.threads.values())):
        raise UsageError(f"{path} is not a trace from torch.profiler: it has no operator and no kernel.")
    for thread in events.threads.values():
        for spans in (thread.operators, thread.modules, thread.ranges):
            spans.sort(key=lambda span: (span.start_ns, -span.end_ns))
    events.kernels.sort()
    return events


def fact(path: Path, key: str) -> Any:
    """A value beside the events, or None."""
    with _opened(path) as file:
        return next(ijson.items(file, key), None)


def device_name(path: Path, index: int) -> str | None:
    devices = fact(path, "deviceProperties")
    found = (each for each in devices if isinstance(each, dict)) if isinstance(devices, list) else ()
    return next((str(each["name"]) for each in found if each.get("id") == index and "name" in each), None)
