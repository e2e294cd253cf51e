"""What a query's table, advice and a call graph share: being written to a file, in the format of its suffix."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

from benchsuite.errors import UsageError
from benchsuite.results.atomic import write_output

# The longer of two that end alike comes first.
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
            raise UsageError(f"{path.name} names no format of this output. End it with {', '.join(by_suffix)}.")
    if given not in (None, *formats):
        raise UsageError(f"This output cannot be written as {given!r}. The choices are: {', '.join(formats)}.")
    return given or "text"


class Exportable(ABC):
    _FORMATS: ClassVar[tuple[str, ...]] = ("text", "json")

    @abstractmethod
    def text(self, *, color: bool = False) -> str: ...

    @abstractmethod
    def _data(self) -> Any:
        """What its JSON holds."""

    def to_json(self) -> str:
        return json.dumps(self._data())

    def _encoded(self, format: str) -> bytes:
        return f"{self.to_json() if format == 'json' else self.text()}\n".encode(errors="replace")

    def write(self, path: str | PathLike[str], format: str | None = None) -> None:
        """In `format`, or else in the one that the file's suffix stands for."""
        write_output(Path(path), self._encoded(format_of(Path(path), format, self._FORMATS)))

    def __str__(self) -> str:
        return self.text()

    __repr__ = __str__
