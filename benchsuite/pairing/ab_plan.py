"""What one comparison of `ab` measures. A Slurm job reads it from the sweep's plan."""

from dataclasses import dataclass

from benchsuite.results.spec import RunSpec
from benchsuite.runner.messages import Setup


@dataclass(frozen=True, kw_only=True)
class PlannedSide:
    """`repository` and the short hash in `commit` are set if the side runs a chosen commit."""

    label: str
    spec: RunSpec
    setup: Setup
    repository: str | None = None
    commit: str | None = None


@dataclass(frozen=True, kw_only=True)
class AbPlan:
    """One of the `among` comparisons of an `ab` command. `pairs` is their fixed number, if the user chose one."""

    a: PlannedSide
    b: PlannedSide
    threshold: float
    budget_s: float
    pairs: int | None = None
    among: int = 1
