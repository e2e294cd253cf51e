"""Turns the keyword arguments of a Python function into the words of its command."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from benchsuite.cli.flags.files import PLURALS
from benchsuite.errors import UsageError, did_you_mean
from benchsuite.settings.table import ON_OFF, SWITCH, Setting

_ALIASES = PLURALS | {"model": "model", "args": "script_args", "with_": "with"}


def words_of(keywords: Mapping[str, Any], settings: Iterable[Setting], where: str) -> list[str]:
    """Each key is a long flag with _ for -, as in a sweep file. None leaves a flag out. `where` names the function."""
    known = {flag[2:].replace("-", "_"): setting for setting in settings for flag in setting.long_flags}
    words: list[str] = []
    for key, value in keywords.items():
        name = key.replace("-", "_")
        if (setting := known.get(_ALIASES.get(name, name))) is None:
            raise UsageError(f"{where} does not take {key!r}.{did_you_mean(name, known)}")
        if value is not None:
            words += _words(setting, value, f"{where}: {key}")
    return words


def _words(setting: Setting, value: Any, where: str) -> Iterator[str]:
    flag = setting.flag
    if setting.action in (SWITCH, ON_OFF):
        if not isinstance(value, bool):
            raise UsageError(f"{where} must be True or False, not {value!r}.")
        if value or setting.action is ON_OFF:
            yield flag if value else f"--no-{flag[2:]}"
        return
    if isinstance(value, Mapping) and setting.pairs:
        is_bare = setting.name == "sbatch"
        value = [name if is_bare and item is True else f"{name}={_text(item, where)}" for name, item in value.items()]
    if setting.name == "script_args" and isinstance(value, str):
        raise UsageError(f'{where} must be a list of words, such as ["--epochs", "3"].')
    texts = [_text(item, where) for item in (value if isinstance(value, list | tuple | range) else [value])]
    yield from (f"{flag}={text}" for text in (texts if setting.action in ("append", "extend") else [",".join(texts)]))


def _text(value: object, where: str) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, bool) or not (isinstance(value, str) or hasattr(value, "__float__")):
        raise UsageError(f"{where} must be text or a number, not {value!r}.")
    return str(value)
