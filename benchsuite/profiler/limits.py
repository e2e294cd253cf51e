"""The machine's matrix-product rate and memory bandwidth: measured once, then cached."""

import hashlib
import json
import os
import platform
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import torch

from benchsuite.profiler.devices import wall_ms
from benchsuite.results.atomic import write_atomically
from benchsuite.results.profile import Limits

# The best of several tries is the machine's limit; the rest is noise from other work.
TRIES = 7
# The matrices grow until a product takes this long, which also keeps a dtype that is emulated from taking minutes.
PRODUCT_MS = 20
MAX_SIDE = 8192
COPY_BYTES = 256 * 2**20  # Two of these are well past a last-level cache.
SMALL_OPERATORS = 200


def limits_of(device: torch.device, dtype: torch.dtype) -> Limits:
    path = _cache_path(device, dtype)
    with suppress(OSError, ValueError, TypeError):
        return Limits(**json.loads(path.read_bytes()))
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        limits = _measure(device, dtype)
    with suppress(OSError):  # A read-only home only costs measuring again.
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(asdict(limits)).encode())
    return limits


def _cache_path(device: torch.device, dtype: torch.dtype) -> Path:
    """The host's name is in the key, because a cluster's nodes share one home folder."""
    key: list[object] = [platform.node(), torch.__version__, device, dtype, torch.get_num_threads()]
    if device.type == "cuda":
        key += [torch.cuda.get_device_name(device), torch.backends.cuda.matmul.fp32_precision]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "benchsuite" / f"limits-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.json"


def _measure(device: torch.device, dtype: torch.dtype) -> Limits:
    def best_ms(work: Callable[[], object], tries: int = TRIES) -> float:
        return min(wall_ms(work, device) for _ in range(tries))

    def product_ms(side: int, tries: int) -> float:
        # Varied values, since a GPU multiplies constant ones faster; not random ones, which would move the user's seed.
        matrix = torch.arange(side * side, device=device, dtype=torch.float32).sin_().to(dtype).view(side, side)
        output = torch.empty_like(matrix)
        return best_ms(lambda: torch.mm(matrix, matrix, out=output), tries)

    side = 256
    while side < MAX_SIDE and product_ms(side, tries=2) < PRODUCT_MS:
        side *= 2
    flops_per_s = 1000 * 2 * side**3 / product_ms(side, TRIES)

    source = torch.ones(COPY_BYTES // 4, device=device, dtype=torch.float32)
    target = torch.zeros_like(source)
    bytes_per_s = 1000 * 2 * COPY_BYTES / best_ms(lambda: target.copy_(source))

    small = source[:1].clone()
    operator_ms = best_ms(lambda: [torch.relu(small) for _ in range(SMALL_OPERATORS)]) / SMALL_OPERATORS
    name = str(dtype).removeprefix("torch.")
    return Limits(dtype=name, flops_per_s=flops_per_s, bytes_per_s=bytes_per_s, operator_ms=operator_ms)
