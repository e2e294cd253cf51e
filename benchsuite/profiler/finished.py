"""`Profile`, the public interface to a finished profile."""

import json
import shutil
from collections.abc import Callable
from dataclasses import asdict, fields
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any

from benchsuite.errors import UsageError
from benchsuite.profiler.advice import Advice, advise
from benchsuite.profiler.query.answer import answer
from benchsuite.profiler.query.call_tree import CallGraph
from benchsuite.profiler.query.options import Query, View, choice
from benchsuite.profiler.query.table import Table
from benchsuite.profiler.render.chrome import Timeline
from benchsuite.profiler.render.summary import SCREEN_ROWS, profile_table
from benchsuite.results.profile import ProfileRecord
from benchsuite.results.result import Result


class Profile:
    """Made by `benchsuite.profile`, `benchsuite.Profiler` and `benchsuite.load_profile`. Print it, or query it."""

    def __init__(
        self,
        record: ProfileRecord,
        timeline: Timeline | Path | Callable[[], bytes] | None = None,
        result: Result | None = None,
    ) -> None:
        self._record, self._timeline, self._result = record, timeline, result
        # The notes that report missing measurements.
        self._warnings: list[str] = []
        self._step_times_ms: list[float] = []

    def to_dict(self) -> dict[str, Any]:
        """All values, as a JSON-serialisable dict."""
        return asdict(self._record)

    def table(self, *, rows: int | None = SCREEN_ROWS, batch_size: int | None = None) -> str:
        """The layer tree in about `rows` rows, or in full for None. `batch_size` adds the time per sample."""
        return profile_table(self._record, rows=rows, batch_size=batch_size)

    def query(self, view: View = "tree", **options: Any) -> Table:
        """Rows by "tree", "type", "operator", "line", "stack" or "flow".

        `type` and `within` choose the layers to include. `name`, `hide`, `depth`, `min_ms`, `min_bytes`,
        `min_flops`, `min_params` and `top` choose the rows. The other options are `order_by`, `columns`, `step` and
        `fold`. `benchsuite show --help` describes each.
        """
        for option in options:
            choice("query option", option, (field.name for field in fields(Query)))
        return answer(self._record, Query(view=view, **options))

    def advise(self) -> Advice:
        """Findings, each with its evidence and its remedy. The most promising is first."""
        return advise(self._record, self._result)

    def call_graph(self, *, min_ms: float | None = None) -> CallGraph:
        """One step's Python calls as a tree, without those that took under `min_ms`."""
        if self._record.call_graph is None:
            raise UsageError("This profile has no call graph. Make it with call_graph=True, or run with --call-graph.")
        return CallGraph(self._record.call_graph, min_ms)

    def write_trace(self, path: str | PathLike[str]) -> None:
        """Write a Chrome trace, for ui.perfetto.dev or chrome://tracing."""
        if self._timeline is None:
            raise ValueError("this profile has no trace: make it with benchsuite.profile(..., operators=True)")
        if isinstance(self._timeline, Path):
            shutil.copyfile(self._timeline, path)
        elif callable(self._timeline):
            Path(path).write_bytes(self._timeline())
        else:
            Path(path).write_text(json.dumps(self._timeline.to_chrome()), encoding="utf-8")

    def save(
        self,
        path: str | PathLike[str] = "results",
        *,
        name: str | None = None,
        batch_size: int | None = None,
    ) -> Path:
        """Write a result that `show`, `compare`, `history` and `report` read, and return its file.

        `path` is a results folder, or a file that ends in .json. `name` is the model's name in the result, by default
        its class. `batch_size` is the number of samples in a step.
        """
        # Storing needs the layers above the profiler, and libraries that a worker may not have.
        saving = import_module("benchsuite.sweep.saved_profiles")
        file: Path = saving.save(self, Path(path).expanduser(), name, batch_size)
        return file

    def _repr_html_(self) -> str:
        return self.query(fold=True, top=SCREEN_ROWS).to_html()

    def __str__(self) -> str:
        return self.table()

    __repr__ = __str__
