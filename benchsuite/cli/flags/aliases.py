"""Spells out short forms: the aliases of flags, several of which come from TorchBench, and a script's arguments."""

from collections.abc import Iterator, Sequence
from typing import get_args

from benchsuite.cli.flags.torchbench import RUN, translated
from benchsuite.errors import UsageError
from benchsuite.results.spec import CompileMode
from benchsuite.settings.table import DYNAMO_BACKENDS, SETTINGS, Settings
from benchsuite.zoo.scripts import MODULE, is_script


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


def with_script_args(arguments: Sequence[str], *, always: bool = False) -> list[str]:
    """Turn `-m NAME` into its model, and each word after `--` into a flag. Without a script, `--` is argparse's."""
    words = list(arguments)
    end = words.index("--") if "--" in words else len(words)
    own, following = words[:end], words[end + 1 :]
    if not (always or any(is_script(word) or word.partition("=")[0] in ("-m", "--module") for word in own)):
        return words
    return [*own, *(f"--script-args={word}" for word in following)]


def with_module(flags: Settings, key: str = "models") -> Settings:
    """`key` is the setting that has the command's model or models."""
    flags = dict(flags)
    if (name := flags.pop("module", None)) is None:
        return flags
    if flags.get(key):
        raise UsageError(f"Give -m {name} or a model, and not both. The script's own arguments go after `--`.")
    return flags | {key: [MODULE + name] if key == "models" else MODULE + name}
