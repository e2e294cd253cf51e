"""Makes a model train with DDP or FSDP. Its module stays the same object, so its layers keep their names."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parameter import is_lazy

from benchsuite.profiler.capture.communication import parallel_of
from benchsuite.profiler.capture.torch_private.collectives import started
from benchsuite.results.spec import Parallel
from benchsuite.zoo.model import Model

# A smaller block stays with its parent, because a collective of its own would take longer than its transfer.
MIN_BLOCK_PARAMETERS = 10_000


def build_on_rank(build: Callable[[], Model], wanted: Parallel | None) -> tuple[Model, Parallel | None]:
    """Build a model, and wrap it unless it communicates by itself. Also returns how it is wrapped."""
    before = started()
    model = build()
    if model.test != "train":
        raise NotImplementedError(f"The step of {model.name} has no backward, so ranks have nothing to exchange.")
    if (own := parallel_of(model.module)) or (model.has_own_step and started() > before):
        if wanted not in (None, own):
            raise NotImplementedError(f"{model.name} communicates by itself, so --parallel does not apply.")
        return model, own
    if wanted == "fsdp":
        shard(model)
        return model, "fsdp"
    replicate(model, find_unused_parameters=has_unused_parameters(model))
    if model.has_own_step:
        before = started()
        model.invoke()
        if started() == before:
            raise NotImplementedError(f"The step of {model.name} never calls its module, so DDP cannot see it.")
    return model, "ddp"


class _Forward(nn.Module):
    """Has the parameters of a module, and the forward that it had before."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self._forward = module, module.forward

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._forward(*args, **kwargs)


def has_unused_parameters(model: Model) -> bool:
    """Runs one step. DDP must be told of such parameters, and is slower if it is."""
    if any(map(is_lazy, model.module.parameters())):
        _eager_step(model)
    trained = [parameter for parameter in model.module.parameters() if parameter.requires_grad]
    used: set[int] = set()
    handles = [each.register_hook(partial(lambda key, _: used.add(key), id(each))) for each in trained]
    _eager_step(model)
    for handle in handles:
        handle.remove()
    return len(used) < len(trained)


def _eager_step(model: Model) -> None:
    with torch.compiler.set_stance("force_eager") if model.options.compile else nullcontext():
        model.invoke()


def replicate(model: Model, *, find_unused_parameters: bool) -> None:
    if type(model.module) is nn.ModuleDict:
        raise NotImplementedError(f"The step of {model.name} calls several modules, and DDP wraps only one.")
    wrapper = nn.parallel.DistributedDataParallel(_Forward(model.module), find_unused_parameters=find_unused_parameters)
    call: Callable[..., Any] = wrapper.__call__
    vars(model.module)["forward"] = lambda *args, **kwargs: call(*args, **kwargs)  # noqa: PLW0108 (no bound method)


def _blocks(module: nn.Module, uses: Counter[int]) -> Iterator[nn.Module]:
    """The outermost members of lists that have layers of their own, and share no parameter with the rest."""
    for child in module.children():
        own = Counter(id(parameter) for _, parameter in child.named_parameters(remove_duplicate=False))
        if (
            isinstance(module, nn.ModuleList | nn.Sequential)
            and not isinstance(child, nn.ModuleList | nn.ModuleDict)
            and any(True for _ in child.children())
            and sum(parameter.numel() for parameter in child.parameters()) >= MIN_BLOCK_PARAMETERS
            and all(uses[key] == count for key, count in own.items())
        ):
            yield child
        else:
            yield from _blocks(child, uses)


def shard(model: Model) -> None:
    if model.has_own_step:
        raise NotImplementedError(
            f"FSDP replaces the parameters, and the own step of {model.name} holds the old ones."
            " Call fully_shard in its code, before it makes the optimizer."
        )
    if model.options.channels_last:
        raise NotImplementedError("FSDP cannot shard parameters in the channels-last format.")
    if any(map(is_lazy, model.module.parameters())):
        _eager_step(model)
    module: nn.Module = getattr(model.module, "_orig_mod", model.module)
    if any(parameter.dim() == 0 for parameter in module.parameters()):
        raise NotImplementedError(f"{model.name} has a scalar parameter, which FSDP cannot shard.")
    mesh = init_device_mesh(model.device.type, (dist.get_world_size(),))
    uses = Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))
    for block in [*_blocks(module, uses), module]:
        fully_shard(block, mesh=mesh)
    model.optimizer = model.make_optimizer()
