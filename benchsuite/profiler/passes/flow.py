"""The flow pass: which layers read what other layers wrote, in one forward pass."""

from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from benchsuite.profiler.capture.dispatch import Dispatched, Watcher, tensors_in
from benchsuite.profiler.capture.torch_private.hooks import Function, hidden_from_dynamo
from benchsuite.profiler.capture.tracker import Tracker
from benchsuite.profiler.capture.tree import Tree
from benchsuite.profiler.passes.context import Context
from benchsuite.results.profile import Flow

_INPUT = -1


class _Writers(Tracker):
    """Records which layer last created each tensor, or wrote to its storage through any view."""

    def __init__(self, tree: Tree) -> None:
        super().__init__(tree)
        self._latest = WeakIdKeyDictionary()
        self._clock = count(1)

    @staticmethod
    def _keys(tensor: Tensor) -> list[object]:
        return [tensor, tensor.untyped_storage()] if tensor.layout == torch.strided else [tensor]

    def writer(self, tensor: Tensor) -> int | None:
        layer: int | None = max(self._latest.get(key, (0, None)) for key in self._keys(tensor))[1]
        return layer

    def record(self, tensor: Tensor, layer: int, *, wrote: bool) -> None:
        for key in self._keys(tensor) if wrote else [tensor]:
            self._latest[key] = next(self._clock), layer

    def wrap_call(self, run: Function) -> Function:
        tracked = super().wrap_call(run)

        @hidden_from_dynamo(callees=False)
        def record_inputs(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if self.scope.layer < 0:
                for tensor in tensors_in((args, kwargs)):
                    if self.writer(tensor) is None:
                        self.record(tensor, _INPUT, wrote=True)
            return tracked(module, *args, **kwargs)

        return record_inputs


class _FlowRecorder(Watcher):
    tracker: _Writers

    def __init__(self, tree: Tree) -> None:
        super().__init__(_Writers(tree))
        # In the order in which they first ran. The inner dicts are ordered sets.
        self.sources: dict[int, dict[int, None]] = {}

    def watch(self, call: Dispatched) -> Any:
        output, _ = call.run()
        layer, phase, _ = self.tracker.scope
        if layer >= 0 and phase == "forward" and call.name != "aten::detach":
            writers = map(self.tracker.writer, call.inputs[call.takes_only_a_shape :])
            self.sources.setdefault(layer, {}).update({w: None for w in writers if w is not None and w != layer})
            for tensor in tensors_in(output):
                self.tracker.record(tensor, layer, wrote=not call.is_view)
        return output

    def after_control_flow(self, output: Any) -> None:
        layer, phase, _ = self.tracker.scope
        if layer >= 0 and phase == "forward":
            for tensor in tensors_in(output):
                self.tracker.record(tensor, layer, wrote=False)


def run(context: Context) -> None:
    recorder = _FlowRecorder(context.tree)
    with recorder.watching():
        context.step()
    context.fields["flow"] = [
        Flow(layer, [source for source in sources if source != _INPUT], _INPUT in sources)
        for layer, sources in recorder.sources.items()
    ]
