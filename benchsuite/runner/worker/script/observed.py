"""What a script was seen to do: its models, put under one root, and the labels of the run."""

import gc
from collections import Counter
from collections.abc import Container, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from benchsuite.profiler.capture.lines import variables_of
from benchsuite.profiler.capture.torch_private import suspending
from benchsuite.pytree import leaves
from benchsuite.results.spec import SeenPrecision
from benchsuite.runner.worker import heap

_CAST: dict[torch.dtype, SeenPrecision] = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float64: "fp64"}
_AUTOCAST: dict[torch.dtype, SeenPrecision] = {torch.float16: "amp_fp16", torch.bfloat16: "amp_bf16"}
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class Call(NamedTuple):
    """An outermost call. `model` is an id(), and the other fields describe its first tensor."""

    model: int
    with_grad: bool
    shape: tuple[int, ...]
    is_integer: bool = False
    # Whether the call before it had the same tensor, and whether an optimizer's step made this call.
    repeats_input: bool = False
    in_closure: bool = False
    training: bool = True


class Script(nn.Module):
    """Holds each model of a script under the name of its variable."""


def outermost_modules(wanted: Container[int] = ()) -> list[nn.Module]:
    """Each module of this process that is no part of another. Of torch.compile's own graphs, only the `wanted` ids."""
    gc.collect()
    modules = [item for item in heap.all_objects() if issubclass(type(item), nn.Module) and "_modules" in vars(item)]
    modules.reverse()
    modules = [module for module in modules if id(module) in wanted or not isinstance(module, torch.fx.GraphModule)]
    children = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in children]


def _outermost_owners(
    tops: Sequence[nn.Module], called: Iterable[nn.Module], optimizers: Iterable[Optimizer]
) -> list[nn.Module]:
    """The largest modules that hold the called modules, or the parameters that are trained."""
    wanted = {id(module) for module in called}
    wanted |= {id(parameter) for each in optimizers for group in each.param_groups for parameter in group["params"]}
    contents = {id(top): {*map(id, top.modules()), *map(id, top.parameters())} for top in tops}
    owners = []
    for top in sorted(tops, key=lambda top: (-len(contents[id(top)] & wanted), id(top) not in wanted)):
        if contents[id(top)] & wanted:
            wanted -= contents[id(top)]
            owners.append(top)
    return owners


def variable_names(frames: Sequence[FrameType]) -> dict[int, str]:
    """A name for each module, such as `net` or `self.net`. The script's outer code comes first."""
    names: dict[int, str] = {}
    attributes: dict[int, str] = {}
    for frame in reversed(frames):
        for name, value in (*variables_of(frame).items(), *frame.f_globals.items()):
            if issubclass(type(value), nn.Module) and name != "self" and name.isidentifier():
                names.setdefault(id(value), name)
            elif name == "self" and not issubclass(type(value), nn.Module):
                members = getattr(value, "__dict__", {}).items()
                attributes |= {id(each): f"self.{key}" for key, each in members if issubclass(type(each), nn.Module)}
    return attributes | names


def root_of(
    tops: Sequence[nn.Module], called: Sequence[nn.Module], optimizers: Iterable[Optimizer], frames: Sequence[FrameType]
) -> nn.Module:
    owners = _outermost_owners(tops, called, optimizers)
    if len(owners) == 1:
        return owners[0]
    first_call = {id(module): at for at, module in enumerate(called)}
    owners.sort(key=lambda owner: min(first_call.get(id(module), len(called)) for module in owner.modules()))
    root, variables = Script(), variable_names(frames)
    for owner in owners:
        name = variables.get(id(owner), type(owner).__name__).removeprefix("self.")
        while hasattr(root, name):
            name += "_"
        root.add_module(name, owner)
    return root


class Inputs:
    """Describes each outermost call by its input."""

    def __init__(self) -> None:
        # For each model, with gradients and without: its last input, and how often that had been changed in place.
        self._last: dict[tuple[int, bool], tuple[ref[Tensor], int]] = {}

    def begin_step(self) -> None:
        self._last.clear()

    def call_of(self, model: nn.Module, arguments: Any, *, in_closure: bool) -> Call:
        first = next((each for each in leaves(arguments, Tensor) if not each.is_nested), None)
        if first is None or suspending.in_transform():  # Under vmap, a tensor does not show its batch.
            return Call(id(model), torch.is_grad_enabled(), ())
        key = id(model), torch.is_grad_enabled()
        changes, last = 0 if first.is_inference() else first._version, self._last.get(key)
        self._last[key] = ref(first), changes
        repeats = last is not None and last[0]() is first and last[1] == changes
        is_integer = not first.is_floating_point()
        return Call(*key, tuple(first.shape), is_integer, repeats, in_closure, getattr(model, "training", True))


def batch_size_of(module: nn.Module, arguments: Sequence[Any]) -> int | None:
    """The batch size in a call of a layer that fixes where its batch is."""
    if not (arguments and isinstance(first := arguments[0], Tensor)) or first.is_nested:
        return None
    if isinstance(module, nn.RNNBase | nn.MultiheadAttention | nn.TransformerEncoderLayer):
        batch_first = getattr(module, "self_attn", module).batch_first
        return first.shape[0 if batch_first else 1] if first.dim() == 3 else 1
    is_image = isinstance(module, _CONVOLUTIONS) and first.dim() == len(module.kernel_size) + 2
    return first.shape[0] if is_image or (isinstance(module, nn.Linear | nn.RNNCellBase) and first.dim() == 2) else None


def autocast_dtypes() -> set[torch.dtype]:
    return {torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}


@dataclass
class Observed:
    models: dict[int, nn.Module] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    backward_passes: int = 0
    # The batch size of each batch that a DataLoader gave, by the id() of its iterator.
    batches: dict[int, list[int | None]] = field(default_factory=dict)
    # Those iterators whose last batch went to a call without gradients.
    evaluated: set[int] = field(default_factory=set)
    last_loader: int | None = None
    batch_sizes_inside: set[int | None] = field(default_factory=set)
    autocast: set[torch.dtype] = field(default_factory=set)
    saw_modules: bool = False

    def add_call(self, models: list[nn.Module], call: Call) -> None:
        self.models |= {id(model): model for model in models}
        self.calls.append(call)
        if self.last_loader and not (call.with_grad and call.training):
            self.evaluated.add(self.last_loader)
        self.last_loader = None

    def add_batch(self, loader: int, size: int | None) -> None:
        self.batches.setdefault(loader, []).append(size)
        self.last_loader = loader

    def add_backward(self) -> None:
        self.backward_passes += 1

    def see_module(self, autocast: set[torch.dtype], batch_size: int | None) -> None:
        self.batch_sizes_inside.add(batch_size)
        self.saw_modules = True
        self.autocast |= autocast

    @property
    def kind(self) -> Hashable:
        """The same for steps that make the same calls, whatever the sizes of their inputs."""
        return frozenset(Counter((call.model, call.with_grad) for call in self.calls).items()), self.backward_passes

    @property
    def shapes(self) -> Hashable:
        return tuple(call.shape for call in self.calls)

    @property
    def work(self) -> Hashable:
        """The same for steps of one kind whose inputs differ only in their lengths."""
        return self.kind, frozenset(call.shape[:1] for call in self.calls)

    def precision(self, root: nn.Module, device: torch.device) -> SeenPrecision | None:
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
