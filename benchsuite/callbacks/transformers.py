"""The callback for transformers' Trainer."""

from typing import Any

import transformers

from benchsuite.callbacks.window import ProfiledSteps


class TrainerCallback(ProfiledSteps, transformers.TrainerCallback):
    __doc__ = ProfiledSteps.__doc__

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._finish(saves=False)  # A Trainer does not tell its callbacks of an exception.
        self._begin(kwargs["model"])

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end_step(saves=state.is_world_process_zero)
        self._pause_for_evaluation(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._pause_for_evaluation(control)

    def _pause_for_evaluation(self, control: Any) -> None:
        if control.should_evaluate:
            self._pause()

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._resume()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._finish(saves=state.is_world_process_zero)
