"""What `run` or `resume` set out to submit. It is stored, so that jobs can submit what a limit has kept back."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec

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


def path(folder: SweepFolder) -> Path:
    return folder.slurm / "backlog"


def read(folder: SweepFolder) -> Backlog | None:
    """Nothing is lost with a damaged file, because `resume` makes a new backlog from the plan."""
    try:
        return msgspec.convert(json.loads(path(folder).read_bytes()), Backlog)
    except (FileNotFoundError, ValueError, msgspec.ValidationError):
        return None


def write(folder: SweepFolder, backlog: Backlog) -> None:
    # Unlike msgspec, json keeps text that is not UTF-8.
    write_atomically(path(folder), json.dumps(asdict(backlog)).encode())


def remove(folder: SweepFolder) -> None:
    path(folder).unlink(missing_ok=True)
