"""The machine's matrix-product rate and memory bandwidth. A measurement is cached if no other program disturbed it."""

import hashlib
import json
import os
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import torch

from benchsuite.machine.cgroup import usable_cores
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
# A measurement is disturbed if its threads had a core for less than this share of its time.
MIN_CPU_SHARE = 0.85
# Long enough for the scheduler to give a core to any other program that wants it.
PROBE_S = 0.05
# CPU time does not show every disturbance, such as another program on the GPU. So a cached measurement expires.
KEPT_S = 24 * 3600
# Part of the cache's key. Entries of version 1 were kept without any check.
CACHE_VERSION = 2

# This process's disturbed measurements. While the machine stays busy, another one would be no better.
_disturbed: dict[Path, Limits] = {}


class _Try(NamedTuple):
    """`cpu_ms` is the CPU time of the calling thread."""

    ms: float
    cpu_ms: float


def limits_of(device: torch.device, dtype: torch.dtype, *, tf32: bool = False) -> Limits:
    """`tf32` says whether a GPU multiplies float32 in that format."""
    name = "tf32" if tf32 else str(dtype).removeprefix("torch.")
    path = _cache_path(device, dtype, name)
    with suppress(OSError, ValueError, TypeError):
        cached = Limits(**json.loads(path.read_bytes()))
        is_recent = abs(time.time() - path.stat().st_mtime) < KEPT_S
        if is_recent and min(cached.flops_per_s, cached.bytes_per_s, cached.operator_ms) > 0:
            return cached
    was_busy = _cores_are_busy(device)
    if was_busy and path in _disturbed:
        return _disturbed[path]
    with torch.no_grad(), torch.autocast(device.type, enabled=False), _matmul_in_tf32(tf32):
        limits = _measure(device, dtype, name)
    if was_busy or limits.disturbed or _cores_are_busy(device):
        _disturbed[path] = replace(limits, disturbed=True)
        return _disturbed[path]
    with suppress(OSError):  # If the cache is read-only, the next run measures again.
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(asdict(limits)).encode())
    return limits


def _cores_are_busy(device: torch.device) -> bool:
    """Run an operator on all of torch's threads, and compare the CPU time that they got with the wall time."""
    if device.type != "cpu":
        return False
    threads = torch.get_num_threads()
    values = torch.ones(threads * 2**18, dtype=torch.float32, device=device)
    started_s, cpu_started_s = time.perf_counter(), time.process_time()
    while (elapsed_s := time.perf_counter() - started_s) < PROBE_S:
        values.sin_()
    return time.process_time() - cpu_started_s < MIN_CPU_SHARE * elapsed_s * min(threads, usable_cores())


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
    key: list[object] = [CACHE_VERSION, platform.node(), torch.__version__, device, dtype]
    key += [torch.get_num_threads(), usable_cores()]
    if device.type == "cuda":
        key += [torch.cuda.get_device_name(device), name]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "benchsuite" / "limits" / f"limits-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.json"


def _measure(device: torch.device, dtype: torch.dtype, name: str) -> Limits:
    repeats = 1 if device.type == "cpu" else DEVICE_REPEATS

    def timed(work: Callable[[], object]) -> _Try:
        cpu_started_s = time.thread_time()
        ms = wall_ms(lambda: [work() for _ in range(repeats)], device)
        return _Try(ms / repeats, 1000 * (time.thread_time() - cpu_started_s) / repeats)

    def best(work: Callable[[], object], tries: int = TRIES) -> _Try:
        return min(timed(work) for _ in range(tries))

    def best_product(side: int, tries: int) -> _Try:
        # A GPU multiplies constant values faster, and random values would change the user's RNG state.
        matrix = torch.arange(side * side, device=device, dtype=torch.float32).sin_().to(dtype).view(side, side)
        output = torch.empty_like(matrix)
        return best(lambda: torch.mm(matrix, matrix, out=output), tries)

    side = 256
    while side < MAX_SIDE and best_product(side, tries=2).ms < PRODUCT_MS:
        side *= 2
    product = best_product(side, TRIES)

    source = torch.ones(COPY_BYTES // 4, device=device, dtype=torch.float32)
    target = torch.zeros_like(source)
    copy = best(lambda: target.copy_(source))

    small = source[:1].clone()
    operators = best(lambda: [torch.relu(small) for _ in range(SMALL_OPERATORS)])
    # A thread that waits for an accelerator may sleep, so its CPU time says nothing.
    on_host = (product, copy, operators) if device.type == "cpu" else ()
    return Limits(
        dtype=name,
        flops_per_s=1000 * 2 * side**3 / product.ms,
        bytes_per_s=1000 * 2 * COPY_BYTES / copy.ms,
        operator_ms=operators.ms / SMALL_OPERATORS,
        disturbed=any(each.cpu_ms < MIN_CPU_SHARE * each.ms for each in on_host),
    )
