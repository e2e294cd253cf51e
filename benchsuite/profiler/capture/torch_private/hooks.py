"""Patches on module calls and on autograd. Every pass needs these."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter, methodcaller
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils import checkpoint
from torch.utils.data import dataloader
from torch.utils.hooks import RemovableHandle

from benchsuite.results.profile import Opaque

_C: Any = torch._C
_F = TypeVar("_F", bound=Callable[..., Any])
Function = Callable[..., Any]
# The number that this thread's next autograd node will get.
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
call_of: Callable[[nn.Module], Function] = attrgetter("_call_impl")
node_number: Callable[[Any], int] = methodcaller("_sequence_nr")
AccumulateGrad: type = _C._functions.AccumulateGrad
ReentrantCheckpoint: type = checkpoint.CheckpointFunction._backward_cls


def hidden_from_dynamo(*, callees: bool) -> Callable[[_F], _F]:
    """Keep torch.compile from tracing a function that runs inside a compiled one, and optionally all that it calls."""
    frames = _C._dynamo.eval_frame
    action = frames._FrameAction

    def mark(function: _F) -> _F:
        strategy = frames._FrameExecStrategy(action.SKIP, action.SKIP if callees else action.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
        return function

    return mark


class Patch:
    """An attribute of torch that is wrapped while profilers run. Profilers may start and stop in any order."""

    def __init__(self, owner: Any, name: str, default: Function | None = None) -> None:
        self._owner, self._name, self._default = owner, name, default
        self._original: Function | None = None
        # As its owner holds it. A method of a C++ class is a plain function once it has been looked up.
        self._stored: object = None
        self._wrappers: list[Callable[[Function], Function]] = []

    @contextmanager
    def wrapped(self, wrap: Callable[[Function], Function]) -> Iterator[None]:
        if not self._wrappers:
            self._original = getattr(self._owner, self._name)
            self._stored = vars(self._owner).get(self._name, self._original)
        self._wrappers.append(wrap)
        self._rebuild()
        try:
            yield
        finally:
            self._wrappers.remove(wrap)
            self._rebuild()

    def _rebuild(self) -> None:
        function: Any = (self._original or self._default) if self._wrappers else self._stored
        for wrap in self._wrappers:
            function = wrap(function)
        setattr(self._owner, self._name, function)


@hidden_from_dynamo(callees=False)
def plain_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return call_of(module)(*args, **kwargs)


# Module.__call__ calls `_compiled_call_impl` if that is set. Setting it on the class is better than global hooks. It is
# much cheaper, includes the module's own hooks, and sees every exit from forward. It is also invisible to dynamo's
# guards, fused fast paths, pickle and deepcopy.
MODULE_CALL = Patch(nn.Module, "_compiled_call_impl", default=plain_call)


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
# Both torch.autograd.backward and torch.autograd.grad end here.
RUN_BACKWARD = Patch(torch.autograd, "_engine_run_backward")
# Takes the function with which a non-reentrant checkpoint will run forward again.
NEW_CHECKPOINT = Patch(checkpoint._CheckpointFrame, "__init__")
# Every optimizer runs step and zero_grad inside record_function. Optimizer hooks would make a compiled step recompile.
ENTER_RANGE = Patch(torch.autograd.profiler.record_function, "__enter__")
LEAVE_RANGE = Patch(torch.autograd.profiler.record_function, "__exit__")
# Both torch.compile and a user's own code replay CUDA graphs through this.
REPLAY_GRAPH = Patch(torch.cuda.CUDAGraph, "replay")
COMPILE = Patch(torch, "compile")
OPTIMIZER_RANGES = ("Optimizer.step#", "Optimizer.zero_grad#")
ENABLE_GRAD = Patch(torch.enable_grad, "__enter__")
RESTORE_GRAD = Patch(torch.enable_grad, "__exit__")
# The rest of the update of the weights. `clip_grad_norm_` looks its two parts up in each call.
OPTIMIZER_HELPERS = (
    Patch(nn.utils.clip_grad, "_get_total_norm"),
    Patch(nn.utils.clip_grad, "_clip_grads_with_norm_"),
    *(Patch(nn.utils, name) for name in ("get_total_norm", "clip_grads_with_norm_", "clip_grad_value_")),
    Patch(nn.Module, "zero_grad"),
    Patch(torch.optim.lr_scheduler.LRScheduler, "step"),
    *(Patch(torch.amp.GradScaler, name) for name in ("unscale_", "step", "update")),
)
START_LOADER = Patch(dataloader.DataLoader, "__iter__")
NEXT_BATCH = Patch(dataloader._BaseDataLoaderIter, "__next__")
workers_of: Callable[[Any], int] = attrgetter("_num_workers")
_GRAPH_MODULES = (torch.jit.ScriptModule, torch.fx.GraphModule)


@contextmanager
def compiled_call_wrapped(module: nn.Module, wrap: Callable[[Function], Function]) -> Iterator[None]:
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


def compiled_in_place(module: nn.Module) -> bool:
    return vars(module).get("_compiled_call_impl") is not None


def compiled_original(module: nn.Module) -> nn.Module | None:
    """The module that torch.compile wrapped to make this one."""
    return module._modules["_orig_mod"] if "_orig_mod" in module._modules else None  # noqa: SIM401


def original_key(module: nn.Module) -> int:
    """The same for a module and for the replicas that DataParallel makes of it, which share its dicts of hooks."""
    return id(module._forward_hooks)


def is_replica(module: nn.Module) -> bool:
    return "_is_replica" in vars(module)


def inspect(module: nn.Module) -> tuple[dict[str, nn.Module | None], dict[str, nn.Parameter | None], Opaque | None]:
    """Return a module's children, its own parameters, and why it is opaque. The dicts change with the module."""
    attributes = vars(module)
    if isinstance(module, _GRAPH_MODULES):
        if isinstance(module, torch.jit.ScriptModule):  # A traced module has these only through __getattr__.
            return dict(module._modules.items()), dict(module._parameters.items()), "script"
        if _is_exported(module):
            return module._modules, module._parameters, "exported"
    children = attributes["_modules"]
    compiled = (
        attributes.get("_compiled_call_impl") is not None
        or "_orig_mod" in children
        or hasattr(attributes.get("forward") or type(module).forward, "_torchdynamo_orig_callable")
    )
    return children, attributes["_parameters"], "compiled" if compiled else None


def _is_exported(module: torch.fx.GraphModule) -> bool:
    """The graph calls torch's operators directly, and its children only hold parameters."""
    nodes = module.graph.nodes
    return any(isinstance(node.target, torch._ops.OperatorBase) for node in nodes) and all(
        node.target == "_guards_fn" for node in nodes if node.op == "call_module"
    )


def forks(script: Any) -> bool:
    """Whether a TorchScript module's forward can run a part of its work in another thread."""
    return script._c._has_method("forward") and script.inlined_graph.findNode("prim::fork") is not None


def in_autograd_function() -> bool:
    """The forward of a custom autograd function runs with forward-mode gradients off. So does inference mode."""
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def inside_compiled_function(frame: FrameType | None, stop_at: CodeType | None) -> bool:
    """Whether torch.compile's wrapper is among the callers of `frame`, below the nearest frame that runs `stop_at`."""
    while frame is not None and frame.f_code is not stop_at:
        if frame.f_code.co_name == "compile_wrapper" and "_dynamo" in frame.f_code.co_filename:
            return True
        frame = frame.f_back
    return False


@hidden_from_dynamo(callees=True)
def creates_graph(arguments: tuple[Any, ...]) -> bool:
    """Read `create_graph` from the arguments of RUN_BACKWARD. `arguments` excludes the first one."""
    return bool(arguments[2])


def call_after_graph(root: Any, callback: Function) -> RemovableHandle:
    """Call `callback` after the last node has run, and before any callbacks that later nodes queue."""

    @hidden_from_dynamo(callees=True)
    def queue(_gradients: Any) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(callback)

    handle: RemovableHandle = root.register_prehook(queue)
    return handle
