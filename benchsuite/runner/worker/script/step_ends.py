"""Decides where a script's steps end, from what the script does first."""

from collections import Counter
from weakref import WeakSet

from torch import nn
from torch.optim import Optimizer

from benchsuite.results.spec import Test
from benchsuite.runner.worker.script.process import ScriptProcess

# With no optimizer, this many calls of a model or of backward decide what a step is.
DECIDING_CALLS = 3
# With several optimizers, wait for each until another has made this many steps.
MOST_DECIDING_STEPS = 20
# The chosen optimizer is given up after this many steps of others.
MOST_OTHER_STEPS = 5000


class StepEnds:
    """A step ends at one of three events. `chosen` is the optimizer, the model, or "backward"."""

    def __init__(self, script: ScriptProcess, test: Test | None) -> None:
        self.chosen: Optimizer | nn.Module | str | None = None
        self.optimizers: WeakSet[Optimizer] = WeakSet()
        self._script, self._test = script, test
        self._steps: Counter[Optimizer] = Counter()
        self._calls: Counter[int] = Counter()
        self._backward_passes = self._other_steps = 0

    @property
    def test(self) -> Test:
        return "eval" if isinstance(self.chosen, nn.Module) else "train"

    @property
    def description(self) -> str:
        if isinstance(self.chosen, nn.Module):
            return f"each call of {type(self.chosen).__name__}"
        if self.chosen == "backward":
            return "each backward pass, because the script makes no torch.optim optimizer"
        others = len(self.optimizers) - 1
        return f"each step of {type(self.chosen).__name__}" + f", with {others} other optimizer(s) in it" * (others > 0)

    def why_none(self) -> str:
        calls = self._calls.total()
        if self._steps or (self._backward_passes and self._test != "eval"):
            return f"It made {self._steps.total()} optimizer step(s) and {self._backward_passes} backward pass(es)."
        if calls and self._test != "eval" and (self.optimizers or self._test):
            return (
                f"It called a model {calls:,} time(s), but no optimizer stepped. To measure those calls, add -t eval."
            )
        if calls:
            return f"It called a model only {calls} time(s). Call the model in a loop."
        return (
            "No optimizer stepped and no nn.Module with weights was called in its main thread. A script that starts"
            " other processes for its work cannot be measured."
        )

    def after_optimizer(self, optimizer: Optimizer) -> None:
        if self._ends_step(optimizer):
            self._script.end_step()

    def _ends_step(self, optimizer: Optimizer) -> bool:
        if self._test == "eval":
            return False
        if self.chosen is None:
            self._choose_optimizer(optimizer)
        if optimizer is self.chosen:
            self._other_steps = 0
        elif self.test == "eval":
            self._script.stop(f"{self._script.name} began to train after it had evaluated. Add -t train or -t eval.")
        elif self.chosen is not None:
            self._other_steps += 1
            if self._other_steps > MOST_OTHER_STEPS:
                self._script.stop(f"{self._script.name} stopped using the optimizer whose steps were measured.")
        return optimizer is self.chosen

    def _choose_optimizer(self, optimizer: Optimizer) -> None:
        """The one that steps least often, so that a step has the work of all. Of equals, the last to step."""
        steps = self._steps
        steps[optimizer] += 1
        if len(self.optimizers) <= 1 or all(steps[each] >= 2 for each in self.optimizers):
            self.chosen = optimizer
        elif steps[optimizer] >= MOST_DECIDING_STEPS:
            self.chosen = min((each for each in reversed(steps) if steps[each] >= 2), key=steps.__getitem__)
        if self.chosen is not None:
            steps.clear()

    def after_backward(self, stepped: list[Optimizer]) -> None:
        """`stepped` has the optimizers that stepped in its hooks."""
        self._backward_passes += 1
        is_alone = self.chosen is None and not self.optimizers and self._test != "eval"
        if is_alone and self._backward_passes >= DECIDING_CALLS:
            self.chosen = "backward"
        ends = [self._ends_step(optimizer) for optimizer in stepped]
        if self.chosen == "backward" or any(ends):
            self._script.end_step()

    def after_model(self, model: nn.Module) -> None:
        if self.chosen is None:
            self._calls[id(model)] += 1
            trains = self._test == "train" or (self._test is None and (self.optimizers or self._backward_passes))
            if not trains and self._calls[id(model)] >= DECIDING_CALLS:
                self.chosen = model
        if model is self.chosen:
            self._script.end_step()
