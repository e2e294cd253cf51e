"""Every use that the profiler makes of torch's private interfaces. tests/profiler/test_torch_private.py checks them."""

import ctypes
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache, lru_cache
from operator import attrgetter, methodcaller
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch
from torch import nn
from torch._C._profiler import _RecordFunctionFast
from torch._subclasses import FakeTensor
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode
from torch.utils.hooks import RemovableHandle

from benchsuite.profiler.events import MARKER_PREFIX, Allocation, Kernel, Launch, LaunchKind, Mark, OperatorCall, Trace
from benchsuite.results.profile import Opaque

__all__ = ["DispatchMode", "FakeTensor"]

_C: Any = torch._C
_F = TypeVar("_F", bound=Callable[..., Any])
Function = Callable[..., Any]
_LOG_ERRORS_ONLY = 2
_CUPTI_KERNEL_RECORDS = 10
# On the device's timeline, these are waits and no work.
_WAITS = frozenset(["Context Sync", "Stream Sync", "Event Sync", "Stream Wait Event", "Unknown Sync", "CUDA_EVENT"])
# Calls to CUDA's runtime and driver, and to HIP. Kineto says INVALID for a call that is newer than itself.
_LAUNCH_KINDS: dict[LaunchKind, re.Pattern[str]] = {
    "graph": re.compile(r"(cuda|cu|hip)GraphLaunch\w*"),
    "kernel": re.compile(r"(cuda|cu|hip)\w*Launch\w*Kernel\w*"),
    "synchronization": re.compile(r"(cuda|cu|hip)(\w+Synchronize|Memcpy(WithStream|HtoD|DtoH)?)(_\w+)?"),
    "other": re.compile(r"(cuda|cu|hip)[A-Z]\w*|INVALID"),
}

# The number that this thread's next autograd node will get.
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
call_of: Callable[[nn.Module], Function] = attrgetter("_call_impl")
node_number: Callable[[Any], int] = methodcaller("_sequence_nr")
AccumulateGrad: type = _C._functions.AccumulateGrad
ReentrantCheckpoint: type = checkpoint.CheckpointFunction._backward_cls


def hidden_from_dynamo(*, callees: bool) -> Callable[[_F], _F]:
    """Keep torch.compile from tracing a function that runs inside a compiled one, and optionally all that it calls."""
    frames = _C._dynamo.eval_frame
    action = frames._FrameAction

    def mark(function: _F) -> _F:
        strategy = frames._FrameExecStrategy(action.SKIP, action.SKIP if callees else action.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
        return function

    return mark


class Seam:
    """An attribute of torch that profilers wrap while they run. They may come and go in any order."""

    def __init__(self, owner: Any, name: str, default: Function | None = None) -> None:
        self._owner, self._name, self._default = owner, name, default
        self._original: Function | None = None
        self._wrappers: list[Callable[[Function], Function]] = []

    @contextmanager
    def wrapped(self, wrap: Callable[[Function], Function]) -> Iterator[None]:
        if not self._wrappers:
            self._original = getattr(self._owner, self._name)
        self._wrappers.append(wrap)
        self._rebuild()
        try:
            yield
        finally:
            self._wrappers.remove(wrap)
            self._rebuild()

    def _rebuild(self) -> None:
        function: Any = (self._original or self._default) if self._wrappers else self._original
        for wrap in self._wrappers:
            function = wrap(function)
        setattr(self._owner, self._name, function)


@hidden_from_dynamo(callees=False)
def plain_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return call_of(module)(*args, **kwargs)


# Module.__call__ defers to `_compiled_call_impl` when that is set. Setting it on the class beats global hooks: it costs
# a fraction of their slow path, encloses the module's own hooks, sees every way out of forward, and is invisible to
# dynamo's guards, to fused fast paths, to pickle and to deepcopy.
MODULE_CALL = Seam(nn.Module, "_compiled_call_impl", default=plain_call)
# Both torch.autograd.backward and torch.autograd.grad end here.
RUN_BACKWARD = Seam(torch.autograd, "_engine_run_backward")
# Takes the function with which a non-reentrant checkpoint will run forward again.
NEW_CHECKPOINT = Seam(checkpoint._CheckpointFrame, "__init__")
# Every optimizer puts its step and its zero_grad inside a named range. Its hooks would make a compiled step recompile.
ENTER_RANGE = Seam(torch.autograd.profiler.record_function, "__enter__")
LEAVE_RANGE = Seam(torch.autograd.profiler.record_function, "__exit__")
# Both torch.compile and a user's own code replay CUDA graphs through this.
REPLAY_GRAPH = Seam(torch.cuda.CUDAGraph, "replay")
OPTIMIZER_RANGES = ("Optimizer.step#", "Optimizer.zero_grad#")


@contextmanager
def compiled_call_wrapped(module: nn.Module, wrap: Callable[[Function], Function]) -> Iterator[None]:
    """`module.compile()` sets on the instance what MODULE_CALL sets on the class, so such a module needs its own."""
    attributes = vars(module)
    original = attributes["_compiled_call_impl"]

    @hidden_from_dynamo(callees=False)
    def unbound(_: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs)

    attributes["_compiled_call_impl"] = wrap(unbound).__get__(module)
    try:
        yield
    finally:
        attributes["_compiled_call_impl"] = original


def compiled_in_place(module: nn.Module) -> bool:
    return vars(module).get("_compiled_call_impl") is not None


def compiled_original(module: nn.Module) -> nn.Module | None:
    """The module that torch.compile wrapped to make this one."""
    return module._modules["_orig_mod"] if "_orig_mod" in module._modules else None  # noqa: SIM401


def inspect(module: nn.Module) -> tuple[dict[str, nn.Module | None], dict[str, nn.Parameter | None], Opaque | None]:
    """A module's children, its own parameters, and why its inside cannot be seen, if it cannot."""
    attributes = vars(module)
    children = attributes["_modules"]
    if isinstance(module, torch.jit.ScriptModule):
        return dict(children.items()), dict(attributes["_parameters"].items()), "script"
    compiled = (
        attributes.get("_compiled_call_impl") is not None
        or "_orig_mod" in children
        or hasattr(attributes.get("forward") or type(module).forward, "_torchdynamo_orig_callable")
    )
    return children, attributes["_parameters"], "compiled" if compiled else None


def inside_compiled_function(frame: FrameType | None, stop_at: CodeType | None) -> bool:
    """Whether torch.compile's wrapper is among the callers of `frame`, below the nearest frame that runs `stop_at`."""
    while frame is not None and frame.f_code is not stop_at:
        if frame.f_code.co_name == "compile_wrapper" and "_dynamo" in frame.f_code.co_filename:
            return True
        frame = frame.f_back
    return False


def run_eagerly() -> AbstractContextManager[Any]:
    """Bypass compiled code. Nothing is compiled unless dynamo was imported, which takes seconds."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


@hidden_from_dynamo(callees=True)
def creates_graph(arguments: tuple[Any, ...]) -> bool:
    """`create_graph`, from the arguments after the first of the function behind RUN_BACKWARD."""
    return bool(arguments[2])


def call_after_graph(root: Any, callback: Function) -> RemovableHandle:
    """Once the last node has run, and before the callbacks that later nodes queue."""

    @hidden_from_dynamo(callees=True)
    def queue(_gradients: Any) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(callback)

    handle: RemovableHandle = root.register_prehook(queue)
    return handle


def running_node() -> tuple[int, bool] | None:
    """The number of the autograd node that is running, and whether it was made after its operator ran.

    That is so for the node that wraps an in-place operation on a view.
    """
    node = _C._current_autograd_node()
    return None if node is None else (node_number(node), type(node) is _C._functions.CopySlices)


def needed_gradients() -> list[bool]:
    """For each input of the autograd node that is running, whether this backward pass wants its gradient."""

    def is_needed(node: Any) -> bool:
        try:
            return node is not None and bool(_C._will_engine_execute_node(node))
        except RuntimeError:  # How it answers for a leaf that autograd.grad was asked for.
            return True

    return [is_needed(node) for node, _ in _C._current_autograd_node().next_functions]


@contextmanager
def caller_s_autocast() -> Iterator[None]:
    """A dispatch mode runs with autocast off, but the operators inside a fused or composite one rely on it."""
    with torch.overrides.enable_reentrant_dispatch():
        excluded = _C._dispatch_tls_local_exclude_set()
    with ExitStack() as stack:
        for name in ("AutocastCPU", "AutocastCUDA", "AutocastXPU", "AutocastMPS"):
            key = getattr(_C.DispatchKey, name)
            if not excluded.has(key):
                stack.enter_context(_C._SetExcludeDispatchKeyGuard(key, False))
        yield


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    """Without coalescing them, as `values()` would demand."""
    return tensor._values()


def operator_name(operator: Any) -> str:
    """Such as `aten::mm`, whatever the overload."""
    name: str = operator._schema.name if hasattr(operator, "_schema") else f"higher_order::{operator.name()}"
    return name


def named_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs


def is_composite(operator: Any) -> bool:
    """Whether the operator is defined by other operators. Dispatch modes meet those under inference mode."""
    return hasattr(operator, "_schema") and bool(
        _C._dispatch_has_kernel(operator.name())
        and _C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd")
    )


def run_composite(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # `operator.decompose` prefers the compiler's Python decompositions, which are not what eager mode runs.
    return operator._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def compiler_counts() -> dict[str, Any]:
    """What torch.compile has done in this process so far."""
    from torch._dynamo.utils import calculate_time_spent, counters

    inductor = counters["inductor"]
    return {
        "seconds": calculate_time_spent()["total_wall_time"],
        "graphs": counters["stats"]["unique_graphs"],
        "breaks": dict(counters["graph_break"]),
        "hits": inductor["fxgraph_cache_hit"],
        "misses": inductor["fxgraph_cache_miss"] + inductor["fxgraph_cache_bypass"],
    }


@contextmanager
def compiled_kernels_named() -> Iterator[None]:
    """Makes each of inductor's C++ kernels show in a trace. Its own switch for that would compile other code."""

    def named(name: str, kernel: Function) -> Function:
        def call(*args: Any) -> Any:
            with _RecordFunctionFast(f"inductor::{name}"):
                return kernel(*args)

        return call

    cache = sys.modules.get("torch._inductor.codecache")
    spaces = [vars(module) for module in set(cache.PyCodeCache.modules)] if cache else []
    kernels = [(space, name, item) for space in spaces for name, item in space.items() if name.startswith("cpp_")]
    for space, name, kernel in kernels:
        space[name] = named(name, kernel)
    try:
        yield
    finally:
        for space, name, kernel in kernels:
            space[name] = kernel


def leave_mark(slot: int) -> None:
    """Write into the running trace, on its own clock, which slot the work from here on belongs to."""
    with _RecordFunctionFast(f"{MARKER_PREFIX}{slot}"):
        pass


def tracer_is_busy() -> bool:
    return bool(_C._autograd._profiler_enabled())


@contextmanager
def _cpp_warnings_hidden() -> Iterator[None]:
    """The allocator warns of each block that is older than the trace, which the memory pass allows for."""
    level = ctypes.c_int()
    with suppress(OSError, ValueError):
        level = ctypes.c_int.in_dll(ctypes.CDLL(_C.__file__), "FLAGS_caffe2_log_level")
    before, level.value = level.value, max(level.value, _LOG_ERRORS_ONLY)
    try:
        yield
    finally:
        level.value = before


def launch_empty_kernel() -> None:
    """On the current device. It needs no memory."""
    torch.cuda._sleep(0)


def _linked(name: str) -> Any:
    """A C function, found as torch's own libraries find it: among the global ones, and then among those they link."""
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


@contextmanager
def traced(
    device: torch.device, *, memory: bool = False, kernels: bool = False, operators: bool = True
) -> Iterator[Trace]:
    """Record kineto's events. The trace is filled when the block ends. Without `operators` it has no marks either."""
    # Kineto reads this once, as it starts; without it every trace logs two lines to standard error.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    if device.type == "cuda" or torch.cuda.is_initialized():
        _start_kineto_for_cuda()
    trace = Trace()
    tracer: Any = torch.autograd.profiler.profile(
        use_kineto=True, use_cpu=operators, use_device="cuda" if kernels else None, profile_memory=memory
    )
    with _cpp_warnings_hidden() if memory else nullcontext(), tracer:
        yield trace
    read_events(tracer.kineto_results.events(), device, trace)


def nest_events(events: Any) -> None:
    """Give each event of one of torch's EventLists its children, without which it has no self time."""
    events._build_tree()


@lru_cache(1024)
def _launch_kind(name: str) -> LaunchKind | None:
    return next((kind for kind, names in _LAUNCH_KINDS.items() if names.fullmatch(name)), None)


def read_events(events: list[Any], device: torch.device, trace: Trace) -> None:
    """Sort kineto's raw events by kind. Building torch's own event objects would cost ten times as much."""
    host = _C._autograd.DeviceType.CPU
    on_device = device.type != "cpu"
    for event in events:
        name = event.name()
        if name == "[memory]":
            if event.device_type().name.lower() == device.type:
                if not on_device or device.index in (None, event.device_index()):
                    trace.allocations.append(Allocation(event.start_ns(), event.nbytes()))
            elif event.device_type() == host:
                trace.host_allocations.append(Allocation(event.start_ns(), event.nbytes()))
        elif on_device and event.device_type() != host:
            # A user's record_function is mirrored on the device's timeline, where it is no work.
            if name not in _WAITS and not event.is_user_annotation():
                ids = event.device_resource_id(), event.correlation_id(), event.linked_correlation_id()
                trace.kernels.append(Kernel(event.start_ns(), event.end_ns(), name, *ids, event.device_index()))
        elif name.startswith(MARKER_PREFIX):
            trace.marks.append(Mark(event.start_ns(), int(name.removeprefix(MARKER_PREFIX))))
        elif "::" in name:
            if not name.startswith(("autograd::", "torch::autograd::")) and not event.is_user_annotation():
                trace.calls.append(OperatorCall(event.start_ns(), event.end_ns(), name, event.correlation_id()))
        elif on_device and (kind := _launch_kind(name)) and not event.is_user_annotation():
            times = event.start_ns(), event.end_ns()
            trace.launches.append(Launch(*times, event.correlation_id(), kind, event.device_resource_id()))
    trace.sort()
