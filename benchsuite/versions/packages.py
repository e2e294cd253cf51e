"""Finds what the workers can import, and keeps the installed packages as hard links."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache as remembered
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlparse

from benchsuite.versions import cache

# A copy must leave this much of its disk free.
SPARE_BYTES = 2**30


class ImportPath(NamedTuple):
    """Folders of installed packages, and folders of source code."""

    packages: list[str]
    sources: list[str]


def import_path(env: Mapping[str, str], python: str | None = None) -> ImportPath:
    """For a worker with these extra environment variables, and perhaps another Python."""
    variables = {name: value for name, value in {**os.environ, **env}.items() if name.startswith("PYTHON")}
    return _import_path(tuple(variables.items()), python or sys.executable)


@remembered
def _import_path(variables: tuple[tuple[str, str], ...], python: str) -> ImportPath:
    code = "import json, sys, sysconfig; print(); print(json.dumps([sysconfig.get_path('stdlib'), *sys.path]))"
    command = [python, "-P", "-c", code]
    done = subprocess.run(command, env={**os.environ, **dict(variables)}, capture_output=True, check=True)
    stdlib, *path = (Path(entry).resolve() for entry in json.loads(done.stdout.splitlines()[-1]))
    entries = dict.fromkeys(path)
    packages = [entry for entry in entries if any(entry.glob("*.dist-info"))]
    editable = [folder for entry in packages for folder in _editable_folders(entry)]
    elsewhere = [stdlib, *packages]
    sources = (
        entry
        for entry in dict.fromkeys([*entries, *editable])
        # benchsuite itself is always the current version.
        if entry.is_dir() and not any(map(entry.is_relative_to, elsewhere)) and not (entry / "benchsuite").is_dir()
    )
    return ImportPath(list(map(str, packages)), list(map(str, sources)))


def _editable_folders(packages: Path) -> Iterator[Path]:
    for file in sorted(packages.glob("*.dist-info/direct_url.json")):
        with suppress(OSError, ValueError, KeyError, TypeError):
            origin = json.loads(file.read_bytes())
            if origin["dir_info"]["editable"]:
                yield Path(unquote(urlparse(origin["url"]).path)).resolve()


def _files(folder: str, *, bytecode: bool, above: tuple[int, ...] = ()) -> Iterator[tuple[str, os.stat_result]]:
    """Links are followed, because conda and Spack put a package's files elsewhere."""
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        with suppress(FileNotFoundError, PermissionError):
            if entry.is_file():
                yield entry.path, entry.stat()
            elif entry.is_dir() and (bytecode or entry.name != "__pycache__") and entry.stat().st_ino not in above:
                yield from _files(entry.path, bytecode=bytecode, above=(*above, entry.stat().st_ino))


def fingerprint(folder: str) -> str:
    """It changes if a file is replaced or rewritten. Times are whole seconds, which every file system can copy."""
    states = (
        f"{path[len(folder) :]} {status.st_size} {int(status.st_mtime)}"
        for path, status in _files(folder, bytecode=False)
    )
    return hashlib.sha256(os.fsencode("\0".join(states))).hexdigest()[:32]


def _link_all(folder: str, target: Path, *, may_copy: bool) -> None:
    files = list(_files(folder, bytecode=True))
    unwritten_bytes = sum(status.st_size for _, status in files)
    for parent in dict.fromkeys(path.rpartition("/")[0] for path, _ in files):
        (target / parent[len(folder) + 1 :]).mkdir(parents=True, exist_ok=True)
    for path, status in files:
        linked = f"{target}{path[len(folder) :]}"
        try:
            os.link(os.path.realpath(path) if os.path.islink(path) else path, linked)  # noqa: PTH114
        except OSError:  # It is on another disk, or belongs to another user.
            if not may_copy:
                raise
            if shutil.disk_usage(target).free < unwritten_bytes + SPARE_BYTES:
                raise cache.CacheFull from None
            shutil.copy2(path, linked)
        unwritten_bytes -= status.st_size


@remembered
def keep(folder: str, *, may_copy: bool, sweep: str = "") -> tuple[str, str | None]:
    """Returns the name of the folder's copy, and why it could not be made. Only a wanted copy has such a reason.

    Of a sweep's jobs, only the first tries. The others do not wait for it, because they hold their GPUs.
    """
    name, failure = fingerprint(folder), None
    if cache.has("packages", name):
        return name, None
    try:
        if sweep and not cache.is_first(attempt := f"{sweep}-{name}"):
            return name, cache.note_of(attempt) if may_copy else None
        cache.add("packages", name, lambda target: _link_all(folder, target, may_copy=may_copy))
    except (OSError, cache.CacheFull) as error:
        failure = str(error)
        if sweep:
            cache.add_note(attempt, failure)
    return name, failure if may_copy else None
