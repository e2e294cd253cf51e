"""A finished profile, as a program or a reader meets it."""

import json
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

from benchsuite.profiler.chrome import Timeline
from benchsuite.profiler.table import SCREEN_ROWS, profile_table
from benchsuite.results.profile import ProfileRecord


class Profile:
    """Made by `benchsuite.profile` and `benchsuite.Profiler`. Print it, or read `to_dict()`."""

    def __init__(self, record: ProfileRecord, timeline: Timeline | None = None) -> None:
        self._record, self._timeline = record, timeline

    def to_dict(self) -> dict[str, Any]:
        """Every figure, as data that JSON can hold."""
        return asdict(self._record)

    def table(self, *, rows: int | None = SCREEN_ROWS, batch_size: int | None = None) -> str:
        """The layer tree, folded to about `rows` rows or whole for None; with a batch size, times per sample too."""
        return profile_table(self._record, rows=rows, batch_size=batch_size)

    def write_trace(self, path: str | PathLike[str]) -> None:
        """Write a Chrome trace, for ui.perfetto.dev or chrome://tracing."""
        if self._timeline is None:
            raise ValueError("this profile holds no trace: make it with benchsuite.profile(..., operators=True)")
        Path(path).write_text(json.dumps(self._timeline.to_chrome()), encoding="utf-8")

    def __str__(self) -> str:
        return self.table()

    __repr__ = __str__
