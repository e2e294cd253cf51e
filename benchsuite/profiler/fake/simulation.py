"""A ledger whose operators allocate nothing. It keeps each allocation, and gives them to a model of the allocator."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.utils.data import DataLoader

from benchsuite.profiler.capture.dispatch import tensors_in
from benchsuite.profiler.capture.torch_private import dispatcher, table
from benchsuite.profiler.fake import gpu, kernels, ranks, storages
from benchsuite.profiler.fake.operators import Operators
from benchsuite.profiler.fake.shapes import schema_of
from benchsuite.profiler.memory import holders
from benchsuite.profiler.memory.allocator import CachingAllocator
from benchsuite.profiler.memory.blocks import Block, Claim, Event, highest
from benchsuite.profiler.memory.ledger import Ledger
from benchsuite.results.memory import Peak

_C: Any = torch._C
_ALLOCATOR_SETTINGS = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
# The references to an argument of an operator that nothing else holds, and to its storage, as Python sees them.
_USES_BY_A_CALL, _USES_OF_OWN_STORAGE = 4, 2
FAST_PATH_NOTE = (
    "In eval, nn.TransformerEncoder and nn.MultiheadAttention may take a fast path, whose memory can differ by half."
    " This is the memory with torch.backends.mha.set_fastpath_enabled(False)."
)


class Outcome(NamedTuple):
    """`reserved_bytes` is for the whole life of the process. On a CPU, it is the most that was allocated."""

    peak: Peak
    reserved_bytes: int


@cache
def _may_be_composite(operator: Any) -> bool:
    return (
        dispatcher.is_ordinary(operator)
        and not operator.name().endswith(kernels.FUSED)
        and dispatcher.is_composite(operator)
    )


def _may_reuse(total: Any, gradient: object) -> bool:
    """Autograd adds a gradient in place if nothing else holds the total, but never under a dispatch mode."""
    return (
        not torch.is_grad_enabled()
        and isinstance(gradient, Tensor)
        and (total.shape, total.dtype) == (gradient.shape, gradient.dtype)
        and total.nbytes == total.untyped_storage().nbytes()
        and total._use_count() <= _USES_BY_A_CALL
        and _C._storage_Use_Count(total.untyped_storage()._cdata) <= _USES_OF_OWN_STORAGE
    )


class Simulation(Ledger):
    """Making one changes torch for the rest of this process's life."""

    def __init__(self, device: torch.device, world_size: int | None) -> None:
        table.FAKE_TENSORS.require()
        self.on_gpu = device.type == "cuda"
        super().__init__(storages.is_on_gpu if self.on_gpu else lambda storage: storage.device.type == "cpu")
        self.operators = Operators(self.visits, self._reentered)
        self.notes: dict[str, None] = {}
        self._events: list[Event] = []
        self._streams: dict[Block, object] = {}
        # The numbers of events before the first call of a model, and before each call of empty_cache.
        self._first_call: int | None = None
        self._emptied: set[int] = set()
        self._workspaces: set[bool] = set()
        self._composites = kernels.composites(self.notes.setdefault) if self.on_gpu else {}
        self.visits.on_first_call = self._see_first_call
        self._patch_reads()
        if self.on_gpu:
            table.FAKE_GPU.require()
            gpu.install(world_size or 1, self._composites, lambda: self._emptied.add(len(self._events)))
        if world_size:
            table.FAKE_RANKS.require()
            ranks.install(world_size, lambda tensors: self.claim((each, Claim("gradients")) for each in tensors))
        self._attachments = ExitStack()
        self._attachments.enter_context(self.attached())

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and that wrapper would take a fifth of the time."""
        return False

    def _see_first_call(self) -> None:
        if self._first_call is None:
            self._first_call = len(self._events)

    def _patch_reads(self) -> None:
        """These reach the memory of a tensor without the dispatcher."""

        def reading(name: str) -> Callable[..., Any]:
            def read(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
                if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_meta:
                    return run(tensor, *args, **kwargs)
                with _C._DisableTorchDispatch():
                    return run(self.operators.read(tensor, f"Tensor.{name}"), *args, **kwargs)

            run = getattr(Tensor, name)
            return read

        def deepcopy(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
            return memo.setdefault(id(tensor), tensor.detach().clone().requires_grad_(tensor.requires_grad))  # type: ignore[no-any-return]

        def address(storage: UntypedStorage) -> int:
            return int(real_address(storage)) if storages.is_real(storage) else id(storage) << 40

        def resize(storage: UntypedStorage, size_bytes: int) -> UntypedStorage:
            table.FAKE_RESIZING.require()
            storages.resize(storage, size_bytes)
            self.see_storage(storage)
            return storage

        def single_process_iterator(loader: DataLoader[Any]) -> Any:
            vars(loader).update(num_workers=0, pin_memory=False, timeout=0, persistent_workers=False)
            return make_iterator(loader)

        def without_fast_path() -> bool:
            if not torch.is_grad_enabled():
                self.notes.setdefault(FAST_PATH_NOTE)
            return False

        real_address, make_iterator = UntypedStorage.data_ptr, DataLoader._get_iterator
        patches: list[tuple[Any, str, Any]] = [
            *((Tensor, name, reading(name)) for name in ("tolist", "numpy")),
            (Tensor, "__deepcopy__", deepcopy),
            (Tensor, "__repr__", lambda tensor, **_: f"tensor(..., size={tuple(tensor.shape)})"),
            (Tensor, "data_ptr", lambda each: address(each.untyped_storage()) + each.storage_offset() * each.itemsize),
            (UntypedStorage, "data_ptr", address),
            (UntypedStorage, "resize_", resize),
            (DataLoader, "_get_iterator", single_process_iterator),
            (torch.backends.mha, "get_fastpath_enabled", without_fast_path),
            (torch, "save", lambda *_, **__: None),
        ]
        for owner, name, value in patches:
            setattr(owner, name, value)
        torch.jit._state.disable()  # Like the fast path, it runs C++ that a dispatch mode cannot look into.
        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # Other threads have no dispatch mode.

    def _reentered(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with dispatcher.reentered(self):
            return run(*args, **kwargs)

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not dispatcher.is_ordinary(operator):
            raise self.operators.refuse(f"{operator.name()} is a higher-order operator, which cannot be followed")
        if operator.namespace == "profiler":
            return operator(*args, **kwargs)
        if operator.namespace == "c10d":
            return ranks.skip_collective(operator, args)
        if _may_be_composite(operator) and schema_of(operator).name not in kernels.META_KERNELS:  # In inference mode.
            if operator in self._composites and args[0].is_cuda:
                return self._reentered(self._composites[operator], *args, **kwargs)
            return self._reentered(dispatcher.run_composite, operator, args, kwargs)
        if operator is torch.ops.aten.add.Tensor and self.visits.current.stage == "backward" and _may_reuse(*args):
            operator = torch.ops.aten.add_.Tensor
        output = self.operators.run(operator, args, kwargs)
        schema = schema_of(operator)
        if not schema.is_view or schema.written or schema.name == "aten::lift_fresh":
            self.see(tensors_in((output,))[:: -1 if schema.name == "aten::native_dropout" else 1])  # The mask is first.
            if self.on_gpu and isinstance(args and args[0], Tensor) and args[0].is_cuda:
                self._add_scratch(schema.name, tensors_in(args), output)
        return output

    def _add_scratch(self, name: str, inputs: list[Tensor], output: Any) -> None:
        visit = self.visits.now()
        sizes = kernels.scratch_bytes(name, inputs, output)
        uses_cublas = kernels.uses_cublas(name)
        keeps_workspace = uses_cublas and kernels.keeps_cublas_workspace()
        if uses_cublas and not keeps_workspace:
            has_bias = name == "aten::addmm" and inputs[0].dim() == 1  # Then cuBLASLt does it.
            sizes.append(holders.CUBLASLT_BYTES if has_bias else holders.CUBLAS_BYTES)
        blocks = []
        for size in filter(None, sizes):
            self.allocated(block := Block(int(size), visit, visit))
            if isinstance(size, kernels.Brief):
                self._events.append(Event(block, -1))
            else:
                blocks.append(block)
        if keeps_workspace and (thread := self.visits.in_backward) not in self._workspaces:
            self._workspaces.add(thread)  # Backward has a thread of its own.
            self.allocated(Block(holders.CUBLAS_BYTES, visit, claim=Claim("temporary")))
        self._events += (Event(block, -1) for block in blocks)

    def allocated(self, block: Block) -> None:
        self._events.append(Event(block, 1))
        self._streams[block] = gpu.current_stream()

    def freed(self, block: Block) -> None:
        super().freed(block)
        self._events.append(Event(block, -1))

    def outcome(self, paths: Mapping[int, str]) -> Outcome:
        """Call this once. It gives each block the size that the allocator would."""
        self.visits.claim_held()
        self.claim(holders.python_objects().claimed)
        events = [event for event in self._events if event.block.size]
        start = sum(bool(event.block.size) for event in self._events[: self._first_call or 0])
        if not self.on_gpu:
            return Outcome(highest(events, paths, start), highest(events, paths).bytes)
        settings = ",".join(os.environ.get(name, "") for name in _ALLOCATOR_SETTINGS).replace(" ", "")
        allocator, spans = CachingAllocator(expandable="expandable_segments:True" in settings), {}
        for number, (block, sign) in enumerate(self._events.copy()):
            if number in self._emptied:
                allocator.empty_cache()
            if block.size and sign > 0:
                spans[block] = allocator.allocate(block.size, self._streams[block])
                block.size = spans[block].size
            elif block.size:
                allocator.free(spans.pop(block))
        return Outcome(highest(events, paths, start), allocator.peak_reserved_bytes)
