"""Callbacks that profile the training of Lightning and of transformers' Trainer.

`LightningCallback` and `TrainerCallback` import their library when they are first used.
"""

from importlib import import_module
from typing import Any

__all__ = ["LightningCallback", "TrainerCallback"]
_LIBRARIES = {"LightningCallback": "lightning", "TrainerCallback": "transformers"}


def __getattr__(name: str) -> Any:
    if name not in _LIBRARIES:
        raise AttributeError(f"module 'benchsuite.callbacks' has no attribute {name!r}")
    return getattr(import_module(f"benchsuite.callbacks.{_LIBRARIES[name]}"), name)
