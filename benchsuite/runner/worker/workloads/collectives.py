"""The benchmark `collectives`. Its step is one all-reduce, and it also times each collective at several sizes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchsuite.results.modes import BUS_FACTORS
from benchsuite.results.spec import EXPORTERS
from benchsuite.runner.messages import RankSteps, Timed
from benchsuite.runner.worker import resident
from benchsuite.runner.worker.workloads import Workload
from benchsuite.zoo import precision
from benchsuite.zoo.registry import metadata_of

# The sizes in bytes. The step has the last but one.
SIZES = {"cpu": [2**power for power in (10, 15, 20, 23, 25)], "cuda": [2**power for power in (10, 15, 20, 24, 27, 30)]}
MIN_CALLS, MAX_CALLS = 2, 200
ALIGNMENT = 16


def _call_of(name: str, whole: Tensor) -> Callable[[], object]:
    """`whole` is the largest buffer that a rank has, which nccl-tests calls the size."""
    part = whole.new_zeros(len(whole) // dist.get_world_size())
    # torch 2.13 renamed these two.
    all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    if name == "all_to_all":
        return partial(dist.all_to_all_single, torch.zeros_like(whole), whole)
    return {
        "all_reduce": partial(dist.all_reduce, whole),
        "all_gather": partial(all_gather, whole, part),
        "reduce_scatter": partial(reduce_scatter, part, whole),
        "broadcast": partial(dist.broadcast, whole, 0),
    }[name]


class Collectives(Workload):
    unit = "GB"

    def prepare(self) -> dict[str, Any]:
        spec = self.spec
        if (
            spec.channels_last
            or spec.seq_len
            or spec.new_tokens
            or spec.quantize != "none"
            or spec.backend in EXPORTERS
        ):
            raise NotImplementedError(f"{spec.model} has no model, so only --precision can change its work.")
        precision.check_supported(spec.options.precision, self.device)
        precision.set_switches(spec.options.precision)
        self.join_ranks()
        self.baseline_bytes, started = resident.settle(), perf_counter()
        buffer, ranks = self._zeros(SIZES[self.device.type][-2]), dist.get_world_size()
        self.module, self.step = nn.Identity(), partial(dist.all_reduce, buffer)
        # This makes the throughput the bus bandwidth.
        self._gigabytes = BUS_FACTORS["all_reduce"](ranks) * buffer.nbytes / 1e9
        self.build_ms = 1000 * (perf_counter() - started)
        version = metadata_of(spec.model).workload_version
        return {"weights_source": spec.model, "data_source": spec.model, "workload_version": version}

    def measure(self, warmup_ms: list[float]) -> Timed:
        return replace(super().measure(warmup_ms), samples_per_step=None, units_per_step=self._gigabytes)

    def _zeros(self, size_bytes: int) -> Tensor:
        """Each rank has an equal part, which is aligned as in nccl-tests. NCCL is slower on other parts."""
        dtype, ranks = precision.CAST_DTYPES.get(self.spec.options.precision, torch.float32), dist.get_world_size()
        part_bytes = max(size_bytes // ranks // ALIGNMENT, 1) * ALIGNMENT
        return torch.zeros(ranks * part_bytes // dtype.itemsize, dtype=dtype, device=self.device)

    def _mean_ms(self, call: Callable[[], object], calls: int) -> float:
        """On the slowest rank. The sender of a broadcast may be done long before the others."""
        dist.barrier()
        started = perf_counter()
        for _ in range(calls):
            call()
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        mean_ms = torch.tensor(1000 * (perf_counter() - started) / calls, device=self.device)
        dist.all_reduce(mean_ms, dist.ReduceOp.MAX)
        return mean_ms.item()

    def time_rank(self, steps: int) -> RankSteps:
        """Time each collective at each size, within one budget."""
        sizes, times = SIZES[self.device.type], []
        each_ms = 1000 * self.spec.longest_s / len(sizes) / len(BUS_FACTORS)
        for name in BUS_FACTORS:
            for size_bytes in sizes:
                call = _call_of(name, whole := self._zeros(size_bytes))
                call()
                calls = min(max(int(each_ms / self._mean_ms(call, 1)), MIN_CALLS), MAX_CALLS)
                times.append((name, whole.nbytes, self._mean_ms(call, calls)))
        return RankSteps([], [], {}, collectives=times)


WORKLOAD = Collectives
