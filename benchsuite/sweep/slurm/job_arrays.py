"""The stored list of a sweep's job arrays. Each is stored before it is submitted, so that no job is lost."""

from dataclasses import dataclass

import msgspec

from benchsuite.errors import UsageError
from benchsuite.results.atomic import write_atomically
from benchsuite.sweep.folder import SweepFolder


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


def read(folder: SweepFolder) -> list[Array]:
    try:
        return msgspec.json.decode(folder.arrays.read_bytes(), type=list[Array]) if folder.arrays.exists() else []
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{folder.arrays} is damaged: {error}. Cancel the jobs with scancel, and delete it.") from None


def write(folder: SweepFolder, arrays: list[Array]) -> None:
    write_atomically(folder.arrays, msgspec.json.encode(arrays))


def tasks(arrays: list[Array]) -> dict[int, tuple[Array, int]]:
    """The array and task id of each entry's latest submission."""
    return {entry: (array, task) for array in arrays for task, entry in enumerate(array.entries)}


def last_job_name(folder: SweepFolder) -> str:
    """The name of the job that follows all others after --no-wait."""
    return f"benchsuite-{folder.plan.id}-report"
