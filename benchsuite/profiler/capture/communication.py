"""Switches the clock to a scope of its own while a rank starts a collective, or waits for one."""

from functools import cache, partial
from typing import Any

import torch.distributed as dist
from torch import nn

from benchsuite.profiler.capture.clock import Clock
from benchsuite.profiler.capture.torch_private import table
from benchsuite.profiler.capture.torch_private.hooks import Function, Patch, Wrapper, hidden_from_dynamo, patch_of
from benchsuite.profiler.scopes import communication_scope
from benchsuite.profiler.trace.kernels import COLLECTIVE_KINDS, collective_kind
from benchsuite.results.spec import Parallel

# Limits the memory of collectives that are never waited for in Python.
MAX_PENDING = 10_000
# Parts of the names of a process group's methods. torch renames them from time to time.
_COLLECTIVES = ("reduce", "gather", "scatter", "alltoall", "all_to_all", "broadcast", "barrier", "send", "recv")
_WAITS = [patch_of(table.COLLECTIVES, name) for name in ("Work.wait", "trigger_wait")]


@cache
def _starts() -> dict[Patch, str]:
    """The functions that start a collective, with their names. DDP's own all-reduce starts in C++."""
    names = [name for name in vars(dist.ProcessGroup) if any(part in name for part in _COLLECTIVES)]
    patches = {Patch(dist.ProcessGroup, name): name for name in names}
    return patches | {patch_of(table.COLLECTIVES, "_broadcast_coalesced"): "broadcast"}


def parallel_of(model: nn.Module) -> Parallel | None:
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    if any(isinstance(module, FSDPModule | FullyShardedDataParallel) for module in model.modules()):
        return "fsdp"
    return "ddp" if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules()) else None


class Communication:
    """It has no scopes and no patches in a process without a process group."""

    def __init__(self, clock: Clock, model: nn.Module) -> None:
        self.scope_ids: dict[str, int] = {}
        # The scope for the end of backward, where DDP and FSDP wait for the gradients and copy them.
        self.after_backward: int | None = None
        if dist.is_available() and dist.is_initialized():
            table.COLLECTIVES.require()  # Otherwise a wait for other ranks would count as a layer's own time.
            self.scope_ids = {kind: clock.id_of(communication_scope(kind)) for kind in COLLECTIVE_KINDS}
            self.after_backward = self.scope_ids["reduce_scatter" if parallel_of(model) == "fsdp" else "all_reduce"]
        self._clock = clock
        # The scope of each collective that has started, by the id() of its Work.
        self._pending: dict[int, int] = {}

    def patches(self) -> dict[Patch, Wrapper]:
        if not self.scope_ids:
            return {}
        starts = {patch: self.scope_ids[collective_kind(name)] for patch, name in _starts().items()}
        waits: dict[Patch, Wrapper] = dict.fromkeys(_WAITS, self._wrap_wait)
        return waits | {patch: partial(self._wrap_start, scope_id) for patch, scope_id in starts.items()}

    def _wrap_start(self, scope_id: int, run: Function) -> Function:
        @hidden_from_dynamo(callees=True)
        def start(*args: Any, **kwargs: Any) -> Any:
            work = self._run_in(scope_id, run, args, kwargs)
            if len(self._pending) > MAX_PENDING:
                self._pending.clear()
            if isinstance(work, dist.Work):
                self._pending[id(work)] = scope_id
            return work

        return start

    def _wrap_wait(self, run: Function) -> Function:
        @hidden_from_dynamo(callees=True)
        def wait(*args: Any, **kwargs: Any) -> Any:
            return self._run_in(self._pending.pop(id(args[0]), self.scope_ids["other"]), run, args, kwargs)

        return wait

    def _run_in(self, scope_id: int, run: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._clock.enter(scope_id)
        try:
            return run(*args, **kwargs)
        finally:
            self._clock.leave()
