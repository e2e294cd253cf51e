"""Which models a command is about."""

from collections.abc import Sequence
from pathlib import Path

from benchsuite.errors import UsageError
from benchsuite.zoo import registry


def without(models: Sequence[str], skipped: Sequence[str], models_dir: Path | None) -> list[str]:
    """Each once. A misspelt name is an error among the skipped ones too."""
    for name in (*models, *skipped):
        registry.metadata_of(name, models_dir)
    chosen = [name for name in dict.fromkeys(models) if name not in skipped]
    if not chosen:
        raise UsageError("--skip leaves no model.")
    return chosen
