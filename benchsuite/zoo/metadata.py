"""A model's metadata.toml: all that planning needs to know without importing the model."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from benchsuite.errors import UsageError
from benchsuite.results.spec import Test


@dataclass(frozen=True, kw_only=True)
class Metadata:
    """`memory_gb` and `minutes` are what a whole run may need at the default batch size, on `cpus` cores."""

    description: str
    domain: str
    library: str
    workload_version: int | None
    batch_size: dict[str, dict[Test, int]]
    parameters: int | None = None
    suites: list[str] = field(default_factory=list)
    cpus: int = 4
    memory_gb: int = 4
    minutes: int = 10

    @property
    def tests(self) -> list[Test]:
        return sorted(self.batch_size["cpu"])

    def default_batch_size(self, test: Test, device: str) -> int | None:
        """None if the model lacks this test."""
        return self.batch_size["cpu" if device.startswith("cpu") else "accelerator"].get(test)


OF_USER_MODEL = Metadata(
    description="A module from the user's own file",
    domain="custom",
    library="torch",
    workload_version=None,
    batch_size={kind: {"eval": 1, "train": 1} for kind in ("cpu", "accelerator")},
    memory_gb=8,
    minutes=30,
)


def read_metadata(folder: Path) -> Metadata:
    path = folder / "metadata.toml"
    try:
        metadata = Metadata(**tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (TypeError, ValueError) as error:
        raise UsageError(f"{path}: {error}") from None
    if set(metadata.batch_size) != {"cpu", "accelerator"}:
        raise UsageError(f"{path}: batch_size needs the keys cpu and accelerator.")
    return metadata
