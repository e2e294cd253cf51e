"""The part that both callbacks share: it profiles some steps of a training run, and then gets out of the way."""

import warnings
from os import PathLike
from pathlib import Path

from torch import nn

from benchsuite.profiler.finished import Profile
from benchsuite.profiler.own_loop import Profiler


class ProfiledSteps:
    """Skips `warmup` optimizer steps, and profiles the next `steps`. Evaluation in between is left out.

    `profile` then holds the result. `save` is a results folder or a .json file for it, and `file` is what was written.
    """

    def __init__(self, *, warmup: int = 5, steps: int = 20, save: str | PathLike[str] | None = None) -> None:
        if warmup < 1 or steps < 1:
            raise ValueError(f"warmup and steps must be at least 1, not {warmup} and {steps}")
        self.profile: Profile | None = None
        self.file: Path | None = None
        self._warmup, self._steps, self._save = warmup, steps, save
        self._profiler: Profiler | None = None
        self._steps_done = 0

    def _begin(self, model: nn.Module) -> None:
        self._profiler, self._steps_done = Profiler(model, warmup=self._warmup), 0
        self._profiler._called_in_parts = True
        self._profiler.__enter__()

    def _end_step(self, *, saves: bool) -> None:
        if self._profiler:
            self._profiler.step()
            self._steps_done += 1
            if self._steps_done == self._warmup + self._steps:
                self._finish(saves=saves)

    def _pause(self) -> None:
        if self._profiler:
            self._profiler.pause()

    def _resume(self) -> None:
        if self._profiler:
            self._profiler.resume()

    def _finish(self, *, saves: bool) -> None:
        """A step that was begun is dropped."""
        profiler, self._profiler = self._profiler, None
        if profiler is None:
            return
        profiler.__exit__(InterruptedError)
        if self._steps_done <= self._warmup:
            text = (
                f"There is no profile: training ended after {self._steps_done} step(s), and warmup is {self._warmup}."
            )
            warnings.warn(text, stacklevel=2)
            return
        self.profile = profiler.profile
        if self._save is not None and saves:
            self.file = self.profile.save(self._save)
