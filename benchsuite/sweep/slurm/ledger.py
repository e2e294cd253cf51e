"""The job arrays of a sweep. Each is written down before it is submitted, so that none can be lost track of."""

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

    def job_id_at(self, place: int) -> str:
        return f"{self.job_id}_{place}" if len(self.entries) > 1 else f"{self.job_id}"


def read(folder: SweepFolder) -> list[Array]:
    return msgspec.json.decode(folder.arrays.read_bytes(), type=list[Array]) if folder.arrays.exists() else []


def write(folder: SweepFolder, arrays: list[Array]) -> None:
    write_atomically(folder.arrays, msgspec.json.encode(arrays))


def places(arrays: list[Array]) -> dict[int, tuple[Array, int]]:
    """Each entry's latest submission."""
    return {entry: (array, place) for array in arrays for place, entry in enumerate(array.entries)}
