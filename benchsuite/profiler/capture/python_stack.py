"""Captures the Python stack, without frames that only forward a call."""

import linecache
import re
import sys
from pathlib import PurePath
from types import CodeType, FrameType

from benchsuite.masking import masked_source
from benchsuite.results.profile import Frame

_SKIPPED_MODULES = re.compile(
    r"benchsuite\.(profiler|runner)\..*|contextlib|runpy"
    r"|torch(\.(_.*|autograd.*|amp\..*|functional|overrides|optim\.optimizer|nn\.functional|nn\.modules\.module|utils\._.*))?"
)


class Frames:
    """Gives each Python line a number. Stacks start below the frame that runs `outermost`."""

    def __init__(self, outermost: CodeType) -> None:
        self.frames: list[Frame] = []
        self._outermost = outermost
        # The key includes the file, because identical code objects from two files compare equal.
        self._numbers: dict[tuple[str, str, int], int | None] = {}

    def stack(self) -> tuple[int, ...]:
        """Outermost first."""
        numbers = []
        frame: FrameType | None = sys._getframe()
        while frame is not None and (code := frame.f_code) is not self._outermost:
            key = code.co_filename, code.co_qualname, frame.f_lineno or 0
            if key not in self._numbers:
                self._numbers[key] = self._add(*key, module=str(frame.f_globals.get("__name__")))
            if (number := self._numbers[key]) is not None:
                numbers.append(number)
            frame = frame.f_back
        return tuple(reversed(numbers))

    def _add(self, file: str, function: str, line: int, module: str) -> int | None:
        if _SKIPPED_MODULES.fullmatch(module):
            return None
        path = PurePath(file)
        short_file = "/".join(path.parts[-module.count(".") - 1 - (path.stem == "__init__") :])
        self.frames.append(
            Frame(file, short_file, line, function, masked_source(linecache.getline(file, line).strip()))
        )
        return len(self.frames) - 1
