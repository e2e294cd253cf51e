"""Reads the stack, and tells the user's own lines from those of Python, of libraries and of benchsuite."""

import os
import sys
from inspect import CO_OPTIMIZED
from pathlib import Path
from types import FrameType
from typing import Any

import torch

_PACKAGE = Path(__file__).parents[2]
_NOT_USERS = ("<", str(Path(os.__file__).parent), f"{_PACKAGE}/")
_PLUMBING = (
    "<",
    f"{Path(torch.__file__).parent}/",
    *(f"{_PACKAGE}/{name}" for name in ("profiler/", "runner/", "pytree")),
)


def is_users_file(file: str) -> bool:
    return not file.startswith(_NOT_USERS) and "-packages/" not in file


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, `f_locals` leaves a copy in a function's frame, which would keep its tensors alive."""
    left, code = frame.f_locals, frame.f_code
    variables = dict(left)
    # With more references than the frame's and these two, the function has kept the result of locals().
    if type(left) is dict and code.co_flags & CO_OPTIMIZED and sys.getrefcount(left) <= 3:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            left.pop(name, None)
    return variables


def calling_line() -> str | None:
    """The innermost line of the user's code, as FILE:LINE. Without one, the innermost line outside torch."""
    frame: FrameType | None = sys._getframe()
    of_library = None
    while frame is not None:
        file = frame.f_code.co_filename
        if is_users_file(file):
            return f"{file}:{frame.f_lineno}"
        if of_library is None and not file.startswith(_PLUMBING):
            of_library = f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return of_library
