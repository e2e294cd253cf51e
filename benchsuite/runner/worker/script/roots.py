"""Finds the models of a script, and puts several under one root."""

import gc
from collections.abc import Iterable, Sequence
from types import FrameType

import torch
from torch import nn
from torch.optim import Optimizer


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
