"""Gives a model for TorchBench the interface of a zoo model. Its own code builds it and does its step."""

import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchsuite.pytree import leaves, map_leaves
from benchsuite.results.spec import Options, Test
from benchsuite.zoo import precision
from benchsuite.zoo.backends import backend_of
from benchsuite.zoo.loading.metadata import OF_TORCHBENCH_MODEL
from benchsuite.zoo.loading.sources import choose_data, choose_weights
from benchsuite.zoo.model import Inputs, Model, check_device
from benchsuite.zoo.torchbench.package import import_model


def _modules_of(instance: Any, main: nn.Module) -> dict[str, nn.Module]:
    """A GAN's `get_module` gives only one of its two networks."""
    known = set(map(id, main.parameters()))
    found = {next((name for name, value in vars(instance).items() if value is main), "model"): main}
    for name, value in vars(instance).items():
        if isinstance(value, nn.Module) and (own := set(map(id, value.parameters()))) and known.isdisjoint(own):
            known |= own
            found[name] = value
    return found


class _Adapted(Model):
    metadata = OF_TORCHBENCH_MODEL
    has_own_step = True
    _class: Any

    def __init__(self, test: Test, device: str, batch_size: int | None = None, options: Options | None = None) -> None:
        self.test, self.device, self.options = test, torch.device(device), options or Options()
        self.warnings, self.last_loss = [], None
        check_device(self.device)
        precision.check_supported(self.options.precision, self.device)
        self._backend = backend_of(self.options)
        self._check_options()
        if self.options.weights not in ("auto", "random") or self.options.data not in ("auto", "synthetic"):
            raise NotImplementedError(f"{self.name} loads its own weights and data.")
        self.weights, self.data = (choose("auto", self.name, self.needs) for choose in (choose_weights, choose_data))
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(self.options.seed)

        # Its code compares the device with "cuda".
        is_current = self.device.index is None or self.device.index == torch.accelerator.current_device_index()
        name = self.device.type if is_current else device
        self._instance = instance = self._class(test=test, device=name, batch_size=batch_size, extra_args=[])
        if not (hasattr(instance, test) or instance.trains_in_stages):
            raise NotImplementedError(f"{self.name} has no {test} test.")
        self.batch_size = int(instance.batch_size)
        if batch_size not in (None, self.batch_size):
            raise NotImplementedError(f"{self.name} runs only with its own batch size, {self.batch_size}.")
        main, self.example_inputs = instance.get_module()
        modules = _modules_of(instance, main)
        self.module = main if len(modules) == 1 else nn.ModuleDict(modules)
        self._apply_options(list(modules.values()))

    def _apply_options(self, modules: list[nn.Module]) -> None:
        instance, options = self._instance, self.options
        dtype = precision.CAST_DTYPES.get(options.precision)
        if dtype:
            self.module.to(dtype)
        if options.channels_last:
            self._to_channels_last(self.module)
        for name, value in vars(instance).items() if dtype or options.channels_last else ():
            if isinstance(value, Tensor | tuple | list | dict) and next(iter(leaves(value, Tensor)), None) is not None:
                setattr(instance, name, map_leaves(self._placed_input, value, Tensor))
        self._quantize(self.module)
        self._autocast_dtype = precision.autocast_dtype(options.precision, self.device)
        if self._autocast_dtype:
            (instance.forward_contexts if instance.trains_in_stages else instance.run_contexts).append(self._autocast)
        for module in modules if options.compile else ():
            self._backend.compile_in_place(module, options)

    def _placed_input(self, tensor: Tensor) -> Tensor:
        return (
            tensor
            if isinstance(tensor, nn.Parameter) or tensor.device.type != self.device.type
            else self._placed(tensor)
        )

    def build(self) -> nn.Module:
        return self.module

    def make_batch(self) -> tuple[Inputs, None]:
        return self.example_inputs, None

    @property
    def loss_scale(self) -> None:
        return None

    def invoke(self) -> Any:
        return self._instance.invoke()

    eval = train = invoke


def model_class(folder: Path) -> type[Model]:
    attributes = {"name": folder.name, "_class": import_model(folder), "__module__": __name__}
    return type("Model", (_Adapted,), attributes)
