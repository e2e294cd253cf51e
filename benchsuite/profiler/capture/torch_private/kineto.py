"""Records and reads Kineto's events."""

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, lru_cache
from typing import Any

import torch

from benchsuite.profiler.capture.torch_private import table
from benchsuite.profiler.trace.events import (
    MARKER_PREFIX,
    Allocation,
    Kernel,
    Launch,
    LaunchKind,
    Mark,
    OperatorCall,
    Trace,
)

_C: Any = torch._C
_LOG_ERRORS_ONLY = 2
_CUPTI_KERNEL_RECORDS = 10
# These events on the device's timeline are waits, not work.
_WAITS = frozenset(["Context Sync", "Stream Sync", "Event Sync", "Stream Wait Event", "Unknown Sync", "CUDA_EVENT"])
# Calls to CUDA's runtime and driver, and to HIP. Kineto names a call INVALID if it does not know it.
_LAUNCH_KINDS: dict[LaunchKind, re.Pattern[str]] = {
    "graph": re.compile(r"(cuda|cu|hip)GraphLaunch\w*"),
    "kernel": re.compile(r"(cuda|cu|hip)\w*Launch\w*Kernel\w*"),
    "synchronization": re.compile(r"(cuda|cu|hip)(\w+Synchronize|Memcpy(WithStream|HtoD|DtoH)?)(_\w+)?"),
    "other": re.compile(r"(cuda|cu|hip)[A-Z]\w*|INVALID"),
}


def leave_mark(scope_id: int) -> None:
    """Record in the running trace that the following work belongs to this scope."""
    with _C._profiler._RecordFunctionFast(f"{MARKER_PREFIX}{scope_id}"):
        pass


def tracer_is_busy() -> bool:
    return table.TRACING.is_available and bool(_C._autograd._profiler_enabled())


@contextmanager
def _cpp_warnings_hidden() -> Iterator[None]:
    """Hide the allocator's warnings about blocks allocated before the trace. The memory pass handles those blocks."""
    table.QUIET_ALLOCATOR.check()
    level = ctypes.c_int()
    with suppress(OSError, ValueError):
        level = ctypes.c_int.in_dll(ctypes.CDLL(_C.__file__), "FLAGS_caffe2_log_level")
    before, level.value = level.value, max(level.value, _LOG_ERRORS_ONLY)
    try:
        yield
    finally:
        level.value = before


@contextmanager
def _custom_operators_recorded() -> Iterator[None]:
    """Newer versions of torch can call a custom operator without the C++ dispatcher, and then record no event."""
    if not table.CUSTOM_OPERATORS.check():
        yield
        return
    from torch._library.custom_ops import OPDEFS

    overloads: list[Any] = [definition._opoverload for definition in list(OPDEFS.values())]
    skipping = [overload for overload in overloads if getattr(overload, "_pyobj_dispatcher", None)]
    for overload in skipping:
        overload._enable_pyobj_dispatch(False)
    try:
        yield
    finally:
        for overload in skipping:
            overload._enable_pyobj_dispatch(True)


def launch_empty_kernel() -> None:
    """Launch a kernel that does nothing and needs no memory, on the current device."""
    if table.KERNEL_TRACES.is_available:
        torch.cuda._sleep(0)


def _linked(name: str) -> Any:
    """Find a C function as torch's libraries do: first among the global symbols, then in the linked libraries."""
    return getattr(ctypes.CDLL(None), name, None) or getattr(ctypes.CDLL(_C.__file__), name)


def cupti_error() -> str | None:
    """Why CUPTI refuses to record kernels, if it does. Kineto only writes that to its log."""
    with suppress(OSError, AttributeError):
        if status := _linked("cuptiActivityEnable")(_CUPTI_KERNEL_RECORDS):
            name = ctypes.c_char_p()
            _linked("cuptiGetResultString")(status, ctypes.byref(name))
            return (name.value or b"").decode() or f"error {status}"
        _linked("cuptiActivityDisable")(_CUPTI_KERNEL_RECORDS)
    return None


def has_traced_cuda() -> bool:
    return _start_kineto_for_cuda.cache_info().currsize > 0


@cache
def _start_kineto_for_cuda() -> None:
    """If a process's first trace is for the CPU alone, no later one records kernels (pytorch issue 197005)."""
    with torch.autograd.profiler.profile(use_kineto=True, use_device="cuda"):
        pass


class _OperatorsOnly(torch.autograd.profiler.profile):
    """Leaves out autograd's nodes and users' ranges. Only kernels would refer to them, and each event costs time."""

    def _start_trace(self: Any) -> None:
        torch.autograd.profiler._run_on_profiler_start()
        _C._autograd._enable_profiler(self.config(), self.kineto_activities, {self.scope()})

    def scope(self) -> Any:
        return _C._profiler.RecordScope.FUNCTION


class _RangesOnly(_OperatorsOnly):
    def scope(self) -> Any:
        return _C._profiler.RecordScope.USER_SCOPE


def leave_range_mark(scope_id: int) -> None:
    """The mark for a trace with `only_ranges`."""
    _C._autograd._record_function_with_args_exit(
        _C._autograd._record_function_with_args_enter(f"{MARKER_PREFIX}{scope_id}")
    )


@contextmanager
def traced(
    device: torch.device,
    *,
    memory: bool = False,
    kernels: bool = False,
    operators: bool = True,
    only_ranges: bool = False,
    addresses: bool = False,
) -> Iterator[Trace]:
    """Record kineto's events. The trace is filled when the block ends. Without `operators` it has no marks either."""
    table.TRACING.require()
    # Kineto reads this once, as it starts; without it every trace logs two lines to standard error.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    if device.type == "cuda" or torch.cuda.is_initialized():
        _start_kineto_for_cuda()
    trace = Trace()
    kind = _OperatorsOnly if device.type == "cpu" and table.LIGHT_TRACES.check() else torch.autograd.profiler.profile
    tracer: Any = (_RangesOnly if only_ranges else kind)(
        use_kineto=True, use_cpu=operators, use_device="cuda" if kernels else None, profile_memory=memory
    )
    # The tree of events drops a GPU's allocations that are in no range.
    outer = _C._profiler._RecordFunctionFast("benchsuite") if addresses and device.type != "cpu" else nullcontext()
    with _cpp_warnings_hidden() if memory else nullcontext(), _custom_operators_recorded(), tracer, outer:
        yield trace
    read_events(tracer.kineto_results.events(), device, trace)
    if addresses:
        found = {each[:2]: each for each in _with_addresses(tracer.kineto_results)}
        trace.allocations = [found.get(each[:2], each) for each in trace.allocations]


def _with_addresses(results: Any) -> Iterator[Allocation]:
    """Only the tree of events has the addresses."""
    events, is_allocation = results.experimental_event_tree(), _C._profiler._EventType.Allocation
    while events:
        event = events.pop()
        if event.tag != is_allocation:
            events += event.children
        else:
            fields = event.extra_fields
            yield Allocation(event.start_time_ns, fields.alloc_size, fields.ptr)


def nest_events(events: Any) -> None:
    """Give each event of one of torch's EventLists its children, without which it has no self time."""
    table.EVENT_LISTS.require()
    events._build_tree()


@lru_cache(4096)
def _kind_of(name: str) -> str | None:
    """For an event on the host: "mark", "operator", a `LaunchKind`, or None if it is not needed."""
    if name.startswith(MARKER_PREFIX):
        return "mark"
    if "::" in name:
        return None if name.startswith(("autograd::", "torch::autograd::")) else "operator"
    return next((kind for kind, names in _LAUNCH_KINDS.items() if names.fullmatch(name)), None)


def read_events(events: list[Any], device: torch.device, trace: Trace) -> None:
    """Sort kineto's raw events by kind. Building torch's own event objects would cost ten times as much."""
    host = torch.autograd.DeviceType.CPU  # type: ignore[attr-defined]
    on_device = device.type != "cpu"
    new: Any = tuple.__new__  # Several times faster than a NamedTuple's own constructor.
    for event in events:
        name = event.name()
        if name == "[memory]":
            if event.device_type().name.lower() == device.type:
                if not on_device or device.index in (None, event.device_index()):
                    trace.allocations.append(Allocation(event.start_ns(), event.nbytes()))
            elif event.device_type() == host:
                trace.host_allocations.append(Allocation(event.start_ns(), event.nbytes()))
        elif on_device and event.device_type() != host:
            # A user's record_function also appears on the device's timeline, but it is not work.
            if name not in _WAITS and not event.is_user_annotation():
                ids = event.device_resource_id(), event.correlation_id(), event.linked_correlation_id()
                trace.kernels.append(new(Kernel, (event.start_ns(), event.end_ns(), name, *ids, event.device_index())))
        elif (kind := _kind_of(name)) == "mark":
            trace.marks.append(new(Mark, (event.start_ns(), int(name[len(MARKER_PREFIX) :]))))
        elif kind is None or (on_device and event.is_user_annotation()):
            continue
        elif kind == "operator":
            operator_id = event.correlation_id() if on_device else 0  # Only kernels refer to it.
            trace.calls.append(new(OperatorCall, (event.start_ns(), event.end_ns(), name, operator_id)))
        elif on_device:
            ids = event.correlation_id(), kind, event.device_resource_id()
            trace.launches.append(new(Launch, (event.start_ns(), event.end_ns(), *ids, name)))
    trace.sort()
