"""The base class of executors, which run a sweep's entries. `control.executor_of` chooses one for a plan."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from benchsuite.sweep.entry import Observer
from benchsuite.sweep.folder import SweepFolder


class SweepState(NamedTuple):
    """`states` describes each entry that has no result. `live` is false if the sweep has stopped."""

    states: dict[int, str]
    live: bool
    error: str | None = None


class Executor(ABC):
    """Runs each entry with `entry.run_entry`, and stores the result in the folder."""

    def __init__(self, folder: SweepFolder) -> None:
        self.folder = folder

    @abstractmethod
    def run(self, observer: Observer, redo: set[int], *, wait: bool) -> None:
        """Run the entries that have no result, and those in `redo`. The caller holds the sweep's lock."""

    @abstractmethod
    def state(self, *, locked: bool, busy: bool) -> SweepState:
        """`locked` says that the caller holds the sweep's lock, and `busy` that another process does."""

    @abstractmethod
    def cancel(self) -> None:
        """Stop what runs outside this process. The caller holds the sweep's lock."""
