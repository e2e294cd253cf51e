"""The paths that arguments name: the stored results that a command reads, and the files that it will write."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING

from benchsuite.cli.flags.files import results_dir, with_site
from benchsuite.errors import UsageError
from benchsuite.settings.table import SETTINGS, Setting, Settings
from benchsuite.settings.values import one_of

if TYPE_CHECKING:
    from benchsuite.analysis.index import Filter
    from benchsuite.sweep.folder import SweepFolder

SWEEP = Setting("sweep", "a sweep's folder or id, or `latest`", "SWEEP")
WHERE_SWEEPS_ARE = SETTINGS["results_dir"].but("where to look for sweeps (default: results)")
FILTERS = (
    SETTINGS["tag"].but("only runs with this tag; you can repeat this flag"),
    Setting("--branch", "only runs of this git branch", "NAME"),
)
BY = Setting("--by", "put the runs in order by date (default) or by commit", "ORDER", one_of(("date", "commit")))
_OUTPUTS = {"json": "--json", "output": "--output", "markdown": "--markdown", "junit": "--junit"}
_INPUTS = (
    "result", "old", "new", "more", "path", "trace", "folder", "sweep", "baseline", "weights", "data", "model",
    "models", "script_args", "a", "b",
)  # fmt: skip
# How the start of a result, a plan or a trace looks.
_STORED = re.compile(rb'"(schema_version|schemaVersion|traceEvents)"|^\x1f\x8b')


def filter_of(flags: Settings) -> "Filter":
    from benchsuite.analysis.index import Filter

    return Filter(dict(flags.get("tag", ())), flags.get("branch"), flags.get("by") == "commit")


def where_sweeps_are(flags: Settings) -> Path:
    return results_dir(with_site(flags), to_read=True)


def folder_of(flags: Settings) -> Path:
    """The results folder of a command that takes it as an argument, or with --results-dir."""
    if "folder" in flags and flags.get("results_dir", flags["folder"]) != flags["folder"]:
        raise UsageError("Name the folder once: as an argument, or with --results-dir.")
    folder = Path(flags["folder"]).expanduser() if flags.get("folder") else where_sweeps_are(flags)
    if not folder.is_dir():
        raise UsageError(f"There is no folder {folder}. Name the folder that contains the results.")
    return folder


def find_sweep(name: str, flags: Settings) -> "SweepFolder":
    from benchsuite.sweep.folder import SweepFolder

    return SweepFolder.find(name, where_sweeps_are(flags))


def stored_path(name: str, flags: Settings) -> Path:
    """A file, a folder, a sweep's id, or `latest`."""
    from benchsuite.results import packed

    path = Path(name).expanduser()
    if name and (path.exists() or packed.holds(path)):
        return path
    try:
        return find_sweep(name, flags).path
    except UsageError:
        if name == "latest":
            raise
        raise UsageError(f"There is no file, folder or sweep {name!r}.") from None


def destination(name: str | None, flag: str = "--json") -> Path | None:
    """Check an output path now, so that a long sweep does not fail at its end."""
    path = Path(name).expanduser() if name else None
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise UsageError(f"{flag}: {path} must be a file in a folder that exists.")
    return path


def _resolved(name: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(name)))  # noqa: PTH111


def _inputs(settings: Settings) -> Iterator[Path]:
    """A word may hold a path with more: FILE.py:FUNCTION, PATH:PLACE, --flag=PATH, or the flags of a side."""
    yield _resolved("benchsuite.toml")
    for value in (settings[key] for key in _INPUTS if key in settings):
        for word in [value] if isinstance(value, str) else value:
            yield from map(_resolved, filter(None, {word, word.rpartition(":")[0], *re.split(r"[= ]", word)}))


def _is_same(one: Path, other: Path) -> bool:
    with suppress(OSError):
        return one == other or one.samefile(other)
    return False


def _holds_stored_data(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return bool(_STORED.search(file.read(4096)))
    return False


def _is_of_a_sweep(path: Path) -> bool:
    from benchsuite.results import packed
    from benchsuite.results.store import PLAN

    if path.name in (packed.ARCHIVE, packed.OTHER_FILES) or packed.holds(path):
        return True
    is_named_so = re.fullmatch(r"[0-9]{4,}-[\w-]+\.(json|trace\.json|comparison)|plan\.\w+|packed-.*", path.name)
    return bool(is_named_so and (path.parent / PLAN).exists() and path.exists())


def _is_json_but_no_metrics_file(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return False
    return not (isinstance(content, dict) and "metrics" in content)


def refuse_to_replace_inputs(settings: Settings, *, keep_json: bool = False) -> None:
    """Refuse an output that would replace an input, another output, or a file of a sweep.

    `keep_json` is for a command that writes no JSON but TorchBench's metrics file. Any other JSON is then not its own
    earlier output, and may be a result, a comparison or a trace.
    """
    outputs = {flag: _resolved(settings[key]) for key, flag in _OUTPUTS.items() if settings.get(key)}
    # Several outputs can go to a pipe or a terminal.
    outputs = {flag: path for flag, path in outputs.items() if path.is_file() or not path.is_relative_to("/dev")}
    outputs = {flag: path for flag, path in outputs.items() if not path.is_relative_to("/proc")}
    for one, other in combinations(outputs, 2):
        if _is_same(outputs[one], outputs[other]):
            raise UsageError(f"{one} and {other} name the same file. Give each its own.")
    for flag, path in outputs.items():
        is_read = path.is_file() and any(
            _is_same(path, each) or (path.is_relative_to(each) and _holds_stored_data(path))
            for each in _inputs(settings)
        )
        if is_read:
            raise UsageError(f"{flag} would replace {path}, which this command reads. Give it another name.")
        if _is_of_a_sweep(path) or (keep_json and _is_json_but_no_metrics_file(path)):
            raise UsageError(f"{flag}: {path} holds stored data, which must not be replaced. Give it another name.")
