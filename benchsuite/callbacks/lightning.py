"""The callback for Lightning."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from benchsuite.callbacks.window import ProfiledSteps

# Lightning comes as two packages, and a Trainer takes only the callbacks of its own.
_PACKAGES = [name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]
if not (_PACKAGES or find_spec("lightning") or find_spec("pytorch_lightning")):
    raise ImportError("LightningCallback needs Lightning. Run `pip install lightning`.")
_PACKAGES = _PACKAGES or ["lightning.pytorch" if find_spec("lightning") else "pytorch_lightning"]
_Callback: Any = type("_Callback", tuple(import_module(name).Callback for name in _PACKAGES), {})


class LightningCallback(ProfiledSteps, _Callback):  # type: ignore[misc]
    __doc__ = ProfiledSteps.__doc__

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._global_step = trainer.global_step
        self._begin(pl_module)

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if trainer.global_step != self._global_step:  # With accumulation, most batches do not step.
            self._global_step = trainer.global_step
            self._end_step(saves=trainer.is_global_zero)

    def on_validation_start(self, *_: Any) -> None:
        self._pause()

    def on_validation_end(self, *_: Any) -> None:
        self._resume()

    def on_train_end(self, trainer: Any, _: Any) -> None:
        self._finish(saves=trainer.is_global_zero)

    def on_exception(self, *_: Any) -> None:
        self._finish(saves=False)
