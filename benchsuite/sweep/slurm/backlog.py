"""Stores what `run` or `resume` set out to submit, and the job arrays that were submitted from it.

With the backlog, jobs can submit what a limit has kept back. An array is stored before it is submitted, so that no job
is lost.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec

from benchsuite.errors import UsageError
from benchsuite.results.atomic import write_atomically
from benchsuite.sweep.folder import SweepFolder
from benchsuite.sweep.slurm.requests import Request


@dataclass(kw_only=True)
class Backlog:
    id: str
    user: int
    requests: list[Request]
    deadline: float
    # The options to try for the last job. If there are none, a waiting command feeds the queue and writes the report.
    last_job: list[dict[str, str]]
    # Why Slurm last refused one of the requests.
    refusal: str | None = None


def _path(folder: SweepFolder) -> Path:
    return folder.slurm / "backlog"


def read(folder: SweepFolder) -> Backlog | None:
    """Nothing is lost with a damaged file, because `resume` makes a new backlog from the plan."""
    try:
        return msgspec.convert(json.loads(_path(folder).read_bytes()), Backlog)
    except (FileNotFoundError, ValueError, msgspec.ValidationError):
        return None


def write(folder: SweepFolder, backlog: Backlog) -> None:
    # Unlike msgspec, json keeps text that is not UTF-8.
    write_atomically(_path(folder), json.dumps(asdict(backlog)).encode())


def remove(folder: SweepFolder) -> None:
    _path(folder).unlink(missing_ok=True)


@dataclass(kw_only=True)
class Array:
    """`name` is unique, unlike a job id, which a cluster reuses. `job_id` is None until the submission is complete."""

    name: str
    entries: list[int]
    deadline: float
    job_id: str | None = None
    # Until the submission is complete, this may be a list of clusters. Release 0.1.0 stored neither it nor the user.
    cluster: str | None = None
    user: int | None = None
    # The id of the backlog that its entries were taken from.
    backlog: str | None = None

    def job_id_at(self, task: int) -> str:
        return f"{self.job_id}_{task}" if len(self.entries) > 1 else f"{self.job_id}"


def read_arrays(folder: SweepFolder) -> list[Array]:
    try:
        return msgspec.json.decode(folder.arrays.read_bytes(), type=list[Array]) if folder.arrays.exists() else []
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{folder.arrays} is damaged: {error}. Cancel the jobs with scancel, and delete it.") from None


def write_arrays(folder: SweepFolder, arrays: list[Array]) -> None:
    write_atomically(folder.arrays, msgspec.json.encode(arrays))


def last_job_name(folder: SweepFolder) -> str:
    """The name of the job that follows all others after --no-wait."""
    return f"benchsuite-{folder.plan.id}-report"
