"""Loads a stored result's profile, with the same methods as a live one."""

from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path

from benchsuite.errors import UsageError
from benchsuite.profiler.finished import Profile
from benchsuite.results import packed, store
from benchsuite.results.result import Result
from benchsuite.results.soundness import damage_in


def check_sound(result: Result) -> None:
    if result.profile and (damage := damage_in(result.profile)):
        raise UsageError(f"{result.spec.label} has a damaged profile: {damage}.")


def profile_of(result: Result, folder: Path | None = None) -> Profile:
    """`folder` holds the result and its trace."""
    if result.profile is None:
        cause = "it ran with --no-profile" if result.spec.profile == "none" else "see its warnings"
        cause = cause if result.status == "ok" else f"its status is {result.status}"
        raise UsageError(f"{result.spec.label} has no profile: {cause}.")
    check_sound(result)
    trace = folder / Path(result.trace_file).name if folder and result.trace_file else None
    read_trace = partial(packed.read_bytes, trace) if trace and not trace.exists() else None
    return Profile(replace(result.profile, peak=result.peak), read_trace or trace, result)


def load_profile(path: str | PathLike[str]) -> Profile:
    """The profile in a file that holds one result."""
    file = Path(path).expanduser()
    results = store.read(file)
    if len(results) != 1:
        raise UsageError(f"{file} holds {len(results)} results. Name the file of one, in its sweep's folder.")
    return profile_of(results[0], file.parent)
