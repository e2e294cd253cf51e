"""Reads settings from benchsuite.toml and from sweep files. Each key has the meaning of the flag of the same name."""

import argparse
import os
import sys
import tomllib
from pathlib import Path
from typing import Any

from benchsuite.cli.flags.aliases import is_contradicted, with_implied
from benchsuite.errors import UsageError, did_you_mean
from benchsuite.masking import remember_arguments
from benchsuite.settings.table import OF_ONE_RUN, ON_OFF, SELECTION, SETTINGS, SWITCH, Setting, Settings
from benchsuite.zoo.scripts import MODULE

SITE_FILE = Path("benchsuite.toml")
MAX_FILE_BYTES = 2**20
_KEYS = {
    flag.removeprefix("--").replace("-", "_"): setting
    for setting in SETTINGS.values()
    for flag in setting.long_flags or [setting.name]
    if setting.in_files
}
PLURALS = {"devices": "device", "tests": "test", "batch_sizes": "bs", "precisions": "precision", "model": "models"}


def site_settings() -> Settings:
    return read_settings(SITE_FILE, site=True) if SITE_FILE.exists() else {}


def with_site(flags: Settings) -> Settings:
    return merged(site_settings(), flags)


def merged(*sources: Settings) -> Settings:
    """Later sources override earlier ones. NAME=VALUE pairs are merged, and a choice of models replaces the last."""
    settings: Settings = {}
    for later in map(with_implied, sources):
        replaced = (*SELECTION, "runs") if any(map(later.get, SELECTION)) else ()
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
    if site or "run" not in table:
        return _settings_of(pairs, path.parent, str(path))
    if not (isinstance(runs := table["run"], list) and all(isinstance(run, dict) for run in runs)):
        raise UsageError(f"{path}: write [[run]] above each run, with two pairs of brackets.")
    settings = _settings_of([pair for pair in pairs if pair[0] != "run"], path.parent, str(path))
    return settings | {"runs": [_run_of(run, path, number) for number, run in enumerate(runs, 1)]}


def _run_of(table: dict[str, Any], path: Path, number: int) -> Settings:
    """Its model is relative to its working folder, and every other path to the sweep file."""
    where, own = f"{path}: [[run]] {number}", dict(table)
    model, folder, arguments = own.pop("model", None), own.pop("folder", "."), own.pop("args", [])
    if not (isinstance(model, str) and model and isinstance(folder, str)):
        raise UsageError(f'{where} needs one model, such as model = "train.py". Its folder must be text too.')
    if not isinstance(arguments, list):
        raise UsageError(f'{where}: args must be a list of words, such as args = ["--epochs", "3"].')
    run = _settings_of([*own.items(), ("script_args", arguments)], path.parent.absolute(), where)
    if others := [key for key in own if _setting_of(key, where).name not in OF_ONE_RUN]:
        raise UsageError(f"{where}: {others[0]} is for the whole sweep. Put it above the first [[run]].")
    if not (place := path.parent.absolute() / Path(folder).expanduser()).is_dir():
        raise UsageError(f"{where}: there is no folder {place}.")
    remember_arguments(run["script_args"])
    name = MODULE + model.removeprefix("-m ").strip() if model.startswith("-m ") else model
    return merged(run) | {"models": [name], "folder": str(place.resolve())}


def _setting_of(key: str, where: str) -> Setting:
    name = key.replace("-", "_")
    if (setting := _KEYS.get(PLURALS.get(name, name))) is None:
        raise UsageError(f"{where}: unknown key {key!r}.{did_you_mean(name, _KEYS)}")
    return setting


def _settings_of(pairs: list[tuple[str, Any]], folder: Path, where: str) -> Settings:
    settings: Settings = {}
    for key, value in pairs:
        if (setting := _setting_of(key, where)).name in settings:
            raise UsageError(f"{where}: {key} is given twice.")
        try:
            settings[setting.name] = setting.relative_to(folder, _converted(setting, value))
        except argparse.ArgumentTypeError as error:
            raise UsageError(f"{where}: {key}: {error}.") from None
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
