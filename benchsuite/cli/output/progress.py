"""Shows a sweep's progress: a progress bar on a terminal, and plain lines elsewhere."""

import sys
from threading import Lock
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from benchsuite.errors import one_line
from benchsuite.report.text.run import run_text
from benchsuite.report.text.sweep import result_line
from benchsuite.report.text.tuning import tuning_text
from benchsuite.results.result import Result
from benchsuite.results.units import printable
from benchsuite.runner.launch.measure import News
from benchsuite.sweep.folder import SweepFolder


class Display:
    """Redraws only when something happens, because a background thread would disturb the timing."""

    def __init__(self, folder: SweepFolder, *, brief: bool, layers: bool) -> None:
        self._folder, self._brief, self._layers = folder, brief, layers
        self._lock = Lock()
        self._bar = Progress(
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._live = sys.stderr.isatty()
        self._task = self._bar.add_task("", total=len(folder.plan.entries))
        self._pending: set[int] = set()
        self._told: set[str] = set()

    def started(self, indices: list[int]) -> None:
        with self._lock:
            self._pending = set(indices)
            self._draw()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bar.stop()

    def _count(self) -> int:
        return len(self._folder.plan.entries) - len(self._pending)

    def _draw(self, description: str = "") -> None:
        if self._live:
            self._bar.update(self._task, description=description, completed=self._count())
            self._bar.start()
            self._bar.refresh()

    def _print(self, text: str, *, to_stderr: bool = False) -> None:
        with self._lock:
            self.__exit__()
            print(text, file=sys.stderr if to_stderr else sys.stdout)
            self._draw()

    def activity(self, index: int, text: str) -> None:
        entries = self._folder.plan.entries
        if isinstance(text, News) and len(entries) == 1:
            self._print(printable(text), to_stderr=True)
        elif self._live:
            with self._lock:
                self._draw(printable(f"{entries[index].spec.label}: {text}"))

    def finished(self, index: int, result: Result) -> None:
        self._pending.discard(index)
        try:
            self._show(result)
        except OSError:
            raise
        except Exception as error:  # One result that cannot be shown must not end the sweep.
            self.note(f"{result.spec.label} is stored, but cannot be shown: {one_line(error)}")

    def _show(self, result: Result) -> None:
        if result.tuning:
            self._print(f"\n{tuning_text(result)}\n")
        elif self._brief:
            self._print(f"[{self._count()}/{len(self._folder.plan.entries)}] {result_line(result, self._told)}")
        elif result.timing or result.accuracy:
            self._print(run_text(result, layers=self._layers, brief=True) + "\n")
        else:
            self._print(run_text(result), to_stderr=True)

    def note(self, text: str) -> None:
        self._print(printable(text), to_stderr=not self._folder.plan.slurm)
