"""TorchBench's flags, as the settings that they stand for."""

from collections.abc import Iterator, Sequence
from typing import Any, get_args

from benchsuite.errors import UsageError
from benchsuite.results.spec import CompileMode

# Each means --compile too.
COMPILING = ("compile_mode", "dynamic_shapes", "backend")
_NOT_SUPPORTED = ("--distributed", "--cudastreams", "--quantization")


def spelled_out(arguments: Sequence[str]) -> Iterator[str]:
    """`--compile MODE` needs telling from `--compile MODEL`, which argparse cannot do."""
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        flag, equals, value = word.partition("=")
        if flag in _NOT_SUPPORTED:
            raise UsageError(f"{flag} is not supported.")
        has_mode = flag == "--compile" and (equals or following in get_args(CompileMode))
        yield f"--compile-mode{equals}{value}" if has_mode else word


def resolved(given: dict[str, Any]) -> dict[str, Any]:
    """`given` is one command line, or one file."""
    settings = dict(given)

    def imply(flag: str, key: str, value: object) -> None:
        if settings.setdefault(key, value) != value:
            other = f"--no-{key}" if settings[key] is False else f"--{key} {','.join(settings[key])}"
            raise UsageError(f"--{flag.replace('_', '-')} cannot go with {other}.")

    if settings.pop("amp", False):
        imply("amp", "precision", ["amp"])
    for flag in ("inductor", "torchdynamo"):
        if settings.pop(flag, False):
            imply(flag, "compile", True)
            if settings.setdefault("backend", "inductor") != "inductor":
                raise UsageError(f"--{flag} cannot go with --backend {settings['backend']}.")
    for flag in filter(settings.get, COMPILING):
        imply(flag, "compile", True)
    if settings.get("profile_folder"):
        imply("profile_folder", "profile", True)
    return settings
