"""Flags that are aliases of other flags. Several come from TorchBench."""

from collections.abc import Iterator, Sequence
from typing import get_args

from benchsuite.cli.flags.torchbench import RUN, translated
from benchsuite.errors import UsageError
from benchsuite.results.spec import CompileMode
from benchsuite.settings.setting import Settings
from benchsuite.settings.table import DYNAMO_BACKENDS, SETTINGS


def spelled_out(arguments: Sequence[str]) -> Iterator[str]:
    """Translates TorchBench's flags, and turns `--compile MODE` into `--compile-mode MODE`.

    argparse cannot tell a mode from a model.
    """
    arguments = list(translated(arguments, RUN))
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        flag, equals, value = word.partition("=")
        has_mode = flag == "--compile" and (equals or following in get_args(CompileMode))
        yield f"--compile-mode{equals}{value}" if has_mode else word


def with_implied(given: Settings) -> Settings:
    """Add the settings that others imply. `given` comes from one command line or one file."""
    settings = dict(given)
    for setting in SETTINGS.values():
        implies = dict(setting.implies) if given.get(setting.name) else {}
        if implies and setting.name == "torchdynamo":
            implies["backend"] = [DYNAMO_BACKENDS[settings.pop("torchdynamo")]]
        for name, value in implies.items():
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
