"""Follows each block through the traces of the memory pass. That sees compiled code, and operators' scratch space."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from benchsuite.profiler.capture.abilities import can_fuse
from benchsuite.profiler.capture.clock import IN_PROFILER
from benchsuite.profiler.capture.torch_private import hooks
from benchsuite.profiler.capture.torch_private.hooks import Function, hidden_from_dynamo
from benchsuite.profiler.capture.tracker import Tracker
from benchsuite.profiler.capture.tree import Tree
from benchsuite.profiler.memory import holders
from benchsuite.profiler.memory.blocks import BEFORE, Block, Claim, Event, Visit
from benchsuite.profiler.scopes import DATA, LOSS, OPTIMIZER, OTHER_MODEL
from benchsuite.profiler.trace.events import Trace
from benchsuite.pytree import leaves
from benchsuite.results.memory import Stage

_STAGES: dict[int, Stage] = {DATA: "data", LOSS: "loss", OPTIMIZER: "optimizer", OTHER_MODEL: "forward"}


class ClaimingTracker(Tracker):
    """Also notes which addresses hold inputs, parameters, gradients and the optimizer's state, and when.

    Addresses are used again, so each note is tied to a mark of the trace.
    """

    def __init__(self, tree: Tree, mark: Callable[[int], None], device: torch.device, batch: Any) -> None:
        super().__init__(tree, mark)
        self.device, self._batch = device, batch
        # If a step ends when the model returns, what it makes before the next call may be no input.
        self.ends_at_call = False
        self._optimizers: list[Optimizer] = []
        self._elsewhere: list[holders.Claimed] = []
        # The address, the size and the claim of each storage, by the number of the mark at which it was seen.
        self.claims: dict[int, list[tuple[int, int, Claim]]] = defaultdict(list)

    @hidden_from_dynamo(callees=True)
    def _note(self, tensors: Iterable[holders.Claimed]) -> None:
        if get_ident() != self.thread:
            return
        self.enter(IN_PROFILER)
        claims = self.claims[self.marks_in_step - 1]
        for tensor, claim in tensors:
            for storage in holders.storages_of(tensor):
                if holders.is_on(storage, self.device) and storage.nbytes():
                    claims.append((storage.data_ptr(), storage.nbytes(), claim))
        self.leave()

    @hidden_from_dynamo(callees=True)
    def note_held(self) -> None:
        self._note(holders.held_tensors(self.tree.modules, self._optimizers))

    @hidden_from_dynamo(callees=True)
    def _note_inputs(self, inputs: Any) -> None:
        self._note((tensor, Claim("inputs")) for tensor in leaves(inputs, Tensor))

    def fusable_optimizers(self) -> list[str]:
        """The classes of this model's optimizers that could be fused, and are not."""
        own = set(map(id, self.tree.modules[0].parameters()))
        training = (
            each
            for each in self._optimizers
            if any(id(one) in own for group in each.param_groups for one in group["params"])
        )
        return sorted({type(each).__name__ for each in training if can_fuse(each)})

    def begin_step(self) -> None:
        super().begin_step()
        self.claims.clear()
        self.note_held()
        self._note(self._elsewhere)
        self._elsewhere = []
        self._note_inputs(self._batch)

    @hidden_from_dynamo(callees=True)
    def _before_call(self, module: nn.Module, inputs: Any) -> None:
        if self.scope.layer < 0:
            self._note_inputs(inputs)

    def wrap_call(self, run: Function) -> Function:
        tracked = super().wrap_call(run)

        @hidden_from_dynamo(callees=False)
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            self._before_call(module, (args, kwargs))
            return tracked(module, *args, **kwargs)

        return call

    @hidden_from_dynamo(callees=True)
    def _after_backward(self) -> None:
        if self.scope.layer < 0:  # Not the backward pass of a checkpoint.
            self.note_held()

    def _wrap_backward(self, run: Function) -> Function:
        @hidden_from_dynamo(callees=False)
        def backward(*args: Any, **kwargs: Any) -> Any:
            gradients = run(*args, **kwargs)
            self._after_backward()
            return gradients

        return backward

    @contextmanager
    def attached(self) -> Iterator[None]:
        with super().attached(), hooks.RUN_BACKWARD.wrapped(self._wrap_backward):
            yield

    def blocks_between_steps(self, known: dict[int, Block]) -> dict[int, Block]:
        """Find all that is alive now, and the optimizers. `known` has the blocks that the step before has left."""
        tensors, self._optimizers, self._elsewhere = holders.python_objects()
        found = holders.blocks_in_use(self.device, tensors)
        # A trace does not see the end of a block that was made before it.
        known = {address: block for address, block in known.items() if block.made_in is not BEFORE}
        if self.device.type == "cuda":
            known = {
                address: block for address, block in known.items() if address in found and not found[address].claim
            }
        return found | known


def _visits(trace: Trace, tracker: ClaimingTracker) -> Iterator[Visit]:
    """One for each mark. The profiler's own work does not end a visit."""
    is_before_model = not tracker.ends_at_call
    visit, scope_id = Visit("outside", is_before_model=is_before_model), None
    for mark in trace.marks:
        if mark.scope_id not in (scope_id, IN_PROFILER):
            layer, phase, _ = tracker.scopes[scope_id := mark.scope_id]
            stage: Stage = (
                "backward" if phase == "backward" else _STAGES.get(layer, "forward" if layer >= 0 else "outside")
            )
            is_before_model &= stage != "forward"
            owner = id(tracker.tree.modules[layer]) if layer >= 0 else None
            visit = Visit(stage, owner, is_before_model and stage == "outside")
        yield visit


def replay(trace: Trace, tracker: ClaimingTracker, alive: dict[int, Block]) -> list[Event]:
    """`alive` has the blocks by address at the trace's start, and is changed to those at its end.

    The events start with those blocks, and end with one for each of the trace's allocations.
    """
    before, events = list(alive.values()), []
    allocations, done = trace.allocations, 0
    ends_ns = [*(mark.start_ns for mark in trace.marks[1:]), float("inf")]
    for number, (visit, end_ns) in enumerate(zip(_visits(trace, tracker), ends_ns, strict=True)):
        for address, size, claim in tracker.claims.get(number, ()):
            if address not in alive and tracker.device.type == "cpu" and claim.kind != "inputs":
                before.append(alive.setdefault(address, Block(size)))  # It is in shared memory, or in a mapped file.
            if address in alive:
                alive[address].add_claim(claim)
        while done < len(allocations) and allocations[done].start_ns < end_ns:
            _, size, address = allocations[done]
            if not address:  # Another thread freed it outside any operator. The newest block of its size is likely.
                address = next((at for at in reversed(alive) if alive[at].size == -size), -1 - done)
            if size > 0:
                block = alive[address] = Block(size, visit)
            elif address in alive:
                block = alive.pop(address)
            else:
                before.append(block := Block(-size))
            block.freed_in = visit if size < 0 else None
            events.append(Event(block, 1 if size > 0 else -1))
            done += 1
    return [*(Event(block, 1) for block in before), *events]
