"""Makes old sweeps smaller: by packing them, which loses nothing, or by pruning their detail."""

import re
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

import msgspec

from benchsuite.errors import BenchsuiteError, one_line
from benchsuite.profiler.query.layer_views import called_from_elsewhere
from benchsuite.results.gather import DETAIL
from benchsuite.results.result import Result
from benchsuite.results.soundness import damage_in
from benchsuite.sweep import packing
from benchsuite.sweep.folder import SweepFolder
from benchsuite.sweep.private import forget_secrets, without_secrets

NOTE = "This profile was pruned. It has the means of its layers and operators, but little other detail."
_TRACE_OR_LOG = re.compile(r"[0-9]{4,}-[\w-]+\.(trace\.json|prof)|logs/[0-9]{4,}-[\w-]+\.log")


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
            if packing.is_whole(folder) and (folder.pruned.exists() or not prune):
                continue
            if (datetime.now(UTC) - folder.created).total_seconds() >= older_than_s and not folder.unfinished():
                packing.check_untracked(folder)
                yield folder, _shrink(folder, prune=prune, dry_run=dry_run)
        except packing.Tracked as error:
            if is_asked:
                skipped(f"{folder.path}: {error}")
        except (BenchsuiteError, OSError) as error:
            skipped(f"{folder.path}: {one_line(error)}")


def _shrink(folder: SweepFolder, *, prune: bool, dry_run: bool) -> int:
    edit = _without_detail if prune else packing.keep
    if dry_run:
        return packing.bytes_freed(folder, edit)
    with folder.locked():
        before = packing.size_of(folder)
        if prune:
            forget_secrets(folder)
        packing.pack(folder, edit)
        if prune:
            folder.pruned.touch()
        return before - packing.size_of(folder)
