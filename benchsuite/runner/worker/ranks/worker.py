"""What a rank does differently from a worker that runs alone."""

import os
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from benchsuite.errors import one_line
from benchsuite.results.spec import Parallel
from benchsuite.runner import messages
from benchsuite.runner.worker.main import Worker
from benchsuite.zoo.model import Model
from benchsuite.zoo.parallel import wrapping
from benchsuite.zoo.parallel.collectives import Collectives

BACKENDS = {"cpu": "gloo", "cuda": "nccl"}


class RankWorker(Worker):
    def __init__(self, rank: int, hostname: str, timeout: timedelta) -> None:
        super().__init__()
        self._identity, self._timeout = (rank, hostname), timeout
        self._parallel: Parallel | None = None

    def answer(self, request: object) -> Any:  # type: ignore[override]
        match request:
            case messages.Identify():
                return self._identity
            case messages.Open():
                if "OMP_NUM_THREADS" not in os.environ:  # As torchrun does.
                    torch.set_num_threads(1)
                device = "cpu" if request.spec.device_type == "cpu" else f"cuda:{os.environ['LOCAL_RANK']}"
                return super().answer(replace(request, device=device))
            case messages.Build():
                return self._build_on_rank(request)
            case messages.SampleRank(steps):
                return self._sample_rank(steps)
            case messages.TimeCollectives(seconds):
                assert isinstance(self._model, Collectives)
                return list(self._model.time_each(seconds))
        return super().answer(request)

    def _build_on_rank(self, request: messages.Build) -> messages.Built:
        if self._spec.kind == "model":
            device_id = None if self._device.type == "cpu" else self._device
            dist.init_process_group(BACKENDS[self._device.type], timeout=self._timeout, device_id=device_id)
        built: messages.Built = super().answer(request)
        if not dist.is_initialized():
            raise messages.ScriptStopped(
                f"{self._spec.model} does not call init_process_group, so its ranks do not work together."
                " Leave out --ranks, or give the script the arguments that it needs under torchrun."
            )
        if self._spec.kind == "script":
            from benchsuite.profiler.capture.outside.communication import parallel_of

            self._parallel = parallel_of(self._model.module)
        backends = dict(each.split(":") for each in dist.get_backend_config().split(","))
        return replace(built, parallel=self._parallel, backend=backends.get(self._device.type) or dist.get_backend())

    def _new_model(self, model_class: type[Model]) -> Model:
        from benchsuite.profiler.capture.outside.communication import parallel_of
        from benchsuite.profiler.capture.torch_private.collectives import started

        before = started()
        model = super()._new_model(model_class)
        if isinstance(model, Collectives):
            return model
        if model.test != "train":
            raise NotImplementedError(f"The step of {model.name} has no backward, so ranks have nothing to exchange.")
        if (own := parallel_of(model.module)) or (model.has_own_step and started() > before):
            self._parallel = own
            if self._spec.parallel not in (None, own):
                raise NotImplementedError(f"{model.name} communicates by itself, so --parallel does not apply.")
        elif self._spec.parallel == "fsdp":
            self._parallel = "fsdp"
            wrapping.shard(model)
        else:
            self._parallel = "ddp"
            wrapping.replicate(model, find_unused_parameters=wrapping.has_unused_parameters(model))
            if model.has_own_step:
                before = started()
                model.invoke()
                if started() == before:
                    raise NotImplementedError(f"The step of {model.name} never calls its module, so DDP cannot see it.")
        return model

    def _sample_rank(self, steps: int) -> messages.RankSteps:
        try:
            sampler = self._layer_sampler()
        except (ImportError, AttributeError) as error:
            return messages.RankSteps([], [], {}, f"The profiler does not work with this torch: {one_line(error)}")
        sampler.sample(steps)
        times = sampler.steps_ms()
        failure = None if len(times) == steps else sampler.failure
        return messages.RankSteps([ms for ms, _ in times], [ms for _, ms in times], sampler.computing_ms(), failure)
