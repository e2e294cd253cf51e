"""Makes the fake GPU look like CUDA's, for the rest of this process's life."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from benchsuite.profiler.fake import kernels, storages
from benchsuite.profiler.fake.autocast import Autocast
from benchsuite.profiler.fake.storages import GPU_NAME, true_device

_C: Any = torch._C
CUDA = torch.device("cuda", 0)
# What code is told that asks about the GPU.
_PROPERTIES = SimpleNamespace(
    name="Fake GPU",
    major=8,
    minor=0,
    total_memory=80 * 2**30,
    multi_processor_count=kernels.PROCESSORS,
    max_threads_per_multi_processor=kernels.PROCESSOR_THREADS,
    warp_size=kernels.WARP_SIZE,
    uuid="fake",
    clock_rate=1_410_000,
    memory_clock_rate=1_593_000,
    memory_bus_width=5120,
    L2_cache_size=40 * 2**20,
    shared_memory_per_block=48 * 2**10,
)
# A library's registrations end when it is freed.
_kept: list[object] = []


class _Queue:
    """Stands in for a stream and for an event. Nothing is ever waited for."""

    device, cuda_stream, priority = CUDA, 0, 0
    stream_id, device_index, device_type = 0, 0, 1  # 1 is the number of CUDA.

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __enter__(self) -> "_Queue":
        _streams.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _streams.pop()

    def record_event(self, *_: Any, **__: Any) -> "_Queue":
        return self

    record = wait = synchronize = wait_stream = wait_event = record_event

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def elapsed_time(self, _: object) -> float:
        return 1.0


# The default stream, and those that are entered.
_streams = [_Queue()]


def current_stream(*_: Any, **__: Any) -> object:
    return _streams[-1]


class _HostGenerator(torch.Generator):
    def __new__(cls, device: Any = None) -> Any:
        return _C.Generator()


def _returning(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


def _faked(value: Any) -> Any:
    is_cuda = isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"
    return storages.gpu() if is_cuda or type(value) is int else value


def _with_faked_device(run: Callable[..., Any], *, is_second: bool = False) -> Callable[..., Any]:
    """With `is_second`, the device may also be the second positional argument."""

    @wraps(run)
    def call(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = _faked(kwargs["device"])
        if is_second and len(args) > 1:
            args = args[0], _faked(args[1]), *args[2:]
        return run(*args, **kwargs)

    return call


def _answers(count: int, empty_cache: Callable[[], None]) -> dict[str, Any]:
    """For torch.cuda and torch.accelerator. Each gets those that it has."""
    values: list[tuple[Any, str]] = [
        (True, "is_available is_initialized is_bf16_supported is_tf32_supported"),
        (False, "is_current_stream_capturing"),
        (0, "current_device current_device_index _exchange_device _maybe_exchange_device initial_seed"),
        (0, "memory_allocated max_memory_allocated memory_reserved max_memory_reserved"),
        (None, "_lazy_init _lazy_call init set_device set_device_index synchronize set_stream set_rng_state"),
        (None, "reset_peak_memory_stats reset_max_memory_allocated set_per_process_memory_fraction ipc_collect"),
        (_PROPERTIES.name, "get_device_name memory_summary"),
        ((_PROPERTIES.major, _PROPERTIES.minor), "get_device_capability"),
        ((_PROPERTIES.total_memory,) * 2, "mem_get_info"),
        (_streams[0], "default_stream"),
    ]
    return {
        **{name: _returning(value) for value, names in values for name in names.split()},
        "device_count": _returning(count),
        "get_device_properties": _returning(_PROPERTIES),
        "get_rng_state": lambda *_: torch.get_rng_state(),
        "current_accelerator": _returning(torch.device("cuda")),
        "memory_stats": _returning({}),
        "empty_cache": empty_cache,
        "current_stream": current_stream,
        "stream": lambda stream: stream or nullcontext(),
        "Stream": _Queue,
        "Event": _Queue,
    }


def _disguise_tensors() -> None:
    def is_on_gpu(tensor: Tensor) -> bool:
        return bool(true_device(tensor).type == GPU_NAME)

    def to_gpu(
        tensor: Tensor, *_: Any, memory_format: torch.memory_format = torch.preserve_format, **__: Any
    ) -> Tensor:
        return tensor.to(storages.gpu(), memory_format=memory_format)

    attributes = {
        "device": property(lambda tensor: CUDA if is_on_gpu(tensor) else true_device(tensor)),
        "is_cuda": property(is_on_gpu),
        "cuda": to_gpu,
        "to": _with_faked_device(Tensor.to, is_second=True),
        "new_tensor": _with_faked_device(Tensor.new_tensor),
        "_make_wrapper_subclass": staticmethod(_with_faked_device(storages.make_shell)),
        "pin_memory": lambda tensor, *_: tensor,
        "is_pinned": _returning(False),
        "record_stream": _returning(None),
    }
    for name, value in attributes.items():
        setattr(Tensor, name, value)
    torch.utils._device._device_constructors()  # It must cache the functions that are replaced next.
    for name in ("tensor", "as_tensor", "asarray"):
        setattr(torch, name, _with_faked_device(getattr(torch, name)))


def install(count: int, composites: dict[Any, Callable[..., Any]], empty_cache: Callable[[], None]) -> None:
    """There seem to be `count` GPUs, but all their tensors are on one."""
    import torch.utils._device

    storages.gpu()
    _C._ensureCUDADeviceGuardSet()
    _C._set_only_lift_cpu_tensors(True)
    _C._cuda_hasPrimaryContext = lambda index: index == 0
    for name, answer in _answers(count, empty_cache).items():
        for module in (torch.cuda, torch.cuda.random, torch.cuda.memory, torch.accelerator):
            if hasattr(module, name):
                setattr(module, name, answer)
    vars(torch).update(Generator=_HostGenerator, Event=_Queue)
    torch.serialization.register_package(
        0, _returning(None), lambda storage, place: storage if "cuda" in place else None
    )
    nn.RNNBase.flatten_parameters = _returning(None)  # type: ignore[method-assign]
    _disguise_tensors()

    library, autocast = torch.library.Library("aten", "IMPL"), Autocast()
    _kept.extend((library, autocast))
    autocast.install(library)
    for operator, run in composites.items():
        library.impl(operator, run, "AutogradPrivateUse1")
    for name in (*kernels.FUSED, "_has_compatible_shallow_copy_type"):
        library.impl(name, _returning(True), "PrivateUse1")
