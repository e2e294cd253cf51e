"""A model's install.py: it declares WEIGHTS and DATASET, and installs nothing itself."""

import runpy
from dataclasses import dataclass
from functools import cache
from pathlib import Path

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
        if self.weights and any(file.name == "tokenizer.json" for file in self.weights.files):
            return self.weights.folder / "tokenizer.json"
        return None


@cache
def read_hook(folder: Path) -> Needs:
    """Run by path, because importing it as part of its package would import torch."""
    declared = runpy.run_path(str(folder / "install.py"))
    return Needs(declared.get("WEIGHTS"), declared.get("DATASET"))
