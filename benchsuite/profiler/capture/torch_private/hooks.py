"""Patches on torch, and the numbers of autograd's nodes. This file can be imported whatever torch lacks."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter, methodcaller
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils import checkpoint
from torch.utils.data import IterableDataset
from torch.utils.hooks import RemovableHandle

from benchsuite.profiler.capture.torch_private import table

_C: Any = torch._C
_F = TypeVar("_F", bound=Callable[..., Any])
Function = Callable[..., Any]
Wrapper = Callable[[Function], Function]

# These run at every layer or node, so the table is asked only once.
_CAN_HIDE = table.COMPILED_CODE.is_available
_FOLLOWS_BACKWARD = table.BACKWARD.is_available
# The number that this thread's next autograd node will get. It stays 0 if backward cannot be followed.
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr if _FOLLOWS_BACKWARD else int
node_number: Callable[[Any], int] = methodcaller("_sequence_nr") if _FOLLOWS_BACKWARD else lambda _: 0
AccumulateGrad: type | None = _C._functions.AccumulateGrad if _FOLLOWS_BACKWARD else None
ReentrantCheckpoint: type | None = checkpoint.CheckpointFunction._backward_cls if _FOLLOWS_BACKWARD else None
call_of: Callable[[nn.Module], Function] = attrgetter("_call_impl")
workers_of: Callable[[Any], int] = attrgetter("_num_workers")


def streams_data(batches: Any) -> bool:
    """Whether a DataLoader's iterator reads an IterableDataset."""
    return isinstance(batches._dataset, IterableDataset)


def hidden_from_dynamo(*, callees: bool) -> Callable[[_F], _F]:
    """Keep torch.compile from tracing a function that runs inside a compiled one, and optionally all that it calls."""

    def mark(function: _F) -> _F:
        if _CAN_HIDE:
            frames = _C._dynamo.eval_frame
            action = frames._FrameAction
            strategy = frames._FrameExecStrategy(action.SKIP, action.SKIP if callees else action.DEFAULT)
            frames.set_code_exec_strategy(function.__code__, strategy)
        return function

    return mark


class Patch:
    """An attribute that is wrapped while profilers run. Profilers may start and stop in any order.

    `owner` is an object, or its dotted name in torch. `default` is wrapped if the attribute is None. If torch lacks any
    name of `row`, nothing is wrapped.
    """

    def __init__(self, owner: Any, name: str, default: Function | None = None, row: table.Row | None = None) -> None:
        self._owner, self._name, self._default, self._row = owner, name, default, row
        self._original: Function | None = None
        # As its owner holds it. A method of a C++ class is a plain function once it has been looked up.
        self._stored: object = None
        self._is_inherited = False
        self._wrappers: list[Wrapper] = []

    @contextmanager
    def wrapped(self, wrap: Wrapper) -> Iterator[None]:
        if self._row and not self._row.check():
            yield
            return
        if isinstance(self._owner, str):
            self._owner = table.find(self._owner)
        if not self._wrappers:
            self._original = getattr(self._owner, self._name)
            self._stored = vars(self._owner).get(self._name)
            self._is_inherited = self._name not in vars(self._owner)
        self._wrappers.append(wrap)
        self._rebuild()
        try:
            yield
        finally:
            self._wrappers.remove(wrap)
            self._rebuild()

    def _rebuild(self) -> None:
        if self._wrappers:
            function: Any = self._original or self._default
            for wrap in self._wrappers:
                function = wrap(function)
            setattr(self._owner, self._name, function)
        elif self._is_inherited:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._stored)


def patch_of(row: table.Row, ending: str, default: Function | None = None) -> Patch:
    """The patch of the row whose name has this ending. Make only one for each name, and share it."""
    [name] = (name for name in row.patches if name.endswith(ending))
    owner, _, attribute = name.rpartition(".")
    return Patch(owner, attribute, default, row)


@hidden_from_dynamo(callees=False)
def plain_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return call_of(module)(*args, **kwargs)


# Module.__call__ calls `_compiled_call_impl` if that is set. Setting it on the class is better than global hooks. It is
# much cheaper, includes the module's own hooks, and sees every exit from forward. It is also invisible to dynamo's
# guards, fused fast paths, pickle and deepcopy.
MODULE_CALL = patch_of(table.MODULE_CALLS, "_compiled_call_impl", default=plain_call)


class _Methods:
    @staticmethod
    @hidden_from_dynamo(callees=False)
    def call(_: nn.Module, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)


@hidden_from_dynamo(callees=False)
def call_as_forward(module: nn.Module, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`. A running profiler counts that as a call of `module`, as for Lightning's `training_step`."""
    return _Methods.call(module, function, *args, **kwargs)


METHOD_CALL = Patch(_Methods, "call")
# Both torch.autograd.backward and torch.autograd.grad end in the engine's function.
if _FOLLOWS_BACKWARD:
    RUN_BACKWARD = patch_of(table.BACKWARD, "_engine_run_backward")
else:
    RUN_BACKWARD = patch_of(table.PUBLIC_BACKWARD, "backward")
RUN_GRAD = patch_of(table.PUBLIC_BACKWARD, "grad")
ENTER_SAVED_TENSORS_HOOKS = patch_of(table.PUBLIC_BACKWARD, "__enter__")
# Takes the function with which a non-reentrant checkpoint will run forward again.
NEW_CHECKPOINT = patch_of(table.CHECKPOINTS, "__init__")
# Every optimizer runs step and zero_grad inside record_function. Optimizer hooks would make a compiled step recompile.
ENTER_RANGE, LEAVE_RANGE = patch_of(table.RANGES, "__enter__"), patch_of(table.RANGES, "__exit__")
OPTIMIZER_RANGES = ("Optimizer.step#", "Optimizer.zero_grad#")
ENABLE_GRAD, RESTORE_GRAD = patch_of(table.OPTIMIZER, "__enter__"), patch_of(table.OPTIMIZER, "__exit__")
# The rest of the update of the weights. `clip_grad_norm_` looks its two parts up in each call.
OPTIMIZER_HELPERS = [patch_of(table.OPTIMIZER, name) for name in table.OPTIMIZER.patches if "enable_grad" not in name]
START_LOADER, NEXT_BATCH = patch_of(table.LOADERS, "__iter__"), patch_of(table.LOADERS, "__next__")
FETCH = patch_of(table.RECORDING, "fetch")
# Both torch.compile and a user's own code replay CUDA graphs through this. torch 2.11 has no hook for replays.
REPLAY_GRAPH = patch_of(table.CUDA_GRAPHS, "replay")
COMPILE = patch_of(table.SCRIPTS, "compile")


@contextmanager
def compiled_call_wrapped(module: nn.Module, wrap: Wrapper) -> Iterator[None]:
    """Patch one module. `module.compile()` sets an instance attribute, which hides the MODULE_CALL patch."""
    attributes = vars(module)
    original = attributes["_compiled_call_impl"]

    @hidden_from_dynamo(callees=False)
    def unbound(_: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs)

    attributes["_compiled_call_impl"] = wrap(unbound).__get__(module)
    try:
        yield
    finally:
        attributes["_compiled_call_impl"] = original


def is_called_by_module() -> bool:
    """Whether the nearest caller outside benchsuite is the code of `Module.__call__`."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("benchsuite."):
        frame = frame.f_back
    return frame.f_globals.get("__name__") == nn.Module.__module__


def in_autograd_function() -> bool:
    """The forward of a custom autograd function runs with forward-mode gradients off. So does inference mode."""
    return _FOLLOWS_BACKWARD and not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def running_node() -> Any:
    """The autograd node that is running in this thread, or None."""
    return _C._current_autograd_node() if _FOLLOWS_BACKWARD else None


def inside_compiled_function(frame: FrameType | None, stop_at: CodeType | None) -> bool:
    """Whether torch.compile's wrapper is among the callers of `frame`, below the nearest frame that runs `stop_at`."""
    while frame is not None and frame.f_code is not stop_at:
        if frame.f_code.co_name == "compile_wrapper" and "_dynamo" in frame.f_code.co_filename:
            return True
        frame = frame.f_back
    return False


@hidden_from_dynamo(callees=True)
def creates_graph(arguments: tuple[Any, ...]) -> bool:
    """Read `create_graph` from the arguments of RUN_BACKWARD."""
    return bool(arguments[3])


def call_after_graph(root: Any, callback: Function) -> RemovableHandle:
    """Call `callback` after the last node has run, and before any callbacks that later nodes queue."""

    @hidden_from_dynamo(callees=True)
    def queue(_gradients: Any) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(callback)

    handle: RemovableHandle = root.register_prehook(queue)
    return handle
