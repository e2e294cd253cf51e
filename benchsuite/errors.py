"""Errors that the command line prints as a message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

from benchsuite.masking import masked


class BenchsuiteError(Exception):
    """Something could not be done."""

    exit_status = 1


class UsageError(BenchsuiteError, ValueError):
    """The arguments or settings are invalid."""

    exit_status = 2


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the choices nearest to `word`. It starts with a space, and is empty if none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    near = get_close_matches(word.lower(), by_lower_case, n=3)
    return f" Did you mean {' or '.join(by_lower_case[match] for match in near)}?" if near else ""


def one_line(error: BaseException) -> str:
    """The type of an exception and the first line of its message."""
    message = masked(str(error).strip().partition("\n")[0][:4000])[:400]  # A secret that is cut is hard to find.
    if isinstance(error, BenchsuiteError):
        return message
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
