"""Reads settings from benchsuite.toml and from sweep files. Each key has the meaning of the flag of the same name."""

import argparse
import os
import sys
import tomllib
from pathlib import Path
from typing import Any

from benchsuite.cli.flags.aliases import is_contradicted, with_implied
from benchsuite.errors import UsageError, did_you_mean
from benchsuite.settings.table import ON_OFF, SELECTION, SETTINGS, SWITCH, Setting, Settings

SITE_FILE = Path("benchsuite.toml")
MAX_FILE_BYTES = 2**20
_KEYS = {
    flag.removeprefix("--").replace("-", "_"): setting
    for setting in SETTINGS.values()
    for flag in setting.long_flags or [setting.name]
    if setting.in_files
}
_PLURALS = {"devices": "device", "tests": "test", "batch_sizes": "bs", "precisions": "precision", "model": "models"}


def site_settings() -> Settings:
    return read_settings(SITE_FILE, site=True) if SITE_FILE.exists() else {}


def with_site(flags: Settings) -> Settings:
    return merged(site_settings(), flags)


def merged(*sources: Settings) -> Settings:
    """Later sources override earlier ones. NAME=VALUE pairs are merged, and a choice of models replaces the last."""
    settings: Settings = {}
    for later in map(with_implied, sources):
        replaced = SELECTION if any(map(later.get, SELECTION)) else ()
        settings = {
            name: settings[name] for name in settings if name not in replaced and not is_contradicted(name, later)
        }
        pairs = (setting.name for setting in SETTINGS.values() if setting.pairs and setting.name in later)
        settings |= later | {name: settings.get(name, {}) | dict(later[name]) for name in pairs}
    return settings


def results_dir(settings: Settings, *, to_read: bool = False) -> Path:
    """If the working folder is read-only, as in a packaged install, the default is in the user's data folder."""
    if settings.get("results_dir"):
        return Path(settings["results_dir"]).expanduser()
    default = Path("results")
    if os.access(default if default.exists() else ".", os.W_OK):
        return default
    from platformdirs import user_data_path

    fallback = user_data_path("benchsuite") / default
    if to_read and default.is_dir() and not fallback.exists():
        return default
    print(f"The working folder is read-only, so results go to {fallback}.", file=sys.stderr)
    return fallback


def read_settings(path: Path, *, site: bool = False) -> Settings:
    """A [slurm] table groups keys. In a sweep file it also means --slurm, but in benchsuite.toml it does not."""
    if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
        raise UsageError(f"{path} is not a settings file: there is no such file, or it is over 1 MiB.")
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not TOML in UTF-8: {error}") from None
    pairs = list(table.items())
    if isinstance(table.get("slurm"), dict):
        grouped = table["slurm"] if site else {"slurm": True} | table["slurm"]
        pairs = [*(pair for pair in pairs if pair[0] != "slurm"), *grouped.items()]

    settings: Settings = {}
    for key, value in pairs:
        name = key.replace("-", "_")
        setting = _KEYS.get(_PLURALS.get(name, name))
        if setting is None:
            raise UsageError(f"{path}: unknown key {key!r}.{did_you_mean(name, _KEYS)}")
        if setting.name in settings:
            raise UsageError(f"{path}: {key} is given twice.")
        try:
            settings[setting.name] = _relative_to(path.parent, setting, _converted(setting, value))
        except argparse.ArgumentTypeError as error:
            raise UsageError(f"{path}: {key}: {error}.") from None
    return settings


def _converted(setting: Setting, value: Any) -> Any:
    if setting.action in (SWITCH, ON_OFF):
        if not isinstance(value, bool):
            raise argparse.ArgumentTypeError(f"expected true or false, not {value!r}")
        return value
    if isinstance(value, dict) and setting.pairs:
        bare = setting.name == "sbatch"
        value = [name if bare and item is True else f"{name}={_text(item)}" for name, item in value.items()]
    texts = [_text(item) for item in value] if isinstance(value, list) else [_text(value)]
    parse = setting.parse or str
    if setting.nargs or setting.action == "append":
        return [parse(text) for text in texts]
    if len(texts) != 1 and not setting.parse:
        raise argparse.ArgumentTypeError(f"expected one value, not {value!r}")
    return parse(",".join(texts))


def _text(value: Any) -> str:
    if isinstance(value, bool | list | dict) or "\0" in str(value):
        raise argparse.ArgumentTypeError(f"expected text or a number, not {value!r}")
    return str(value)


def _relative_to(folder: Path, setting: Setting, value: Any) -> Any:
    """A path in a file is relative to that file, because cron may start the command in any folder."""
    if setting.metavar == "MODEL":
        return [str(folder / Path(name).expanduser()) if ".py:" in f"{name}:" else name for name in value]
    if setting.path_unless is None or not value or value in setting.path_unless:
        return value
    if isinstance(value, list):
        return [str(folder / Path(path).expanduser()) for path in value]
    return str(folder / Path(value).expanduser())
