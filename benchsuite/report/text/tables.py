"""Plain tables for a terminal or a log."""

from collections.abc import Iterable, Sequence

from tabulate import tabulate

from benchsuite.results.units import printable

_RIGHT = {"Batch", "Median ms", "ms/sample", "Throughput", "Gain", "Peak", "Parameters", "Size", "Old ms", "New ms"}


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    alignment = ["right" if header in _RIGHT else "left" for header in headers]
    return tabulate(cells, headers, disable_numparse=True, colalign=alignment if cells else None)
