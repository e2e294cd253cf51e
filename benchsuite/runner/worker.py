"""A worker: one process that builds one model and does with it what the controller asks."""

import errno
import faulthandler
import gc
import os
import re
import signal
import traceback
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from multiprocessing.connection import Connection
from pathlib import Path
from resource import RUSAGE_SELF, getrusage
from time import monotonic, perf_counter
from typing import Any

import torch

from benchsuite.machine.remedies import explained
from benchsuite.profiler.api import profile
from benchsuite.profiler.operator_sampling import OperatorSampler
from benchsuite.profiler.sampling import LayerSampler
from benchsuite.profiler.torch_private import compiler_counts
from benchsuite.results.result import Status
from benchsuite.results.spec import RunSpec
from benchsuite.runner import device_memory, heap, loop, resident, stress
from benchsuite.runner.channel import Message, receive, send
from benchsuite.runner.stopwatch import EVENT_DEVICES, Stopwatch
from benchsuite.zoo import accuracy
from benchsuite.zoo.model import Model, check_device
from benchsuite.zoo.options import Options
from benchsuite.zoo.precision import read_switches, set_switches
from benchsuite.zoo.registry import load_model_by_name, user_file
from benchsuite.zoo.user import load_user_model

OUT_OF_MEMORY_PHRASES = ("can't allocate memory", "out of memory", "std::bad_alloc", "not enough memory")
# How torch says that a device has no kernel for an operator in a narrow precision.
LACKING_KERNEL = re.compile(
    r"(not implemented for '|doesn't support tensors of type: |Unsupported dtype )(Half|BFloat16)"
)
# Of a GPU's free memory, what the search for a batch size may use. The rest is for libraries and fragments.
DEVICE_SHARE = 0.95
# The scale starts at 2**16, and halves with each step that overflows.
MOST_SCALING_STEPS = 32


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
                cause = explained(error)
                if status == "unsupported":
                    cause = cause.removeprefix(f"{type(error).__name__}: ")
                reply = {"status": status, "error": cause}
            send(connection, **reply)


def _status_of(error: BaseException, action: str) -> Status:
    if isinstance(error, NotImplementedError) and action in ("open", "build", "check_accuracy"):
        return "unsupported"
    if isinstance(error, RuntimeError) and LACKING_KERNEL.search(str(error)):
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
    is_instance = " MIG " in properties.name or os.environ.get("CUDA_VISIBLE_DEVICES", "").startswith("MIG-")
    return {
        "device_name": properties.name,
        "device_uuid": f"{'MIG' if is_instance else 'GPU'}-{properties.uuid}",
        "device_index": torch.accelerator.current_device_index() if device.index is None else device.index,
    }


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

    def _model_class(self, file: str | None, copy: str | None) -> type[Model]:
        """`file` is a user's own, with a function or a private zoo's model, and `copy` is its snapshot."""
        name = self.spec.model
        torch.manual_seed(self.spec.seed)
        if file and user_file(name):
            return load_user_model(Path(file), name.rpartition(":")[2], Path(copy) if copy else None)
        source = copy if copy and Path(copy).is_file() else file  # A large folder is not copied.
        return load_model_by_name(name, Path(source).parents[1] if source else None)

    @property
    def _options(self) -> Options:
        return Options(**{name: getattr(self.spec, name) for name in Options.__dataclass_fields__})

    def limit_memory(self, host_bytes: int) -> Message:
        """Returns the limit on the run's device."""
        if self.device.type == "cpu":
            resident.limit_growth(host_bytes)
            return {"memory_bytes": host_bytes}
        if self.device.type != "cuda":
            return {"memory_bytes": None}
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        torch.cuda.set_per_process_memory_fraction(DEVICE_SHARE * free_bytes / total_bytes)
        return {"memory_bytes": int(DEVICE_SHARE * free_bytes)}

    def build(self, file: str | None, copy: str | None) -> Message:
        run, model_class = self.spec, self._model_class(file, copy)
        size_bytes = resident.settle()
        # A user's file may build its module as it is imported, and that is no import.
        self.baseline_bytes = size_bytes and size_bytes - _tensor_bytes()
        started = perf_counter()
        self.model = model = model_class(run.test, str(self.device), run.batch_size, self._options)
        device_memory.make_cublas_workspaces(model.module, model.device, backward=run.test == "train")
        build_ms = 1000 * (perf_counter() - started)
        resident.settle()

        used: Message = {}
        for name, source in (("weights", model.weights), ("data", model.data)):
            from_function = user_file(run.model) and source.path is None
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

        system_s = 0.0
        first_token_ms: list[float] = []
        scaling_ms: list[float] = []
        warm_state: Message = {}

        def timed_step() -> float:
            step_ms = stopwatch()
            if model.first_token_ms is not None:
                first_token_ms.append(model.first_token_ms)
            return step_ms

        def warm() -> None:
            nonlocal system_s
            scaling_ms.extend(self._settle_loss_scale())
            warm_state.update(loss_scale=model.loss_scale, compiler=self._compiler_counts())
            system_s = getrusage(RUSAGE_SELF).ru_stime
            stopwatch.device_ms.clear()
            first_token_ms.clear()
            # cuDNN's search for algorithms borrows all the memory that it can get.
            device_memory.reset_peaks(model.device)
            warm_state["time_s"] = monotonic()

        cpu_s = _cpu_seconds()
        samples = loop.run(timed_step, self.spec, warm)
        measured_between_s = warm_state["time_s"], monotonic()
        peak, baseline = resident.peak_bytes(), self.baseline_bytes
        return {
            "warmup_ms": samples.warmup_ms + scaling_ms,
            "measured_ms": samples.measured_ms,
            "measured_between_s": measured_between_s,
            "compiler": self._compiler_counts(),
            "compiler_when_warm": warm_state["compiler"],
            "skipped_steps": (model.loss_scale or 0) < (warm_state["loss_scale"] or 0),
            "device_ms": stopwatch.device_ms,
            "first_token_ms": first_token_ms,
            "unit": model.unit,
            "units_per_sample": model.units_per_sample,
            "cpu_s": _cpu_seconds() - cpu_s,
            "system_ms": 1000 * (getrusage(RUSAGE_SELF).ru_stime - system_s) / len(samples.measured_ms),
            "cpu_peak_bytes": None if peak is None or baseline is None else max(peak - baseline, 0),
            "cpu_baseline_bytes": baseline,
            "finite": model.last_loss is None or bool(model.last_loss.isfinite()),
            **device_memory.peaks(model.device, model.invoke),
        }

    def _compiler_counts(self) -> Message | None:
        return compiler_counts() if self.spec.compile else None

    def _settle_loss_scale(self) -> list[float]:
        """Steps until one does not overflow, since those that do leave the optimizer out. Returns their times."""
        times_ms: list[float] = []
        while (before := self.model.loss_scale) and len(times_ms) < MOST_SCALING_STEPS:
            times_ms.append(self._stopwatch())
            if (self.model.loss_scale or 0) >= before:
                break
        return times_ms

    @cached_property
    def _stopwatch(self) -> Stopwatch:
        return Stopwatch(self.model.invoke, self.model.device)

    @cached_property
    def _samplers(self) -> dict[str, LayerSampler | OperatorSampler]:
        model = self.model
        return {
            "layers": LayerSampler(model.module, model.invoke, model.device),
            "operators": OperatorSampler(model.invoke, model.device),
        }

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
        return {"warmup_ms": loop.warm_up(self._stopwatch, self.spec) + self._settle_loss_scale()}

    def step(self, steps: int) -> Message:
        return {"measured_ms": [self._stopwatch() for _ in range(steps)]}

    def sample(self, of: str, steps: int) -> Message:
        self._samplers[of].sample(steps)
        return {}

    def typical(self, of: str) -> Message:
        sampler = self._samplers[of]
        if times := sampler.typical():
            return {"times": times, "warnings": []}
        cause = sampler.failure or "The step did no work on the device."
        return {"times": times, "warnings": [f"Comparisons cannot name this run's {of}. {cause}"]}

    def stress(self, seconds: float) -> Message:
        def timed_step() -> float:
            self._stopwatch.device_ms.clear()
            return self._stopwatch()

        def device_bytes() -> int | None:
            return torch.accelerator.memory_allocated(self.device) if self.device.type in EVENT_DEVICES else None

        return {"stress": asdict(stress.run(timed_step, seconds, device_bytes))}

    def check_accuracy(self, file: str | None, copy: str | None) -> Message:
        run, model_class = self.spec, self._model_class(file, copy)
        return {
            "accuracy": asdict(accuracy.check(model_class, run.test, str(self.device), run.batch_size, self._options))
        }

    def profile(self, steps: int, trace_file: str | None) -> Message:
        model, run = self.model, self.spec
        passes = {
            "operators": trace_file is not None,
            "stacks": run.stacks,
            "flow": run.flow,
            "call_graph": run.call_graph,
        }
        made = profile(model.module, model.invoke, steps, device=model.device, **passes)
        if trace_file:
            made.write_trace(trace_file)
        return {"profile": made.to_dict(), "warnings": made._warnings}
