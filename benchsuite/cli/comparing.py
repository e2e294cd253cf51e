"""What the commands that compare have in common."""

import sys
from argparse import SUPPRESS
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchsuite.cli import parsing
from benchsuite.errors import UsageError
from benchsuite.results.comparison import THRESHOLD, Comparison
from benchsuite.results.units import printable

if TYPE_CHECKING:
    from benchsuite.results.result import Result

REGRESSION = 3


def add_threshold(add: Callable[..., object]) -> None:
    purpose = f"the least change that counts (default {100 * THRESHOLD:g}%%)"
    add("--threshold", type=parsing.percentage, default=SUPPRESS, metavar="PERCENT", help=purpose)


def threshold_of(settings: Mapping[str, Any]) -> float:
    return float(settings.get("threshold", THRESHOLD))


def warn(text: str) -> None:
    print(printable(text), file=sys.stderr)


def skipped(cause: str) -> None:
    warn(f"Skipped: {cause}")


def stored_path(name: str, results_dir: str | None) -> Path:
    """A file or folder, else a sweep by its id or as `latest`."""
    from benchsuite.cli.driving import find_sweep

    if name and Path(name).expanduser().exists():
        return Path(name).expanduser()
    try:
        return find_sweep(name, results_dir).path
    except UsageError:
        if name == "latest":
            raise
        raise UsageError(f"There is no file, folder or sweep {name!r}.") from None


def stored_results(name: str, results_dir: str | None) -> "list[Result]":
    from benchsuite.results.gather import gather

    return gather(stored_path(name, results_dir), skipped)


def export(path: Path | None, comparisons: Sequence[Comparison]) -> None:
    from benchsuite.results import store

    if path:
        store.export(path, comparisons)


def status_of(comparisons: Sequence[Comparison]) -> int:
    return REGRESSION if any(comparison.alarming for comparison in comparisons) else 0
