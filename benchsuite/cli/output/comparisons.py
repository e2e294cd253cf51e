"""Functions shared by the commands that compare results."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchsuite.cli.flags.stored import stored_path
from benchsuite.results.comparison import THRESHOLD, Comparison
from benchsuite.results.units import printable
from benchsuite.settings.setting import Settings

if TYPE_CHECKING:
    from benchsuite.results.result import Result

REGRESSION = 3


def threshold_of(settings: Mapping[str, Any]) -> float:
    return float(settings.get("threshold", THRESHOLD))


def warn(text: str) -> None:
    print(printable(text), file=sys.stderr)


def skipped(cause: str) -> None:
    warn(f"Skipped: {cause}")


def stored_results(name: str, flags: Settings) -> "list[Result]":
    from benchsuite.results.gather import gather

    return gather(stored_path(name, flags), skipped)


def export(path: Path | None, comparisons: Sequence[Comparison]) -> None:
    from benchsuite.results import store

    if path:
        store.export(path, comparisons)


def status_of(comparisons: Sequence[Comparison]) -> int:
    return REGRESSION if any(comparison.alarming for comparison in comparisons) else 0
