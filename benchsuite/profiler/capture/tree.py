"""Numbers a model's modules, and records their parents, their parameters, and which are compiled or scripted."""

from collections import deque
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import nn

from benchsuite.profiler.capture.torch_private import hooks
from benchsuite.profiler.scopes import Columns
from benchsuite.results.profile import Opaque


class Tree:
    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
        self.modules: list[nn.Module] = []
        self.paths: list[str] = []
        self.layer_of: dict[int, int] = {}
        # A shared module has several parents. The first is the one in its path.
        self.parents: list[list[int]] = []
        self.opaque: dict[int, Opaque] = {}
        # Maps each layer inside a compiled or scripted region to the layer that gets its work.
        self.hidden: dict[int, int] = {}
        self._parameters: list[list[nn.Parameter]] = []
        self._add(model, "", [])
        for layer in list(self.opaque):
            self.hide_inside(layer, behind=layer)

    def __len__(self) -> int:
        return len(self.modules)

    def _add(self, module: nn.Module, path: str, parents: list[int]) -> None:
        layer = self.layer_of[id(module)] = len(self.modules)
        self.modules.append(module)
        self.paths.append(path)
        self.parents.append(parents)
        children, parameters, opacity = hooks.inspect(module)
        self._parameters.append([parameter for parameter in parameters.values() if parameter is not None])
        if opacity:
            self.opaque[layer] = opacity
        for name, child in children.items():
            if id(child) in self.layer_of:
                self.parents[self.layer_of[id(child)]].append(layer)
            elif child is not None:
                self._add(child, f"{path}.{name}" if path else name, [layer])

    def hide_inside(self, layer: int, behind: int) -> None:
        for module in self.modules[layer].modules():
            inner = self.layer_of.get(id(module), behind)
            if inner != behind:
                self.hidden.setdefault(inner, behind)

    def extend(self, chain: tuple[int, ...], layer: int) -> tuple[int, ...]:
        """The chain after a call to `layer`. It includes containers that are not called, such as a ModuleList."""
        if layer in chain:
            return chain
        parents = self.parents[layer]
        if layer == 0 or (chain and chain[-1] in parents):
            return (*chain, layer)
        return (*chain, *self._route(chain, layer))

    def _route(self, chain: tuple[int, ...], layer: int) -> tuple[int, ...]:
        """The route from the caller down to `layer`. If there is none, the ancestors that `chain` does not have."""
        routes = deque([(layer,)] if chain else [])
        seen = {layer}
        while routes:
            route: tuple[int, ...] = routes.popleft()
            for parent in self.parents[route[0]]:
                if parent == chain[-1]:
                    return tuple(parent for parent in route if parent not in chain)
                if parent not in seen:
                    seen.add(parent)
                    routes.append((parent, *route))  # type: ignore[arg-type]
        route = (layer,)
        while route[0] != 0 and (parent := self.parents[route[0]][0]) not in chain:
            route = (parent, *route)
        return route

    @cached_property
    def owners(self) -> dict[int, int]:
        """Maps the id() of each parameter to the first layer that has it."""
        return {id(p): layer for layer in reversed(range(len(self))) for p in self._parameters[layer]}

    @cached_property
    def accelerators(self) -> list[torch.device]:
        """The accelerators that hold the model's parameters, or its buffers if it has no parameters."""
        tensors = [p for parameters in self._parameters for p in parameters] or self.modules[0].buffers()
        return list(dict.fromkeys(tensor.device for tensor in tensors if not tensor.is_cpu))

    def device(self) -> torch.device:
        return next(iter(self.accelerators), torch.device("cpu"))

    def columns(self) -> Columns:
        own = [[0 if nn.parameter.is_lazy(p) else p.numel() for p in held] if held else () for held in self._parameters]
        if self._shares_nothing():
            self_params = list(map(sum, own))
            params = self_params.copy()
            for layer in range(len(self) - 1, 0, -1):
                params[self.parents[layer][0]] += params[layer]
        else:
            params, self_params = self._shared_counts(own)
        return {
            "path": self.paths,
            "type": [type(module).__name__ for module in self.modules],
            "params": params,
            "self_params": self_params,
            "opaque": list(map(self.opaque.get, range(len(self)))),
        }

    def _shares_nothing(self) -> bool:
        ids = [id(parameter) for held in self._parameters for parameter in held]
        return len(set(ids)) == len(ids) and sum(map(len, self.parents)) == len(self) - 1

    def _shared_counts(self, own: Sequence[Sequence[int]]) -> tuple[list[int], list[int]]:
        """Total and own parameter counts. A shared tensor counts once in the total of each parent module."""
        sizes = [
            dict(zip(map(id, held), counts, strict=True)) for held, counts in zip(self._parameters, own, strict=True)
        ]
        self_params = [0] * len(self)
        for key, layer in self.owners.items():
            self_params[layer] += sizes[layer][key]
        # Children come after their first parent, so only a later parent needs another iteration.
        stale = True
        while stale:
            stale = False
            for layer in reversed(range(len(self))):
                for parent in self.parents[layer]:
                    before = len(sizes[parent])
                    sizes[parent].update(sizes[layer])
                    stale |= parent > layer and len(sizes[parent]) > before
        return [sum(held.values()) for held in sizes], self_params
