"""Counts the bytes that each scope saves for backward."""

from collections import Counter
from itertools import chain
from weakref import WeakValueDictionary

import torch

from benchsuite.profiler.capture.torch_private import table, tensors
from benchsuite.profiler.capture.torch_private.hooks import hidden_from_dynamo
from benchsuite.profiler.capture.tracker import Tracker


class SavedTensors(torch.autograd.graph.saved_tensors_hooks):
    """One pair of hooks for the whole step. A pair for each module would disable checkpointing.

    A storage counts once, for the first layer that saves it. Weights and buffers do not count.
    """

    def __init__(self, tracker: Tracker) -> None:
        table.TENSORS.require()
        super().__init__(self._pack, self._unpack)
        self.bytes_by_scope: Counter[int] = Counter()
        self._tracker = tracker
        self._seen: WeakValueDictionary[int, torch.UntypedStorage] = WeakValueDictionary()
        self._leave_out_weights(0, recurse=True)

    def _leave_out_weights(self, layer: int, *, recurse: bool) -> None:
        module = self._tracker.tree.modules[layer]
        for tensor in chain(module.parameters(recurse), module.buffers(recurse)):
            self._new_bytes(tensor)

    def _new_bytes(self, tensor: torch.Tensor) -> int:
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_mkldnn or tensors.is_fake(type(tensor)):
            return 0
        if tensors.is_sparse(tensor):
            return self._new_bytes(tensors.sparse_parts(tensor)[0])
        if tensor.layout == torch.jagged:
            return self._new_bytes(tensor.detach().values())
        if (inner := tensors.inner_tensors(tensor)) is not None:
            return sum(map(self._new_bytes, inner))
        storage = tensor.untyped_storage()
        if id(storage) in self._seen:
            return 0
        self._seen[id(storage)] = storage
        if tensor.requires_grad or tensor.is_nested:
            return storage.nbytes()
        # A batch that is a slice of the whole dataset does not keep the rest alive.
        return min(storage.nbytes(), tensor.numel() * tensor.element_size())

    @hidden_from_dynamo(callees=True)
    def _pack(self, tensor: torch.Tensor) -> torch.Tensor:
        # A weight can appear during the step. For example, FSDP gathers it just before the layer runs.
        self._leave_out_weights(max(self._tracker.scope.layer, 0), recurse=False)
        is_weight = isinstance(tensors.base_of(tensor), torch.nn.Parameter)
        self.bytes_by_scope[self._tracker.scope_id] += 0 if is_weight else self._new_bytes(tensor)
        # Without detach, a saved output would refer to its own node and never be freed.
        return tensor.detach()

    @hidden_from_dynamo(callees=True)
    def _unpack(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor
