"""The stored list of a sweep's job arrays. Each is stored before it is submitted, so that no job is lost."""

from dataclasses import dataclass

import msgspec

from benchsuite.results.atomic import write_atomically
from benchsuite.sweep.folder import SweepFolder


@dataclass(kw_only=True)
class Array:
    """`name` is unique, unlike a job id, which a cluster reuses. `job_id` is None until the submission is complete."""

    name: str
    entries: list[int]
    deadline: float
    job_id: str | None = None

    def job_id_at(self, task: int) -> str:
        return f"{self.job_id}_{task}" if len(self.entries) > 1 else f"{self.job_id}"


def read(folder: SweepFolder) -> list[Array]:
    return msgspec.json.decode(folder.arrays.read_bytes(), type=list[Array]) if folder.arrays.exists() else []


def write(folder: SweepFolder, arrays: list[Array]) -> None:
    write_atomically(folder.arrays, msgspec.json.encode(arrays))


def tasks(arrays: list[Array]) -> dict[int, tuple[Array, int]]:
    """The array and task id of each entry's latest submission."""
    return {entry: (array, task) for array in arrays for task, entry in enumerate(array.entries)}
