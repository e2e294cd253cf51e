"""A model's install.py: it declares WEIGHTS and DATASET, and installs nothing itself."""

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
        """Where the tokenizer lies once installed, if the model reads its text through one."""
        return self.weights.folder / "tokenizer.json" if self.weights and self.weights.has_tokenizer else None


@cache
def read_hook(folder: Path) -> Needs:
    """Run by path, because importing it as part of its package would import torch."""
    path = folder / "install.py"
    try:
        declared = runpy.run_path(str(path)) if path.exists() else {}
    except Exception as error:
        raise UsageError(f"{path} failed: {one_line(error)}") from None
    for name in ("WEIGHTS", "DATASET"):
        if not isinstance(declared.get(name), Asset | None):
            raise UsageError(f"{path}: {name} must be an Asset, such as `hub` makes, not {declared[name]!r}.")
    return Needs(declared.get("WEIGHTS"), declared.get("DATASET"))
