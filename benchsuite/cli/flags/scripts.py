"""The arguments of a script."""

from collections.abc import Sequence

from benchsuite.errors import UsageError
from benchsuite.settings.setting import Settings
from benchsuite.zoo.scripts import MODULE, is_script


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
