"""Follows a user's script, to find its model, the ends of its steps and its labels."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchsuite import lockstep
from benchsuite.profiler.capture.torch_private import hooks, suspending
from benchsuite.profiler.capture.torch_private.hooks import Function, hidden_from_dynamo
from benchsuite.profiler.capture.tree import Tree
from benchsuite.results.spec import RunSpec
from benchsuite.runner.messages import Labels, RunError, ScriptLoop
from benchsuite.runner.worker.script import samples
from benchsuite.runner.worker.script.applying import ScriptSettings
from benchsuite.runner.worker.script.graphs import MAKE_GRAPHED, GraphEvents
from benchsuite.runner.worker.script.observed import (
    Inputs,
    Observed,
    autocast_dtypes,
    batch_size_of,
    outermost_modules,
    root_of,
    variable_names,
)
from benchsuite.runner.worker.script.outermost import OutermostCalls
from benchsuite.runner.worker.script.process import ScriptProcess
from benchsuite.runner.worker.script.step_ends import StepEnds

# Steps are observed until two are of the same kind, or there are this many.
MOST_OBSERVED = 6
# If only other threads have called modules for this long, the script's work is there.
MAX_THREAD_S = 5.0
IN_THREAD = (
    "{} does its work in another thread than the main one, where it cannot be measured. Call that function directly."
)
UNEVEN_INPUTS = (
    "{} gives its ranks different numbers of batches, inside Join. Their steps do not match, so give each the same."
)
# torch has read these before the script starts.
_READ_EARLIER = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "CUDA_VISIBLE_DEVICES")


class ScriptModel:
    """Making one runs the script's first steps. It stays attached to torch for the life of the process."""

    def __init__(self, spec: RunSpec, file: Path | None, copy: Path | None, main_calls: Sequence[int]) -> None:
        self.process = ScriptProcess(spec.model, spec.script_args, file, copy, lambda: self._ends.why_none())  # noqa: PLW0108
        self.invoke: Callable[[], object] = self.process.step
        self._given_batch_size = spec.batch_size
        self.warnings: list[str] = []
        self.uses_transforms = False
        # The most that any of its DataLoaders had.
        self.loader_workers = self.early_batches = 0
        self._ends = StepEnds(self.process, None if spec.auto_test else spec.test, main_calls)
        self._inputs = Inputs()
        self._first_module_s: float | None = None
        self._calls = OutermostCalls(self.process, self._before_model, self._after_model)
        self.settings = ScriptSettings(spec, self._calls.in_compiled_functions)
        self.graphs = GraphEvents(self._calls.is_outermost)
        self._calls.on_module = self._see_module
        self._observed: Observed | None = None
        self._counted_steps: list[Observed] = []
        self._first_call_s: float | None = None
        # The optimizers that have stepped in hooks, during the script's backward pass. None outside such a pass.
        self._stepped_in_backward: list[torch.optim.Optimizer] | None = None
        self._attachments = self._attach()
        if spec.ranks:
            self._attachments.enter_context(suspending.COUNT_UNJOINED.wrapped(self._wrap_unjoined))

        variables, started_s = {name: os.environ.get(name) for name in _READ_EARLIER}, perf_counter()
        with self._observing():
            self.invoke()
            self.build_ms = 1000 * ((self._first_call_s or started_s) - started_s)
            self.first_step_ms = 1000 * (perf_counter() - started_s) - self.build_ms
            usual, steps = self._observe_until_repeated()
        called = list({key: model for step in steps for key, model in step.models.items()}.values())
        for model in called:
            self._calls.follow(model)
        optimizers = self._ends.optimizers if self._ends.test == "train" else ()
        tops = outermost_modules({id(model) for model in called})
        self.module = root_of(tops, called, optimizers, self.process.frames)
        if self._ends.test == "eval":
            self._watch_for_other_models(tops)
        self._batch_dimension = samples.batch_dimension(steps, self.module)
        # Whether the steps that were last observed had inputs of different shapes.
        self.inputs_differ = len({step.shapes for step in steps if step.kind == steps[-1].kind}) > 1
        self.loaded_batch_size = samples.loaded_size(steps[-1])
        trained = (each.device for one in optimizers for group in one.param_groups for each in group["params"])
        self.device = next((device for device in trained if device.type != "cpu"), self.tree().device())
        # A rank cannot repeat an unusual step, because the others would not.
        self._usual_work = usual.work if usual and not spec.ranks else None
        self.labels = self._labels(spec, usual, steps[-1])
        names = variable_names(self.process.frames)
        self.loop = ScriptLoop(
            step_ends=self._ends.description,
            loader_workers=self.loader_workers,
            early_batches=self.early_batches,
            models=[names.get(id(model), "model") for model in called],
        )
        self.warnings += self._warnings(spec, variables)

    @property
    def optimizer_replaced_after(self) -> int | None:
        return self._ends.replaced_after

    def tree(self, *, grows: bool = False) -> Tree:
        tree = Tree(self.module, grows=grows)
        tree.called_in_parts = True
        return tree

    def _attach(self) -> ExitStack:
        stack = ExitStack()
        stack.enter_context(self.process.state.followed())
        stack.enter_context(self.graphs.followed())
        stack.enter_context(MAKE_GRAPHED.wrapped(self._wrap_preparation))
        stack.enter_context(hooks.COMPILE.wrapped(self._calls.wrap_compile))
        stack.enter_context(suspending.NEW_OPTIMIZER.wrapped(self._wrap_new_optimizer))
        stack.enter_context(hooks.RUN_BACKWARD.wrapped(self._wrap_backward))
        stack.enter_context(hooks.NEXT_BATCH.wrapped(self._wrap_next_batch))
        stack.enter_context(register_optimizer_step_post_hook(torch.compiler.disable(self._after_optimizer)))
        for patch in suspending.LEAVE_TRANSFORM:
            stack.enter_context(patch.wrapped(self._wrap_transform_end))
        return stack

    def _watch_for_other_models(self, tops: Sequence[nn.Module]) -> None:
        """The steps so far may have been those of a helper. Its script may have the main model, or make it later."""

        def see_every_call(*_: object) -> None:
            if self.process.is_running_here and not is_watching:
                is_watching.append(
                    self._attachments.enter_context(hooks.MODULE_CALL.wrapped(self._calls.wrap_module_call))
                )

        is_watching: list[None] = []
        for module in tops:
            self._calls.follow_unused(module)
        self._attachments.enter_context(nn.modules.module.register_module_parameter_registration_hook(see_every_call))

    def _wrap_transform_end(self, run: Function) -> Function:
        @hidden_from_dynamo(callees=True)
        def leave() -> Any:
            level, self.uses_transforms = run(), True
            self.process.end_step_if_due()
            return level

        return leave

    def _wrap_unjoined(self, run: Function) -> Function:
        def count(join: object) -> Any:
            if ranks := run(join):
                self.process.stop(UNEVEN_INPUTS.format(self.process.name))
            return ranks

        return count

    def _wrap_preparation(self, run: Function) -> Function:
        """Its calls of the model are no steps."""

        def prepare(*args: Any, **kwargs: Any) -> Any:
            return self._calls.ignoring_calls(run, *args, **kwargs)

        return prepare

    def _wrap_new_optimizer(self, run: Function) -> Function:
        def initialise(optimizer: torch.optim.Optimizer, /, *args: Any, **kwargs: Any) -> None:
            run(optimizer, *args, **kwargs)
            self._ends.optimizers.add(optimizer)

        return initialise

    def _wrap_backward(self, run: Function) -> Function:
        @hidden_from_dynamo(callees=False)
        def backward(*args: Any, **kwargs: Any) -> Any:
            stepped = self._begin_backward()
            try:
                gradients = self._calls.ignoring_calls(run, *args, **kwargs)  # A checkpoint calls modules again.
            finally:
                if stepped is not None:
                    self._stepped_in_backward = None
            if stepped is not None and kwargs.get("accumulate_grad", True):
                self._after_backward(stepped)
            elif stepped is not None and self._calls.is_outermost():
                self._after_gradient()
            return gradients

        return backward

    @hidden_from_dynamo(callees=True)
    def _begin_backward(self) -> list[torch.optim.Optimizer] | None:
        """None unless this is the script's own outermost backward pass."""
        if not self.process.is_running_here or suspending.in_backward():
            return None
        self._stepped_in_backward = []
        return self._stepped_in_backward

    @hidden_from_dynamo(callees=True)
    def _after_backward(self, stepped: list[torch.optim.Optimizer]) -> None:
        self._observe(Observed.add_backward)
        self.graphs.happen(partial(self._ends.after_backward, stepped))

    @hidden_from_dynamo(callees=True)
    def _after_gradient(self) -> None:
        self.graphs.happen(self._ends.after_gradient)

    @hidden_from_dynamo(callees=True)
    def _after_optimizer(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if self.process.state.optimizers_stepping > 1:
            return
        if self._stepped_in_backward is not None and suspending.in_backward():  # On a GPU, this is another thread.
            self._stepped_in_backward.append(optimizer)
        elif self.process.is_running_here:
            self.graphs.happen(partial(self._ends.after_optimizer, optimizer))
        elif self._first_call_s is None:
            self.process.stop_from_thread(IN_THREAD.format(self.process.name))

    def _wrap_next_batch(self, run: Function) -> Function:
        @hidden_from_dynamo(callees=False)
        def next_batch(batches: Any) -> Any:
            if not self.process.is_running_here:
                return run(batches)
            if self._calls.is_outermost():
                self._before_batch()
            batch = self._calls.ignoring_calls(run, batches)  # A dataset may use a model of its own.
            if not self._observed:
                return batch
            workers, size, early = suspending.loader_facts(batches)
            self._observed.add_batch(id(batches), size)
            self.loader_workers = max(self.loader_workers, workers)
            self.early_batches = max(self.early_batches, early)
            return batch

        return next_batch

    @hidden_from_dynamo(callees=True)
    def _before_batch(self) -> None:
        self._ends.before_batch()

    def _see_module(self, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        if self._first_call_s is None and not self.process.is_running_here:
            self._first_module_s = self._first_module_s or perf_counter()
            if perf_counter() - self._first_module_s > MAX_THREAD_S:
                self.process.stop_from_thread(IN_THREAD.format(self.process.name))
        self._observe(Observed.see_module, autocast_dtypes(), batch_size_of(module, arguments))

    def _before_model(self, models: list[nn.Module], arguments: Any) -> None:
        self._first_call_s = self._first_call_s or perf_counter()
        for model in models:
            self.settings.apply(model)
        if self._observed or self.graphs.is_capturing:
            call = self._inputs.call_of(models[0], arguments, in_closure=self.process.state.optimizers_stepping > 0)
            self._observe(Observed.add_call, models, call)

    def _after_model(self, model: nn.Module) -> None:
        self.graphs.happen(partial(self._ends.after_model, model))

    def _observe(self, add: Callable[..., object], *facts: Any) -> None:
        self.graphs.happen(lambda: self._observed and add(self._observed, *facts))

    @contextmanager
    def _observing(self) -> Iterator[None]:
        self._observed = Observed()
        try:
            with hooks.MODULE_CALL.wrapped(self._calls.wrap_module_call):
                yield
        finally:
            self._observed = None

    def _observed_step(self) -> Observed:
        self._observed = observed = Observed()
        self._inputs.begin_step()
        self.process.step()
        return observed

    def _observe_until_repeated(self) -> tuple[Observed | None, list[Observed]]:
        steps: list[Observed] = []
        while len(steps) < MOST_OBSERVED:
            steps.append(self._observed_step())
            if lockstep.on_all(Counter(step.kind for step in steps)[steps[-1].kind] > 1):
                return steps[-1], steps
        return None, steps

    @contextmanager
    def counting_samples(self) -> Iterator[None]:
        """Observe the steps of this block, which takes some microseconds each."""
        self.invoke = lambda: self._counted_steps.append(self._observed_step())
        try:
            yield
        finally:
            self.invoke, self._observed = self.process.step, None

    def samples_per_step(self) -> float | None:
        """Of the steps that were counted since the last call. They also give the label, and the usual step."""
        steps, self._counted_steps = self._counted_steps, []
        size, mean = samples.counted(steps, self._batch_dimension)
        if self._ends.has_many_calls_for_a_batch:
            size = mean = None
        self.labels = replace(self.labels, batch_size=self._given_batch_size or size)
        for work, count in Counter(step.work for step in steps).most_common(1):
            self._usual_work = work if self._usual_work and 2 * count > len(steps) else None
        usual_kind = Counter(step.kind for step in steps).most_common(1)[0][0]
        shapes = Counter(step.shapes for step in steps if step.kind == usual_kind)
        self.inputs_differ = shapes.most_common(1)[0][1] < samples.USUAL_SHARE * shapes.total()
        return self._given_batch_size or mean

    def run_usual_step(self) -> bool:
        """Run a step, and return whether it was of the usual kind."""
        if self._usual_work is None:
            self.invoke()
            return True
        work = self._observed_step().work
        self._observed = None
        return work == self._usual_work

    def _labels(self, spec: RunSpec, usual: Observed | None, last: Observed) -> Labels:
        if spec.device not in ("cpu", self.device.type, str(self.device)):
            raise RunError(
                "failed",
                f"-d {spec.device} was given, but {spec.model} keeps its model on {self.device}. A script chooses its"
                " own device: give it its own argument after `--`.",
            )
        return Labels(
            test=self._ends.test,
            device=spec.device if spec.device_type == self.device.type else self.device.type,
            batch_size=spec.batch_size or (samples.samples_in(usual, self._batch_dimension) if usual else None),
            precision=self.settings.precision or (usual or last).precision(self.module, self.device),
        )

    def _warnings(self, spec: RunSpec, variables: dict[str, str | None]) -> Iterator[str]:
        if spec.device_type != self.device.type:
            yield f"The script used {self.device}. Add -d {self.device.type}, so that no other run uses it meanwhile."
        elif self.device.type == "cuda" and self.device.index != torch.cuda.current_device() and not spec.ranks:
            yield f"The script used {self.device}. Add -d {self.device}, so that no other run uses it meanwhile."
        if changed := [name for name, value in variables.items() if os.environ.get(name) != value]:
            yield f"The script sets {', '.join(changed)}, but torch was imported before it started. Use --env instead."
