"""Predicts a run's memory in workers that have only fake tensors, and finds the largest batch within a limit."""

import math
import re
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from benchsuite.results.memory import Prediction
from benchsuite.results.spec import EAGER, EXPORTERS, RunSpec
from benchsuite.runner.launch.batch_search import MOST_BATCH
from benchsuite.runner.launch.handle import Handle, Run
from benchsuite.runner.launch.pool import Pool
from benchsuite.runner.messages import EAGER_NOTE, Changes, Predicted, RunError, Setup, WorkerCalls

MIB = 2**20
# What nvidia-smi shows beyond the allocator's segments: CUDA's context, the kernels' code and the libraries' handles.
# docs/measurements.md says how these were fitted.
CONTEXT_BYTES = 1183 * MIB
CONTEXT_RANGE_BYTES = 500 * MIB, 1700 * MIB
# The share by which the allocator's segments may differ, through cuDNN's workspaces and another order of requests.
RESERVED_ERROR = 0.05
# On a CPU, kernels' own buffers and glibc's free blocks add up to this share.
HOST_ERROR = 0.5
# A search ends when its two ends are within this share of each other.
SEARCH_WITHIN = 0.001
_BATCH_FLAG = re.compile(r"-b|.*(batch|\bbs\b).*", re.IGNORECASE)


def largest(size_of: Callable[[int], int], limit: int, start: int, least: int, most: int) -> int | None:
    """The largest number whose size is within the limit, or None. The sizes lie near a rising line."""
    sizes = {start: size_of(start)}
    while True:
        low = max((number for number, size in sizes.items() if size <= limit), default=None)
        high = min((number for number, size in sizes.items() if size > limit and number > (low or 0)), default=None)
        if low is None:
            if high == least:
                return None
            number = least
        elif low == most or (high and high - low <= max(1, SEARCH_WITHIN * low)):
            return low
        elif high is None:
            first = min(sizes)
            slope = (sizes[low] - sizes[first]) / (low - first) if low > first else 0
            number = min(low + 1 + int((limit - sizes[low]) / slope) if slope > 0 else 8 * low, most)
        else:
            share = (limit - sizes[low]) / (sizes[high] - sizes[low])
            # The sizes rise in steps, so later guesses keep away from the ends.
            margin = 0.0 if len(sizes) < 5 else 0.3
            number = min(max(low + round((high - low) * min(max(share, margin), 1 - margin)), low + 1), high - 1)
        sizes[number] = size_of(number)


def _with_batch_argument(arguments: list[str], old: int, new: int) -> list[str]:
    """Change the value of each flag such as --batch-size that has the old number."""
    changed = []
    for before, word in zip(["", *arguments], arguments, strict=False):
        flag, equals, value = word.rpartition("=")
        is_size = value == str(old) and _BATCH_FLAG.fullmatch(flag if equals else before)
        changed.append(f"{flag}{equals}{new}" if is_size else word)
    return changed


class Predictor:
    """Predicts one run, and variants of it. Its methods raise RunError and TimeoutError."""

    def __init__(self, spec: RunSpec, setup: Setup, log: Path, pool: Pool, ends_by: float = math.inf) -> None:
        if spec.backend in EXPORTERS or spec.quantize != "none":
            raise RunError("unsupported", "the memory of an exported or quantised model cannot be predicted")
        if spec.device_type not in ("cpu", "cuda"):
            raise RunError("unsupported", f"memory can be predicted for cpu and cuda, not for {spec.device_type}")
        self._notes = [EAGER_NOTE] if spec.compile else []
        self.spec = replace(spec, device=spec.device_type, weights="random", data="synthetic", **EAGER)
        self.spec = replace(self.spec, loader_workers=None, pin_memory=False, auto_batch=False, stress_s=None)
        self._run = run = Run(spec=replace(self.spec, ranks=None, nodes=1), log=log, setup=setup)
        first = run.first_server(pool)
        first.preload(log, lambda: None, setup.libraries, ["torch._dynamo", "benchsuite.runner.worker.predicting"])
        self._server = run.model_server(first)
        self._known: dict[str, Predicted] = {}
        self._ends_by = ends_by

    def predicted(self, spec: RunSpec | None = None, changes: Changes | None = None) -> Predicted:
        spec, changes, run = spec or self.spec, changes or Changes(), self._run
        while (key := repr((spec, changes))) not in self._known:
            try:
                with run.processes(self._server, min(time.monotonic() + spec.timeout_s, self._ends_by)) as processes:
                    self._known[key] = Handle(run, processes).ask(WorkerCalls.predict_memory, spec, run.setup, changes)
            except RunError as error:
                if not error.main_call:
                    raise
                run.use_main_call(error.main_call)
        return self._known[key]

    def total_bytes(self, predicted: Predicted) -> int:
        return predicted.reserved_bytes + (CONTEXT_BYTES if self.spec.device == "cuda" else predicted.baseline_bytes)

    def with_batch(self, size: int, spec: RunSpec, changes: Changes) -> tuple[RunSpec, Changes]:
        """A script gets the size through its own flag, or else through its DataLoader."""
        old = self.predicted().labels.batch_size
        if spec.kind != "script" or size == old:
            return spec if size == old else replace(spec, batch_size=size), changes
        if old:
            spec, arguments = replace(spec, batch_size=None), _with_batch_argument(spec.script_args, old, size)
            if arguments != spec.script_args:
                spec = replace(spec, script_args=arguments)
            else:
                changes = replace(changes, loader_batch=(old, size))
            if (seen := self.predicted(spec, changes).labels.batch_size) == size:
                return spec, changes
            if seen and seen != old:
                raise RunError("unsupported", f"the script has too little data for a batch of {size:,}")
        raise RunError(
            "unsupported", "the batch size is not a DataLoader's. Give the script its flag for it, after `--`"
        )

    def largest_batch(
        self,
        limit_bytes: int,
        size_of: Callable[[Predicted], int] | None = None,
        variant: tuple[RunSpec, Changes] | None = None,
        most: int = MOST_BATCH,
    ) -> int:
        """0 if no batch fits. `size_of` gives the bytes that must be within the limit, by default the total."""
        spec, changes = variant or (self.spec, Changes())

        def size_at(size: int) -> int:
            return (size_of or self.total_bytes)(self.predicted(*self.with_batch(size, spec, changes)))

        start = min(self.predicted().labels.batch_size or 1, most)
        try:
            return largest(size_at, limit_bytes, start, 1, most) or 0
        except RunError:
            if start == 1:
                raise
            return largest(size_at, limit_bytes, start, 2, most) or 0  # Batch normalisation may need two samples.

    def prediction(self) -> Prediction:
        found, spec = self.predicted(), self.spec
        reserved, total = found.reserved_bytes, self.total_bytes(found)
        if spec.device == "cuda":
            low = max((1 - RESERVED_ERROR) * reserved, found.peak.bytes) + CONTEXT_RANGE_BYTES[0]
            high = (1 + RESERVED_ERROR) * reserved + CONTEXT_RANGE_BYTES[1]
        else:
            low, high = total, total + HOST_ERROR * total
        return Prediction(
            model=spec.name,
            test=found.labels.test,
            device=spec.device,
            precision=found.labels.precision,
            seq_len=spec.seq_len,
            ranks=spec.ranks,
            parallel=found.parallel,
            batch_size=found.labels.batch_size,
            allocated_bytes=found.peak.bytes,
            reserved_bytes=reserved,
            total_bytes=total,
            range_bytes=(round(low), round(high)),
            parts=found.peak.parts,
            stage=found.peak.stage,
            layer=found.peak.layer,
            flops=found.flops,
            notes=list(dict.fromkeys([*self._notes, *found.notes])),
        )
