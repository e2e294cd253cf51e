"""Plain tables for a terminal or a log."""

from collections.abc import Iterable, Sequence

from benchsuite.report.grid import Grid
from benchsuite.results.units import printable

_RIGHT = {"Batch", "Median ms", "ms/sample", "Throughput", "Gain", "Peak", "Parameters", "Size", "Old ms", "New ms"}


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    alignment = ["right" if header in _RIGHT else "left" for header in headers]
    return _aligned(cells, headers, alignment)


def grid_text(grid: Grid) -> str:
    cells = [[printable(cell.text) for cell in row] for row in grid.rows]
    alignment = ["right" if is_numeric else "left" for is_numeric in grid.is_numeric]
    return _aligned(cells, grid.headers, alignment)


def _aligned(cells: list[list[str]], headers: Sequence[str], alignment: list[str]) -> str:
    from tabulate import tabulate  # A run shows its progress before it needs this slow import.

    return tabulate(cells, headers, disable_numparse=True, colalign=alignment if cells else None)
