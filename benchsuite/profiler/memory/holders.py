"""Finds the tensors that modules and optimizers hold, and all memory that is in use on a device."""

import gc
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

from benchsuite.profiler.capture.torch_private import weights
from benchsuite.profiler.memory.blocks import Block, Claim
from benchsuite.pytree import leaves

MIB = 2**20
# cuBLAS may keep a workspace for each thread and stream. Its size depends on the GPU, and cuBLASLt's is the last.
CUBLAS_BYTES, CUBLASLT_BYTES = 8 * MIB + MIB // 8, MIB
_WORKSPACE_BYTES = (CUBLAS_BYTES, 32 * MIB, CUBLASLT_BYTES)
_PLAIN = (Tensor, nn.Parameter)
MAX_DATA_TENSORS = 10_000
Claimed = tuple[Tensor, Claim]


def storages_of(tensor: Tensor) -> list[UntypedStorage]:
    """Those that hold its data. A sparse tensor and a subclass can have several."""
    if type(tensor) not in _PLAIN:
        if nn.parameter.is_lazy(tensor) or weights.is_fake(type(tensor)):
            return []
        if (inner := weights.inner_tensors(tensor)) is not None:
            return [storage for part in inner for storage in storages_of(part)]
    if weights.is_sparse(tensor):
        return [part.untyped_storage() for part in weights.sparse_parts(tensor)]
    return [tensor.untyped_storage()] if weights.has_storage(tensor) else []


def own_tensors(module: nn.Module) -> Iterator[Claimed]:
    """Its parameters and buffers, without those of its children."""
    for parameter in module.parameters(recurse=False):
        yield parameter, Claim("parameters", id(module))
    for buffer in module.buffers(recurse=False):
        yield buffer, Claim("buffers", id(module))


def held_tensors(modules: Iterable[nn.Module], optimizers: Iterable[Optimizer]) -> Iterator[Claimed]:
    """Gradients and the optimizer's state belong to the layer that has their parameter."""
    owners: dict[Tensor, int | None] = {}
    for module in modules:
        for tensor, claim in own_tensors(module):
            yield tensor, claim
            if claim.kind == "parameters":
                owners.setdefault(tensor, claim.owner)
        for value in vars(module).values():
            if type(value) is Tensor and value.grad_fn is None:  # Such as a mask that it has cached.
                yield value, Claim("buffers", id(module))
    for optimizer in optimizers:
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            owner = owners.setdefault(parameter, None)
            yield parameter, Claim("parameters", owner)
            for state in leaves(optimizer.state.get(parameter), Tensor):
                yield state, Claim("optimizer", owner)
    for parameter, owner in owners.items():
        if parameter.is_leaf and parameter.grad is not None:
            yield parameter.grad, Claim("gradients", owner)


class Objects(NamedTuple):
    """`claimed` has the parameters of all modules, such as an EMA's, and the tensors of data sets."""

    tensors: list[Tensor]
    optimizers: list[Optimizer]
    claimed: list[Claimed]


def python_objects() -> Objects:
    """Each plain tensor that has a Python object, and each optimizer."""
    objects = gc.get_objects()
    types = list(map(type, objects))
    wanted = {kind for kind in set(types) if kind in _PLAIN or issubclass(kind, Optimizer) or Dataset in kind.__mro__}
    found = Objects([], [], [])
    for each in compress(objects, map(wanted.__contains__, types)):
        if type(each) in _PLAIN:
            found.tensors.append(each)
            if type(each) is nn.Parameter:
                found.claimed.append((each, Claim("parameters")))
        elif not isinstance(each, Optimizer):
            found.claimed.extend((tensor, Claim("inputs")) for tensor in _data_of(each))
        elif "param_groups" in vars(each):
            found.optimizers.append(each)
    return found


def _data_of(dataset: object) -> Iterator[Tensor]:
    """A long list of samples is left out, because it would take long."""
    for value in vars(dataset).values():
        members = value if isinstance(value, tuple | list) and len(value) <= MAX_DATA_TENSORS else [value]
        for member in members:
            if isinstance(member, Tensor | tuple | dict):
                yield from leaves(member, Tensor)


def is_on(storage: UntypedStorage, device: torch.device) -> bool:
    return storage.device.type == device.type and device.index in (None, storage.device.index)


def _mapped_files() -> list[range]:
    """The addresses at which files are mapped. The kernel can drop their pages at any time."""
    lines = (
        [line.split() for line in Path("/proc/self/maps").read_bytes().splitlines()] if sys.platform == "linux" else []
    )
    return [range(*(int(end, 16) for end in words[0].split(b"-"))) for words in lines if words[4] != b"0"]


def blocks_in_use(device: torch.device, tensors: Iterable[Tensor]) -> dict[int, Block]:
    """By their addresses. CUDA's allocator knows all. Elsewhere, they are those of the `tensors`."""
    blocks: dict[int, Block] = {}
    files = cache(_mapped_files)
    has_snapshot = device.type == "cuda" and torch.cuda.get_allocator_backend() == "native"
    if has_snapshot:
        index = torch.cuda.current_device() if device.index is None else device.index
        for segment in (each for each in torch.cuda.memory_snapshot() if each["device"] == index):
            for each in (each for each in segment["blocks"] if each["state"] == "active_allocated"):
                claim = Claim("temporary") if each["requested_size"] in _WORKSPACE_BYTES else None
                blocks[each["address"]] = Block(each["size"], claim=claim)
    for tensor in tensors:
        for storage in (each for each in storages_of(tensor) if is_on(each, device) and each.nbytes()):
            if not has_snapshot and (storage.resizable() or not any(storage.data_ptr() in each for each in files())):
                blocks.setdefault(storage.data_ptr(), Block(storage.nbytes()))
            if block := blocks.get(storage.data_ptr()):  # It is no workspace, even if it has the size of one.
                block.claim = None
    return blocks
