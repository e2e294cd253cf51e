"""Operator traits for the advice: whether an operator synchronises, changes the layout, or is part of attention."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from benchsuite.profiler.capture.dispatch import Dispatched, tensors_in
from benchsuite.profiler.trace.sites import OperatorRecord

_READ_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_COPIES = ("aten::clone", "aten::_to_copy")
_BATCHED_PRODUCTS = ("aten::bmm", "aten::baddbmm")
_SOFTMAXES = ("aten::_softmax", "aten::_safe_softmax")


def waits(call: Dispatched, output: Any, device: torch.device) -> bool:
    """Whether the host needs values from the device before it can go on."""
    on_device = [tensor for tensor in call.inputs if tensor.device.type == device.type]
    if not on_device:
        return False
    if call.name in ("aten::_to_copy", "aten::copy_") and device.type != "cpu":
        return bool(output.is_cpu) and not (call.kwargs.get("non_blocking") or any(arg is True for arg in call.args))
    if "index_put" in call.name and call.args[2].numel() == 1:
        return False  # Filling a mask with one value needs no synchronisation.
    if call.name == "aten::index" or "index_put" in call.name:  # Only a mask makes a size depend on values.
        return any(
            index is not None and index.dtype == torch.bool and index.device.type == device.type
            for index in call.args[1]
        )
    return not _READ_VALUES.isdisjoint(getattr(call.operator, "tags", ())) and call.kwargs.get("output_size") is None


def changes_layout(call: Dispatched, output: Any) -> bool:
    """Whether it is a copy that changes nothing but the order of the elements in memory."""
    if call.name not in _COPIES or output.is_nested or output.layout != torch.strided:
        return False
    source: Tensor = call.inputs[0]
    if (source.dtype, source.device, source.layout) != (output.dtype, output.device, output.layout):
        return False
    return any(size > 1 and a != b for size, a, b in zip(source.shape, source.stride(), output.stride(), strict=True))


@dataclass
class _Scores:
    """The output of a batched product, and the operators that have been applied to it."""

    size: int
    records: list[OperatorRecord]
    after_softmax: bool = False


class AttentionFinder:
    """Finds unfused attention: a batched product, then a softmax, then another batched product."""

    def __init__(self) -> None:
        self._by_storage = WeakIdKeyDictionary()

    def see(self, call: Dispatched, output: Any, record: OperatorRecord) -> None:
        storages = (tensor.untyped_storage() for tensor in call.inputs if tensor.layout == torch.strided)
        read: list[_Scores] = [self._by_storage[storage] for storage in storages if storage in self._by_storage]
        scores = max(read, key=lambda each: each.after_softmax, default=None)
        if call.name in _BATCHED_PRODUCTS and scores and scores.after_softmax:
            for member in (*scores.records, record):
                member.remark = member.remark or "attention"
            return
        if call.name in _BATCHED_PRODUCTS:
            scores = _Scores(output.numel(), [])
        written = [t for t in tensors_in(output) if scores and t.layout == torch.strided and t.numel() == scores.size]
        if scores and written:
            scores.records.append(record)
            scores.after_softmax |= call.name in _SOFTMAXES
            self._by_storage[written[0].untyped_storage()] = scores
