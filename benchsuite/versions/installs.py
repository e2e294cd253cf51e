"""Installs other versions of packages into the cache with pip. They then come first on a side's sys.path."""

import hashlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from benchsuite.errors import BenchsuiteError, UsageError
from benchsuite.machine.libraries import LIBRARIES, version_of
from benchsuite.versions import cache
from benchsuite.versions.packages import import_path

NEAREST_VERSIONS = 8


class InstallFailed(BenchsuiteError):
    pass


def _pip(python: str | None, temporary: Path, *arguments: str) -> str:
    """pip's own settings choose the index."""
    command = [python or sys.executable, "-P", "-m", "pip", "--disable-pip-version-check", "--no-input", *arguments]
    env = {**os.environ, "TMPDIR": str(temporary), "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(
        command, env=env, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", check=False
    )
    if not done.returncode:
        return done.stdout
    if cache.says_full(done.stderr):
        raise cache.CacheFull
    if "No module named pip" in done.stderr:
        raise InstallFailed(f"{command[0]} has no pip. Install it with `{command[0]} -m ensurepip`.")
    if missing := re.search(r"No matching distribution found for (\S+)", done.stderr):
        known = re.search(r"\(from versions: ([0-9][^)]*)\)", done.stderr)
        newest = f" The newest are {', '.join(known[1].split(', ')[-NEAREST_VERSIONS:])}." if known else ""
        unreachable = " pip could not reach its index." if "Retrying" in done.stderr else ""
        raise UsageError(f"pip finds no {missing[1]} for this Python.{newest}{unreachable}")
    errors = re.findall(r"^(?:ERROR|error): (.*)", done.stderr, re.MULTILINE) or done.stderr.splitlines()[-1:]
    raise InstallFailed(f"pip failed: {' '.join(errors[:2])}")


def versions_between(package: str, good: str, bad: str) -> list[str]:
    """From `good` to `bad`. Pre-releases count if one of these two is a pre-release."""
    try:
        first, last = Version(good), Version(bad)
    except InvalidVersion as error:
        raise UsageError(f"With --package, --good and --bad are versions. {error}") from None
    if Version(first.public) >= Version(last.public):
        raise UsageError("--bad must be a later version than --good.")
    flags = ["--pre"] if first.is_prerelease or last.is_prerelease else []
    with cache.scratch() as temporary:
        listing = _pip(None, temporary, "index", "versions", *flags, package)
    known: dict[Version, str] = {}
    for text in listing.partition("Available versions:")[2].partition("\n")[0].split(","):
        with suppress(InvalidVersion):
            known[Version(Version(text).public)] = text.strip()
    first, last = Version(first.public), Version(last.public)
    if missing := [end for end in (first, last) if end not in known]:
        newest = ", ".join(known[version] for version in sorted(known)[-NEAREST_VERSIONS:])
        raise UsageError(f"pip finds no {package}=={missing[0]} for this Python. The newest are {newest}.")
    return [known[version] for version in sorted(known) if first <= version <= last]


def _companions(pins: Sequence[str]) -> Iterator[str]:
    """The installed libraries that need another version too. For example, each torchvision needs one exact torch."""
    wanted = {canonicalize_name(name): version for name, _, version in (pin.partition("==") for pin in pins)}
    for library in (name for name in LIBRARIES if name not in wanted and version_of(name)):
        for line in metadata.requires(library) or ():
            with suppress(InvalidRequirement, InvalidVersion):
                needed = Requirement(line)
                version = wanted.get(canonicalize_name(needed.name))
                if version and not needed.marker and not needed.specifier.contains(version, prereleases=True):
                    yield library


def _share_folders(live: Path, target: Path) -> None:
    """torch finds its CUDA libraries by a path relative to itself, so those that were not replaced must be there."""
    if not os.path.lexists(target):
        target.symlink_to(live)
    elif live.is_dir() and target.is_dir() and not target.is_symlink():
        for entry in live.iterdir():
            _share_folders(entry, target / entry.name)


def _install(pins: Sequence[str], python: str | None, target: Path) -> None:
    with cache.scratch() as temporary:
        report = temporary / "report.json"
        companions = [] if python else sorted(set(_companions(pins)))
        _pip(python, temporary, "install", "--dry-run", "--report", str(report), *pins, *companions)
        needed = [item["metadata"] for item in json.loads(report.read_bytes())["install"]]
        if exact := [f"{about['name']}=={about['version']}" for about in needed]:
            _pip(python, temporary, "install", "--no-deps", "--target", str(target), *exact)
    if (target / "torch").is_dir() and not python:
        for folder in map(Path, import_path({}).packages):
            if (folder / "nvidia").is_dir():
                _share_folders(folder / "nvidia", target / "nvidia")


@contextmanager
def installed(pins: Sequence[str], python: str | None, note: Callable[[str], None]) -> Iterator[Path]:
    """A folder with each NAME==VERSION of `pins`, and with those of their dependencies that must change."""
    with cache.scratch() as temporary:
        present = _pip(python, temporary, "list", "--format=freeze")
    settings = sorted(item for item in os.environ.items() if item[0].startswith("PIP_"))
    name = hashlib.sha256(repr((sorted(pins), python or sys.executable, present, settings)).encode()).hexdigest()[:32]
    if not cache.has("installs", name):
        note(f"Installing {' '.join(pins)} into {cache.root()}.")
    cache.add("installs", name, lambda target: _install(pins, python, target))
    with cache.using("installs", name) as folder:
        if folder is None:
            raise InstallFailed(f"Another process removed {' '.join(pins)} from the cache. Run the command again.")
        yield folder
