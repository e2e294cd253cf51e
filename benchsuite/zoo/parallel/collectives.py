"""The benchmark `collectives`. Its step is one all-reduce, and it also times each collective at several sizes."""

from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchsuite.results.modes import BUS_FACTORS
from benchsuite.results.spec import COLLECTIVES, Options, Test
from benchsuite.zoo.loading.metadata import OF_COLLECTIVES
from benchsuite.zoo.model import Inputs, Model
from benchsuite.zoo.precision import CAST_DTYPES

# The sizes in bytes. The step has the last but one.
SIZES = {"cpu": [2**power for power in (10, 15, 20, 23, 25)], "cuda": [2**power for power in (10, 15, 20, 24, 27, 30)]}
LEAST_CALLS, MOST_CALLS = 2, 200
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


class Collectives(Model):
    name, metadata, has_own_step, unit = COLLECTIVES, OF_COLLECTIVES, True, "GB"

    def __init__(self, test: Test, device: str, batch_size: int | None = None, options: Options | None = None) -> None:
        super().__init__(test, device, batch_size, options)
        self._buffer = self._zeros(SIZES[self.device.type][-2])

    def _zeros(self, size_bytes: int) -> Tensor:
        """Each rank has an equal part, which is aligned as in nccl-tests. NCCL is slower on other parts."""
        dtype, ranks = CAST_DTYPES.get(self.options.precision, torch.float32), dist.get_world_size()
        part_bytes = max(size_bytes // ranks // ALIGNMENT, 1) * ALIGNMENT
        return torch.zeros(ranks * part_bytes // dtype.itemsize, dtype=dtype, device=self.device)

    def build(self) -> nn.Module:
        return nn.Identity()

    def make_batch(self) -> tuple[Inputs, None]:
        return (), None

    @property
    def units_per_sample(self) -> float:
        """Summed over the ranks, this makes the throughput the bus bandwidth."""
        ranks = dist.get_world_size()
        return BUS_FACTORS["all_reduce"](ranks) * self._buffer.nbytes / 1e9 / ranks

    def invoke(self) -> None:
        dist.all_reduce(self._buffer)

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

    def time_each(self, seconds: float) -> Iterator[tuple[str, int, float]]:
        """The name, the bytes and the milliseconds of each collective at each size."""
        sizes = SIZES[self.device.type]
        each_ms = 1000 * seconds / len(sizes) / len(BUS_FACTORS)
        for name in BUS_FACTORS:
            for size_bytes in sizes:
                call = _call_of(name, whole := self._zeros(size_bytes))
                call()
                calls = min(max(int(each_ms / self._mean_ms(call, 1)), LEAST_CALLS), MOST_CALLS)
                yield name, whole.nbytes, self._mean_ms(call, calls)
