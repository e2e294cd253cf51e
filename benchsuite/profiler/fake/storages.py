"""Makes tensors that have no memory, and remembers the values of the small ones.

They are plain tensors, so that torch and other libraries take their usual paths. The GPU is torch's PrivateUse1 device:
autograd refuses CUDA's own device without a driver.
"""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

_C: Any = torch._C
GPU_NAME = "fake_gpu"
CPU = torch.device("cpu")
# A larger tensor on the host gets no addresses of its own, which the kernel might refuse.
MAX_UNTOUCHED_BYTES = 2**24
# The device of a tensor, even after `gpu.install` has disguised it.
true_device = _C.TensorBase.device.__get__


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    size_bytes: int


class _Shell(Tensor):
    """Only a subclass can be made without an allocator."""

    __torch_function__ = _C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, *_: Any) -> Any:
        return NotImplemented


@cache
def gpu() -> torch.device:
    """The first call adds the device to torch."""
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    _setup_privateuseone_for_python_backend(GPU_NAME)
    return torch.device(GPU_NAME, 0)


def is_on_gpu(storage: UntypedStorage) -> bool:
    return storage.device.type == GPU_NAME


@contextmanager
def meta_kernels() -> Iterator[None]:
    """Views need no data, so the meta device's kernels can make them for any device."""
    with _C._PreserveDispatchKeyGuard():
        _C._set_meta_in_tls_dispatch_include(True)
        yield


@cache
def _zeros(size_bytes: int) -> mmap.mmap:
    return mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)


def _host_storage(size_bytes: int) -> UntypedStorage:
    """Its pages are never touched, so they take no memory."""
    if size_bytes <= MAX_UNTOUCHED_BYTES:
        return UntypedStorage(size_bytes)
    import numpy as np

    address = np.frombuffer(_zeros(1 << size_bytes.bit_length()), np.uint8).ctypes.data
    storage: UntypedStorage = _C._construct_storage_from_data_pointer(address, CPU, size_bytes)
    return storage


def new_tensor(layout: Layout, device: torch.device) -> Tensor:
    """Its values are unknown. No dispatch mode may be active."""
    shape, strides, dtype, size_bytes = layout
    if device.type == "cpu":
        tensor = torch.empty(0, dtype=dtype, device=CPU).set_(_host_storage(size_bytes), 0, shape, strides)
    else:
        with _C._DisableTorchDispatch():
            tensor = torch.ops.aten.alias.default(make_shell(_Shell, shape, strides, dtype=dtype, device=device))
    forget_values(tensor.untyped_storage())
    return tensor


make_shell = Tensor._make_wrapper_subclass


def resize(storage: Any, size_bytes: int) -> None:
    with _C._DisableTorchDispatch():
        storage._swap_data_ptr_(
            new_tensor(Layout((size_bytes,), (1,), torch.uint8, size_bytes), storage.device).untyped_storage()
        )
    forget_values(storage)


def forget_values(storage: Any) -> None:
    storage.values, storage.is_guess = None, False


def is_real(storage: UntypedStorage) -> bool:
    """Whether it is ordinary memory of the host, with its values."""
    return not hasattr(storage, "values")


def has_values(storage: UntypedStorage) -> bool:
    return getattr(storage, "values", storage) is not None


def is_guess(storage: UntypedStorage) -> bool:
    return getattr(storage, "is_guess", False)


def values_of(tensor: Tensor) -> Tensor:
    """A real tensor on the host that shares the values of this one, which must have some."""
    storage: Any = tensor.untyped_storage()
    if is_real(storage):
        return tensor
    empty = torch.empty(0, dtype=tensor.dtype, device=CPU)
    return empty.set_(storage.values, tensor.storage_offset(), tensor.shape, tensor.stride())


def with_values(values: Tensor, device: torch.device, *, guessed: bool) -> Tensor:
    """A new tensor on the device that has these values, which no other tensor may share."""
    tensor, held = values, values.untyped_storage()
    if device.type != "cpu":
        whole = new_tensor(Layout((held.nbytes() // values.element_size(),), (1,), values.dtype, held.nbytes()), device)
        with meta_kernels():
            tensor = whole.set_(whole.untyped_storage(), values.storage_offset(), values.shape, values.stride())
        vars(tensor.untyped_storage())["values"] = held
    vars(tensor.untyped_storage())["is_guess"] = guessed
    return tensor
