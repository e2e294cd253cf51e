"""A worker: one process that builds one model and answers the controller's requests.

The profiler and the accuracy check are imported on first use. They need private interfaces of torch, and timing must
work without them.
"""

import gc
import os
from contextlib import suppress
from dataclasses import replace
from functools import singledispatchmethod
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch

from benchsuite import lockstep
from benchsuite.errors import UsageError
from benchsuite.profiler.capture.devices import devices_in_use
from benchsuite.results.masked import remember_secrets
from benchsuite.results.modes import Accuracy, Cause, Stress
from benchsuite.results.profile import Line, ProfileRecord
from benchsuite.results.spec import EXPORTERS
from benchsuite.results.warnings import RunWarning
from benchsuite.runner import messages
from benchsuite.runner.worker import device_memory, heap, imports, probes, resident, secrets, stress
from benchsuite.runner.worker.stopwatch import EVENT_DEVICES
from benchsuite.runner.worker.timing import Timer
from benchsuite.sandbox.process import much_data
from benchsuite.zoo.backends import exporting, import_libraries
from benchsuite.zoo.model import Model, check_device
from benchsuite.zoo.precision import read_switches, set_switches
from benchsuite.zoo.registry import load_model_by_name, model_in, user_file
from benchsuite.zoo.user import load_user_model

if TYPE_CHECKING:
    from benchsuite.profiler.exported import ExportedProfiler
    from benchsuite.profiler.layer_samples import LayerSampler
    from benchsuite.profiler.operator_samples import OperatorSampler
    from benchsuite.runner.worker.script.model import ScriptModel
    from benchsuite.runner.worker.script.timing import ScriptTimer

# The share of free GPU memory that the batch size search may use. The rest is for libraries and fragmentation.
DEVICE_SHARE = 0.95


def _tensor_bytes() -> int:
    """The bytes in this process's own CPU tensors. After the server's gc.freeze(), gc does not list its objects."""
    tensors = (item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter))
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.is_cpu and tensor.layout == torch.strided]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages if not storage.filename}.values())


def _identity(device: torch.device) -> messages.DeviceIdentity:
    if device.type not in ("cuda", "xpu"):
        return messages.DeviceIdentity()
    properties = torch.get_device_module(device.type).get_device_properties(device)
    is_instance = " MIG " in properties.name or os.environ.get("CUDA_VISIBLE_DEVICES", "").startswith("MIG-")
    index = torch.accelerator.current_device_index() if device.index is None else device.index
    return messages.DeviceIdentity(properties.name, f"{'MIG' if is_instance else 'GPU'}-{properties.uuid}", index)


def _gpu_libraries() -> dict[str, str]:
    """The versions that are loaded, which need not be those that torch was built with."""
    versions = {}
    if torch.cuda.is_initialized():
        with suppress(RuntimeError):
            versions["cudnn"] = str(torch.backends.cudnn.version())
        with suppress(AttributeError):
            versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return versions


def _check_place(model: Model) -> None:
    """The lock, the sensors and the memory of a run are those of the GPU that it was given."""
    places = {parameter.device for parameter in model.module.parameters() if parameter.is_cuda}
    if places and devices_in_use(model.device)[0] not in places:
        raise UsageError(
            f"{model.name} keeps its weights on {min(map(str, places))}, but this run is on {model.device}. Give that"
            " device to -d, or let your code use the device that it is given."
        )


def _data_warnings() -> list[RunWarning]:
    return [RunWarning("writes", advice)] if (advice := much_data()) else []


def _torch_settings() -> dict[str, Any]:
    threads = {"threads": torch.get_num_threads(), "interop_threads": torch.get_num_interop_threads()}
    return threads | {"switches": read_switches(), "gpu_libraries": _gpu_libraries()}


class Worker:
    """messages.py describes each request."""

    def __init__(self) -> None:
        self._samplers: dict[messages.Parts, LayerSampler | OperatorSampler | ExportedProfiler] = {}

    @singledispatchmethod
    def answer(self, request: object) -> Any:
        raise TypeError(f"A worker cannot answer {request}.")

    @answer.register
    def _list_gpus(self, _: messages.ListGpus) -> list[messages.DeviceIdentity]:
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        return [_identity(torch.device("cuda", index)) for index in range(count)]

    @answer.register
    def _identify_device(self, request: messages.IdentifyDevice) -> messages.DeviceIdentity:
        check_device(device := torch.device(request.device))
        return _identity(device)

    @answer.register
    def _open(self, request: messages.Open) -> messages.DeviceIdentity:
        self._opened, self._spec, self._device = request, request.spec, torch.device(request.device)
        remember_secrets(request.spec)
        if request.working_folder:
            os.chdir(request.working_folder)
        if request.imports:
            imports.apply(request.imports)
        check_device(self._device)
        if self._device.index is not None:
            torch.accelerator.set_device_index(self._device)
        if self._spec.threads:
            torch.set_num_threads(self._spec.threads)
        if self._spec.kind == "model":
            what = self._spec.model, self._spec.test, self._spec.device, self._spec.batch_size, self._spec.options
            exporting.share(
                os.environ.get(messages.EXPORTS_VARIABLE), repr((what, request.model_file, request.imports))
            )
            set_switches(self._spec.options.precision)
        return _identity(self._device)

    def _model_class(self) -> type[Model]:
        name, file, copy = self._spec.model, self._opened.model_file, self._opened.model_copy
        torch.manual_seed(self._spec.seed)
        if file and user_file(name):
            return load_user_model(Path(file), name.rpartition(":")[2], Path(copy) if copy else None)
        source = copy if copy and Path(copy).is_file() else file  # A large folder has no copy.
        if source:
            return model_in(Path(source).parent)
        model_class = load_model_by_name(name)
        set_switches(self._spec.options.precision)  # They must not depend on whether a server did that import.
        return model_class

    @answer.register
    def _limit_memory(self, request: messages.LimitMemory) -> int | None:
        if self._device.type == "cpu":
            resident.limit_growth(request.host_bytes)
            return request.host_bytes
        if self._device.type != "cuda":
            return None
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        torch.cuda.set_per_process_memory_fraction(DEVICE_SHARE * free_bytes / total_bytes)
        return int(DEVICE_SHARE * free_bytes)

    @answer.register
    def _build(self, _: messages.Build) -> messages.Built:
        if self._spec.profile != "none":
            with suppress(Exception):
                from benchsuite.profiler.capture.torch_private.kernel_labels import label_from_now_on

                label_from_now_on()
        if self._spec.kind == "script":
            return self._start_script()
        spec, model_class = self._spec, self._model_class()
        import_libraries(spec.options)
        size_bytes = resident.settle()
        # A user's file may build its module when it is imported. Those tensors count as the model's memory.
        baseline_bytes = size_bytes and size_bytes - _tensor_bytes()
        started = perf_counter()
        model = self._new_model(model_class)
        self._model: Model | ScriptModel = model
        _check_place(model)
        if self._opened.model_file:
            secrets.look_in([])
        device_memory.make_cublas_workspaces(model.module, model.device, backward=model.test == "train")
        build_ms = 1000 * (perf_counter() - started)
        self._timer: Timer | ScriptTimer = Timer(model, spec, build_ms, baseline_bytes)
        resident.settle()

        sources: dict[str, Any] = {}
        for name, source in (("weights", model.weights), ("data", model.data)):
            from_function = (user_file(spec.model) or model.has_own_step) and source.path is None
            sources[name], sources[f"{name}_source"] = (
                ("custom", spec.model) if from_function else (source.kind, source.name)
            )
        return messages.Built(
            **sources,
            **_torch_settings(),
            workload_version=model.metadata.workload_version,
            export=model.export,
            test=model.test,
            batch_size=model.batch_size,
            build_ms=build_ms,
            warnings=[*(RunWarning("model", text) for text in model.warnings), *_data_warnings()],
        )

    def _new_model(self, model_class: type[Model]) -> Model:
        return model_class(self._spec.test, str(self._device), self._spec.batch_size, self._spec.options)

    def _start_script(self) -> messages.Built:
        from benchsuite.runner.worker.script.model import ScriptModel
        from benchsuite.runner.worker.script.timing import ScriptTimer

        file, copy = (Path(path) if path else None for path in (self._opened.model_file, self._opened.model_copy))
        gc.unfreeze()  # A script's own collections go through torch's objects too.
        baseline_bytes = resident.settle()
        self._model = self._script = model = ScriptModel(self._spec, file, copy)
        self._timer = ScriptTimer(model, self._spec, baseline_bytes)
        self._device = model.device
        secrets.look_in(model.process.frames)
        return messages.Built(
            **_torch_settings(),
            script=model.seen,
            identity=_identity(model.device),
            build_ms=model.build_ms,
            warnings=[*(RunWarning("script", text) for text in model.warnings), *_data_warnings()],
        )

    @answer.register
    def _explain_slow_steps(self, request: messages.ExplainSlowSteps) -> list[Cause]:
        from benchsuite.runner.worker.script.explaining import causes_of_slow_steps

        return causes_of_slow_steps(self._script, request.first, request.count)

    @answer.register
    def _find_lines(self, request: messages.FindLines) -> list[Line]:
        from benchsuite.runner.worker.script.explaining import lines_outside_layers

        return lines_outside_layers(self._script, request.most_steps, request.seconds)

    @answer.register
    def _time(self, _: messages.Time) -> messages.Timed:
        return self._timer.time()

    @answer.register
    def _warm_up(self, _: messages.WarmUp) -> list[float]:
        return self._timer.warm_up()

    @answer.register
    def _run_steps(self, request: messages.RunSteps) -> list[float]:
        return self._timer.run_steps(request.steps)

    @answer.register
    def _run_probes(self, request: messages.RunProbes) -> tuple[float, dict[str, float]]:
        return probes.between_steps(self._timer.stopwatch, request.steps, self._device)

    @answer.register
    def _list_imports(self, _: messages.ListImports) -> list[str]:
        return imports.imported_files()

    @answer.register
    def _hold_heap(self, _: messages.HoldHeap) -> None:
        heap.hold()

    @answer.register
    def _move_to_core(self, request: messages.MoveToCore) -> None:
        allowed = os.sched_getaffinity(0)
        if request.core in allowed:
            os.sched_setaffinity(0, {request.core})
            os.sched_setaffinity(0, allowed)

    def _exported(self) -> "ExportedProfiler":
        """The layers, their FLOPs and their shapes come from the eager model."""
        from benchsuite.profiler.exported import ExportedProfiler

        if "_exported_profiler" not in vars(self):
            spec, model = self._spec, self._model
            assert isinstance(model, Model) and isinstance(model.module, exporting.Runtime)
            plain = replace(spec.options, compile=False, backend="inductor", quantize="none")
            eager = self._model_class()(spec.test, str(self._device), model.batch_size, plain)
            recording = model.module.recording(eager.module, eager.example_inputs)
            self._exported_profiler = ExportedProfiler(eager.module, eager.invoke, recording.step, recording.read)
        return self._exported_profiler

    def _layer_sampler(self) -> "LayerSampler":
        from benchsuite.profiler.capture.tree import Tree
        from benchsuite.profiler.layer_samples import LayerSampler

        tree = self._script.tree() if self._spec.kind == "script" else Tree(self._model.module)
        return LayerSampler(tree, self._model.invoke, self._model.device)

    @answer.register
    def _sample(self, request: messages.Sample) -> None:
        if self._spec.backend in EXPORTERS:
            self._samplers[request.parts] = self._exported()
        elif request.parts not in self._samplers:
            from benchsuite.profiler.operator_samples import OperatorSampler

            model = self._model
            self._samplers[request.parts] = (
                self._layer_sampler() if request.parts == "layers" else OperatorSampler(model.invoke, model.device)
            )
        self._samplers[request.parts].sample(request.steps)

    @answer.register
    def _typical_times(self, request: messages.TypicalTimes) -> tuple[messages.PartTimes, list[RunWarning]]:
        sampler = self._samplers[request.parts]
        if times := sampler.typical():
            return times, []
        cause = sampler.failure or "The step did no work on the device."
        return {}, [RunWarning("incomplete_profile", f"Comparisons cannot name this run's {request.parts}. {cause}")]

    @answer.register
    def _run_stress(self, request: messages.RunStress) -> Stress:
        def timed_step() -> float:
            self._timer.stopwatch.device_ms.clear()
            return self._timer.stopwatch()

        def device_bytes() -> int | None:
            return torch.accelerator.memory_allocated(self._device) if self._device.type in EVENT_DEVICES else None

        return stress.run(timed_step, request.seconds, device_bytes)

    @answer.register
    def _check_accuracy(self, _: messages.CheckAccuracy) -> Accuracy:
        from benchsuite.zoo import accuracy

        spec = self._spec
        return accuracy.check(self._model_class(), spec.test, str(self._device), spec.batch_size or 1, spec.options)

    @answer.register
    def _make_profile(self, request: messages.MakeProfile) -> tuple[ProfileRecord, list[RunWarning]]:
        from benchsuite.profiler.api import profile

        model = self._model
        passes = dict.fromkeys(self._spec.optional_passes, True) | {"operators": request.trace_file is not None}
        if self._spec.backend in EXPORTERS:
            lacking = [f"An exported model has no {name} pass." for name in self._spec.optional_passes]
            record = self._exported().profile(request.steps, self._timer.stopwatch)
            return record, [RunWarning("incomplete_profile", text) for text in lacking]
        if self._spec.kind == "script":
            profiled = self._script.profile(request.steps, passes)
        else:
            profiled = profile(model.module, model.invoke, request.steps, device=model.device, **passes)
        if request.trace_file and profiled._timeline and lockstep.rank() == 0:
            profiled.write_trace(request.trace_file)
        return profiled._record, [RunWarning("incomplete_profile", text) for text in profiled._warnings]
