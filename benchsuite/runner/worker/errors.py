"""Turns an error in a worker into a status and a cause."""

import errno
import os
import re
import sys
import traceback
from contextlib import suppress
from subprocess import CalledProcessError

import torch

from benchsuite.machine.remedies import explained
from benchsuite.masking import masked_output, masked_source
from benchsuite.results.result import Status
from benchsuite.runner.messages import RunError
from benchsuite.runner.worker import secrets

OUT_OF_MEMORY = re.compile(
    r"can't allocate memory|out of memory|std::bad_alloc|not enough memory|CU\w+_ALLOC(ATION)?_FAILED"
)
# torch's errors for an operator that has no fp16 or bf16 kernel on a device.
MISSING_KERNEL = re.compile(
    r"(not implemented for '|doesn't support tensors of type: |Unsupported dtype )(Half|BFloat16)"
)
# torchvision's errors start with a C++ function, and its file and line on the machine that built it.
CPP_LOCATION = re.compile(r"^\S+, \S+:\d+, ")


def log_error(error: BaseException) -> None:
    """Its message may have a secret from the user's code, which only the names of the variables there can show."""
    secrets.look_in(frame for frame, _ in traceback.walk_tb(error.__traceback__))
    text = "".join(traceback.format_exception(error))
    if isinstance(error, CalledProcessError) and error.stderr:
        text += os.fsdecode(error.stderr)
    lines = (masked_source(line) if line.startswith("    ") else line for line in text.splitlines())
    with suppress(OSError):
        sys.stderr.write(masked_output("\n".join(lines)) + "\n")


def as_run_error(error: BaseException, *, while_building: bool = False) -> RunError:
    """Give an error its status. Log it, unless it only says that a setting is unsupported."""
    if isinstance(error, RunError):  # A script's traceback is in the log already.
        return RunError(
            error.status, masked_output(error.cause), script_steps=error.script_steps, main_call=error.main_call
        )
    cause = explained(error)
    is_missing_kernel = isinstance(error, RuntimeError) and MISSING_KERNEL.search(str(error))
    if is_missing_kernel or (while_building and isinstance(error, NotImplementedError)):
        cause = CPP_LOCATION.sub("", cause.removeprefix(f"{type(error).__name__}: "))
        return RunError("unsupported", masked_output(cause))
    log_error(error)
    return RunError(status_of(error), masked_output(cause))


def status_of(error: BaseException) -> Status:
    if (
        isinstance(error, MemoryError | torch.OutOfMemoryError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or (isinstance(error, RuntimeError) and OUT_OF_MEMORY.search(str(error)))
    ):
        return "oom"
    return "failed"
