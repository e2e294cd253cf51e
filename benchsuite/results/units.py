"""Formats numbers and users' text for printing."""

from collections.abc import Sequence
from math import ceil, floor, inf, log10

MISSING = "-"
NS_PER_MS = 1_000_000


def number(value: float | None, decimals: int = 2) -> str:
    return MISSING if value is None else f"{value:,.{decimals}f}"


def decimals_for(uncertainty: float) -> int:
    """The decimals that show a value with this uncertainty. It is negative if even the units are not known."""
    return ceil(-log10(uncertainty / 2)) if 0 < uncertainty < inf else 0


def rounded(value: float, uncertainty: float | None = None) -> str:
    """With no more digits than were measured, but with three. The uncertainty is 1% if it is not known."""
    decimals = max(decimals_for(uncertainty or value / 100), 2 - floor(log10(value)) if 0 < value < inf else 0)
    return number(round(value, decimals), max(decimals, 0))


def span(ends: tuple[float, float] | None) -> str:
    return " – ".join(number(end, 3) for end in ends) if ends else MISSING


def scaled(value: float | None, unit: str = "") -> str:
    """Three significant digits with a decimal prefix, such as 4.09 G or 102 MB."""
    if value is None:
        return MISSING
    for prefix in ("", "k", "M", "G", "T", "P"):
        if abs(value) < 999.5 or prefix == "P":
            break
        value /= 1000
    return f"{value:.3g} {prefix}{unit}".rstrip()


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def first_few(names: Sequence[str], shown: int) -> str:
    """List the first names and count the rest, as in "a, b and 3 more"."""
    listed = ", ".join(names[:shown])
    return f"{listed} and {len(names) - shown} more" if len(names) > shown else listed


def printable(text: str) -> str:
    """Escape control characters, so that the text cannot control a terminal or break a table row."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
