"""Runs a workload again until it runs out of memory, and says what is alive at that moment."""

import re
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from benchsuite.profiler.capture.lines import calling_line
from benchsuite.profiler.capture.torch_private import dispatcher
from benchsuite.profiler.capture.tree import Tree
from benchsuite.profiler.memory import holders
from benchsuite.profiler.memory.blocks import peak_of
from benchsuite.profiler.memory.growth import LineLedger
from benchsuite.results.memory import MIN_LEAK_BYTES, FailedAllocation, Peak
from benchsuite.runner.messages import Explained, RunError
from benchsuite.runner.worker import resident
from benchsuite.runner.worker.errors import status_of
from benchsuite.runner.worker.script.observed import outermost_modules, root_of
from benchsuite.runner.worker.script.process import frames_above

if TYPE_CHECKING:
    from benchsuite.runner.worker.workloads import Workload

_REQUEST = re.compile(r"(?:[Tt]ried|Unable) to allocate ([\d.]+) (bytes|[KMGTP]iB)")


def requested_bytes(error: BaseException) -> int | None:
    found = _REQUEST.search(str(error))
    return round(float(found[1]) * 1024 ** "bKMGTP".index(found[2][0])) if found else None


class _FailureLedger(LineLedger):
    """A script may catch the error and go on, so the last failure counts."""

    def __init__(self, workload: "Workload") -> None:
        super().__init__()
        self._workload = workload
        self.failure: tuple[Peak, FailedAllocation] | None = None

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return super().run(operator, args, kwargs)
        except Exception as error:
            if status_of(error) == "oom":
                self.describe(error, dispatcher.operator_name(operator), calling_line())
            raise

    def _root(self) -> nn.Module:
        """The workload has no module until it is built, and a script has none until its first steps are done."""
        if hasattr(self._workload, "module"):
            return self._workload.module
        called = list(self.visits.models.values())
        tops = outermost_modules(set(map(id, called)))
        return root_of(tops, called or tops, self.visits.optimizers, list(frames_above(sys._getframe())))

    def describe(self, error: BaseException, operator: str | None, where: str | None) -> None:
        resident.lift_limit()
        on_gpu = torch.cuda.is_initialized() and bool(re.search("CU(DA|BLAS|DNN|FFT)|HIP", str(error)))
        device, moment = torch.device("cuda" if on_gpu else "cpu"), self.visits.now()
        tensors, optimizers, claimed = holders.python_objects()
        blocks = holders.blocks_in_use(device, tensors)
        fragmented = capacity = None
        if on_gpu:
            fragmented = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
            free, total = torch.cuda.mem_get_info()
            allowed = int(torch.cuda.get_per_process_memory_fraction() * total)
            capacity = min(torch.cuda.memory_reserved() + free, allowed)
        tree = Tree(self._root())
        self.claim(holders.held_tensors(tree.modules, optimizers))
        self.claim(claimed)
        self.claim_inputs(self._workload.batch)
        for address, block in self.by_address(device).items():
            if address in blocks or not on_gpu:
                blocks[address] = block if not on_gpu else replace(block, size=blocks[address].size)
        paths = dict(zip(map(id, tree.modules), tree.paths, strict=True))
        self.failure = (
            peak_of(blocks.values(), paths, moment),
            FailedAllocation(
                operator=operator,
                where=where,
                requested_bytes=requested_bytes(error),
                capacity_bytes=capacity,
                fragmented_bytes=fragmented,
            ),
        )


def explain(workload: "Workload", seconds: float) -> Explained:
    """It gives up if the steps have run for so many seconds."""
    ledger = _FailureLedger(workload)
    try:
        with ledger.attached():
            workload.prepare()
            ledger.run_steps(workload.step, seconds)
    except Exception as error:
        if (error.status if isinstance(error, RunError) else status_of(error)) != "oom":
            raise
        if ledger.failure is None:  # It was not torch that asked for the memory.
            ledger.describe(error, None, None)
    (peak, failure), growth = ledger.failure or (None, None), ledger.growth()
    return Explained(peak, failure, growth if growth and growth.bytes_per_step >= MIN_LEAK_BYTES else None)
