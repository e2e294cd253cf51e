"""Functions shared by the commands that compare results."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchsuite.results.comparison import THRESHOLD, Comparison
from benchsuite.results.units import printable

REGRESSION = 3


def threshold_of(settings: Mapping[str, Any]) -> float:
    return float(settings.get("threshold", THRESHOLD))


def warn(text: str) -> None:
    print(printable(text), file=sys.stderr)


def skipped(cause: str) -> None:
    warn(f"Skipped: {cause}")


def export(path: Path | None, comparisons: Sequence[Comparison]) -> None:
    from benchsuite.results import store

    if path:
        store.export(path, comparisons)


def status_of(comparisons: Sequence[Comparison]) -> int:
    return REGRESSION if any(comparison.alarming for comparison in comparisons) else 0
