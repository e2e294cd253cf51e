"""What a script was seen to do: its models, put under one root, and the labels of the run."""

import gc
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from benchsuite.pytree import leaves
from benchsuite.results.spec import Precision

_CAST: dict[torch.dtype, Precision] = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_AUTOCAST: dict[torch.dtype, Precision] = {torch.float16: "amp_fp16", torch.bfloat16: "amp_bf16"}

# An outermost call: the id() of its model, whether gradients were on, and the shape of its first tensor.
Call = tuple[int, bool, tuple[int, ...]]


class Script(nn.Module):
    """Holds each model of a script under the name of its variable."""


def _outermost_owners(called: Iterable[nn.Module], optimizers: Iterable[Optimizer]) -> list[nn.Module]:
    """The largest modules that hold the called modules, or the parameters that are trained."""
    wanted = {id(module) for module in called}
    wanted |= {id(parameter) for each in optimizers for group in each.param_groups for parameter in group["params"]}
    gc.collect()
    modules = [item for item in gc.get_objects() if issubclass(type(item), nn.Module) and "_modules" in vars(item)]
    # torch.compile's own graphs hold the model's parts too.
    modules = [module for module in modules if id(module) in wanted or not isinstance(module, torch.fx.GraphModule)]
    children = {id(child) for module in modules for child in module.children()}
    tops = [module for module in modules if id(module) not in children]
    contents = {id(top): {*map(id, top.modules()), *map(id, top.parameters())} for top in tops}
    owners = []
    for top in sorted(tops, key=lambda top: (-len(contents[id(top)] & wanted), id(top) not in wanted)):
        if contents[id(top)] & wanted:
            wanted -= contents[id(top)]
            owners.append(top)
    return owners


def _variables(frames: Sequence[FrameType]) -> dict[int, str]:
    """A name for each module. The script's outer code comes first."""
    names: dict[int, str] = {}
    for frame in reversed(frames):
        for name, value in (*frame.f_locals.items(), *frame.f_globals.items()):
            if issubclass(type(value), nn.Module) and name != "self" and name.isidentifier():
                names.setdefault(id(value), name)
    return names


def root_of(called: Sequence[nn.Module], optimizers: Iterable[Optimizer], frames: Sequence[FrameType]) -> nn.Module:
    owners = _outermost_owners(called, optimizers)
    if len(owners) == 1:
        return owners[0]
    first_call = {id(module): at for at, module in enumerate(called)}
    owners.sort(key=lambda owner: min(first_call.get(id(module), len(called)) for module in owner.modules()))
    root, variables = Script(), _variables(frames)
    for owner in owners:
        name = variables.get(id(owner), type(owner).__name__)
        while hasattr(root, name):
            name += "_"
        root.add_module(name, owner)
    return root


def call_of(model: nn.Module, arguments: Any) -> Call:
    first = next((each for each in leaves(arguments, Tensor) if not each.is_nested), None)
    return id(model), torch.is_grad_enabled(), () if first is None else tuple(first.shape)


def autocast_dtypes() -> set[torch.dtype]:
    return {torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}


@dataclass
class Observed:
    models: dict[int, nn.Module] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    backward_passes: int = 0
    # The batch size of each batch that a DataLoader gave, by the id() of its iterator.
    batches: dict[int, list[int | None]] = field(default_factory=dict)
    autocast: set[torch.dtype] = field(default_factory=set)
    saw_modules: bool = False

    def add_call(self, models: list[nn.Module], call: Call) -> None:
        self.models |= {id(model): model for model in models}
        self.calls.append(call)

    def add_backward(self) -> None:
        self.backward_passes += 1

    def see_module(self, autocast: set[torch.dtype]) -> None:
        self.saw_modules = True
        self.autocast |= autocast

    @property
    def kind(self) -> Hashable:
        """The same for steps that do the same work, apart from the lengths of their inputs."""
        calls = Counter((model, with_grad, shape[:1]) for model, with_grad, shape in self.calls)
        return frozenset(calls.items()), self.backward_passes

    def batch_size(self, root: nn.Module) -> int | None:
        """The samples in a step. None if that is not clear."""
        shapes = [shape for _, _, shape in self.calls if shape]
        if not shapes or len(self.batches) > 1:
            return None
        if sizes := next(iter(self.batches.values()), None):
            size = sizes[0]
            if size is not None:
                return size * len(sizes) if size in shapes[0][:2] else None
        if not all(getattr(module, "batch_first", True) for module in root.modules()):
            return None
        calls_of_first = sum(model == self.calls[0][0] for model, _, _ in self.calls)
        if calls_of_first != max(self.backward_passes, 1) or len({shape[0] for shape in shapes}) > 1:
            return None
        return shapes[0][0] * calls_of_first if len(shapes[0]) > 1 else None

    def precision(self, root: nn.Module, device: torch.device) -> Precision | None:
        if self.autocast:
            return _AUTOCAST.get(next(iter(self.autocast))) if len(self.autocast) == 1 else None
        dtypes = {parameter.dtype for parameter in root.parameters() if parameter.is_floating_point()}
        if not self.saw_modules or len(dtypes) != 1:
            return None
        if dtypes != {torch.float32}:
            return _CAST.get(dtypes.pop())
        if device.type != "cuda":
            return "fp32"
        if torch.backends.cuda.matmul.fp32_precision == "tf32":
            return "tf32"
        return "torch_default" if torch.backends.cudnn.conv.fp32_precision == "tf32" else "fp32"  # type: ignore[attr-defined]
