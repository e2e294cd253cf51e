"""The cache of kept and installed versions. Each kind of entry is limited in number, and copies of code in bytes."""

import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import Literal

from platformdirs import user_cache_path

from benchsuite.errors import BenchsuiteError

Kind = Literal["packages", "installs", "code", "bisections", "attempts", "scratch"]
# The entries that were used longest ago are removed first. A scratch folder is only left behind by a killed process.
MAX_ENTRIES: dict[Kind, int] = {
    "packages": 8,
    "installs": 6,
    "code": 1000,
    "bisections": 100,
    "attempts": 100,
    "scratch": 0,
}
# Copies of code that are larger than SMALL_BYTES share this much room. The number of entries limits the others.
MAX_CODE_BYTES, SMALL_BYTES = 256 * 2**20, 2**18
VARIABLE = "BENCHSUITE_CACHE"
_LOCK = ".lock"


class CacheFull(BenchsuiteError):
    def __init__(self) -> None:
        super().__init__(
            f"The disk of the cache {root()} is full. Free some space, or set {VARIABLE} to another folder."
        )


def root() -> Path:
    chosen = os.environ.get(VARIABLE)
    return Path(os.path.realpath(Path(chosen).expanduser() if chosen else user_cache_path("benchsuite")))


def folder_of(kind: Kind) -> Path:
    return root() / "versions" / kind


def says_full(text: str) -> bool:
    """For the output of git, pip or a build."""
    return any(os.strerror(number) in text for number in (errno.ENOSPC, errno.EDQUOT))


@contextmanager
def _locked(entry: Path, how: int) -> Iterator[None]:
    with (entry / _LOCK).open("a+") as file:
        fcntl.flock(file, how)
        yield


def remove(entry: Path) -> None:
    """The rename comes first, so that no process can find half an entry."""
    with suppress(OSError):
        trash = folder_of("scratch") / f"removed-{os.urandom(8).hex()}"
        shutil.rmtree(entry.rename(trash), ignore_errors=True)


def _beyond_byte_limit(entries: list[Path]) -> list[Path]:
    sizes = {entry: sum(path.lstat().st_size for path in entry.rglob("*")) for entry in entries}
    large = [entry for entry in entries if sizes[entry] > SMALL_BYTES]
    return [
        entry
        for entry, total in zip(large, accumulate(map(sizes.__getitem__, large)), strict=True)
        if total > MAX_CODE_BYTES
    ]


def _evict(kind: Kind) -> None:
    with suppress(OSError):  # Another process is doing the same.
        entries = sorted(folder_of(kind).glob("[!.]*"), key=lambda entry: entry.stat().st_mtime_ns, reverse=True)
        too_large = _beyond_byte_limit(entries) if kind == "code" else []
        for entry in (*entries[MAX_ENTRIES[kind] :], *too_large):
            with suppress(OSError), _locked(entry, fcntl.LOCK_EX | fcntl.LOCK_NB):
                remove(entry)


@contextmanager
def scratch() -> Iterator[Path]:
    """An empty folder that is removed afterwards. A full disk raises CacheFull."""
    parent = folder_of("scratch")
    try:
        parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with ExitStack() as stack:
            with _locked(parent.parent, fcntl.LOCK_EX):  # Until the new folder has its lock, it looks abandoned.
                _evict("scratch")
                entry = Path(tempfile.mkdtemp(dir=parent))
                stack.callback(shutil.rmtree, entry, ignore_errors=True)
                stack.enter_context(_locked(entry, fcntl.LOCK_SH))
            (entry / "files").mkdir()
            yield entry / "files"
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT) and (not error.filename or str(root()) in str(error)):
            raise CacheFull from None
        raise


def has(kind: Kind, name: str) -> bool:
    """This counts as a use."""
    try:
        os.utime(folder_of(kind) / Path(name).name / "files")
        os.utime(folder_of(kind) / Path(name).name)
    except OSError:
        return False
    return True


def add(kind: Kind, name: str, fill: Callable[[Path], object]) -> Path:
    """Returns the entry's folder. If it is new, `fill` writes into an empty folder that then gets its name."""
    entry = folder_of(kind) / name
    if not has(kind, name):
        with scratch() as files:
            entry.parent.mkdir(exist_ok=True, mode=0o700)
            with _locked(entry.parent, fcntl.LOCK_EX):  # The jobs of a sweep all ask for the same entry.
                if not has(kind, name):
                    fill(files)
                    files.parent.rename(entry)
                    os.utime(entry)
        _evict(kind)
    return entry / "files"


@contextmanager
def using(kind: Kind, name: str) -> Iterator[Path | None]:
    """The entry's folder, or None. It is not removed while it is used."""
    entry = folder_of(kind) / Path(name).name
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(_locked(entry, fcntl.LOCK_SH))
        yield entry / "files" if has(kind, name) else None


def is_first(attempt: str) -> bool:
    """True for only one of all processes that ask about this attempt."""
    folder_of("attempts").mkdir(parents=True, exist_ok=True, mode=0o700)
    try:
        (folder_of("attempts") / attempt).mkdir()
    except FileExistsError:
        return False
    _evict("attempts")
    return True


def add_note(attempt: str, text: str) -> None:
    with suppress(OSError):
        (folder_of("attempts") / attempt / "note").write_bytes(os.fsencode(text))


def note_of(attempt: str) -> str | None:
    with suppress(OSError):
        return os.fsdecode((folder_of("attempts") / attempt / "note").read_bytes()) or None
    return None
