"""Higher-order operators, such as `torch.cond`, which take functions as arguments."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import fx

from benchsuite.profiler.capture.torch_private import table
from benchsuite.profiler.capture.torch_private.hooks import Function, patch_of

# Outside compiled code, each higher-order operator calls torch.compile inside this context.
_OWN_COMPILATION = patch_of(table.CONTROL_FLOW, "_set_compilation_env")


def is_higher_order(operator: Any) -> bool:
    return isinstance(operator, torch._ops.HigherOrderOperator)


def still_compiled() -> AbstractContextManager[None]:
    """Let these operators compile their functions, although other compiled code runs eagerly.

    Compiling turns the tensors that a function captures into operands. Without that, they would get no gradients.
    """

    def wrap(run: Function) -> Function:
        @contextmanager
        def compiling() -> Iterator[None]:
            with run(), torch.compiler.set_stance("default"):
                yield

        return compiling

    return _OWN_COMPILATION.wrapped(wrap)


def compilations_reported(report: Callable[[], None]) -> AbstractContextManager[None]:
    """Call `report` before an operator compiles its functions. Under vmap, a dispatch mode never sees the operator."""

    def wrap(run: Function) -> Function:
        def reporting() -> Any:
            report()
            return run()

        return reporting

    return _OWN_COMPILATION.wrapped(wrap)


def saves_without_hooks(operator: Any) -> bool:
    """Whether its autograd function keeps tensors as attributes. Only with gradients does a loop stack its outputs."""
    return operator.name() in ("while_loop_stack_output", "scan")


def takes_an_operator(operator: Any, args: tuple[Any, ...]) -> bool:
    """Whether it only calls an ordinary operator that is among its arguments, as `out_dtype` does."""
    has_kernel = torch._C.DispatchKey.CompositeExplicitAutograd in operator.py_kernels
    return has_kernel and any(isinstance(arg, torch._ops.OpOverload) for arg in args)


def run_python_kernel(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return operator.py_kernels[torch._C.DispatchKey.CompositeExplicitAutograd](*args, **kwargs)


def dispatch(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the operator without its own checks of the arguments, which they have passed already."""
    return torch._ops.HigherOrderOperator.__call__(operator, *args, **kwargs)


def is_function(value: Any) -> bool:
    """Whether an argument is a function that runs torch's operators, and not compiled code of another kind."""
    from torch._higher_order_ops.base_hop import FunctionWithNoFreeVars

    return isinstance(value, fx.GraphModule | FunctionType | MethodType | partial | FunctionWithNoFreeVars)


class _Interpreter(fx.Interpreter):
    def __init__(self, graph: fx.GraphModule, recomputing: Callable[[], AbstractContextManager[Any]]) -> None:
        super().__init__(graph)
        self._recomputing = recomputing

    def run_graph(self, *args: Any) -> Any:
        """Like `run`, but without its progress bar, which starts a thread even when it is hidden."""
        self.args_iter = iter(self.graph.process_inputs(*args))
        for node in self.graph.nodes:
            self.env[node] = self.run_node(node)
            for used in self.user_to_last_uses.get(node, ()):
                del self.env[used]
        return self.graph.process_outputs(self.env[self.graph.output_node()])

    def run_node(self, n: fx.Node) -> Any:
        if n.meta.get("partitioner_tag") != "is_forward":
            return super().run_node(n)
        with self._recomputing():
            return super().run_node(n)


def interpreted(function: Function, recomputing: Callable[[], AbstractContextManager[Any]]) -> Function:
    """The backward of a branch or a loop's body first runs its forward again. Run that part inside `recomputing`.

    This also keeps a graph's generated code out of Python stacks. It has a new file name in each step.
    """
    if not isinstance(function, fx.GraphModule):
        return function
    return lambda *args: _Interpreter(function, recomputing).run_graph(*args)
