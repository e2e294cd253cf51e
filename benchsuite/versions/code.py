"""Copies the user's code: into the cache for a later night's pairs, and into a snapshot for Slurm's jobs.

The cache keeps a folder as a commit, plus a copy of what is not committed. Every copy leaves out the files that git
ignores or that may hold secrets, and only the user can read it.
"""

import filecmp
import hashlib
import os
import re
import shlex
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

from benchsuite.errors import BenchsuiteError, UsageError
from benchsuite.masking import is_private_file
from benchsuite.results.result import Code, Source
from benchsuite.sandbox.overlay import STUB
from benchsuite.versions import cache, git
from benchsuite.zoo.assets import PACKAGE

# Of the files that git does not track, only these are copied. The others, such as data, are shared by all versions.
SOURCE_FILES = ("*.py", "*.toml", "*.yaml", "*.yml", "*.cfg", "*.ini", "*config*.json")
MAX_FILES, MAX_BYTES = 10_000, 64 * 2**20
# A larger file with such a name is data.
MAX_SOURCE_BYTES = 2**20
# A checkout lies beside links to what lies beside its repository, in so many folders above it.
FOLDERS_ABOVE = 2
# In a copy: the changed files, and the paths of the deleted ones.
_CHANGED, _DELETED = "changed", "deleted"


class NotKept(BenchsuiteError):
    """An earlier version cannot be run again."""


def repository_of(path: Path) -> tuple[Path, str, str | None] | None:
    """As `git.head`, for a file or a folder. None if no repository holds it, or if git ignores it."""
    path = path.resolve()
    with suppress(git.GitError):
        top, commit, branch = git.head(path if path.is_dir() else path.parent)
        return None if path != top and git.ignored(top, [path]) else (top, commit, branch)
    return None


def location_of(file: Path) -> str:
    """REPOSITORY:PATH, which is the same in every clone. A file that is in no repository has its real path."""
    file = file.parent.resolve() / file.name
    if repository := repository_of(file):
        with suppress(git.GitError, ValueError):
            return f"{git.name_of(repository[0])}:{file.resolve().relative_to(repository[0])}"
    return str(file)


def why_no_commit(file: Path) -> str | None:
    """Why git refuses to read the repository that holds a file."""
    try:
        git.head(file.resolve().parent)
    except git.GitError as error:
        if found := re.search(r"(?:dubious ownership in repository at|unsafe repository \() ?'(.*)'", str(error)):
            remedy = shlex.join(["git", "config", "--global", "--add", "safe.directory", found[1]])
            return f"git does not read {found[1]}, because another user owns it. If you trust it, run `{remedy}`."
    return None


def _copyable(folder: Path, paths: Collection[Path]) -> set[Path]:
    """Leave out the paths in `folder` whose names suggest secrets, and those that git ignores.

    git's choice does not count if it ignores all of `folder`, or for an extension that is compiled in place.
    """
    ignored = set()
    if paths and repository_of(folder):
        ignored = git.ignored(folder, [path.relative_to(folder) for path in paths if path.suffix != ".so"])
    return {path for path in paths if not is_private_file(path) and path.relative_to(folder) not in ignored}


def _write_copy(target: Path, content: bytes, mode: int) -> None:
    """Only the user can read the copy. It can be executed if the original could."""
    target.parent.mkdir(parents=True, exist_ok=True)
    target.touch(0o600)
    target.write_bytes(content)
    target.chmod(mode & 0o700 | 0o600)


def _write_link(target: Path, destination: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.symlink_to(destination)


def _is_source(path: Path) -> bool:
    is_named_so = any(fnmatchcase(path.name, pattern) for pattern in SOURCE_FILES)
    return is_named_so and path.name != "benchsuite.toml" and path.is_file()


def _is_importable(folder: Path) -> bool:
    if not folder.name.isidentifier() or folder.is_symlink() or folder == PACKAGE:
        return False
    return folder.name == "src" or any(folder.glob("*.py"))


def _sources(entries: Iterable[Path]) -> Iterator[Path]:
    for entry in entries:
        with suppress(OSError):
            if _is_source(entry):
                yield entry
            elif entry.is_dir() and _is_importable(entry):
                yield from _sources(entry.iterdir())


def _copyable_sources(folder: Path, entries: Iterable[Path]) -> set[Path]:
    """If there are too many, they all count, so that a part of them never passes for the whole code."""
    found = set(islice(_sources(entries), MAX_FILES + 1))
    return _copyable(folder, found) if len(found) <= MAX_FILES else found


def _keep_copy(folder: Path, files: Collection[Path]) -> str | None:
    """Return the name of the copy. Too many files still get a name, so that a later run sees whether they changed."""
    chosen = sorted(files)
    if not chosen:
        return None
    statuses = {file: file.lstat() for file in chosen if os.path.lexists(file)}
    # A changed submodule is a folder.
    fits = len(chosen) <= MAX_FILES and sum(status.st_size for status in statuses.values()) <= MAX_BYTES
    fits = fits and not any(file.is_dir() and not file.is_symlink() for file in statuses)
    contents = {file: file.read_bytes() for file in statuses if fits and not file.is_symlink()}
    digest = hashlib.sha256()
    for file in chosen:
        status = statuses.get(file)
        state = contents.get(file, status and (status.st_size, status.st_mtime_ns))
        digest.update(repr((str(file.relative_to(folder)), state)).encode())

    def fill(copy: Path) -> None:
        (copy / _CHANGED).mkdir()
        for file, status in statuses.items():
            target = copy / _CHANGED / file.relative_to(folder)
            if file in contents:
                _write_copy(target, contents[file], status.st_mode)
            else:
                _write_link(target, file.readlink())
        deleted = (os.fsencode(file.relative_to(folder)) for file in chosen if file not in statuses)
        (copy / _DELETED).write_bytes(b"\0".join(deleted))

    name = digest.hexdigest()[:32]
    if fits:
        # The run goes on. A later run that needs the copy says that it is missing.
        with suppress(OSError, cache.CacheFull):
            cache.add("code", name, fill)
    return name


def keep(folder: Path, file: Path | None = None, *, whole_repository: bool = True) -> tuple[Code, Source | None]:
    """Keep the code in `folder`, which `file` imports from. If a repository holds them, keep that whole repository."""
    folder, source = folder.resolve(), None
    if repository := repository_of(file or folder):
        top, commit, branch = repository
        changed = [
            top / line[3:] for line in git.paths(top, "status", "--porcelain", "--untracked-files=no", "--no-renames")
        ]
        changed += git.hidden_changes(top)
        others = [top / path for path in git.paths(top, "ls-files", "--others", "--directory", "--exclude-standard")]
        is_new = bool(file and any(map(file.resolve().is_relative_to, others)))
        source = Source(commit=commit, dirty=bool(changed) or is_new, branch=branch)
        if whole_repository:
            if is_new and any(map(folder.is_relative_to, others)):
                others += folder.iterdir()
            tracked = {path for path in changed if path.suffix == ".py" or not is_private_file(path)}
            copy = _keep_copy(top, tracked | _copyable_sources(top, others))
            return Code(folder=str(top), commit=commit, copy=copy), source
    copy = _keep_copy(folder, _copyable_sources(folder, folder.iterdir()))
    return Code(folder=str(folder), commit=None, copy=copy), source


def snapshot(folder: Path, target: Path, models: Collection[Path]) -> None:
    """Copy the modules and settings files in `folder`, and its packages with their data files, unless they are large.

    The files in `models` are always copied. Another file that must not be copied becomes a link to its original.
    """
    files = [file for file in folder.glob("*.py") if file.is_file()]
    if len(sources := list(islice(_sources(folder.iterdir()), MAX_FILES))) < MAX_FILES:
        files += (file for file in sources if file.stat().st_size <= MAX_SOURCE_BYTES)
    packages = [marker.parent for marker in folder.glob("*/__init__.py") if marker.parent != PACKAGE]
    copyable = _copyable(folder, [*files, *packages])
    for package in packages:
        if package in copyable or any(model.is_relative_to(package) for model in models):
            inside = [path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
            if sum(path.stat().st_size for path in inside) <= MAX_BYTES:
                files += inside
                copyable |= _copyable(package, inside)
    if len(set(files)) > MAX_FILES:
        raise UsageError(f"{folder} holds over {MAX_FILES:,} files to copy. Give the model its own folder.")
    for file in files:
        copy = target / file.relative_to(folder)
        if os.path.lexists(copy):  # From the snapshot of a folder above or below this one.
            continue
        if file in models or (file in copyable and (file.suffix == ".py" or not file.is_symlink())):
            _write_copy(copy, file.read_bytes(), file.stat().st_mode)
        else:
            _write_link(copy, file)


def restore(code: Code, live: Path, target: Path) -> None:
    """Write `code` into `target`. `live` is today's version of its folder."""
    target.mkdir(parents=True, exist_ok=True)
    if code.commit:
        try:
            git.check_out(live, git.resolve(live, code.commit), target)
        except cache.CacheFull:
            raise
        except BenchsuiteError as error:
            raise NotKept(str(error)) from None
    if code.copy:
        with cache.using("code", code.copy) as copy:
            if copy is None:
                limits = f"{MAX_FILES:,} files and {MAX_BYTES // 2**20} MiB, and no changed submodule"
                raise NotKept(
                    f"The cache has no copy of the uncommitted files in {code.folder}."
                    f" It was removed, or could not be made: the limits are {limits}."
                )
            files = (file for file in (copy / _CHANGED).rglob("*") if file.is_symlink() or file.is_file())
            deleted = (Path(os.fsdecode(path)) for path in (copy / _DELETED).read_bytes().split(b"\0") if path)
            for path in (*deleted, *(file.relative_to(copy / _CHANGED) for file in files)):
                (target / path).unlink(missing_ok=True)
            shutil.copytree(copy / _CHANGED, target, symlinks=True, dirs_exist_ok=True)
    share_other_files(live, target, in_repository=bool(code.commit))


def place_for(live: Path, scratch: Path) -> Path:
    """Where another version of `live` goes, with room for the folders above it."""
    return scratch.joinpath(*live.parts[1:][-FOLDERS_ABOVE:])


def _differs(copy: Path, today: Path) -> bool:
    if copy.is_symlink():  # A stub, or a link to today's file, is a file that all versions share.
        destination = os.readlink(copy)  # noqa: PTH115
        if destination.startswith(STUB) or destination == str(today):
            return False
        return not (today.is_symlink() and os.readlink(today) == destination)  # noqa: PTH115
    return copy.is_file() and not (today.is_file() and filecmp.cmp(today, copy, shallow=False))


def other_versions(live: Path, version: Path, *, is_whole: bool) -> dict[str, str | None]:
    """Each of today's files that `version` has otherwise. If that `is_whole`, it also lacks some that git tracks."""
    found: dict[str, str | None] = {}
    for parent, folders, names in os.walk(version):
        folders[:] = set(folders) - {".git", "__pycache__"}
        for copy in (Path(parent, name) for name in (*names, *folders) if name != ".git"):
            today = live / copy.relative_to(version)
            with suppress(OSError):
                if _differs(copy, today):
                    found[str(today)] = str(copy)
    for path in git.paths(live, "ls-files", "--recurse-submodules") if is_whole else ():
        if not os.path.lexists(version / path) and ((live / path).is_file() or (live / path).is_symlink()):
            found[str(live / path)] = None
    return found


def share_other_files(live: Path, target: Path, *, in_repository: bool) -> None:
    """Link to the files that are no part of any version, such as data and checkpoints. In a sandbox, they look real."""
    others = git.paths(live, "ls-files", "--others", "--directory") if in_repository else os.listdir(live)  # noqa: PTH208
    for path in others:
        _link(live / path, target / path)
    for _ in live.parts[1:][-FOLDERS_ABOVE:]:  # For a path such as ../shared.
        with suppress(OSError):
            for entry in islice(live.parent.iterdir(), MAX_FILES):
                if entry != live:
                    _link(entry, target.parent / entry.name)
        live, target = live.parent, target.parent


def _link(live: Path, target: Path) -> None:
    if live.name in ("__pycache__", ".git"):
        return
    if not os.path.lexists(target):
        with suppress(FileNotFoundError, NotADirectoryError):  # That version does not have its folder.
            target.symlink_to(f"{STUB}{live}")
    elif live.is_dir() and target.is_dir() and not target.is_symlink():
        for entry in live.iterdir():
            _link(entry, target / entry.name)
