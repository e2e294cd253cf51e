"""Settings from TOML files: a site's benchsuite.toml, and sweep files. A key means what the flag of its name means."""

import argparse
import os
import sys
import tomllib
from pathlib import Path
from typing import Any

from benchsuite.cli import aliases
from benchsuite.cli.run_flags import run_parser
from benchsuite.errors import UsageError, did_you_mean

SITE_FILE = Path("benchsuite.toml")
MAX_FILE_BYTES = 2**20
Settings = dict[str, Any]

_SELECTION = ("models", "all", "suite")
_REPEATED = ("models", "skip", "env", "setup", "sbatch")
_NOT_IN_FILES = ("help", "sweep", "list", "dry_run")
_PLURALS = {"devices": "device", "tests": "test", "batch_sizes": "bs", "precisions": "precision", "model": "models"}
_KEYWORDS = ("auto", "pretrained", "random", "standard", "synthetic")
# Keys whose value is a path, unless it is one of these words.
_PATHS = {
    "weights": _KEYWORDS,
    "data": _KEYWORDS,
    "results_dir": (),
    "json": (),
    "baseline": ("latest",),
    "models_dir": (),
    "profile_folder": (),
    "output": (),
}


def site_settings() -> Settings:
    return read_settings(SITE_FILE, site=True) if SITE_FILE.exists() else {}


def merged(*layers: Settings) -> Settings:
    """Later ones win. Variables and sbatch options add up, and a choice of models replaces any earlier one."""
    settings: Settings = {}
    for layer in map(aliases.resolved, layers):
        overruled = [*(aliases.COMPILING if layer.get("compile") is False else ())]
        overruled += ["profile_folder"] if layer.get("profile") is False else []
        if any(layer.get(key) for key in _SELECTION):
            overruled += _SELECTION
        settings = {key: value for key, value in settings.items() if key not in overruled}
        added = {key: settings.get(key, {}) | dict(layer[key]) for key in ("env", "sbatch") if key in layer}
        settings |= layer | added
    return settings


def results_dir(settings: Settings) -> Path:
    """Packagers install the tree read-only, so the default gives way to the user's data folder there."""
    if settings.get("results_dir"):
        return Path(settings["results_dir"]).expanduser()
    default = Path("results")
    if os.access(default if default.exists() else ".", os.W_OK):
        return default
    from platformdirs import user_data_path

    print(
        f"The working folder is read-only, so results go to {user_data_path('benchsuite') / default}.", file=sys.stderr
    )
    return user_data_path("benchsuite") / default


def destination(name: str | None, flag: str = "--json") -> Path | None:
    """Checked before a night's work, not after it."""
    path = Path(name).expanduser() if name else None
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise UsageError(f"{flag}: {path} must be a file in a folder that exists.")
    return path


def read_settings(path: Path, *, site: bool = False) -> Settings:
    """A [slurm] table groups keys. In a sweep file it also means --slurm; a site's only gives defaults."""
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

    actions = {
        flag[2:].replace("-", "_"): action
        for flag, action in run_parser().flags.items()
        if flag.startswith("--") and not flag.startswith("--no-") and action.dest not in _NOT_IN_FILES
    }
    actions["models"] = argparse.Action([], "models")
    settings: Settings = {}
    for key, value in pairs:
        name = key.replace("-", "_")
        action = actions.get(_PLURALS.get(name, name))
        if action is None:
            raise UsageError(f"{path}: unknown key {key!r}.{did_you_mean(name, actions)}")
        if action.dest in settings:
            raise UsageError(f"{path}: {key} is given twice.")
        try:
            settings[action.dest] = _converted(action, value)
        except argparse.ArgumentTypeError as error:
            raise UsageError(f"{path}: {key}: {error}.") from None
    return _anchored(settings, path.parent)


def _converted(action: argparse.Action, value: Any) -> Any:
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise argparse.ArgumentTypeError(f"expected true or false, not {value!r}")
        return value
    if isinstance(value, dict) and action.dest in ("env", "sbatch"):
        bare = action.dest == "sbatch"
        value = [name if bare and item is True else f"{name}={_text(item)}" for name, item in value.items()]
    texts = [_text(item) for item in value] if isinstance(value, list) else [_text(value)]
    parse: Any = action.type or str
    if action.dest in _REPEATED:
        return [parse(text) for text in texts]
    if len(texts) != 1 and not action.type:
        raise argparse.ArgumentTypeError(f"expected one value, not {value!r}")
    return parse(",".join(texts))


def _text(value: Any) -> str:
    if isinstance(value, bool | list | dict) or "\0" in str(value):
        raise argparse.ArgumentTypeError(f"expected text or a number, not {value!r}")
    return str(value)


def _anchored(settings: Settings, folder: Path) -> Settings:
    """A path in a file is relative to that file, wherever cron starts the command."""
    for key, keywords in _PATHS.items():
        if key in settings and settings[key] not in keywords:
            settings[key] = str(folder / Path(settings[key]).expanduser())
    for key in ("models", "skip"):
        if key in settings:
            settings[key] = [
                str(folder / Path(name).expanduser()) if ".py:" in name else name for name in settings[key]
            ]
    return settings
