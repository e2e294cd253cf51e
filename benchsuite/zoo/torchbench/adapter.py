"""Runs a model's folder that was written for TorchBench. Its own code builds it and does its step.

This module stands in for the package `torchbenchmark`, so that the model's imports work without TorchBench.
"""

import random
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from enum import Enum
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
import yaml
from torch import Tensor, nn

from benchsuite.errors import UsageError
from benchsuite.pytree import leaves, map_leaves
from benchsuite.results.spec import Options, Test
from benchsuite.zoo import precision
from benchsuite.zoo.backends import backend_of
from benchsuite.zoo.loading.metadata import OF_TORCHBENCH_MODEL
from benchsuite.zoo.loading.sources import choose_data, choose_weights
from benchsuite.zoo.model import Inputs, Model, check_device

Context = Callable[[], AbstractContextManager[Any]]
Stage = Enum("Stage", ["FORWARD", "BACKWARD", "OPTIMIZER", "ALL"])
# TorchBench evaluates these with gradients.
_NEED_GRADIENTS = ("maml",)
PACKAGE = "torchbenchmark"


def _entered(contexts: list[Context]) -> ExitStack:
    stack = ExitStack()
    for context in contexts:
        stack.enter_context(context())
    return stack


class BenchmarkModel:
    """The base class that TorchBench's models import. It has the interface that they use."""

    DEFAULT_TRAIN_BSIZE: int | None = None
    DEFAULT_EVAL_BSIZE: int | None = None
    ALLOW_CUSTOMIZE_BSIZE = True
    name: str

    def __init__(self, test: str, device: str, batch_size: int | None = None, extra_args: Any = (), **_: Any) -> None:
        self.test, self.device, self.extra_args = test, device, list(extra_args)
        self.name = getattr(self, "name", None) or type(self).__module__.split(".")[2]
        self.metadata = self._read_metadata()
        self.opt: Any = None
        self.dynamo, self.num_batch = False, 1
        self.dargs = Namespace(precision="fp32", accuracy=False, distributed=None, channels_last=False, num_batch=1)
        self.opt_args = Namespace(backend=None)
        with_gradients = test == "train" or self.name in _NEED_GRADIENTS
        self.run_contexts: list[Context] = [torch.enable_grad if with_gradients else torch.no_grad]
        self.forward_contexts: list[Context] = []
        self.backward_contexts: list[Context] = []
        self.optimizer_contexts: list[Context] = []
        self.batch_size = self._chosen_batch_size(batch_size)

    def _read_metadata(self) -> dict[str, Any]:
        file = Path(sys.modules[type(self).__module__].__file__ or "").with_name("metadata.yaml")
        content = yaml.safe_load(file.read_bytes()) if file.is_file() else None
        return content if isinstance(content, dict) else {}

    def _chosen_batch_size(self, asked: int | None) -> int:
        default = self.DEFAULT_TRAIN_BSIZE if self.test == "train" else self.DEFAULT_EVAL_BSIZE
        if not self.ALLOW_CUSTOMIZE_BSIZE and asked not in (None, default):
            raise NotImplementedError(f"{self.name} runs only with its own batch size, {default}.")
        device = torch.cuda.get_device_name() if self.device == "cuda" else self.device
        for_device = ((self.metadata.get("devices") or {}).get(device) or {}).get(f"{self.test}_batch_size")
        if not (size := asked or (self.ALLOW_CUSTOMIZE_BSIZE and for_device) or default):
            raise NotImplementedError(f"{self.name} has no {self.test} test.")
        return int(size)

    def get_module(self) -> tuple[torch.nn.Module, Any]:
        raise NotImplementedError(f"{self.name} has no get_module().")

    def set_module(self, module: torch.nn.Module) -> None:
        self.model = module

    def get_optimizer(self) -> Any:
        return getattr(self, "optimizer", self.opt)

    def set_optimizer(self, optimizer: Any) -> None:
        setattr(self, "optimizer" if hasattr(self, "optimizer") else "opt", optimizer)

    def get_input_iter(self) -> Iterator[Any]:
        inputs = self.get_module()[1]
        while True:
            yield inputs

    def add_context(self, context_fn: Context, stage: Any = Stage.ALL) -> None:
        getattr(self, "run_contexts" if stage.name == "ALL" else f"{stage.name.lower()}_contexts").append(context_fn)

    @property
    def trains_in_stages(self) -> bool:
        """Whether it has `forward`, `backward` and `optimizer_step` in place of `train`."""
        return self.test == "train" and not hasattr(self, "train") and hasattr(self, "backward")

    def invoke(self) -> Any:
        own: Any = self
        with _entered(self.run_contexts):
            if not self.trains_in_stages:
                return getattr(self, self.test)()
            optimizer = self.get_optimizer()
            if optimizer is not None:
                optimizer.zero_grad()
            with _entered(self.forward_contexts):
                losses = own.forward()
            with _entered(self.backward_contexts):
                own.backward(losses)
            if optimizer is not None:
                with _entered(self.optimizer_contexts):
                    own.optimizer_step()
        return None


class _Task(str):
    """A model names its task, as in `COMPUTER_VISION.CLASSIFICATION`. Nothing here reads it."""

    __slots__ = ()

    def __getattr__(self, name: str) -> "_Task":
        if name.startswith("_"):
            raise AttributeError(name)
        return _Task(name)


def _add(name: str, folder: Path | None = None, **attributes: Any) -> None:
    """With `folder`, it is a package whose other modules are in that folder, if it exists."""
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(attributes, **({"__path__": [str(folder)]} if folder else {}))
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)


def _torchbench_folder(models_dir: Path) -> Path:
    """The models' shared code comes from the checkout around them, or from an installed TorchBench."""
    installed = None if (models_dir.parent / "util" / "model.py").is_file() else find_spec(PACKAGE)
    return Path(installed.origin).parent if installed and installed.origin else models_dir.parent


def _import_model(folder: Path) -> Any:
    if PACKAGE not in sys.modules:
        root = _torchbench_folder(folder.parent)
        paths = {"REPO_PATH": root.parent, "SUBMODULE_PATH": root.parent / "submodules"}
        _add(PACKAGE, root, **paths, DATA_PATH=str(root / "data" / ".data"))
        _add(f"{PACKAGE}.tasks", __getattr__=_Task().__getattr__)
        _add(f"{PACKAGE}.util", root / "util")
        _add(f"{PACKAGE}.util.model", BenchmarkModel=BenchmarkModel, TEST_STAGE=Stage)
        _add(f"{PACKAGE}.models", folder.parent)
    folders = sys.modules[f"{PACKAGE}.models"].__path__
    if str(folder.parent) not in folders:
        folders.insert(0, str(folder.parent))
    try:
        module = import_module(f"{PACKAGE}.models.{folder.name}")
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith(PACKAGE):
            raise UsageError(f"{folder.name} needs {error.name}. Install what its folder asks for.") from error
        raise UsageError(
            f"{folder.name} imports {error.name}, which is TorchBench's own code. Keep the folder in TorchBench's"
            " checkout, and give --models-dir torchbenchmark/models."
        ) from error
    if not isinstance(getattr(module, "Model", None), type):
        raise UsageError(f"{folder / '__init__.py'} must define a class Model, derived from BenchmarkModel.")
    return module.Model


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
    """Gives a model for TorchBench the interface of a zoo model."""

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
    attributes = {"name": folder.name, "_class": _import_model(folder), "__module__": __name__}
    return type("Model", (_Adapted,), attributes)
