"""Reads a model's install.py, which declares WEIGHTS and DATASET but installs nothing itself."""

import runpy
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from benchsuite.errors import UsageError, one_line
from benchsuite.zoo.assets import Asset


@dataclass(frozen=True)
class Needs:
    weights: Asset | None = None
    dataset: Asset | None = None

    @property
    def assets(self) -> list[Asset]:
        return [asset for asset in (self.weights, self.dataset) if asset]

    @property
    def tokenizer(self) -> Path | None:
        """The path of the installed tokenizer, if the model uses one."""
        return self.weights.folder / "tokenizer.json" if self.weights and self.weights.has_tokenizer else None


@cache
def read_hook(folder: Path) -> Needs:
    """Runs install.py by its path. Importing it from its package would import torch."""
    path = folder / "install.py"
    try:
        declared = runpy.run_path(str(path)) if path.exists() else {}
    except Exception as error:
        raise UsageError(f"{path} failed: {one_line(error)}") from None
    for name in ("WEIGHTS", "DATASET"):
        if not isinstance(declared.get(name), Asset | None):
            raise UsageError(f"{path}: {name} must be an Asset, as made by `hub`, not {declared[name]!r}.")
    return Needs(declared.get("WEIGHTS"), declared.get("DATASET"))
