"""Records what a workload computes in its first steps, so that two settings can be compared value by value."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from threading import get_ident
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from benchsuite.profiler.capture.torch_private import hooks, suspending, table
from benchsuite.profiler.capture.torch_private.hooks import Function, hidden_from_dynamo
from benchsuite.pytree import leaves
from benchsuite.runner.messages import Recording
from benchsuite.runner.worker.script.outermost import is_model
from benchsuite.zoo.accuracy import switch_dropout_off
from benchsuite.zoo.backends.exporting import Runtime

# A prime, so that no dimension of a tensor keeps to the same columns.
SKETCH_SIZE = 61
MAX_CALLS, MAX_TENSORS = 32, 16
# Larger values mark what is masked, and would hide all others.
MAX_VALUE = 1e8


def sketch(tensor: Tensor) -> Tensor:
    """A few sums with random signs, to which each element adds. They keep the size of a difference between tensors."""
    values = tensor.detach().to_dense().to("cpu", torch.float64).flatten()
    values = nn.functional.pad(values.masked_fill(values.abs() > MAX_VALUE, 0), (0, -len(values) % SKETCH_SIZE))
    rows = values.view(-1, SKETCH_SIZE)
    signs = torch.randint(2, (len(rows),), generator=torch.Generator().manual_seed(0), device="cpu") * 2 - 1
    return signs.double() @ rows


def _plain_tensors(value: Any) -> list[Tensor]:
    tensors = (each for each in leaves(value, Tensor) if type(each) in (Tensor, nn.Parameter))
    return [each for each in tensors if not (each.is_nested or each.is_quantized or each.is_complex())]


def _random_state() -> bytes:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    return pickle.dumps((random.getstate(), np.random.get_state(), [each.numpy() for each in states]))


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def _in_plain_order(make: Function, like: Tensor, **options: Any) -> Any:
    """Random numbers that depend on neither the memory format nor the precision."""
    return make(like.shape, device=like.device).to(options.get("dtype") or like.dtype)


class Recorder:
    """With `nudge`, each weight is first changed by up to that share. That shows what rounding alone can do."""

    def __init__(self, steps: int, nudge: float) -> None:
        self.recording = Recording()
        # Chooses the part of an output that rounding should change only a little.
        self.comparable: Callable[[Any], Any] = lambda output: output
        self._steps, self._nudge, self._thread = steps, nudge, get_ident()
        self._depth = self._calls = self._batches = 0
        self._losses: list[float] = []
        self._optimizers: list[torch.optim.Optimizer] = []
        self._models: dict[int, nn.Module] = {}
        # By the id() of each parameter: its name, itself, and its sketch before it was trained.
        self._parameters: dict[int, tuple[str, Tensor, Tensor]] = {}

    def forget_calls(self) -> None:
        """Those that built the workload, which differ between settings."""
        self._calls = 0
        self.recording.calls.clear()

    @contextmanager
    def attached(self, *, same_random_numbers: bool) -> Iterator[None]:
        """Seeds everything, and switches dropout off, because each kernel drops other elements."""
        table.RECORDING.require()
        _seed(0)
        torch.manual_seed(0)
        with ExitStack() as self._patches:
            enter, new_generator = self._patches.enter_context, np.random.default_rng
            enter(hooks.MODULE_CALL.wrapped(self._wrap_call))
            enter(hooks.RUN_BACKWARD.wrapped(self._wrap_backward))
            enter(hooks.NEXT_BATCH.wrapped(self._wrap_next_batch))
            enter(hooks.FETCH.wrapped(self._wrap_fetch))
            enter(suspending.NEW_OPTIMIZER.wrapped(self._wrap_new_optimizer))
            enter(patch.object(nn.Module, "compile", self._wrap_compile(nn.Module.compile)))
            enter(patch.object(nn.functional, "dropout", self._without_dropout()))
            enter(patch.object(np.random, "default_rng", lambda seed=None: new_generator(seed or 0)))
            if same_random_numbers:  # This changes the compiled code, which then is not in the cache.
                import_module("torch._inductor.config").fallback_random = True  # type: ignore[attr-defined]
                for make in (torch.rand, torch.randn):
                    enter(patch.object(torch, f"{make.__name__}_like", partial(_in_plain_order, make)))
            yield

    def _without_dropout(self) -> Function:
        def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
            if not torch.compiler.is_compiling() and training and p:
                self.recording.has_dropout = True
            return input

        return dropout

    def _wrap_compile(self, run: Function) -> Function:
        """A module that is compiled in place no longer goes through the patch on its class."""

        def compile_(module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
            run(module, *args, **kwargs)
            self._patches.enter_context(hooks.compiled_call_wrapped(module, self._wrap_call))

        return compile_

    def _wrap_new_optimizer(self, run: Function) -> Function:
        """A model inside a compiled function is seen only through its optimizer."""

        def initialise(optimizer: torch.optim.Optimizer, /, *args: Any, **kwargs: Any) -> None:
            run(optimizer, *args, **kwargs)
            self._optimizers.append(optimizer)

        return initialise

    @hidden_from_dynamo(callees=False)
    def _inside(self, run: Function, /, *args: Any, **kwargs: Any) -> Any:
        self._depth += 1
        try:
            return run(*args, **kwargs)
        finally:
            self._depth -= 1

    @hidden_from_dynamo(callees=True)
    def _is_outermost(self) -> bool:
        is_traced = torch.compiler.is_compiling() or suspending.in_transform()  # An exporter traces the model too.
        return not self._depth and get_ident() == self._thread and not is_traced

    def _sketches(self, tensors: list[Tensor]) -> list[list[float]]:
        """Each starts with its number of elements."""
        return [[each.numel(), *sketch(each).tolist()] for each in tensors[:MAX_TENSORS]]

    def _add_parameters(self, named: Iterator[tuple[str, Tensor]], *, nudge: float) -> None:
        generator = torch.Generator().manual_seed(1)
        for name, parameter in named:
            if id(parameter) in self._parameters or is_lazy(parameter) or not _plain_tensors(parameter):
                continue
            if nudge and parameter.is_floating_point():
                noise = torch.rand(parameter.shape, generator=generator, device="cpu").mul_(2).sub_(1).mul_(nudge)
                parameter.data.addcmul_(parameter.data, noise.to(parameter.device))
            self._parameters[id(parameter)] = name.replace("_orig_mod.", ""), parameter, sketch(parameter)

    @hidden_from_dynamo(callees=True)
    def _before_call(self, module: nn.Module, inputs: Any) -> tuple[list[list[float]], object] | None:
        if not (self._is_outermost() and (is_model(module) or isinstance(module, Runtime))):
            return None
        if id(module) not in self._models:
            self._models[id(module)] = module
            self.recording.has_dropout |= switch_dropout_off(module) and module.training
            self._add_parameters(module.named_parameters(), nudge=self._nudge)
            if len(self._models) == 1:
                self.recording.weights = [each.tolist() for *_, each in self._parameters.values()]
        is_wanted = self._calls < MAX_CALLS and not self._losses
        return self._sketches(_plain_tensors(inputs)) if is_wanted else [], _random_state()

    @hidden_from_dynamo(callees=True)
    def _after_call(self, output: Any, inputs: list[list[float]], random_state: object) -> None:
        self.recording.model_is_random |= _random_state() != random_state
        self._calls += 1
        if self._calls <= MAX_CALLS and not self._losses:
            tensors = _plain_tensors(self.comparable(output))
            outputs = [each for each in tensors if each.is_floating_point()] or tensors
            self.recording.calls.append((inputs, self._sketches(outputs)))

    def _wrap_call(self, run: Function) -> Function:
        @hidden_from_dynamo(callees=False)
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if (before := self._before_call(module, (args, kwargs))) is None:
                return run(module, *args, **kwargs)
            output = self._inside(run, module, *args, **kwargs)
            self._after_call(output, *before)
            return output

        return call

    @hidden_from_dynamo(callees=True)
    def _after_backward(self, roots: Any) -> None:
        recording, is_first = self.recording, not self._losses
        if len(self._losses) == self._steps:
            return
        self._losses.append(sum(float(each.detach().sum()) for each in _plain_tensors(roots)))
        recording.losses = self._losses
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        self._add_parameters((("a parameter", each) for group in groups for each in group["params"]), nudge=0)
        named = self._parameters.values()
        if is_first:
            gradients = ((name, each.grad) for name, each, _ in named if _plain_tensors(each.grad))
            recording.gradients = [
                (name, sketch(gradient).tolist()) for name, gradient in gradients if gradient is not None
            ]
        elif len(self._losses) == self._steps:
            recording.update = [value for _, each, start in named for value in (sketch(each) - start).tolist()]

    def _wrap_backward(self, run: Function) -> Function:
        @hidden_from_dynamo(callees=False)
        def backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
            gradients = self._inside(run, roots, *args, **kwargs)
            if kwargs.get("accumulate_grad", True) and self._is_outermost():
                self._after_backward(roots)
            return gradients

        return backward

    def _wrap_next_batch(self, run: Function) -> Function:
        @hidden_from_dynamo(callees=True)
        def next_batch(batches: Any) -> Any:
            batch = self._inside(run, batches)
            if len(self.recording.batches) < MAX_CALLS and self._is_outermost():
                self.recording.batches.append(
                    [value for each in self._sketches(_plain_tensors(batch)) for value in each]
                )
            return batch

        return next_batch

    def _wrap_fetch(self, run: Function) -> Function:
        """A batch gets the same augmentations in any process, because its indices are their seed."""

        @hidden_from_dynamo(callees=True)
        def fetch(fetcher: Any, indices: Any) -> Any:
            python, numpy = random.getstate(), np.random.get_state()
            with torch.random.fork_rng(devices=[]):
                _seed(random.Random(repr(indices)).getrandbits(32))
                seeded, batch = _random_state(), run(fetcher, indices)
                self.recording.data_is_random |= _random_state() != seeded
            random.setstate(python)
            np.random.set_state(numpy)
            return batch

        return fetch
