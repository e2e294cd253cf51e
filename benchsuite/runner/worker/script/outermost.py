"""Sees the calls of models that no other model makes."""

import inspect
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import nn

from benchsuite.profiler.capture.lines import variables_of
from benchsuite.profiler.capture.torch_private import hooks, weights
from benchsuite.profiler.capture.torch_private.hooks import Function, hidden_from_dynamo
from benchsuite.runner.worker.script.process import ScriptProcess, frames_above


def is_model(module: nn.Module) -> bool:
    """A module without weights is a function, such as a loss or a transform."""
    if isinstance(module, torch.jit.ScriptModule) or next(module.parameters(), None) is not None:
        return True
    return any(map(weights.packed_count, module.modules()))


def _models_used_by(function: Function, arguments: tuple[Any, ...]) -> list[nn.Module]:
    values = [getattr(function, "__self__", None), *arguments]
    if inspect.isfunction(function):
        names = inspect.getclosurevars(function)
        values += [*names.nonlocals.values(), *names.globals.values()]
    return [value for value in values if isinstance(value, nn.Module) and is_model(value)]


class OutermostCalls:
    """`before` gets the models of a call, and its arguments. `after` gets the first of those models.

    Three kinds of call count: `model(x)`, `model.forward(x)`, and a compiled function that uses a model.
    """

    def __init__(
        self,
        script: ScriptProcess,
        before: Callable[[list[nn.Module], Any], None],
        after: Callable[[nn.Module], None],
    ) -> None:
        self._script, self._before, self._after = script, before, after
        # Above 0 inside a model's call, or inside other work in which calls do not count.
        self._depth = 0
        # Called at the call of any module, while `wrap_module_call` is attached.
        self.on_module: Callable[[nn.Module, tuple[Any, ...]], object] = lambda *_: None
        # The id() of each model that a compiled function uses.
        self.in_compiled_functions: set[int] = set()
        self._called: set[int] = set()
        self._followed: set[int] = set()
        self._patched: set[tuple[type, str]] = set()

    @hidden_from_dynamo(callees=False)
    def _call(self, models: list[nn.Module], function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._tell(self._before, models, (args, kwargs))
        output = self.ignoring_calls(function, *args, **kwargs)
        self._tell(self._after, models[0])
        return output

    @hidden_from_dynamo(callees=False)
    def ignoring_calls(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Call a function inside which no call of a model is outermost."""
        self._depth += 1
        try:
            return function(*args, **kwargs)
        finally:
            self._depth -= 1

    @hidden_from_dynamo(callees=True)
    def _tell(self, function: Function, *arguments: Any) -> Any:
        """Call a function that torch.compile must not see."""
        return function(*arguments)

    @hidden_from_dynamo(callees=True)
    def is_outermost(self) -> bool:
        return not self._depth and self._script.is_running_here

    def wrap_module_call(self, run: Function) -> Function:
        @hidden_from_dynamo(callees=False)
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            self._tell(self.on_module, module, args)
            if self.is_outermost() and self._tell(is_model, module) and not self._follow_direct_forward():
                self._called.add(id(module))
                return self._call([module], run, (module, *args), kwargs)
            return run(module, *args, **kwargs)

        return call

    @hidden_from_dynamo(callees=True)
    def _follow_direct_forward(self) -> bool:
        """If a `forward` is running outside any module's call, follow its later calls, and return True."""
        owner = None
        for frame in frames_above(sys._getframe()):
            if (code := frame.f_code).co_name == "forward" and code.co_argcount:
                first = variables_of(frame).get(code.co_varnames[0])
                owner = first if isinstance(first, nn.Module) and is_model(first) else owner
        if owner is not None:
            self._follow(owner, "forward")
        return owner is not None

    def follow(self, module: nn.Module) -> None:
        """See this module's calls without `wrap_module_call`, which would slow all its layers."""
        if id(module) in self._called:  # Any other is seen through its `forward`, or through a compiled function.
            self._follow(module, "__call__")

    def follow_unused(self, module: nn.Module) -> None:
        """See the calls of a model that has not been called yet."""
        if id(module) not in self._followed and is_model(module):
            self._follow(module, "__call__")

    def _follow(self, module: nn.Module, method: str) -> None:
        self._followed.add(id(module))
        if (type(module), method) in self._patched:
            return
        self._patched.add((type(module), method))
        original, followed, is_direct = getattr(type(module), method), self._followed, method == "forward"

        @wraps(original)
        @hidden_from_dynamo(callees=False)
        def call(instance: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or id(instance) not in followed or not self.is_outermost():
                return original(instance, *args, **kwargs)
            if is_direct and not self._tell(hooks.is_called_by_module):
                return self._call([instance], hooks.call_as_forward, (instance, original, instance, *args), kwargs)
            return self._call([instance], original, (instance, *args), kwargs)

        setattr(type(module), method, call)

    def wrap_compile(self, compile_: Function) -> Function:
        @wraps(compile_)
        def compile_and_follow(function: Any = None, /, *args: Any, **kwargs: Any) -> Any:
            function = kwargs.pop("model", function)
            if function is None:
                return lambda function: compile_and_follow(function, *args, **kwargs)
            compiled = compile_(function, *args, **kwargs)
            return self._followed_function(function, compiled) if inspect.isfunction(compiled) else compiled

        return compile_and_follow

    def _followed_function(self, function: Function, compiled: Function) -> Function:
        models: list[nn.Module] | None = None

        @hidden_from_dynamo(callees=False)
        def run(*args: Any, **kwargs: Any) -> Any:
            self._script.compiled_calls += 1
            try:
                output = compiled(*args, **kwargs)
            finally:
                self._script.compiled_calls -= 1
            self._script.end_step_if_due()
            return output

        @wraps(compiled)
        @hidden_from_dynamo(callees=False)
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal models
            if torch.compiler.is_dynamo_compiling() or not self.is_outermost():
                return compiled(*args, **kwargs)
            if models is None:
                models = self._tell(_models_used_by, function, (*args, *kwargs.values()))
                self.in_compiled_functions.update(map(id, models or ()))
            return self._call(models, run, args, kwargs) if models else run(*args, **kwargs)

        return call
