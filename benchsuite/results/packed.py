"""Reads the results of a packed sweep by the paths that they had. A file outside the archive overrides its copy."""

import lzma
import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, TypeVar
from zipfile import BadZipFile, ZipFile

import msgspec

from benchsuite.errors import UsageError

# The second archive has the logs, scripts and code. These small files compress far better together than in a zip file.
ARCHIVE, OTHER_FILES = "packed-results.zip", "packed-files.tar.xz"
# The suffix of a result whose tables are stored by column, which compresses better, and the key that marks a table.
BY_COLUMN, _TABLE = ".columns", "$columns"
MAX_FILE_BYTES = 2**30
_T = TypeVar("_T")
# What zipfile raises for damaged data, and then what `_by_row` does.
_DAMAGE = (
    *(BadZipFile, lzma.LZMAError, zlib.error, EOFError, OSError, RuntimeError),
    *(ValueError, TypeError, AttributeError, msgspec.DecodeError),
)


def _by_column(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _by_column(item) for key, item in value.items()}
    if isinstance(value, list) and value and all(isinstance(row, dict) for row in value):
        return {_TABLE: dict(zip(value[0], zip(*map(dict.values, value), strict=True), strict=True))}
    return value


def _by_row(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if (table := value.get(_TABLE)) is not None:
        return [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]
    return {key: _by_row(item) for key, item in value.items()}


def _decoded(columns: bytes) -> Any:
    return _by_row(msgspec.json.decode(columns))


def _restored(columns: bytes) -> bytes:
    return msgspec.json.encode(_decoded(columns)) + b"\n"


def in_columns(content: bytes) -> bytes | None:
    """Store a result's tables by column. Return None unless the very same bytes can be restored from that."""
    with suppress(*_DAMAGE):
        columns = msgspec.json.encode(_by_column(msgspec.json.decode(content)))
        return columns if _restored(columns) == content else None
    return None


@lru_cache(maxsize=2)
def _opened(path: Path, _version: tuple[int, int, int]) -> ZipFile:
    try:
        return ZipFile(path)
    except _DAMAGE as error:
        raise UsageError(f"{path} cannot be read ({error}). Restore it from a backup, or remove it.") from None


def _archive(folder: Path) -> ZipFile | None:
    try:
        status = (folder / ARCHIVE).stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return _opened(folder.absolute() / ARCHIVE, (status.st_ino, status.st_ctime_ns, status.st_size))


def names(folder: Path) -> list[str]:
    archive = _archive(folder)
    return [name.removesuffix(BY_COLUMN) for name in archive.namelist() if "/" not in name] if archive else []


def holds(path: Path) -> bool:
    target = Path(os.path.realpath(path))  # A link to a result keeps working.
    return target.name in names(target.parent)


def status_of(file: str) -> os.stat_result:
    """`os.stat` of the file, or else of the archive. This takes text, because 50,000 Paths take too long to make."""
    try:
        return os.stat(file)  # noqa: PTH116
    except FileNotFoundError:
        target = os.path.realpath(file) if os.path.lexists(file) else file
        return os.stat(f"{target.rpartition('/')[0]}/{ARCHIVE}")  # noqa: PTH116


def _open(path: Path) -> tuple[IO[bytes], bool]:
    archive = _archive(path.parent)
    for suffix in (BY_COLUMN, ""):
        with suppress(KeyError):
            if archive and archive.getinfo(path.name + suffix).file_size <= MAX_FILE_BYTES:
                return archive.open(path.name + suffix), bool(suffix)
    raise FileNotFoundError


def _read_loose(path: Path) -> bytes | None:
    with suppress(FileNotFoundError):  # It may be packed at this moment.
        if path.is_file() and path.stat().st_size <= MAX_FILE_BYTES:
            return path.read_bytes()
    return None


def _read_member(path: Path, from_columns: Callable[[bytes], _T]) -> _T | bytes:
    try:
        member, by_column = _open(Path(os.path.realpath(path)))
        with member:
            return from_columns(member.read()) if by_column else member.read()
    except FileNotFoundError:
        raise UsageError(f"{path} cannot be read: there is no such file, or it is over 1 GiB.") from None
    except UsageError:
        raise
    except _DAMAGE as error:
        raise UsageError(f"{path} is damaged in {ARCHIVE}: {error}") from None


def read_packed(path: Path) -> bytes:
    return _read_member(path, _restored)


def read_bytes(path: Path) -> bytes:
    """Read a file of up to 1 GiB, whether it is packed or not."""
    return read_packed(path) if (content := _read_loose(path)) is None else content


def read_json(path: Path) -> Any:
    """Read a JSON file. This is faster than decoding `read_bytes`, which would encode a packed result again."""
    content = _read_member(path, _decoded) if (loose := _read_loose(path)) is None else loose
    return msgspec.json.decode(content.decode("utf-8-sig")) if isinstance(content, bytes) else content
