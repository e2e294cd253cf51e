"""A model of a zoo or of a library, or a user's function. Its step is `Model.invoke`."""

import gc
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch

from benchsuite import lockstep
from benchsuite.errors import UsageError
from benchsuite.profiler.capture.devices import devices_in_use
from benchsuite.results.modes import Accuracy
from benchsuite.results.spec import Parallel, RunSpec
from benchsuite.runner import loop
from benchsuite.runner.messages import EXPORTS_VARIABLE, ModelCalls, Setup, Timed
from benchsuite.runner.worker import devices, resident, secrets
from benchsuite.runner.worker.workloads import Workload
from benchsuite.zoo.backends import exporting, import_libraries
from benchsuite.zoo.model import Model
from benchsuite.zoo.precision import set_switches
from benchsuite.zoo.registry import library_model, load_model_by_name, model_in, user_file
from benchsuite.zoo.user import load_user_model

if TYPE_CHECKING:
    from benchsuite.runner.worker.recording import Recorder

# The loss scale starts at 2**16, and halves with each step that overflows.
MAX_SCALING_STEPS = 32


class ModelWorkload(Workload, ModelCalls):
    def __init__(self, spec: RunSpec, device: torch.device, setup: Setup) -> None:
        super().__init__(spec, device, setup)
        key = spec.model, spec.test, spec.device, spec.batch_size, spec.options, setup.model_file, setup.code
        exporting.share(os.environ.get(EXPORTS_VARIABLE), repr(key))
        self._set_switches()

    def _set_switches(self) -> None:
        set_switches(self.spec.options.precision)
        self._autotuned_anyway = torch.backends.cudnn.benchmark
        torch.backends.cudnn.benchmark |= self.spec.cudnn_benchmark

    def without_effect(self) -> Iterator[tuple[str, str]]:
        if self.spec.cudnn_benchmark and self.device.type != "cuda":
            yield "--cudnn-benchmark", "cuDNN runs only on CUDA"
        elif self.spec.cudnn_benchmark and self._autotuned_anyway:
            yield "--cudnn-benchmark", f"--precision {self.spec.precision} already lets cuDNN time its algorithms"
        yield from super().without_effect()

    def model_class(self) -> type[Model]:
        name, file, copy = self.spec.model, self.setup.model_file, self.setup.model_copy
        torch.manual_seed(self.spec.seed)
        if file and user_file(name):
            return load_user_model(Path(file), name.rpartition(":")[2], Path(copy) if copy else None)
        source = copy if copy and Path(copy).is_file() else file  # A large folder has no copy.
        if source:
            return model_in(Path(source).parent)
        config = self.setup.config_file
        model_class = library_model(name, config=Path(config)) if config else load_model_by_name(name)
        self._set_switches()  # They must not depend on whether a server did that import.
        return model_class

    def prepare(self) -> dict[str, Any]:
        self.join_ranks()
        spec, model_class = self.spec, self.model_class()
        import_libraries(spec.options)
        size_bytes = resident.settle()
        # A user's file may build its module when it is imported. Those tensors count as the model's memory.
        self.baseline_bytes = size_bytes and size_bytes - _tensor_bytes()
        started = perf_counter()
        model, parallel = self._new_model(model_class)
        _check_place(model)
        if self.setup.model_file:
            secrets.look_in([])
        devices.make_cublas_workspaces(model.module, model.device, backward=model.test == "train")
        self.build_ms = 1000 * (perf_counter() - started)
        resident.settle()

        self.model, self.module, self.step = model, model.module, model.invoke
        self.batch = getattr(model, "example_inputs", None), getattr(model, "target", None)
        self.labels = replace(self.labels, test=model.test, batch_size=model.batch_size)
        for text in model.warnings:
            self.warn("model", text)
        version = model.metadata.workload_version
        return self._sources() | {"workload_version": version, "export": model.export, "parallel": parallel}

    def _new_model(self, model_class: type[Model]) -> tuple[Model, Parallel | None]:
        def build() -> Model:
            return model_class(self.spec.test, str(self.device), self.spec.batch_size, self.spec.options)

        if not self.spec.ranks:
            return build(), None
        from benchsuite.runner.worker.parallel import build_on_rank  # It imports FSDP.

        return build_on_rank(build, self.spec.parallel)

    def _sources(self) -> dict[str, Any]:
        """Where the weights and the data come from."""
        fields: dict[str, Any] = {}
        is_function = user_file(self.spec.model) or self.model.has_own_step
        for name, source in (("weights", self.model.weights), ("data", self.model.data)):
            if is_function and source.path is None:
                fields |= {name: "custom", f"{name}_source": self.spec.model}
            else:
                fields |= {name: source.kind, f"{name}_source": source.name}
        return fields

    def warm_up(self, warm_ms: float | None = None) -> list[float]:
        """With loss scaling, continue until a step does not overflow. A step that overflows skips the optimizer."""
        times_ms = super().warm_up(warm_ms)
        if self.model.loss_scale:
            for _ in range(MAX_SCALING_STEPS):
                before = self.model.loss_scale or 0
                times_ms.append(self.stopwatch())
                if lockstep.on_all((self.model.loss_scale or 0) >= before):
                    break
        return times_ms

    def measured_steps(self, steps: int | None) -> list[float]:
        def timed_step() -> float:
            step_ms = self.stopwatch()
            if self.model.first_token_ms is not None:
                self._first_token_ms.append(self.model.first_token_ms)
            return step_ms

        self._first_token_ms: list[float] = []
        return loop.measure(timed_step, replace(self.spec, steps=steps))

    def measure(self, warmup_ms: list[float]) -> Timed:
        model, warm_scale = self.model, self.model.loss_scale
        timed = super().measure(warmup_ms)
        if model.last_loss is not None and not model.last_loss.isfinite():
            self.warn("loss_not_finite", "The loss is not finite, so the step may not do its usual work.")
        if (model.loss_scale or 0) < (warm_scale or 0):
            self.warn("skipped_steps", "Some measured steps overflowed, so the gradient scaler skipped the optimizer.")
        return replace(
            timed,
            metrics=timed.metrics | self._token_metrics(timed.measured_ms),
            unit=model.unit,
            units_per_sample=model.units_per_sample,
            supplied=model.supplied,
        )

    def _token_metrics(self, measured_ms: list[float]) -> dict[str, float | None]:
        if not self._first_token_ms:
            return {}
        later_ms = median(step - first for step, first in zip(measured_ms, self._first_token_ms, strict=True))
        new_tokens = self.model.units_per_sample
        later_tokens = self.model.batch_size * (new_tokens - 1)
        return {
            "first_token_ms": median(self._first_token_ms),
            "later_tokens_per_s": 1000 * later_tokens / later_ms if later_tokens else None,
            "later_token_ms": later_ms / (new_tokens - 1) if later_tokens else None,
            "prompt_tokens": self.model.prompt_tokens,
            "new_tokens": new_tokens,
        }

    def start_recording(self, recorder: "Recorder") -> None:
        """An exporter calls the model too."""
        if not self.model.has_own_step:
            recorder.forget_calls()
            if self.model.test == "eval":
                recorder.comparable = self.model.comparable

    def find_export(self) -> str:
        assert isinstance(self.module, exporting.Runtime)
        return str(self.module.folder)

    def check_accuracy(self) -> Accuracy:
        from benchsuite.zoo import accuracy  # It needs private interfaces of torch.

        spec = self.spec
        return accuracy.check(self.model_class(), spec.test, str(self.device), spec.batch_size or 1, spec.options)


def _tensor_bytes() -> int:
    """The bytes in this process's own CPU tensors. After the server's gc.freeze(), gc does not list its objects."""
    tensors = (item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter))
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.is_cpu and tensor.layout == torch.strided]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages if not storage.filename}.values())


def _check_place(model: Model) -> None:
    """The lock, the sensors and the memory of a run are those of the GPU that it was given."""
    places = {parameter.device for parameter in model.module.parameters() if parameter.is_cuda}
    if places and devices_in_use(model.device)[0] not in places:
        raise UsageError(
            f"{model.name} keeps its weights on {min(map(str, places))}, but this run is on {model.device}. Give that"
            " device to -d, or let your code use the device that it is given."
        )


WORKLOAD = ModelWorkload
