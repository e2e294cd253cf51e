"""Writes a query's table, advice or a call graph to a file. The file's suffix selects the format."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

from benchsuite.errors import UsageError
from benchsuite.results.atomic import write_output

# A suffix must come before any shorter suffix that it ends with.
SUFFIXES = {
    ".txt": "text",
    ".trace.json": "trace",
    ".json": "json",
    ".csv": "csv",
    ".html": "html",
    ".pb.gz": "pprof",
    ".pprof": "pprof",
    ".prof": "prof",
}
FORMATS = tuple(dict.fromkeys(SUFFIXES.values()))


def format_of(path: Path | None, given: str | None, formats: Sequence[str]) -> str:
    by_suffix = {suffix: name for suffix, name in SUFFIXES.items() if name in formats}
    if given is None and path is not None:
        given = next((name for suffix, name in by_suffix.items() if path.name.lower().endswith(suffix)), None)
        if given is None:
            raise UsageError(
                f"{path.name} has no suffix that this output supports. End it with {', '.join(by_suffix)}."
            )
    if given not in (None, *formats):
        raise UsageError(f"This output cannot be written as {given!r}. The choices are: {', '.join(formats)}.")
    return given or "text"


class Exportable(ABC):
    _FORMATS: ClassVar[tuple[str, ...]] = ("text", "json")

    @abstractmethod
    def text(self, *, color: bool = False) -> str: ...

    @abstractmethod
    def _data(self) -> Any:
        """The data for `to_json`."""

    def to_json(self) -> str:
        return json.dumps(self._data())

    def _encoded(self, format: str) -> bytes:
        return f"{self.to_json() if format == 'json' else self.text()}\n".encode(errors="replace")

    def write(self, path: str | PathLike[str], format: str | None = None) -> None:
        """Write to `path`. Without `format`, the file's suffix selects the format."""
        write_output(Path(path), self._encoded(format_of(Path(path), format, self._FORMATS)))

    def __str__(self) -> str:
        return self.text()

    __repr__ = __str__
