"""`BenchmarkModel`, the base class that TorchBench's models import. It has the interface that they use."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from enum import Enum
from pathlib import Path
from typing import Any

import torch
import yaml

Context = Callable[[], AbstractContextManager[Any]]
Stage = Enum("Stage", ["FORWARD", "BACKWARD", "OPTIMIZER", "ALL"])
# TorchBench evaluates these with gradients.
_NEED_GRADIENTS = ("maml",)


def _entered(contexts: list[Context]) -> ExitStack:
    stack = ExitStack()
    for context in contexts:
        stack.enter_context(context())
    return stack


class BenchmarkModel:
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
