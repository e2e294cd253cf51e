"""The machine's matrix-product rate and memory bandwidth: measured once, then cached."""

import hashlib
import json
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import torch

from benchsuite.profiler.capture.devices import wall_ms
from benchsuite.results.atomic import write_atomically
from benchsuite.results.profile import Limits

# The fastest of several tries is the machine's limit. Other processes slow the rest.
TRIES = 7
# The matrices grow until a product takes this long. So an emulated dtype does not take minutes.
PRODUCT_MS = 20
MAX_SIDE = 8192
COPY_BYTES = 256 * 2**20  # Two buffers of this size are much larger than a last-level cache.
SMALL_OPERATORS = 200
# A GPU copies that in 0.2 ms. Repeating the work makes the launch and the synchronisation negligible.
DEVICE_REPEATS = 8


def limits_of(device: torch.device, dtype: torch.dtype, *, tf32: bool = False) -> Limits:
    """`tf32` says whether a GPU multiplies float32 in that format."""
    name = "tf32" if tf32 else str(dtype).removeprefix("torch.")
    path = _cache_path(device, dtype, name)
    with suppress(OSError, ValueError, TypeError):
        return Limits(**json.loads(path.read_bytes()))
    with torch.no_grad(), torch.autocast(device.type, enabled=False), _matmul_in_tf32(tf32):
        limits = _measure(device, dtype, name)
    with suppress(OSError):  # If the cache is read-only, the next run measures again.
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(asdict(limits)).encode())
    return limits


@contextmanager
def _matmul_in_tf32(tf32: bool) -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    if (before == "tf32") == tf32:
        yield
        return
    matmul.fp32_precision = "tf32" if tf32 else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def _cache_path(device: torch.device, dtype: torch.dtype, name: str) -> Path:
    """The host's name is in the key, because a cluster's nodes share one home folder."""
    key: list[object] = [platform.node(), torch.__version__, device, dtype, torch.get_num_threads()]
    if device.type == "cuda":
        key += [torch.cuda.get_device_name(device), name]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "benchsuite" / f"limits-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.json"


def _measure(device: torch.device, dtype: torch.dtype, name: str) -> Limits:
    repeats = 1 if device.type == "cpu" else DEVICE_REPEATS

    def best_ms(work: Callable[[], object], tries: int = TRIES) -> float:
        return min(wall_ms(lambda: [work() for _ in range(repeats)], device) for _ in range(tries)) / repeats

    def product_ms(side: int, tries: int) -> float:
        # A GPU multiplies constant values faster, and random values would change the user's RNG state.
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
    return Limits(dtype=name, flops_per_s=flops_per_s, bytes_per_s=bytes_per_s, operator_ms=operator_ms)
