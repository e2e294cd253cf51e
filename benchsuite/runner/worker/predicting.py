"""Builds a workload on fake tensors and runs its steps, perhaps with a change that should save memory."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import pairwise
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from benchsuite.profiler.capture.torch_private import hooks
from benchsuite.profiler.capture.torch_private.hooks import Function
from benchsuite.profiler.fake.simulation import Simulation
from benchsuite.results.spec import RunSpec
from benchsuite.results.units import first_few, scaled
from benchsuite.runner.messages import EAGER_NOTE, Changes, Predicted, RunError
from benchsuite.runner.worker import resident
from benchsuite.runner.worker.workloads import Workload
from benchsuite.runner.worker.workloads.model import ModelWorkload
from benchsuite.runner.worker.workloads.script import ScriptWorkload

# The second step is the first that has the optimizer's state throughout. A script has made its first steps already.
MODEL_STEPS = 2
# If a script's inputs differ in their shapes, or its memory grows, it is followed until it ends or for this long.
MAX_FOLLOWING_S = 3.0
MIN_GROWTH_BYTES = 2**16
_LISTS = (nn.ModuleList, nn.Sequential)


def _has_children(module: nn.Module) -> bool:
    return next(module.children(), None) is not None


def _is_stack(module: nn.Module) -> bool:
    """Whether it is a list that repeats a block."""
    types = Counter(type(child) for child in module.children() if _has_children(child))
    return isinstance(module, _LISTS) and max(types.values(), default=0) > 1


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The modules that are worth a checkpoint: those with layers of their own, but with no stack of blocks."""
    for child in filter(_has_children, module.children()):
        if isinstance(child, nn.ModuleList | nn.ModuleDict) or any(map(_is_stack, child.modules())):
            yield from _blocks(child)
        else:
            yield child


class _Changed:
    """Numbers the modules in the order of their first calls, and changes the chosen ones then."""

    def __init__(self, changes: Changes, device_type: str) -> None:
        self.numbers: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()
        self._changes, self._device_type, self._count = changes, device_type, 0

    def attach(self, stack: ExitStack) -> None:
        """The patches of torch's classes stay, because this process ends after one prediction."""
        stack.enter_context(hooks.MODULE_CALL.wrapped(self._wrap_call))
        if self._changes.keeps_gradients:  # Each micro-batch but the first finds the gradients there.
            for owner in (Optimizer, nn.Module):
                owner.zero_grad = lambda *_, **__: None  # type: ignore[method-assign]
        if self._changes.loader_batch:
            DataLoader.__init__ = self._wrap_loader(DataLoader.__init__, *self._changes.loader_batch)  # type: ignore[method-assign]

    def _wrap_call(self, run: Function) -> Function:
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if module not in self.numbers:
                self.numbers[module] = number = self._count
                self._count += 1
                if number in self._changes.checkpointed:
                    vars(module)["forward"] = partial(checkpoint, module.forward, use_reentrant=False)
                if number in self._changes.autocast:
                    vars(module)["forward"] = torch.autocast(self._device_type, torch.bfloat16)(module.forward)
            return run(module, *args, **kwargs)

        return call

    @staticmethod
    def _wrap_loader(run: Function, old: int, new: int) -> Function:
        def initialise(loader: Any, dataset: Any, batch_size: int | None = 1, *args: Any, **kwargs: Any) -> None:
            run(loader, dataset, new if batch_size == old else batch_size, *args, **kwargs)

        return initialise


def _is_sharded(module: nn.Module) -> bool:
    return hasattr(module, "reshard")


def _guess_notes(guessed_at: dict[str, bool]) -> Iterator[str]:
    for is_inside, who in ((True, "The model"), (False, "The step")):
        if lines := [line for line, inside in guessed_at.items() if inside == is_inside]:
            yield (
                f"{who} reads computed values, at {first_few(lines, 3)}. They were guessed: a loss is 1, an index"
                " is 0, and no check finds a fault. If they decide what runs, the real peak may differ."
            )


def _step_script(workload: ScriptWorkload, step: Callable[[], int]) -> tuple[list[str], bool]:
    """Run a script's steps after its first ones. Returns notes, and whether its memory still grows."""
    script, labels, notes, ends_s = workload.script, workload.labels, [], monotonic() + MAX_FOLLOWING_S
    if labels.batch_size and (size := script.loaded_batch_size) and (count := labels.batch_size // size) > 1:
        workload.labels = replace(labels, batch_size=size)
        notes.append(f"A step has {count} batches. Each batch size here is that of one of them.")
    levels = [step()]

    def growth_bytes() -> int:
        return min((later - earlier for earlier, later in pairwise(levels[-3:])), default=0)

    try:
        while len(levels) < 2 or (
            (script.inputs_differ or growth_bytes() >= MIN_GROWTH_BYTES) and monotonic() < ends_s
        ):
            levels.append(step())
    except RunError as error:
        if not error.script_steps:
            raise
        return [*notes, f"The peak is the highest in all {error.script_steps:,} steps of the script."], False
    grows, later = growth_bytes() >= MIN_GROWTH_BYTES, "Later work, such as a validation, may need more."
    if grows:
        later = f"Each step keeps {scaled(growth_bytes(), 'B')} more alive, so later steps need more."
    elif script.inputs_differ:
        later = "The inputs differ in their shapes, so a later step may need more. To be sure, put the longest first."
    return [*notes, f"The peak is the highest in the script's first {script.process.steps:,} steps. {later}"], grows


def _run_steps(workload: Workload, step: Callable[[], int]) -> tuple[list[str], bool]:
    if isinstance(workload, ScriptWorkload):
        return _step_script(workload, step)
    for _ in range(MODEL_STEPS):
        step()
    if isinstance(workload, ModelWorkload) and workload.model.test == "train" and not workload.model.has_own_step:
        optimizer = type(workload.model.optimizer).__name__
        return [f"The step is that of `run`, with its loss and {optimizer}. For your own, predict your script."], False
    return [], False


def predict(spec: RunSpec, changes: Changes, open_workload: Callable[[], Workload]) -> Predicted:
    """This process can do nothing else afterwards."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # A real GPU may be busy, and must not change the answer.
    baseline_bytes = resident.size_bytes() or 0
    simulation, changed = Simulation(torch.device(spec.device_type), spec.ranks), _Changed(changes, spec.device_type)
    operators = simulation.operators

    def see_compile(run: Function) -> Function:
        return lambda *args, **kwargs: (simulation.notes.setdefault(EAGER_NOTE), run(*args, **kwargs))[1]

    def step() -> int:
        """Returns the bytes that are alive after it."""
        flops_before = operators.flops
        simulation.visits.begin_step()
        workload.step()
        flops.append(operators.flops - flops_before)
        return sum(block.size for block in list(simulation.blocks.values()))

    flops: list[int] = []
    with ExitStack() as stack:
        changed.attach(stack)
        stack.enter_context(hooks.COMPILE.wrapped(see_compile))
        try:
            workload = open_workload()
            built = workload.prepare()
            notes, grows = _run_steps(workload, step)
        except RunError as error:
            if error.script_steps:
                error.cause += ", and a prediction needs more. Give it more steps or epochs."
            raise
        finally:
            if operators.refusal:
                raise RunError("unsupported", f"its memory cannot be predicted: {operators.refusal}")
    if workload.device.type != spec.device_type:
        raise RunError("unsupported", f"it keeps its model on {workload.device.type}. Add -d {workload.device.type}.")
    simulation.claim_inputs(workload.batch)
    tree = workload.tree()
    paths = dict(zip(map(id, tree.modules), tree.paths, strict=True))
    peak, reserved_bytes = simulation.outcome(paths)

    def numbered(modules: Iterator[nn.Module]) -> dict[str, int]:
        return {
            paths[id(each)]: changed.numbers[each] for each in modules if each in changed.numbers and id(each) in paths
        }

    return Predicted(
        labels=workload.labels,
        parallel=built.get("parallel"),
        peak=peak,
        reserved_bytes=reserved_bytes,
        baseline_bytes=baseline_bytes,
        flops=None if operators.uncounted else flops[0 if spec.kind == "script" else -1],
        notes=[*notes, *simulation.notes, *_guess_notes(operators.guessed_at)],
        grows=grows,
        blocks=numbered(_blocks(tree.modules[0])),
        models=numbered(simulation.visits.models.values()),
        shards=[path for module, path in zip(tree.modules, tree.paths, strict=True) if path and _is_sharded(module)],
        mixes_samples=any("BatchNorm" in type(each).__name__ and each.training for each in tree.modules),
    )
