"""Counts the bytes that each scope saves for backward."""

from collections import Counter
from itertools import chain
from weakref import WeakValueDictionary

import torch

from benchsuite.profiler.capture.torch_private.hooks import hidden_from_dynamo, sparse_values
from benchsuite.profiler.capture.tracker import Tracker


def _values_of(tensor: torch.Tensor) -> torch.Tensor:
    return sparse_values(tensor) if tensor.is_sparse else tensor.values()


class SavedTensors(torch.autograd.graph.saved_tensors_hooks):
    """One pair of hooks for the whole step. A pair for each module would disable checkpointing.

    A storage counts once, for the first layer that saves it. Weights and buffers do not count.
    """

    def __init__(self, tracker: Tracker) -> None:
        super().__init__(self._pack, self._unpack)
        self.bytes_by_scope: Counter[int] = Counter()
        self._tracker = tracker
        self._seen: WeakValueDictionary[int, torch.UntypedStorage] = WeakValueDictionary()
        model = tracker.tree.modules[0]
        for tensor in chain(model.parameters(), model.buffers()):
            self._new_bytes(tensor)

    def _new_bytes(self, tensor: torch.Tensor) -> int:
        if torch.nn.parameter.is_lazy(tensor):
            return 0
        if tensor.layout != torch.strided:
            return 0 if tensor.is_mkldnn else self._new_bytes(_values_of(tensor.detach()))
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
        self.bytes_by_scope[self._tracker.scope_id] += self._new_bytes(tensor)
        # Without detach, a saved output would refer to its own node and never be freed.
        return tensor.detach()

    @hidden_from_dynamo(callees=True)
    def _unpack(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor
