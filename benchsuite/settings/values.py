"""Parsers for the values of flags. Each raises argparse.ArgumentTypeError for text that it cannot read."""

import argparse
import math
import re
from collections.abc import Callable, Sequence
from datetime import date
from typing import NoReturn, TypeVar

_T = TypeVar("_T")
_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def _refuse(text: str, expected: str) -> NoReturn:
    raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")


def whole(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,20}", text.strip()) or not least <= int(text) <= most:
            _refuse(text, f"a whole number from {least} to {most:,}")
        return int(text)

    return parse


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    return value if 0 < value <= 10**7 else _refuse(text, "a number of seconds above 0 and up to 10,000,000")


def milliseconds(text: str) -> float:
    match = re.fullmatch(r"([0-9]{1,9}\.?[0-9]*|\.[0-9]+) ?(ms)?", text.strip())
    return float(match[1]) if match and float(match[1]) else _refuse(text, "a number of milliseconds above 0")


def amount(*, scaled: bool) -> Callable[[str], float]:
    """If `scaled`, also accept prefixes as tables print them: 1.5M, 20 kB."""

    def parse(text: str) -> float:
        match = re.fullmatch(
            r"((?:[0-9]{1,20}\.?[0-9]*|\.[0-9]+)(?:E-?[0-9]{1,2})?) ?([KMGT]?)(B?)", text.strip().upper()
        )
        # 1B may mean a billion.
        if not match or (match[3] and not match[2]) or (match[2] and not scaled):
            _refuse(text, "a number, perhaps with k, M, G or T" if scaled else "a number")
        return float(match[1]) * float(1000 ** " KMGT".index(match[2] or " "))

    return parse


def percentage(text: str) -> float:
    """Returns a fraction. 5%, 5 and 0.05 all mean the same, but 0.5 is ambiguous."""
    match = re.fullmatch(r"([0-9]{1,4}(?:\.[0-9]*)?|\.[0-9]+) ?(%?)", text.strip())
    if not match:
        _refuse(text, "a percentage, such as 5%")
    value = float(match[1])
    if not match[2] and 0.25 < value < 1:
        raise argparse.ArgumentTypeError(f"{text} is ambiguous: write {value:g}% or {100 * value:g}%")
    return value / 100 if match[2] or value >= 1 else value


def day(text: str) -> str:
    try:
        return date.fromisoformat(text).isoformat()
    except ValueError:
        _refuse(text, "a date, such as 2026-01-31")


def one_of(choices: Sequence[str]) -> Callable[[str], str]:
    return lambda text: text if text in choices else _refuse(text, " or ".join(choices))


def supported(choices: Sequence[str]) -> Callable[[str], str]:
    """For a flag that has more choices in TorchBench."""

    def parse(text: str) -> str:
        if text not in choices:
            raise argparse.ArgumentTypeError(f"{text!r} is not supported. Use {' or '.join(choices)}")
        return text

    return parse


def batch_size(text: str) -> int | str:
    return text if text == "auto" else whole(1, 2**31)(text)


def several(parse: Callable[[str], _T]) -> Callable[[str], list[_T]]:
    """Values separated by commas. A value that is given twice counts once."""
    return lambda text: list(dict.fromkeys(parse(part.strip()) for part in text.split(",")))


def matching(pattern: str, expected: str) -> Callable[[str], str]:
    return lambda text: text if re.fullmatch(pattern, text) and text.isprintable() else _refuse(text, expected)


device = matching(r"cpu|mps|(cuda|xpu)(:(0|[1-9][0-9]?))?", "cpu, cuda, cuda:N, xpu, xpu:N or mps")
line = matching(r".+", "one line of text")
label = matching(r"\S(.{0,198}\S)?", "a name of up to 200 characters, on one line")
gpus = matching(r"([\w.-]+:)?[0-9]+", "a number, or TYPE:NUMBER")


def memory(text: str) -> str:
    """Slurm reads a number without a unit as megabytes. A small one is refused, since it probably means gigabytes."""
    match = re.fullmatch(r"([0-9]{1,12}) ?(?:([KMGT])I?B?)?", text.upper())
    if not match or (not match[2] and 0 < int(match[1]) < 1000):
        _refuse(text, "a size with its unit, such as 16G or 500M")
    return match[1] + (match[2] or "")


def size(text: str) -> int:
    """In bytes. GB and G are powers of 1000, and GiB is a power of 1024."""
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]*)?|\.[0-9]+) ?(?:([KMGT])(I?)B?|B)", text.strip().upper())
    found: int = round(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " ")) if match else 0
    return found or _refuse(text, "a size above 0 with its unit, such as 24GB or 16GiB")


def duration(text: str) -> int:
    return seconds_in(text) or _refuse(text, "minutes, HH:MM:SS, D-HH:MM:SS, or a number with s, m, h or d")


def time_span(text: str) -> float:
    """A bare number means seconds."""
    if re.fullmatch(r"[0-9.]+", text):
        return seconds(text)
    return (text.endswith(("s", "m", "h")) and seconds_in(text)) or _refuse(text, "a time such as 90s, 10m or 1h")


def age(text: str) -> float:
    """In seconds. The unit is required, because a bare number means minutes in other flags."""
    found = math.inf if text == "never" else seconds_in(text) if text.endswith(("d", "h")) else None
    return _refuse(text, "days or hours, such as 90d or 12h, or `never`") if found is None else found


def variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (equals and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)) or "\0" in value:
        _refuse(text, "NAME=VALUE")
    return name, value


def sbatch_option(text: str) -> tuple[str, str]:
    key, _, value = text.removeprefix("--").partition("=")
    if not re.fullmatch(r"[a-z][a-z0-9_-]+", key) or not value.isprintable():
        _refuse(text, "OPTION or OPTION=VALUE on one line, with sbatch's long name for the option")
    return key.replace("_", "-"), value


def tag(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (equals and re.fullmatch(r"[\w.-]{1,100}", key) and value.isprintable() and len(value) <= 1000):
        _refuse(text, "KEY=VALUE on one line, with only letters, digits, _, - and . in KEY")
    return key, value


package = matching(r"[A-Za-z0-9][A-Za-z0-9._-]*", "the name of a package")
pin = matching(r"[A-Za-z0-9][A-Za-z0-9._-]*==[0-9][A-Za-z0-9.!+_-]*", "PACKAGE==VERSION, such as torch==2.15.0")


def module(text: str) -> str:
    if not all(part.isidentifier() for part in text.split(".")):
        raise argparse.ArgumentTypeError(f"expected a module's name, such as tools.train, not {text!r}")
    return text


def seconds_in(text: str) -> int | None:
    """Slurm's forms (M, M:S, H:M:S, D-H, D-H:M, D-H:M:S), or a number with s, m, h or d. None for anything else."""
    if match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhd])", text):
        return round(float(match[1]) * _UNITS_S[match[2]])
    if not (match := re.fullmatch(r"(?:(\d{1,9})-)?(\d{1,9}(?::\d{1,9}){0,2})", text)):
        return None
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
