"""Decides where a script's steps end, from what the script does first."""

from collections import Counter, deque
from collections.abc import Sequence
from itertools import pairwise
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
# A model that is called once in up to this many steps ends the steps instead. A rarer one only makes a step slow.
MAX_STEPS_BETWEEN_CALLS = 64
MAX_RESTARTS = 3
# In `main_calls`, these stand for a DataLoader and for backward.
LOADER, BACKWARD = -1, -2


def _parameters(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


class StepEnds:
    """A step ends at one of four events. `chosen` is the optimizer, the model, "backward" or "batch".

    Later calls may show that the wrong model was chosen. The script then starts again, and the last of `main_calls` is
    the number of a call of the right one, or LOADER or BACKWARD.
    """

    def __init__(self, script: ScriptProcess, test: Test | None, main_calls: Sequence[int]) -> None:
        self.chosen: Optimizer | nn.Module | str | None = None
        self.optimizers: WeakSet[Optimizer] = WeakSet()
        self._script, self._test = script, "train" if BACKWARD in main_calls else test
        self._steps: Counter[Optimizer] = Counter()
        self._calls: Counter[int] = Counter()
        self._backward_passes = self._gradients = self._other_steps = self._calls_at_batch = 0
        self._main_calls = main_calls
        # By the id() of each model: the number of its first call, and the steps before its last call.
        self._first_call: dict[int, int] = {}
        self._last_step: dict[int, int] = {}
        self._called_before_choice: set[int] = set()
        self._stepped_before_choice: WeakSet[Optimizer] = WeakSet()
        self._last_model_trains = True
        # The steps that had ended when a DataLoader gave each of its last batches.
        self._steps_at_batch: deque[int] = deque(maxlen=3)
        # The steps that had ended when a new optimizer took the place of the chosen one.
        self.replaced_after: int | None = None

    @property
    def test(self) -> Test:
        return "eval" if isinstance(self.chosen, nn.Module) or self.chosen == "batch" else "train"

    @property
    def has_many_calls_for_a_batch(self) -> bool:
        """Whether several steps work on one batch of a DataLoader, so that their inputs are no new samples."""
        edges = [*self._steps_at_batch, self._script.steps]
        return self._ends_at_calls and any(later - earlier > 1 for earlier, later in pairwise(edges))

    @property
    def _ends_at_calls(self) -> bool:
        """A model that generates text is left out. Each of its calls gives a token for each sample."""
        return isinstance(self.chosen, nn.Module) and not hasattr(self.chosen, "generate")

    @property
    def description(self) -> str:
        if isinstance(self.chosen, nn.Module):
            return f"each call of {type(self.chosen).__name__}"
        if self.chosen == "batch":
            return "each batch of its DataLoader, because a model is called several times for one"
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
        is_new = optimizer not in self._stepped_before_choice
        if is_new and isinstance(self.chosen, Optimizer) and _parameters(optimizer) & _parameters(self.chosen):
            self.chosen, self.replaced_after = optimizer, self._script.steps
            self._stepped_before_choice.add(optimizer)
        if optimizer is self.chosen:
            self._other_steps = 0
        elif self.test == "eval":
            self._script.stop(f"{self._script.name} began to train after it had evaluated. Add -t train or -t eval.")
        elif self.chosen is not None:
            self._other_steps += 1
            if is_new and self._other_steps > MOST_DECIDING_STEPS and self._script.steps:
                self._script.end_early("went on to train another model")
            elif self._other_steps > MOST_OTHER_STEPS:
                self._script.stop(f"{self._script.name} stopped using the optimizer whose steps were measured.")
        return optimizer is self.chosen

    def _choose_optimizer(self, optimizer: Optimizer) -> None:
        """The one that steps least often, so that a step has the work of all. Of equals, the last to step."""
        steps = self._steps
        steps[optimizer] += 1
        self._stepped_before_choice.add(optimizer)
        if len(self.optimizers) <= 1 or all(steps[each] >= 2 for each in self.optimizers):
            self.chosen = optimizer
        elif steps[optimizer] >= MOST_DECIDING_STEPS:
            self.chosen = min((each for each in reversed(steps) if steps[each] >= 2), key=steps.__getitem__)
        if self.chosen is not None:
            steps.clear()

    def after_backward(self, stepped: list[Optimizer]) -> None:
        """`stepped` has the optimizers that stepped in its hooks."""
        self._backward_passes += 1
        if not self.optimizers and self._test != "eval" and self._backward_passes >= DECIDING_CALLS:
            self._choose_backward()
        ends = [self._ends_step(optimizer) for optimizer in stepped]
        if self.chosen == "backward" or any(ends):
            self._script.end_step()

    def _choose_backward(self) -> None:
        if self.test == "eval":  # It called its model several times before its first backward pass.
            self._script.start_again(BACKWARD)
        self.chosen = self.chosen or "backward"

    def after_gradient(self) -> None:
        """After torch.autograd.grad, as in torch.func. It counts only in a script that has nothing else."""
        if not self._last_model_trains:  # Such as the gradient of an input, for an attack or a saliency map.
            return
        self._gradients += 1
        if not (self._backward_passes or self.optimizers or self._test == "eval"):
            if self._gradients >= DECIDING_CALLS:
                self._choose_backward()
            if self.chosen == "backward":
                self._script.end_step()

    def after_model(self, model: nn.Module) -> None:
        key, self._last_model_trains = id(model), getattr(model, "training", True)
        self._calls[key] += 1
        self._first_call.setdefault(key, self._calls.total())
        if self.chosen is None:
            self._called_before_choice.add(key)
            has_gradients = self.optimizers or self._backward_passes or self._gradients
            if (self._test == "eval" or (self._test is None and not has_gradients)) and self._is_main(key):
                self.chosen = "batch" if LOADER in self._main_calls else model
        elif isinstance(self.chosen, nn.Module) and model is not self.chosen and self._should_end_steps(key):
            self._script.start_again(self._first_call[key])
        self._last_step[key] = self._script.steps
        if model is self.chosen:
            self._script.end_step()

    def before_batch(self) -> None:
        """An ensemble, or a model that sees each image flipped too, makes the same calls for each batch."""
        if self.chosen == "batch" and self._calls.total() > self._calls_at_batch:  # Not twice at an epoch's end.
            self._calls_at_batch = self._calls.total()
            self._script.end_step()
        self._steps_at_batch.append(self._script.steps)
        gaps = [later - earlier for earlier, later in pairwise(self._steps_at_batch)]
        if self._ends_at_calls and len(gaps) == 2 and 1 < gaps[0] == gaps[1] <= MAX_STEPS_BETWEEN_CALLS:
            self._script.start_again(LOADER)

    def _is_main(self, key: int) -> bool:
        if self._main_calls and LOADER not in self._main_calls:
            return self._first_call[key] == self._main_calls[-1] and self._calls[key] > 1
        return self._calls[key] >= DECIDING_CALLS

    def _should_end_steps(self, key: int) -> bool:
        """Whether this model is called less often than the chosen one, or has taken its place."""
        if key not in self._last_step or len(self._main_calls) >= MAX_RESTARTS:
            return False
        steps_between = self._script.steps - self._last_step[key]
        if key in self._called_before_choice:  # Its first call may have been a trial, before the loop.
            return 1 < steps_between <= MAX_STEPS_BETWEEN_CALLS and self._calls[key] > 2
        return steps_between != 1 and steps_between <= MAX_STEPS_BETWEEN_CALLS
