"""Packs a finished sweep into two archives, and unpacks it.

A file is deleted only after its archive is on the disk and has been read back, so an interruption loses nothing.
"""

import io
import lzma
import os
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO
from zipfile import ZIP_DEFLATED, ZIP_LZMA, ZipFile

from benchsuite.errors import UsageError
from benchsuite.results import packed, store
from benchsuite.results.atomic import write_atomically
from benchsuite.results.packed import OTHER_FILES
from benchsuite.sweep.folder import SweepFolder

_SUBFOLDERS = ("logs", "code", "slurm")
# Given a file's name and content, an edit returns the content to keep, or None to keep nothing.
Edit = Callable[[str, bytes], bytes | None]


def keep(_name: str, content: bytes) -> bytes:
    return content


def _is_small_file(path: Path) -> bool:
    """Links and huge files stay where they are."""
    return path.is_file() and not path.is_symlink() and path.stat().st_size <= packed.MAX_FILE_BYTES


def _loose_results(folder: SweepFolder) -> list[Path]:
    """Also their traces. Any file that the user put into the folder stays."""
    kinds = folder.result_path, folder.trace_path, folder.prof_path
    ours = {path_of(index).name for path_of in kinds for index in range(len(folder.plan.entries))}
    return [path for path in sorted(folder.path.iterdir()) if path.name in ours and _is_small_file(path)]


def _subfolders(folder: SweepFolder) -> list[Path]:
    """Parents come before their children."""
    tops = (folder.path / name for name in _SUBFOLDERS)
    return sorted(Path(parent) for top in tops if not top.is_symlink() for parent, _, _ in os.walk(top))


def _loose_others(folder: SweepFolder) -> list[Path]:
    return [path for parent in _subfolders(folder) for path in sorted(parent.iterdir()) if _is_small_file(path)]


def is_whole(folder: SweepFolder) -> bool:
    """Whether it is packed, and the packing was not interrupted."""
    if not folder.is_packed:
        return False
    names = set(packed.names(folder.path))
    return not any(path.name in names and _is_small_file(path) for path in folder.path.iterdir())


def _results(folder: SweepFolder) -> Iterator[tuple[str, bytes]]:
    for name in sorted({*packed.names(folder.path), *(path.name for path in _loose_results(folder))}):
        yield name, packed.read_bytes(folder.path / name)


def _tar_members(path: Path) -> Iterator[tuple[str, bytes]]:
    try:
        with lzma.open(path) as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
            for member in archive:
                if member.isfile() and (content := archive.extractfile(member)):
                    yield member.name, content.read()
            stream.read()  # The checksum is at the end.
    except (tarfile.TarError, lzma.LZMAError, EOFError) as error:
        raise UsageError(f"{path} is damaged: {error}") from None


def _others(folder: SweepFolder) -> Iterator[tuple[str, bytes]]:
    loose = {str(path.relative_to(folder.path)): path for path in _loose_others(folder)}
    yield from ((name, path.read_bytes()) for name, path in loose.items() if "__pycache__" not in name.split("/"))
    if (folder.path / OTHER_FILES).exists():
        yield from ((name, content) for name, content in _tar_members(folder.path / OTHER_FILES) if name not in loose)


def _edited(files: Iterator[tuple[str, bytes]], edit: Edit) -> Iterator[tuple[str, bytes]]:
    return ((name, kept) for name, content in files if (kept := edit(name, content)) is not None)


def _write_results(folder: SweepFolder, edit: Edit, output: IO[bytes]) -> None:
    with ZipFile(output, "w") as archive:
        for name, content in _edited(_results(folder), edit):
            is_result = name.endswith(".json") and not name.endswith(".trace.json")
            if is_result and (columns := packed.in_columns(content)):
                archive.writestr(name + packed.BY_COLUMN, columns, ZIP_LZMA)
            else:  # A trace may be large, and this is much faster.
                archive.writestr(name, content, ZIP_DEFLATED)


def _write_others(folder: SweepFolder, edit: Edit, output: IO[bytes]) -> None:
    with tarfile.open(fileobj=output, mode="w:xz") as archive:
        for name, content in _edited(_others(folder), edit):
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(content), int(folder.created.timestamp())
            archive.addfile(member, io.BytesIO(content))


def _check_results(path: Path) -> None:
    with ZipFile(path) as archive:
        if name := archive.testzip():
            raise UsageError(f"{name} was damaged while it was written to {path.parent}.")


def _check_others(path: Path) -> None:
    for _ in _tar_members(path):
        pass


@contextmanager
def _replacing(path: Path, check: Callable[[Path], None]) -> Iterator[IO[bytes]]:
    temporary = path.with_name(".packing")  # One name, so that the next try reuses what a killed process left.
    try:
        with temporary.open("wb") as output:
            yield output
            output.flush()
            os.fsync(output.fileno())
        check(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    _sync(path.parent)


def _sync(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _keep_overridden(folder: SweepFolder) -> None:
    """If a file outside the archive differs from its packed copy, that copy is kept as an earlier attempt."""
    for path in _loose_results(folder):
        with suppress(UsageError):  # It has no copy that can be read.
            if (content := packed.read_packed(path)) != path.read_bytes():
                _restore(folder, f"logs/{path.stem}.{store.new_id()}.attempt", content)


def pack(folder: SweepFolder, edit: Edit = keep) -> None:
    """The caller holds the sweep's lock. The report is deleted, since `benchsuite report` can make it again."""
    _keep_overridden(folder)
    # The results go last, because `is_whole` looks only for them.
    others, results = _loose_others(folder), _loose_results(folder)
    with _replacing(folder.path / OTHER_FILES, _check_others) as output:
        _write_others(folder, edit, output)
    with _replacing(folder.path / packed.ARCHIVE, _check_results) as output:
        _write_results(folder, edit, output)
    for path in (folder.report, *others):
        path.unlink(missing_ok=True)
    for subfolder in reversed(_subfolders(folder)):
        with suppress(OSError):  # It holds a link or a huge file.
            subfolder.rmdir()
    for path in results:
        path.unlink()


def size_of(folder: SweepFolder) -> int:
    """The bytes in the files that `pack` replaces."""
    named = folder.report, folder.path / OTHER_FILES, folder.path / packed.ARCHIVE
    files = *filter(Path.exists, named), *_loose_others(folder), *_loose_results(folder)
    return sum(path.stat().st_size for path in files)


def bytes_freed(folder: SweepFolder, edit: Edit) -> int:
    """How many bytes `pack` would free. This changes nothing."""
    others, results = io.BytesIO(), io.BytesIO()
    _write_others(folder, edit, others)
    _write_results(folder, edit, results)
    return size_of(folder) - others.getbuffer().nbytes - results.getbuffer().nbytes


def unpack(folder: SweepFolder) -> None:
    """The caller holds the sweep's lock. A damaged archive is kept under another name."""
    results, others, damaged = folder.path / packed.ARCHIVE, folder.path / OTHER_FILES, set()
    _keep_overridden(folder)
    try:
        _check_others(others)  # A job must not run with a part of its code.
    except FileNotFoundError:
        pass
    except UsageError:
        damaged.add(others)
    else:
        for name, content in _tar_members(others):
            _restore(folder, name, content)
    for name in packed.names(folder.path):
        try:
            content = packed.read_bytes(folder.path / name)
        except UsageError:
            damaged.add(results)
        else:
            _restore(folder, name, content)
    _sync(folder.path)
    for path in damaged:
        path.rename(path.with_name(f"damaged-{store.new_id()}-{path.name}"))
    for path in (folder.pruned, others, results):
        path.unlink(missing_ok=True)


def _restore(folder: SweepFolder, name: str, content: bytes) -> None:
    path = folder.path / name
    if not path.parent.resolve().is_relative_to(folder.path.resolve()):
        raise UsageError(f"An archive in {folder.path} holds {name}, which is outside that folder.")
    if not os.path.lexists(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
