"""A dispatch mode that follows each storage from the operator that makes it until it is freed."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import Tensor, UntypedStorage, nn

from benchsuite.profiler.capture.dispatch import tensors_in
from benchsuite.profiler.capture.lines import calling_line
from benchsuite.profiler.capture.torch_private import dispatcher, table, weights
from benchsuite.profiler.memory import holders
from benchsuite.profiler.memory.blocks import BEFORE, Block, Claim, Visit
from benchsuite.profiler.memory.visits import Visits
from benchsuite.pytree import leaves


class Ledger(dispatcher.DispatchMode):
    """`blocks` has what is alive on the devices that `counts`. Compiled code runs eagerly meanwhile."""

    supports_higher_order_operators = True

    def __init__(self, counts: Callable[[UntypedStorage], bool], *, with_lines: bool = False) -> None:
        table.TENSORS.require()
        super().__init__()  # type: ignore[no-untyped-call]
        self.visits = Visits(self.claim)
        # By the id() of their storages.
        self.blocks: dict[int, Block] = {}
        self._storages: dict[int, ref[UntypedStorage]] = {}
        self._counts, self._with_lines = counts, with_lines

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @contextmanager
    def attached(self) -> Iterator[None]:
        with dispatcher.run_eagerly(), self.visits.attached(), self:
            yield

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(weights.is_fake, types)) or dispatcher.is_tracing():  # A library is only inferring shapes.
            return operator(*args, **kwargs)
        if any(kind not in (Tensor, nn.Parameter) for kind in types):
            return NotImplemented  # The subclass turns this into plain operators, which come back here.
        return self.run(operator, args, kwargs)

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = operator(*args, **kwargs)
        self.see(tensors_in((output,)))
        return output

    def see(self, tensors: Iterable[Tensor], visit: Visit | None = None) -> None:
        for tensor in tensors:
            for storage in holders.storages_of(tensor):
                self.see_storage(storage, visit)

    def see_storage(self, storage: UntypedStorage, visit: Visit | None = None) -> None:
        """A storage that has another size than before has moved to a new block."""
        key, size = id(storage), storage.nbytes()
        old = self.blocks.get(key)
        if (old is not None and old.size == size) or not self._counts(storage):
            return
        block = self.blocks[key] = Block(size, visit or self.visits.now(), claim=old.claim if old else None)
        if self._with_lines and visit is None:
            block.where = calling_line()
        self.allocated(block)
        if old is None:
            self._storages[key] = ref(storage, partial(self._forget, key))
        else:
            self.freed(old)

    def _forget(self, key: int, _: object) -> None:
        del self._storages[key]
        self.freed(self.blocks.pop(key))

    def allocated(self, block: Block) -> None:
        """For a subclass that keeps the history."""

    def freed(self, block: Block) -> None:
        block.freed_in = self.visits.current

    def claim(self, tensors: Iterable[holders.Claimed]) -> None:
        for tensor, claim in tensors:
            for storage in holders.storages_of(tensor):
                if id(storage) not in self.blocks:  # No operator made it. It may come from numpy, or from a file.
                    self.see_storage(storage, BEFORE)
                if block := self.blocks.get(id(storage)):
                    block.add_claim(claim)

    def claim_inputs(self, batch: object) -> None:
        self.claim((tensor, Claim("inputs")) for tensor in leaves(batch, Tensor))

    def by_address(self, device: torch.device) -> dict[int, Block]:
        alive = ((self._storages[key](), block) for key, block in list(self.blocks.items()) if key in self._storages)
        return {each.data_ptr(): block for each, block in alive if each is not None and holders.is_on(each, device)}
