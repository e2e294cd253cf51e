"""Numbers a model's modules, and records their parents, their parameters, and which are compiled or scripted."""

import itertools
from collections import deque
from collections.abc import Sequence
from functools import cached_property
from threading import get_ident

import torch
from torch import Tensor, nn

from benchsuite.profiler.capture.torch_private import table, weights
from benchsuite.profiler.scopes import Columns, Scope, shared_length
from benchsuite.results.profile import Opaque


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")


class Tree:
    """While `grows` is set, a module that the model builds later gets the next free number."""

    def __init__(self, model: nn.Module, *, grows: bool = False) -> None:
        check_model(model)
        table.MODULE_TREE.require()
        self.grows = grows
        # True if the step calls the model's parts instead of the model. The loss then follows any outermost call.
        self.called_in_parts = type(model) in (nn.ModuleDict, nn.ModuleList)
        self.modules: list[nn.Module] = []
        self.paths: list[str] = []
        self.layer_of: dict[int, int] = {}
        # A shared module has several parents. The first is the one in its path.
        self.parents: list[list[int]] = []
        self.opaque: dict[int, Opaque] = {}
        # Maps each layer inside a compiled or scripted region to the layer that gets its work.
        self.hidden: dict[int, int] = {}
        # While this is set, the layers in compiled code are not hidden, because their kernels are followed.
        self.shows_compiled = False
        # The layers that are inside compiled code, and are shown.
        self.compiled: set[int] = set()
        # The modules that torch.compile made, by the layer that each wraps. They are not layers themselves.
        self.wrappers: dict[int, nn.Module] = {}
        # The layers that had a part of their work done in another thread.
        self.in_other_threads: set[int] = set()
        # The scopes that keep tensors for backward where saved-tensor hooks do not see them.
        self.saving_unseen: set[Scope] = set()
        self._children: list[dict[str, nn.Module | None]] = []
        self._parameters: list[dict[str, nn.Parameter | None]] = []
        self._add(model, "", [])
        self._compiled = {layer for layer, why in self.opaque.items() if why == "compiled"}
        self._first_children = self._child_ids()
        self._thread = get_ident()
        for layer in list(self.opaque):
            self.hide_inside(layer, behind=layer)

    def __len__(self) -> int:
        return len(self.modules)

    def _add(self, module: nn.Module, path: str, parents: list[int]) -> None:
        if (original := weights.compiled_original(module)) is not None:
            if id(original) in self.layer_of:
                self.parents[self.layer_of[id(original)]] += parents
            else:
                self._add(original, path, parents)
            layer = self.layer_of[id(module)] = self.layer_of[id(original)]
            self.wrappers[layer], self.opaque[layer] = module, "compiled"
            return
        layer = self.layer_of[id(module)] = len(self.modules)
        self.modules.append(module)
        self.paths.append(path)
        self.parents.append(parents)
        children, parameters, opacity = weights.inspect(module)
        self._children.append(children)
        self._parameters.append(parameters)
        if opacity:
            self.opaque[layer] = opacity
        for name, child in children.items():
            if id(child) in self.layer_of:
                self.parents[self.layer_of[id(child)]].append(layer)
            elif child is not None:
                self._add(child, f"{path}.{name}" if path else name, [layer])

    def find(self, module: nn.Module) -> int | None:
        layer = self.layer_of.get(id(module))
        return (
            self._originals.get(weights.original_key(module)) if layer is None and weights.is_replica(module) else layer
        )

    @cached_property
    def _originals(self) -> dict[int, int]:
        return {weights.original_key(self.modules[layer]): layer for layer in reversed(range(len(self)))}

    @cached_property
    def forking(self) -> set[int]:
        """The id() of each TorchScript module that forks."""
        scripts = (layer for layer, why in self.opaque.items() if why == "script" and layer not in self.hidden)
        return {id(self.modules[layer]) for layer in scripts if weights.forks(self.modules[layer])}

    def _child_ids(self) -> list[int]:
        return list(map(id, itertools.chain.from_iterable(map(dict.values, self._children))))

    def add_new_modules(self) -> range:
        """Add the modules that have a new path, and return their layers."""
        known = len(self)
        if self.grows and get_ident() == self._thread and self._child_ids() != self._first_children:
            paths = set(self.paths)
            for layer in range(known):
                for name, child in self._children[layer].items():
                    path = f"{self.paths[layer]}.{name}" if layer else name
                    if child is not None and id(child) not in self.layer_of and path not in paths:
                        self._add(child, path, [layer])
            for layer in self.opaque.keys() - range(known):
                if self.opaque[layer] == "compiled":
                    self._compiled.add(layer)
                self.hide_inside(layer, behind=layer)
            vars(self).pop("owners", None)
        return range(known, len(self))

    def hide_unfollowed(self) -> list[str]:
        """Hide the modules that were built or replaced without being seen in a call, and return their paths."""
        if self._child_ids() == self._first_children:
            return []
        added, by_path = self.add_new_modules(), {path: layer for layer, path in enumerate(self.paths)}
        unknown = [path for path, module in self.modules[0].named_modules() if id(module) not in self.layer_of]
        for layer in (*added, *(by_path[path] for path in unknown if path in by_path)):
            self.hidden.setdefault(layer, self.parents[layer][0])
        return [*(self.paths[layer] for layer in added), *unknown]

    @property
    def compiled_in_place(self) -> list[nn.Module]:
        return [self.modules[layer] for layer in self._compiled if weights.compiled_in_place(self.modules[layer])]

    def show_compiled(self) -> None:
        """Until `hide_compiled`, compiled modules are like any others."""
        self.shows_compiled = True
        self.opaque = {layer: why for layer, why in self.opaque.items() if layer not in self._compiled}
        self.hidden = {}
        for layer in list(self.opaque):
            self.hide_inside(layer, behind=layer)

    def _without_kernels(self, in_kernels: set[int]) -> list[int]:
        """The compiled modules that ran no labelled kernel, and are not inside one that did. Outer ones come first."""
        with_kernels = self._compiled & in_kernels
        return [layer for layer in sorted(self._compiled) if with_kernels.isdisjoint(self.extend((), layer))]

    def hidden_later(self, in_kernels: set[int]) -> dict[int, int]:
        """What `hidden` will be after `hide_compiled`."""
        hidden = self.hidden.copy()
        for layer in self._without_kernels(in_kernels):
            for module in self.modules[layer].modules():
                if (inner := self.layer_of.get(id(module), layer)) != layer:
                    hidden.setdefault(inner, layer)
        return hidden

    def hide_compiled(self, in_kernels: set[int]) -> None:
        """Hide the compiled modules that ran no labelled kernel, as with a back end other than inductor."""
        self.shows_compiled = bool(in_kernels)
        for layer in self._without_kernels(in_kernels):
            if layer not in self.hidden:
                self.opaque[layer] = "compiled"
                self.hide_inside(layer, behind=layer)
        # A compiled function that is not a module's call shows only in the layers of its kernels.
        inside = (module for layer in self._compiled & in_kernels for module in self.modules[layer].modules())
        self.compiled = ({self.layer_of.get(id(module), 0) for module in inside} | in_kernels) - self.hidden.keys()

    def hide_inside(self, layer: int, behind: int) -> None:
        for module in self.modules[layer].modules():
            inner = self.layer_of.get(id(module), behind)
            if inner != behind:
                self.hidden.setdefault(inner, behind)

    def hide_uncalled(self, caller: int, called: set[int]) -> None:
        """The caller ran compiled code, which may have included any layer below it that was never called."""
        for module in self.modules[caller].modules():
            if (layer := self.layer_of.get(id(module), caller)) not in called and layer not in self.hidden:
                self.opaque.setdefault(caller, "partly compiled")
                self.hide_inside(layer, behind=caller)

    def extend(self, chain: tuple[int, ...], layer: int) -> tuple[int, ...]:
        """The chain after a call to `layer`. It includes containers that are not called, such as a ModuleList."""
        if layer in chain:
            return chain
        parents = self.parents[layer]
        if layer == 0 or (chain and chain[-1] in parents):
            return (*chain, layer)
        return (*chain, *self._route(chain, layer))

    def shared_chain(self, chain: tuple[int, ...], layers: Sequence[int]) -> tuple[int, ...]:
        """The chain from `chain` down to the nearest common parent of `layers`."""
        chains = [chain[: chain.index(layer) + 1] if layer in chain else self.extend(chain, layer) for layer in layers]
        return chains[0][: min(shared_length(chains[0], other) for other in chains)] if chains else chain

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

    def _held(self) -> list[list[Tensor]]:
        return [[p for p in held.values() if p is not None] if held else [] for held in self._parameters]

    @cached_property
    def owners(self) -> dict[int, int]:
        """Maps the id() of each parameter to the first layer that has it."""
        self._owned = self._held()  # While they live, no other tensor has their ids.
        return _first_owners(self._owned)

    @cached_property
    def accelerators(self) -> list[torch.device]:
        """The accelerators that hold the model's parameters, or its buffers if it has no parameters."""
        parameters = [p for held in self._parameters if held for p in held.values() if p is not None]
        tensors = parameters or self.modules[0].buffers()
        return list(dict.fromkeys(tensor.device for tensor in tensors if not tensor.is_cpu))

    def device(self) -> torch.device:
        return next(iter(self.accelerators), torch.device("cpu"))

    def columns(self) -> Columns:
        """The parameters are those that the model has now."""
        if self._child_ids() == self._first_children:
            params, self_params = self._counts()
        else:
            now = Tree(self.modules[0])
            by_path = [dict(zip(now.paths, counts, strict=True)) for counts in now._counts()]
            params, self_params = ([counts.get(path, 0) for path in self.paths] for counts in by_path)
        return {
            "path": self.paths,
            "type": [type(module).__name__ for module in self.modules],
            "params": params,
            "self_params": self_params,
            "compiled": [layer in self.compiled or None for layer in range(len(self))],
            "opaque": list(map(self.opaque.get, range(len(self)))),
        }

    def _counts(self) -> tuple[list[int], list[int]]:
        """Total and own parameter counts."""
        tensors = self._held()
        for layer, count in enumerate(map(weights.packed_count, self.modules)):
            if count:
                tensors[layer].append(torch.empty(count, device="meta"))
        own = [[0 if nn.parameter.is_lazy(p) else p.numel() for p in held] if held else () for held in tensors]
        ids = list(map(id, itertools.chain.from_iterable(tensors)))
        if len(set(ids)) < len(ids) or sum(map(len, self.parents)) != len(self) - 1:
            return self._shared_counts(tensors, own)
        self_params = list(map(sum, own))
        params = self_params.copy()
        for layer in range(len(self) - 1, 0, -1):
            params[self.parents[layer][0]] += params[layer]
        return params, self_params

    def _shared_counts(self, tensors: list[list[Tensor]], own: Sequence[Sequence[int]]) -> tuple[list[int], list[int]]:
        """A shared tensor counts once in the total of each parent module."""
        sizes = [dict(zip(map(id, held), counts, strict=True)) for held, counts in zip(tensors, own, strict=True)]
        self_params = [0] * len(self)
        for key, layer in _first_owners(tensors).items():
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


def _first_owners(tensors: list[list[Tensor]]) -> dict[int, int]:
    return {id(tensor): layer for layer in reversed(range(len(tensors))) for tensor in tensors[layer]}
