"""Flags that are aliases of other flags. Several come from TorchBench."""

from collections.abc import Iterator, Sequence
from typing import get_args

from benchsuite.errors import UsageError
from benchsuite.results.spec import CompileMode
from benchsuite.settings.setting import Settings
from benchsuite.settings.table import SETTINGS

_NOT_SUPPORTED = ("--distributed", "--cudastreams", "--quantization")


def spelled_out(arguments: Sequence[str]) -> Iterator[str]:
    """Turns `--compile MODE` into `--compile-mode MODE`. argparse cannot tell a mode from a model."""
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        flag, equals, value = word.partition("=")
        if flag in _NOT_SUPPORTED:
            raise UsageError(f"{flag} is not supported.")
        has_mode = flag == "--compile" and (equals or following in get_args(CompileMode))
        yield f"--compile-mode{equals}{value}" if has_mode else word


def with_implied(given: Settings) -> Settings:
    """Add the settings that others imply. `given` comes from one command line or one file."""
    settings = dict(given)
    for setting in SETTINGS.values():
        for name, value in setting.implies.items() if given.get(setting.name) else ():
            if (other := settings.setdefault(name, value)) != value:
                words = ",".join(other) if isinstance(other, list) else other
                raise UsageError(
                    f"{setting.flag} cannot go with --{f'no-{name}' if other is False else f'{name} {words}'}."
                )
    return settings


def is_contradicted(name: str, later: Settings) -> bool:
    """Whether `later` conflicts with a value that the setting `name` implies."""
    implies = SETTINGS[name].implies if name in SETTINGS else {}
    return any(later.get(other, value) != value for other, value in implies.items())
