"""The records of what fills memory, of a failed allocation, of a leak and of a prediction. See docs/memory.md."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, get_args

PeakKind = Literal["parameters", "buffers", "gradients", "optimizer", "activations", "inputs", "temporary", "other"]
PEAK_KINDS: tuple[PeakKind, ...] = get_args(PeakKind)
# The part of its work that a process is in. "outside" is any code that is in none of the others.
Stage = Literal["setup", "data", "forward", "loss", "backward", "optimizer", "outside"]
# Less growth than this in a step is bookkeeping, such as a list of losses.
MIN_LEAK_BYTES = 1024


@dataclass(frozen=True, kw_only=True, slots=True)
class Part:
    """`layer` is a path. It is empty for the model's own code, and null outside the model."""

    kind: PeakKind
    layer: str | None
    bytes: int


@dataclass(frozen=True, kw_only=True)
class Peak:
    """What is alive on the run's device at one moment. The `parts`, largest first, add up to `bytes`."""

    bytes: int
    parts: list[Part]
    # What was running at that moment.
    stage: Stage | None = None
    layer: str | None = None

    def by_kind(self) -> dict[PeakKind, int]:
        sizes: Counter[PeakKind] = Counter()
        for part in self.parts:
            sizes[part.kind] += part.bytes
        return dict(sizes.most_common())


@dataclass(frozen=True, kw_only=True)
class FailedAllocation:
    """Why a run is `oom`. Its result's `peak` has what was alive then. `where` is FILE:LINE."""

    operator: str | None
    where: str | None
    requested_bytes: int | None
    # What torch could have had in all, and what the caching allocator held in blocks that were free but too small.
    capacity_bytes: int | None
    fragmented_bytes: int | None
    # The largest batch that is predicted to fit. 0 if none does.
    largest_batch: int | None = None


@dataclass(frozen=True, kw_only=True)
class Growth:
    """A leak. `where` is the FILE:LINE that made most of what stays alive, or null if no line was found."""

    bytes_per_step: int
    where: str | None


@dataclass(frozen=True, kw_only=True)
class Remedy:
    """A change that makes a run fit, with its predicted memory. `how` has its lines of PyTorch."""

    name: str
    allocated_bytes: int
    reserved_bytes: int
    total_bytes: int
    # For the same samples, on all ranks together. Null if some operator's FLOPs cannot be counted.
    extra_flops: int | None
    same_gradients: bool
    how: str


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """What `benchsuite memory` says of one run. The `parts` add up to `allocated_bytes`."""

    model: str
    test: str
    device: str
    precision: str | None
    seq_len: int | None
    ranks: int | None
    parallel: str | None
    batch_size: int | None
    allocated_bytes: int
    reserved_bytes: int
    total_bytes: int
    range_bytes: tuple[int, int]
    parts: list[Part]
    stage: Stage | None
    layer: str | None
    flops: int | None
    # Each names something that had to be assumed.
    notes: list[str] = field(default_factory=list)
    limit_bytes: int | None = None
    fits: bool | None = None
    largest_batch: int | None = None
    remedies: list[Remedy] | None = None

    @property
    def peak(self) -> Peak:
        return Peak(bytes=self.allocated_bytes, parts=self.parts, stage=self.stage, layer=self.layer)
