"""The base class of every model."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from benchsuite.errors import one_line
from benchsuite.pytree import leaves, map_leaves
from benchsuite.results.modes import Export
from benchsuite.results.spec import EXPORTERS, Options, Test
from benchsuite.zoo import precision
from benchsuite.zoo.backends import backend_of, quantizes_with_torchao, torchao
from benchsuite.zoo.backends.exporting import Exporter
from benchsuite.zoo.loading.checkpoints import StateDict
from benchsuite.zoo.loading.checkpoints.fit import DoesNotFit, load_into
from benchsuite.zoo.loading.checkpoints.search import build_with
from benchsuite.zoo.loading.hooks import Needs, read_hook
from benchsuite.zoo.loading.metadata import Metadata, read_metadata
from benchsuite.zoo.loading.sources import choose_data, choose_weights

Inputs = tuple[Any, ...] | dict[str, Any]
# Every step trains on the same batch. At a usual rate, the loss would reach zero and the gradients would become
# denormal, which changes a CPU's speed. The rate does not change the work of a step.
LEARNING_RATE = 1e-6


class Model(ABC):
    """A model with one batch and one test, train or eval. An unsupported setting raises NotImplementedError.

    A subclass defines `build`, `make_batch` and `loss`. The rest comes from metadata.toml and install.py in its folder.
    """

    name: ClassVar[str]
    metadata: ClassVar[Metadata]
    needs: ClassVar[Needs] = Needs()
    DEFAULT_TRAIN_BSIZE: ClassVar[int | None]
    DEFAULT_EVAL_BSIZE: ClassVar[int | None]
    # The unit of its throughput.
    unit: ClassVar[str] = "samples"
    least_train_batch_size: ClassVar[int] = 1
    # True if the step is the user's code. benchsuite then cannot see its outputs or its loss.
    has_own_step = False
    # True if its batch has `options.seq_len` tokens in each sample, when that is set.
    takes_seq_len = False
    # Set if the module was exported or quantised.
    export: Export | None = None

    def __init_subclass__(cls) -> None:
        file = getattr(inspect.getmodule(cls), "__file__", None)
        if file and (folder := Path(file).parent).joinpath("metadata.toml").is_file():
            cls._declare(folder.name, read_metadata(folder), read_hook(folder))

    @classmethod
    def _declare(cls, name: str, metadata: Metadata, needs: Needs) -> None:
        cls.name, cls.metadata, cls.needs = name, metadata, needs
        cls.DEFAULT_TRAIN_BSIZE = metadata.default_batch_size("train", "accelerator")
        cls.DEFAULT_EVAL_BSIZE = metadata.default_batch_size("eval", "accelerator")

    def __init__(self, test: Test, device: str, batch_size: int | None = None, options: Options | None = None) -> None:
        self.test, self.device = test, torch.device(device)
        self.options = options or Options()
        if not isinstance(self.options, Options):
            raise TypeError(f"options must be a benchsuite.Options, not {options!r}")
        default_size = self.metadata.default_batch_size(test, self.device.type)
        if default_size is None:
            raise NotImplementedError(f"{self.name} has no {test} test.")
        self.batch_size = default_size if batch_size is None else batch_size
        if self.batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}")
        if test == "train" and self.batch_size < self.least_train_batch_size:
            raise NotImplementedError(f"{self.name} needs a batch of at least {self.least_train_batch_size} to train.")
        check_device(self.device)
        precision.check_supported(self.options.precision, self.device)
        self._backend = backend_of(self.options)
        self._check_options()
        self.weights = choose_weights(self.options.weights, self.name, self.needs)
        self.data = choose_data(self.options.data, self.name, self.needs)
        self.warnings: list[str] = []
        self.last_loss: Tensor | None = None

        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.options.seed)
            module = self.build() if self.weights.path is None else self._build_with(self.weights.path)
            # Seed again, so that the batch does not depend on which weights are used.
            torch.default_generator.manual_seed(self.options.seed + 1)
            inputs, target = self.make_batch()
        self.module = self._prepared(module)
        self.example_inputs: Inputs = map_leaves(self._placed, inputs, Tensor)
        self.target = map_leaves(lambda tensor: tensor.to(self.device), target, Tensor)
        self._autocast_dtype = precision.autocast_dtype(self.options.precision, self.device)
        if isinstance(self._backend, Exporter):
            self.module = runtime = self._backend.exported(self.module, self.example_inputs, self.options)
            self.export, self._autocast_dtype = runtime.export, None
        if self.options.quantize != "none" and self.export and not any(map(_is_quantized, self.export.precisions)):
            raise NotImplementedError(f"{self.export.library} quantises no layer of {self.name}.")
        if test == "train":
            if not any(parameter.requires_grad for parameter in self.module.parameters()):
                raise NotImplementedError(f"{self.name} has no parameter to train.")
            self.optimizer = self.make_optimizer()
            self._scaler = torch.GradScaler(self.device.type, enabled=self._autocast_dtype == torch.float16)

    def _check_options(self) -> None:
        options = self.options
        if self.test == "train" and (options.backend in EXPORTERS or options.quantize != "none"):
            what = options.backend if options.backend in EXPORTERS else "--quantize"
            raise NotImplementedError(f"{what} is only for eval.")
        if self.test == "train" and options.freeze:
            raise NotImplementedError("--freeze is only for eval.")
        if options.seq_len and not self.takes_seq_len:
            raise NotImplementedError(f"{self.name} has no sequence length to choose.")
        if options.new_tokens and not hasattr(self, "new_tokens"):
            raise NotImplementedError(f"{self.name} does not generate tokens.")
        self._backend.check(options, self.device)

    def _quantize(self, module: nn.Module) -> None:
        if quantizes_with_torchao(self.options):
            self.export = torchao.quantize(module, self.options, self.device)

    @abstractmethod
    def build(self) -> nn.Module:
        """The module with random weights, on the CPU."""

    def build_from(self, state: StateDict) -> nn.Module:
        """The module with these weights."""
        module = self.build()
        load_into(module, self._renamed(state))
        return module

    def _renamed(self, state: StateDict) -> StateDict:
        try:
            return {self.rename(key): tensor for key, tensor in state.items()}
        except (LookupError, ValueError) as error:  # The search also offers keys that `rename` was not written for.
            raise DoesNotFit(f"its `rename` raised {one_line(error)}") from None

    def _build_with(self, weights: Path) -> nn.Module:
        """The search may build the module several times. Each time starts like the first."""

        def afresh(build: Callable[..., nn.Module], *arguments: StateDict) -> nn.Module:
            torch.default_generator.manual_seed(self.options.seed)
            self.warnings.clear()
            return build(*arguments)

        build, build_from = partial(afresh, self._build_for_keys), partial(afresh, self.build_from)
        is_overridden = not self.build_from.__module__.startswith("benchsuite.zoo.")
        return build_with(weights, build, build_from, self.warnings, converts=is_overridden)

    def _build_for_keys(self) -> nn.Module:
        """A module with the keys and shapes that `build_from` takes."""
        return self.build()

    def rename(self, key: str) -> str:
        """The module's name for a tensor in a checkpoint."""
        return key

    @abstractmethod
    def make_batch(self) -> tuple[Inputs, Any]:
        """The module's inputs and the loss's target, read from `self.data.path`, or synthetic if that is None."""

    def loss(self, output: Any, target: Any) -> Tensor:
        """A scalar to train on. An eval-only model needs none."""
        raise NotImplementedError(f"{self.name} has no loss.")

    @property
    def units_per_sample(self) -> float:
        return 1

    @property
    def supplied(self) -> str | None:
        """The loss and the optimizer, if they were chosen for a user's own module."""
        return None

    @property
    def first_token_ms(self) -> float | None:
        """The time to the first token in the latest step, if the model generates."""
        return None

    @property
    def prompt_tokens(self) -> int | None:
        """The tokens that a model which generates reads first, in each sample."""
        return None

    @property
    def loss_scale(self) -> float | None:
        """The GradScaler's scale, if it is enabled. A step that overflows lowers it and skips the optimizer."""
        return self._scaler.get_scale() if self.test == "train" and self._scaler.is_enabled() else None

    def comparable(self, output: Any) -> Any:
        """The part of an eval output that `--accuracy` checks. Rounding should change it only a little."""
        return output

    def make_optimizer(self) -> torch.optim.Optimizer:
        # Adam's usual epsilon is zero in fp16.
        epsilon = 1e-4 if self.options.precision == "fp16" else 1e-8
        return torch.optim.Adam(self.module.parameters(), lr=LEARNING_RATE, eps=epsilon)

    def _prepared(self, module: nn.Module) -> nn.Module:
        module.to(self.device, precision.CAST_DTYPES.get(self.options.precision)).train(self.test == "train")
        if self.options.channels_last:
            self._to_channels_last(module)
        self._quantize(module)
        return self._compiled(module) if self.options.compile else module

    def _to_channels_last(self, module: nn.Module) -> None:
        if not any(parameter.dim() == 4 for parameter in module.parameters()):
            raise NotImplementedError(f"{self.name} has no 2-D convolution, so channels-last does not apply.")
        module.to(memory_format=torch.channels_last)

    def _compiled(self, module: nn.Module) -> nn.Module:
        return self._backend.compiled(module, self.options)

    def _placed(self, tensor: Tensor) -> Tensor:
        dtype = precision.CAST_DTYPES.get(self.options.precision) if tensor.is_floating_point() else None
        placed = tensor.detach().to(self.device, dtype)
        if self.options.channels_last and placed.dim() == 4:
            placed = placed.contiguous(memory_format=torch.channels_last)
        return placed.requires_grad_(tensor.requires_grad)

    def _autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self._autocast_dtype) if self._autocast_dtype else nullcontext()

    def _call(self) -> Any:
        inputs = self.example_inputs
        return self.module(**inputs) if isinstance(inputs, Mapping) else self.module(*inputs)

    def get_module(self) -> tuple[nn.Module, Inputs]:
        """The module, and a tuple or dict of arguments for it."""
        return self.module, self.example_inputs

    def invoke(self) -> tuple[Tensor, ...] | None:
        """One step of this model's test."""
        if self.test == "eval":
            return self.eval()
        self.train()
        return None

    def eval(self) -> tuple[Tensor, ...]:
        """One forward pass without gradients. Returns the output's tensors."""
        with torch.no_grad(), self._autocast():
            return tuple(leaves(self._call(), Tensor))

    def train(self) -> None:
        """Exactly one zero-grad, forward, loss, backward and optimizer step."""
        if self.test != "train":
            raise NotImplementedError('This model was built for eval: build it with test="train".')
        self.optimizer.zero_grad()
        self.backward(self.forward())
        self.optimizer_step()

    def forward(self) -> Tensor:
        """The forward pass and its loss."""
        with self._autocast():
            loss = self.loss(self._call(), self.target)
        self.last_loss = loss.detach()
        return loss

    def backward(self, loss: Tensor) -> None:
        self._scaler.scale(loss).backward()

    def optimizer_step(self) -> None:
        self._scaler.step(self.optimizer)
        self._scaler.update()


def _is_quantized(precision: str) -> bool:
    return precision.startswith(("int", "fp8"))


def check_device(device: torch.device) -> None:
    if device.type == "cpu":
        return
    backend = torch.get_device_module(device.type)
    count = backend.device_count() if backend.is_available() else 0
    if count == 0:
        kind = "CUDA GPU" if device.type == "cuda" else f"{device.type} device"
        raise NotImplementedError(f"No {kind} is available to torch {torch.__version__} here. Use -d cpu.")
    if (device.index or 0) >= count:
        raise NotImplementedError(f"There is no {device}: torch sees {count} such device(s), numbered from 0.")
