"""Packs a finished sweep into two archives, and unpacks it.

A file is deleted only after its archive is on the disk and has been read back, so an interruption loses nothing.
"""

import io
import lzma
import os
import re
import tarfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import reduce
from operator import and_
from pathlib import Path
from stat import S_IFREG, S_IMODE, S_ISREG
from typing import IO, Any
from zipfile import ZIP_DEFLATED, ZIP_LZMA, BadZipFile, ZipFile, ZipInfo

import msgspec

from benchsuite.errors import BenchsuiteError, UsageError, one_line
from benchsuite.machine.commands import answer_of
from benchsuite.profiler.query.layer_views import called_from_elsewhere
from benchsuite.results import packed, store
from benchsuite.results.atomic import synced_file, write_atomically
from benchsuite.results.packed import OTHER_FILES
from benchsuite.results.result import Result
from benchsuite.results.soundness import damage_in
from benchsuite.results.store import DETAIL, PLAN, is_result_name
from benchsuite.sweep.folder import SweepFolder
from benchsuite.sweep.private import forget_secrets, without_secrets

_SUBFOLDERS = ("logs", "code", "slurm")
_BYTECODE = re.compile(r"code/.*/__pycache__/[^/]+\.pyc")
# In `code`, the snapshot's own list is more exact. Release 0.1.0 wrote none.
_OUR_FILES = re.compile(
    r"logs/[0-9]{4,}-[\w-]+\.(log|started|(trace\.)?[0-9a-f-]+\.attempt)|code/(benchsuite|models|user)/.*"
    r"|slurm/(arrays|backlog|job\.sh|report\.(sh|log)|\.submission_file_\w+\.sh"
    r"|[0-9_]+_(log\.(out|err)|(submitted|result)\.pkl|submission\.sh))"
)
# Given a file's name and content, an edit returns the content to keep, or None to keep nothing.
Edit = Callable[[str, bytes], bytes | None]
NOTE = "This profile was pruned. It has the means of its layers and operators, but little other detail."
_TRACE_OR_LOG = re.compile(r"[0-9]{4,}-[\w-]+\.(trace\.json|prof)|logs/[0-9]{4,}-[\w-]+\.log")


class Tracked(BenchsuiteError):
    """The sweep is in a git repository, so it stays as it is."""


def keep(_name: str, content: bytes) -> bytes:
    return content


def _is_small_file(path: Path) -> bool:
    """Links and huge files stay where they are."""
    return path.is_file() and not path.is_symlink() and path.stat().st_size <= packed.MAX_FILE_BYTES


def _loose_results(folder: SweepFolder) -> list[Path]:
    """List the results and traces outside the archive. Any file that the user put into the folder stays."""
    kinds = folder.result_path, folder.trace_path, folder.prof_path
    ours = {path_of(index).name for path_of in kinds for index in range(len(folder.plan.entries))}
    return [path for path in sorted(folder.path.iterdir()) if path.name in ours and _is_small_file(path)]


def _subfolders(folder: SweepFolder) -> list[Path]:
    """List the folders of logs, code and scripts, parents first."""
    tops = (folder.path / name for name in _SUBFOLDERS)
    return sorted(Path(parent) for top in tops if not top.is_symlink() for parent, _, _ in os.walk(top))


def _loose_others(folder: SweepFolder) -> list[Path]:
    """List the files in the subfolders that benchsuite, Slurm or submitit wrote."""
    listed = set(os.fsdecode(folder.code_list.read_bytes()).split("\0")) if folder.code_list.exists() else None

    def is_ours(name: str) -> bool:
        top, _, rest = name.partition("/")
        if top == "code" and listed is not None and not _BYTECODE.fullmatch(name):
            return rest in listed or rest == folder.code_list.name
        return bool(_OUR_FILES.fullmatch(name))

    files = (path for parent in _subfolders(folder) for path in sorted(parent.iterdir()) if _is_small_file(path))
    return [path for path in files if is_ours(str(path.relative_to(folder.path)))]


def check_untracked(folder: SweepFolder) -> None:
    settings = "-c", "safe.directory=*", "-c", "core.fsmonitor=false"
    if answer_of("git", "--no-optional-locks", *settings, "-C", str(folder.path), "ls-files"):
        raise Tracked("git tracks its files, which packing would remove.")


def is_whole(folder: SweepFolder) -> bool:
    """Whether it is packed, and the packing was not interrupted."""
    if not folder.is_packed:
        return False
    names = set(packed.names(folder.path))
    return not any(path.name in names and _is_small_file(path) for path in folder.path.iterdir())


def _mode_of(folder: SweepFolder, path: Path) -> int:
    """A file's mode, without the rights that a folder above it denies."""
    mode = S_IMODE(path.stat().st_mode)
    for parent in path.relative_to(folder.path).parents[:-1]:
        above = (folder.path / parent).stat().st_mode
        mode &= 0o700 | (0o070 if above & 0o010 else 0) | (0o007 if above & 0o001 else 0)
    return mode


def _packed_modes(archive: Path, stored: dict[str, int]) -> dict[str, int]:
    """Correct the members' modes: a right that they all have, but the archive lacks, was taken away later."""
    if not stored:
        return {}
    taken = reduce(and_, stored.values()) & ~archive.stat().st_mode & 0o077
    return {name: mode & ~taken for name, mode in stored.items()}


def _modes(folder: SweepFolder) -> dict[str, int]:
    """Find the mode of each file that is packed, or can be. Older archives stored no modes of results."""
    results, others, modes = folder.path / packed.ARCHIVE, folder.path / OTHER_FILES, dict[str, int]()
    with suppress(OSError, BadZipFile), ZipFile(results) as archive:
        stored = {each.filename.removesuffix(packed.BY_COLUMN): each.external_attr >> 16 for each in archive.infolist()}
        own = S_IMODE(results.stat().st_mode)
        modes |= _packed_modes(
            results, {name: S_IMODE(mode) if S_ISREG(mode) else own for name, mode in stored.items()}
        )
    with suppress(OSError, tarfile.TarError, lzma.LZMAError, EOFError), tarfile.open(others) as members:
        modes |= _packed_modes(others, {each.name: each.mode & 0o777 for each in members})
    loose = *_loose_results(folder), *_loose_others(folder)
    return modes | {str(path.relative_to(folder.path)): _mode_of(folder, path) for path in loose}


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
    yield from ((name, path.read_bytes()) for name, path in loose.items() if not _BYTECODE.fullmatch(name))
    if (folder.path / OTHER_FILES).exists():
        yield from ((name, content) for name, content in _tar_members(folder.path / OTHER_FILES) if name not in loose)


def _edited(files: Iterator[tuple[str, bytes]], edit: Edit) -> Iterator[tuple[str, bytes]]:
    return ((name, kept) for name, content in files if (kept := edit(name, content)) is not None)


def _write_results(folder: SweepFolder, edit: Edit, modes: dict[str, int], output: IO[bytes]) -> None:
    with ZipFile(output, "w") as archive:
        for name, content in _edited(_results(folder), edit):
            columns = packed.in_columns(content) if is_result_name(name) else None
            member = ZipInfo(name + packed.BY_COLUMN if columns else name, time.localtime()[:6])
            member.external_attr = (S_IFREG | modes[name]) << 16
            # A trace may be large, and deflate is much faster.
            archive.writestr(member, columns or content, ZIP_LZMA if columns else ZIP_DEFLATED)


def _write_others(folder: SweepFolder, edit: Edit, modes: dict[str, int], output: IO[bytes]) -> None:
    with tarfile.open(fileobj=output, mode="w:xz") as archive:
        for name, content in _edited(_others(folder), edit):
            member = tarfile.TarInfo(name)
            member.size, member.mtime, member.mode = len(content), int(folder.created.timestamp()), modes[name]
            archive.addfile(member, io.BytesIO(content))


def _check_results(path: Path) -> None:
    with ZipFile(path) as archive:
        if name := archive.testzip():
            raise UsageError(f"{name} was damaged while it was written to {path.parent}.")


def _check_others(path: Path) -> None:
    for _ in _tar_members(path):
        pass


@contextmanager
def _replacing(path: Path, check: Callable[[Path], None], modes: list[int]) -> Iterator[IO[bytes]]:
    """Write an archive, check it, and rename it. Only those who can read all its members (`modes`) can read it."""
    temporary = path.with_name(".packing")  # One name, so that the next try reuses what a killed process left.
    try:
        temporary.unlink(missing_ok=True)
        mode = reduce(and_, modes or [path.with_name(PLAN).stat().st_mode], 0o666) | 0o600
        with synced_file(temporary, mode) as output:
            yield output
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
                _restore(folder, f"logs/{path.stem}.{store.new_id()}.attempt", content, _mode_of(folder, path))


def pack(folder: SweepFolder, edit: Edit = keep) -> None:
    """Pack a sweep whose lock the caller holds. The report is deleted, since `benchsuite report` makes it again."""
    _keep_overridden(folder)
    # The results go last, because `is_whole` looks only for them.
    others, results, modes = _loose_others(folder), _loose_results(folder), _modes(folder)
    with _replacing(folder.path / OTHER_FILES, _check_others, [modes[name] for name in modes if "/" in name]) as output:
        _write_others(folder, edit, modes, output)
    of_results = [modes[name] for name in modes if "/" not in name]
    with _replacing(folder.path / packed.ARCHIVE, _check_results, of_results) as output:
        _write_results(folder, edit, modes, output)
    for path in (folder.report, *others):
        path.unlink(missing_ok=True)
    for subfolder in reversed(_subfolders(folder)):
        with suppress(OSError):  # It holds a link, a huge file or one of the user's.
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
    _write_others(folder, edit, modes := _modes(folder), others)
    _write_results(folder, edit, modes, results)
    return size_of(folder) - others.getbuffer().nbytes - results.getbuffer().nbytes


def unpack(folder: SweepFolder) -> None:
    """Unpack a sweep whose lock the caller holds. A damaged archive is kept under another name."""
    results, others, damaged = folder.path / packed.ARCHIVE, folder.path / OTHER_FILES, set()
    _keep_overridden(folder)
    modes = _modes(folder)
    try:
        _check_others(others)  # A job must not run with a part of its code.
    except FileNotFoundError:
        pass
    except UsageError:
        damaged.add(others)
    else:
        for name, content in _tar_members(others):
            _restore(folder, name, content, modes[name])
    for name in packed.names(folder.path):
        try:
            content = packed.read_bytes(folder.path / name)
        except UsageError:
            damaged.add(results)
        else:
            _restore(folder, name, content, modes[name])
    _sync(folder.path)
    for path in damaged:
        path.rename(path.with_name(f"damaged-{store.new_id()}-{path.name}"))
    for path in (folder.pruned, others, results):
        path.unlink(missing_ok=True)


def _restore(folder: SweepFolder, name: str, content: bytes, mode: int) -> None:
    path = folder.path / name
    if not path.parent.resolve().is_relative_to(folder.path.resolve()):
        raise UsageError(f"An archive in {folder.path} holds {name}, which is outside that folder.")
    if not os.path.lexists(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content, mode=mode)


def _without_detail(name: str, content: bytes) -> bytes | None:
    if _TRACE_OR_LOG.fullmatch(name):
        return None
    if "/" in name:
        return without_secrets(name, content)
    try:
        result: Any = msgspec.json.decode(content)
        record = msgspec.convert(result, Result).profile
    except (ValueError, RecursionError, msgspec.DecodeError):
        return content  # It is damaged, or from a newer release.
    result["trace_file"] = None
    if record and NOTE not in record.notes and not damage_in(record):
        # Only the samples say which modules call a shared module.
        dropped = DETAIL if called_from_elsewhere(record) else ("samples", *DETAIL)
        profile = result["profile"]
        profile |= dict.fromkeys(dropped) | {"notes": [*record.notes, NOTE]}
        if "samples" in dropped:
            tables = [layer.get("operators") for layer in profile["layers"]]
            for table in (*tables, *(profile.get("outside_operators") or {}).values()):
                for operator in table or ():
                    operator["samples"] = None
    return msgspec.json.encode(result) + b"\n"


def shrink(
    folders: Iterable[SweepFolder],
    older_than_s: float,
    skipped: Callable[[str], None],
    *,
    prune: bool,
    dry_run: bool = False,
    is_asked: bool = True,
) -> Iterator[tuple[SweepFolder, int]]:
    """Pack or prune each finished sweep that is old enough, unless that was done before. Yields the bytes freed.

    Unless this `is_asked` for by the user, a sweep that git tracks is left out silently.
    """
    for folder in folders:
        try:
            if is_whole(folder) and (folder.pruned.exists() or not prune):
                continue
            if (datetime.now(UTC) - folder.created).total_seconds() >= older_than_s and not folder.unfinished():
                check_untracked(folder)
                yield folder, _shrink(folder, prune=prune, dry_run=dry_run)
        except Tracked as error:
            if is_asked:
                skipped(f"{folder.path}: {error}")
        except (BenchsuiteError, OSError) as error:
            skipped(f"{folder.path}: {one_line(error)}")


def _shrink(folder: SweepFolder, *, prune: bool, dry_run: bool) -> int:
    edit = _without_detail if prune else keep
    if dry_run:
        return bytes_freed(folder, edit)
    with folder.locked():
        before = size_of(folder)
        if prune:
            forget_secrets(folder)
        pack(folder, edit)
        if prune:
            folder.pruned.touch()
        return before - size_of(folder)
