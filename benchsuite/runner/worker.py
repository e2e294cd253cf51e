"""A worker: one process that builds one model and does with it what the controller asks."""

import errno
import faulthandler
import gc
import os
import signal
import traceback
from contextlib import suppress
from functools import cached_property
from multiprocessing.connection import Connection
from pathlib import Path
from resource import RUSAGE_SELF, getrusage
from time import perf_counter
from typing import Any

import torch

from benchsuite.errors import one_line
from benchsuite.profiler.api import profile
from benchsuite.profiler.sampling import LayerSampler
from benchsuite.results.result import Status
from benchsuite.results.spec import RunSpec
from benchsuite.runner import heap, loop, resident
from benchsuite.runner.channel import Message, receive, send
from benchsuite.runner.stopwatch import Stopwatch
from benchsuite.zoo.model import check_device
from benchsuite.zoo.options import Options
from benchsuite.zoo.precision import read_switches, set_switches
from benchsuite.zoo.registry import load_model_by_name
from benchsuite.zoo.user import load_user_model

OUT_OF_MEMORY_PHRASES = ("can't allocate memory", "out of memory", "std::bad_alloc", "not enough memory")


def work(connection: Connection) -> None:
    """Each request names a method of `Workbench`. A failure is answered with a `status`."""
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # The controller asks where a worker hangs before it kills it.
    bench = Workbench()
    with suppress(EOFError):
        while True:
            request = receive(connection)
            action = request.pop("do")
            try:
                reply = getattr(bench, action)(**request)
            except BaseException as error:  # sys.exit() in a model is its failure too.
                status = _status_of(error, action)
                if status != "unsupported":
                    with suppress(OSError):
                        traceback.print_exc()
                reply = {
                    "status": status,
                    "error": one_line(error).removeprefix("NotImplementedError: " if status == "unsupported" else ""),
                }
            send(connection, **reply)


def _status_of(error: BaseException, action: str) -> Status:
    if isinstance(error, NotImplementedError) and action in ("open", "build"):
        return "unsupported"
    if (
        isinstance(error, MemoryError | torch.OutOfMemoryError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or (isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in OUT_OF_MEMORY_PHRASES))
    ):
        return "oom"
    return "failed"


def _cpu_seconds() -> float:
    return sum(os.times()[:4])


def _tensor_bytes() -> int:
    """In this process's own tensors. The server's objects are frozen, and so are not listed."""
    tensors = (item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter))
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.is_cpu and tensor.layout == torch.strided]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages if not storage.filename}.values())


def _identity(device: torch.device) -> Message:
    if device.type not in ("cuda", "xpu"):
        return {}
    properties = torch.get_device_module(device.type).get_device_properties(device)
    return {"device_name": properties.name, "device_uuid": f"GPU-{properties.uuid}"}


class Workbench:
    def gpus(self) -> Message:
        """In torch's order, which need not be nvidia-smi's."""
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        return {"gpus": [_identity(torch.device("cuda", index)) for index in range(count)]}

    def open(self, spec: dict[str, Any], device: str) -> Message:
        """Set the process up. `device` is the spec's, made definite."""
        self.spec = run = RunSpec(**spec)
        self.device = where = torch.device(device)
        check_device(where)
        if where.index is not None:
            torch.accelerator.set_device_index(where)
        if run.threads:
            torch.set_num_threads(run.threads)
        set_switches(run.precision)
        return _identity(where)

    def build(self, file: str | None, copy: str | None) -> Message:
        """`file` is a user's model, and `copy` its snapshot."""
        run = self.spec
        torch.manual_seed(run.seed)
        if file:
            model_class = load_user_model(Path(file), run.model.rpartition(":")[2], Path(copy) if copy else None)
        else:
            model_class = load_model_by_name(run.model)

        size_bytes = resident.settle()
        # A user's file may build its module as it is imported, and that is no import.
        self.baseline_bytes = size_bytes and size_bytes - _tensor_bytes()
        started = perf_counter()
        options = Options(**{name: getattr(run, name) for name in Options.__dataclass_fields__})
        self.model = model = model_class(run.test, str(self.device), run.batch_size, options)
        build_ms = 1000 * (perf_counter() - started)
        resident.settle()

        used: Message = {}
        for name, source in (("weights", model.weights), ("data", model.data)):
            from_function = file and source.path is None
            used[name] = "custom" if from_function else source.kind
            used[f"{name}_source"] = run.model if from_function else source.name
        threads = {"threads": torch.get_num_threads(), "interop_threads": torch.get_num_interop_threads()}
        return {
            "build_ms": build_ms,
            "used": used | {"workload_version": model.metadata.workload_version},
            "machine": threads | {"switches": read_switches()},
            "warnings": model.warnings,
        }

    def time(self) -> Message:
        model, stopwatch = self.model, self._stopwatch
        has_peak = model.device.type in ("cuda", "xpu")

        system_s = 0.0
        first_token_ms: list[float] = []

        def timed_step() -> float:
            step_ms = stopwatch()
            if model.first_token_ms is not None:
                first_token_ms.append(model.first_token_ms)
            return step_ms

        def warm() -> None:
            nonlocal system_s
            system_s = getrusage(RUSAGE_SELF).ru_stime
            stopwatch.device_ms.clear()
            first_token_ms.clear()
            if has_peak:  # cuDNN's search for algorithms borrows all the memory that it can get.
                torch.accelerator.reset_peak_memory_stats(model.device)

        cpu_s = _cpu_seconds()
        samples = loop.run(timed_step, self.spec, warm)
        peak, baseline = resident.peak_bytes(), self.baseline_bytes
        return {
            **samples._asdict(),
            "device_ms": stopwatch.device_ms,
            "first_token_ms": first_token_ms,
            "unit": model.unit,
            "units_per_sample": model.units_per_sample,
            "cpu_s": _cpu_seconds() - cpu_s,
            "system_ms": 1000 * (getrusage(RUSAGE_SELF).ru_stime - system_s) / len(samples.measured_ms),
            "cpu_peak_bytes": None if peak is None or baseline is None else max(peak - baseline, 0),
            "cpu_baseline_bytes": baseline,
            "device_peak_bytes": torch.accelerator.max_memory_allocated(model.device) if has_peak else None,
            "finite": model.last_loss is None or bool(model.last_loss.isfinite()),
        }

    @cached_property
    def _stopwatch(self) -> Stopwatch:
        return Stopwatch(self.model.invoke, self.model.device)

    @cached_property
    def _sampler(self) -> LayerSampler:
        return LayerSampler(self.model.module, self.model.invoke, self.model.device)

    def hold_heap(self) -> Message:
        heap.hold()
        return {}

    def move_to(self, core: int) -> Message:
        """Go on from this core, if it is allowed. The thread is not held there."""
        allowed = os.sched_getaffinity(0)
        if core in allowed:
            os.sched_setaffinity(0, {core})
            os.sched_setaffinity(0, allowed)
        return {}

    def warm_up(self) -> Message:
        return {"warmup_ms": loop.warm_up(self._stopwatch, self.spec)}

    def step(self, steps: int) -> Message:
        return {"measured_ms": [self._stopwatch() for _ in range(steps)]}

    def sample_layers(self, steps: int) -> Message:
        self._sampler.sample(steps)
        return {}

    def layers(self) -> Message:
        return {"layers": self._sampler.typical()}

    def profile(self, steps: int, trace_file: str | None) -> Message:
        model = self.model
        made = profile(model.module, model.invoke, steps, operators=trace_file is not None, device=model.device)
        if trace_file:
            made.write_trace(trace_file)
        return {"profile": made.to_dict()}
