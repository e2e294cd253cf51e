"""Applies the settings for threads, optimizers and DataLoaders to code that knows nothing of them."""

import sys
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any
from weakref import WeakSet

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

from benchsuite.profiler.capture.abilities import FUSABLE, can_fuse
from benchsuite.profiler.capture.lines import is_users_file
from benchsuite.results.spec import RunSpec

Function = Callable[..., Any]
# As in DataLoader.
PREFETCH_FACTOR = 2


def keep_threads() -> None:
    """From now on, the user's own code cannot change the number of threads."""
    set_threads = torch.set_num_threads

    def unless_from_user(count: int) -> None:
        if not is_users_file(sys._getframe(1).f_code.co_filename):
            set_threads(count)

    torch.set_num_threads = unless_from_user  # type: ignore[assignment]


class OptimizersAndLoaders:
    """Making one changes torch for the rest of this process's life, if the spec asks for any of these settings."""

    def __init__(self, spec: RunSpec) -> None:
        self._spec = spec
        # The optimizers that it has fused, once they have stepped.
        self._fused: WeakSet[Optimizer] = WeakSet()
        # For each setting of a loader: why it has had no effect so far. It is removed when it has one.
        self._unchanged: dict[str, str] = {}
        if spec.fused_optimizer:
            for kind in FUSABLE:
                kind.__init__ = self._wrap_optimizer(kind.__init__)  # type: ignore[method-assign]
        if spec.loader_workers is not None:
            self._unchanged["--loader-workers"] = "its steps read no DataLoader"
        if spec.pin_memory:
            self._unchanged["--pin-memory"] = "its steps read no DataLoader"
        if self._unchanged:
            DataLoader.__iter__ = self._wrap_loader(DataLoader.__iter__)  # type: ignore[method-assign]

    def _wrap_optimizer(self, run: Function) -> Function:
        @wraps(run)
        def initialise(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
            run(optimizer, *args, **kwargs | {"fused": True, "foreach": None})
            if not kwargs.get("fused"):
                optimizer.register_step_pre_hook(torch.compiler.disable(lambda each, *_: self._fused.add(each)))

        return initialise

    def _wrap_loader(self, run: Function) -> Function:
        def start(loader: DataLoader[Any]) -> Any:
            if (workers := self._spec.loader_workers) is not None:
                self._note("--loader-workers", self._set_workers(loader, workers))
            if self._spec.pin_memory:
                self._note("--pin-memory", "its DataLoader already pins memory" if loader.pin_memory else None)
                loader.pin_memory = True
            return run(loader)

        return start

    def _note(self, flag: str, why_unchanged: str | None) -> None:
        if why_unchanged is None:
            self._unchanged.pop(flag, None)
        elif flag in self._unchanged:
            self._unchanged[flag] = why_unchanged

    @staticmethod
    def _set_workers(loader: DataLoader[Any], workers: int) -> str | None:
        """Returns the reason if it changes nothing."""
        if loader.num_workers == workers:
            return f"its DataLoader already has {workers} worker(s)"
        if isinstance(loader.dataset, IterableDataset):
            return "each worker reads an IterableDataset for itself, so their number would change the data"
        loader.num_workers = workers
        if workers:
            loader.prefetch_factor = loader.prefetch_factor or PREFETCH_FACTOR
        else:
            vars(loader).update(prefetch_factor=None, persistent_workers=False, timeout=0)
        return None

    def without_effect(self, device: torch.device) -> Iterator[tuple[str, str]]:
        """Each flag that has changed nothing in the steps so far, with the reason."""
        if self._spec.fused_optimizer and not self._fused:
            yield "--fused-optimizer", "it steps no Adam, AdamW, SGD or Adagrad that is not fused already"
        elif self._fused and all(map(can_fuse, self._fused)):
            yield "--fused-optimizer", "it loads an optimizer's state, which switches `fused` off again"
        if self._spec.pin_memory and device.type == "cpu":
            yield "--pin-memory", "memory is pinned only for an accelerator"
        yield from self._unchanged.items()
