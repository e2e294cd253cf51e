"""The arguments of a script, and the flags that a script cannot take."""

from collections.abc import Mapping, Sequence
from typing import Any

from benchsuite.errors import UsageError
from benchsuite.settings.setting import Settings
from benchsuite.settings.table import SETTINGS, WORK
from benchsuite.zoo.scripts import MODULE, is_script

# Twice a model's, because some of a script's work comes in few steps.
BUDGET_S = 5.0
_FOR_SCRIPTS = ("device", "test", "bs", "models_dir", "script_args", "ranks", "nodes")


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


def for_scripts(models: Sequence[str], settings: Mapping[str, Any], given: Mapping[str, Any]) -> Settings:
    """The settings of these models. Of benchsuite.toml, a script takes only what applies to it."""
    scripts = list(filter(is_script, models))
    if not scripts:
        if settings.get("script_args"):
            raise UsageError(f"Arguments after `--` are for a script, and {models[0]} is not one.")
        return dict(settings)
    if len(scripts) < len(models):
        other = next(model for model in models if not is_script(model))
        raise UsageError(f"Run {scripts[0]} and {other} apart. The script's own arguments go after `--`.")
    refused = [*(setting.name for setting in WORK if setting.name not in _FOR_SCRIPTS), "accuracy"]
    for name in (name for name in refused if given.get(name)):
        flag = SETTINGS[name].flag
        raise UsageError(f"{flag} is not for a script, which runs as it is. The script's own arguments go after `--`.")
    if "auto" in given.get("bs", ()):
        raise UsageError("--bs auto is not for a script. For a script, --bs only states the samples in a step.")
    dropped = {*refused, *({"test", "bs"} - given.keys())}
    return {"test": [], "budget_s": BUDGET_S} | {name: value for name, value in settings.items() if name not in dropped}
