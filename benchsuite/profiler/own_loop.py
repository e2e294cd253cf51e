"""`Profiler` and `region`, for the caller's own loop."""

from array import array
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Self

import torch
from torch import nn

from benchsuite.profiler.capture.backward import backward_in_this_thread
from benchsuite.profiler.capture.torch_private import compiler, kernel_labels, table
from benchsuite.profiler.capture.tree import Tree, check_model
from benchsuite.profiler.finished import Profile
from benchsuite.profiler.passes.timing import TimePass

# A saved profile has the times of this many of the last steps.
MOST_STEP_TIMES = 10_000
NO_LABELS = "To see the layers of a compiled module, let it compile inside the Profiler's block, during its warmup."


def region(name: str) -> torch.profiler.record_function:
    """Name a part of the step. Use it in a `with` statement, or as a decorator."""
    if not isinstance(name, str) or not name:
        raise TypeError(f'region() needs a name, as in region("augment"); got {name!r}')
    return torch.profiler.record_function(name)


class Profiler:
    """Times each module of `model` in your own loop. Its memory use does not grow with the number of steps.

    The first `warmup` steps run with nothing attached, and do not count.
    """

    def __init__(self, model: nn.Module, *, device: torch.device | str | None = None, warmup: int = 0) -> None:
        if warmup < 0:
            raise ValueError(f"warmup must be at least 0, not {warmup}")
        self._model, self._device, self._warmup = model, device, warmup
        self._timing: TimePass | None = None
        self._attachments: ExitStack | None = None
        self._warming = ExitStack()
        self._profile: Profile | None = None
        self._running = self._entered = self._paused = self._resumed = False
        self._warmup_left, self._called_in_parts = warmup, False
        self._step_times_ms = array("d", [0.0]) * MOST_STEP_TIMES

    def __enter__(self) -> Self:
        if self._running:
            raise RuntimeError("this Profiler is already running")
        check_model(self._model)
        kernel_labels.label_from_now_on()
        self._timing = self._profile = None
        self._warmup_left, self._paused, self._resumed = self._warmup, False, False
        if self._warmup:
            self._warming.enter_context(backward_in_this_thread())
        self._attach()
        self._running = self._entered = True
        return self

    def _attach(self) -> None:
        if self._warmup_left or self._paused or self._attachments:
            return
        is_first = self._timing is None
        if self._timing is None:
            tree = Tree(self._model, grows=True)
            self._timing = TimePass(tree, tree.device() if self._device is None else torch.device(self._device))
            if compiler.generated_modules():
                tree.show_compiled()
            tree.called_in_parts |= self._called_in_parts
            self._timing.tracker.backward.ends_round = True
        with ExitStack() as attachments:
            attachments.enter_context(self._timing.attached())
            (self._timing.begin if is_first else self._timing.resume)()
            self._attachments = attachments.pop_all()

    def _check_running(self, method: str) -> None:
        if not self._running:
            raise RuntimeError(f"{method}() must be called inside the Profiler's with block")

    def step(self) -> None:
        """End one step and begin the next. Without it, the whole block is one step."""
        self._check_running("step")
        if self._warmup_left:
            self._warmup_left -= 1
            if not self._warmup_left:
                self._warming.close()
            self._attach()
        elif (timing := self._timing) and (timing.step_has_work() or not (self._paused or self._resumed)):
            was_paused = self._paused
            self.resume()
            timing.tracker.backward.ends_round = False
            self._end(timing)
            timing.begin()
            self._resumed = False
            if was_paused:
                self.pause()

    def _end(self, timing: TimePass) -> None:
        timing.end()
        self._step_times_ms[(timing.steps - 1) % MOST_STEP_TIMES] = timing.last_step_ms

    def pause(self) -> None:
        """Until `resume`, nothing is attached and no time counts. A step that was begun goes on after the pause."""
        self._check_running("pause")
        attachments, self._attachments, self._paused = self._attachments, None, True
        if attachments and self._timing:
            with attachments:
                self._timing.pause()

    def resume(self) -> None:
        self._check_running("resume")
        if self._paused:
            self._paused, self._resumed = False, True
            self._attach()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Pause for a `with` block, such as one that evaluates the model."""
        was_paused = self._paused
        self.pause()
        try:
            yield
        finally:
            if not was_paused:
                self.resume()

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        timing = self._timing
        try:
            # The code after the last step() counts as a step only if it ran the model and did not raise.
            if timing and error_type is None and (timing.step_has_work() or self._is_whole_block(timing)):
                self.resume()
                self._end(timing)
        finally:
            self._warming.close()
            attachments, self._attachments, self._running = self._attachments, None, False
            if attachments:
                attachments.close()

    def _is_whole_block(self, timing: TimePass) -> bool:
        return timing.steps == self._warmup == 0 and not self._paused

    @property
    def profile(self) -> Profile:
        if self._running or not self._entered:
            raise RuntimeError("the profile is ready once the Profiler's with block has ended")
        if self._timing is None or self._timing.steps == 0:
            cause = "the block raised before a step was complete"
            cause = "the Profiler was paused in every step" if self._paused else cause
            cause = f"no step was complete after the {self._warmup} of warm-up" if self._warmup else cause
            raise RuntimeError(f"there is no profile: {cause}")
        if self._profile is None:
            tracker = self._timing.tracker
            if tracker.tree.shows_compiled:
                tracker.tree.hide_compiled(tracker.graphs.layers)
            self._profile = Profile(self._timing.record())
            if "compiled" in tracker.tree.opaque.values() and compiler.generated_modules():
                self._profile._record.notes.append(NO_LABELS)
            self._profile._record.notes += table.losses()
            times_ms, oldest = self._step_times_ms[: self._timing.steps], self._timing.steps % MOST_STEP_TIMES
            self._profile._step_times_ms = [*times_ms[oldest:], *times_ms[:oldest]]
        return self._profile
