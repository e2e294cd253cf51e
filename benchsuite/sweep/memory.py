"""Estimates the memory that a run needs, and checks that it is available."""

from dataclasses import replace
from math import ceil

from benchsuite.results.memory import Prediction
from benchsuite.results.spec import RunSpec
from benchsuite.zoo.loading import pins
from benchsuite.zoo.loading.metadata import Metadata

GIB = 2**30
LEAST_REQUEST_GB = 4
# A job asks for this much more than its need.
MARGIN = 1.25
# The reference of --accuracy may be in fp64.
ACCURACY_FACTOR = 2
# The host stacks and normalises a GPU's batch, which can take this many copies of it.
BATCH_COPIES = 3
# The room for batches with --bs auto. Inputs seldom take over a tenth of the 80 GiB of a large GPU.
AUTO_BATCH_GB = 24


def growth(spec: RunSpec, about: Metadata) -> int:
    """The batch size divided by the default, rounded up to a power of two so that many sizes share one request."""
    default = about.default_batch_size(spec.test, spec.device)
    return _power_of_two((spec.batch_size or 1) / default) if default and spec.device == "cpu" else 1


def request_gb(spec: RunSpec, about: Metadata) -> int:
    """What a Slurm job asks for."""
    need = MARGIN * about.memory_need_gb(spec.test) * (ACCURACY_FACTOR if spec.accuracy else 1)
    if spec.device != "cpu":
        need += AUTO_BATCH_GB if spec.auto_batch else BATCH_COPIES * (spec.batch_size or 0) * about.sample_mb / 1024
    return _power_of_two(max(LEAST_REQUEST_GB, need)) * growth(spec, about)


def needs_prediction(spec: RunSpec, about: Metadata) -> bool:
    """The metadata of the zoo has the memory that was measured at the default batch and length."""
    is_larger = spec.device == "cpu" and bool(growth(spec, about) > 1 or spec.seq_len)
    return (is_larger or pins.is_library_name(spec.model)) and not spec.auto_batch


def predicted_request_gb(spec: RunSpec, about: Metadata, prediction: Prediction) -> int:
    """For one rank. For a GPU, the host builds the model in fp32, and may hold a checkpoint beside it."""
    if spec.device == "cpu":
        need_bytes, spec = prediction.range_bytes[1], replace(spec, batch_size=None)
    else:
        shards = (spec.ranks or 1) if prediction.parallel == "fsdp" else 1
        copies = 2 * shards * (2 if spec.precision in ("fp16", "bf16") else 1)
        need_bytes = copies * prediction.peak.by_kind().get("parameters", 0)
    need = MARGIN * need_bytes / GIB * (ACCURACY_FACTOR if spec.accuracy else 1)
    return max(_power_of_two(max(need, 1)), request_gb(spec, about))


def _power_of_two(least: float) -> int:
    return 1 << (ceil(least) - 1).bit_length()


def need_gb(spec: RunSpec, about: Metadata) -> float | None:
    """A lower bound on the memory needed on the run's device. None if the metadata does not give one."""
    half = spec.precision in ("fp16", "bf16")
    if spec.device_type != "cpu":
        copies = 2 if spec.test == "train" else 1  # The weights, and their gradients.
        return about.parameters and about.parameters * (2 if half else 4) * copies / GIB
    default = about.default_batch_size(spec.test, spec.device)
    if about.memory_gb is None or default is None or (spec.batch_size or 0) < default or spec.auto_batch:
        return None
    return about.memory_need_gb(spec.test) / (2 if half else 1)


def shortfall(spec: RunSpec, need: float | None, has_bytes: int, place: str) -> str | None:
    """The reason why the run cannot fit in memory, or None."""
    if need is None or need * GIB <= has_bytes:
        return None
    return f"{spec.model} needs {need:.3g} GiB to {spec.test}, and {place} has {has_bytes / GIB:.3g} GiB."
