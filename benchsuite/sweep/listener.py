"""What a sweep tells its caller while it runs, and at its end."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from benchsuite.results.result import Result
from benchsuite.sweep.entry import Observer
from benchsuite.sweep.folder import SweepFolder
from benchsuite.sweep.plan import Plan
from benchsuite.sweep.slurm.nodes import Node
from benchsuite.sweep.slurm.requests import Request

if TYPE_CHECKING:
    from benchsuite.sweep.baselines import SweepVerdicts


@dataclass
class Outcome:
    """`results` has each result that could be read, by the index of its entry."""

    folder: SweepFolder
    results: dict[int, Result]
    verdicts: "SweepVerdicts | None" = None

    @property
    def succeeded(self) -> bool:
        """Every entry has a result, none has failed, and at least one was measured."""
        results = self.results.values()
        is_complete = len(results) == len(self.folder.plan.entries)
        return is_complete and any(one.status == "ok" for one in results) and not any(one.failed for one in results)


class Listener(Protocol):
    """The methods are in the order in which they are called."""

    def planned(self, plan: Plan, nodes: Sequence[Node]) -> None:
        """`nodes` are those that Slurm may use for it. Raising an error stops the run before anything is stored."""

    def requested(self, requests: Sequence[Request]) -> None:
        """These are about to be checked with Slurm."""

    def watching(self, folder: SweepFolder) -> AbstractContextManager[Observer]:
        """Lasts while the entries run."""

    def submitted(self, folder: SweepFolder) -> None:
        """The Slurm jobs go on by themselves, and nothing else is called."""

    def skipped(self, cause: str) -> None:
        """A result cannot be read."""

    def executed(self, outcome: Outcome) -> None:
        """No entry is running any more."""

    def compared(self, folder: SweepFolder, verdicts: "SweepVerdicts") -> None:
        """The verdicts are stored."""

    def reported(self, folder: SweepFolder, failure: str | None) -> None:
        """The report is in the folder, unless there is a `failure` or the sweep is packed."""
