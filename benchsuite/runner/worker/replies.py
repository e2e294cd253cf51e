"""Turns an error in a worker into a reply with a status."""

import errno
import os
import re
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from subprocess import CalledProcessError
from typing import Any

import torch

from benchsuite.machine.remedies import explained
from benchsuite.masking import masked_output, masked_source
from benchsuite.results.result import Status
from benchsuite.runner import messages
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


def reply_to(request: object, answer: Callable[[object], Any]) -> Any:
    try:
        return answer(request)
    except messages.ScriptStopped as error:  # Its traceback is in the log already.
        status: Status = "oom" if _status_of(error.__cause__ or error, None) == "oom" else "failed"
        return messages.Failure(status, masked_output(str(error)), script_steps=error.steps)
    except BaseException as error:  # A model that calls sys.exit() has failed too.
        failure = messages.Failure(_status_of(error, request), explained(error))
        if failure.status == "unsupported":
            failure.error = CPP_LOCATION.sub("", failure.error.removeprefix(f"{type(error).__name__}: "))
        else:
            log_error(error)
        return replace(failure, error=masked_output(failure.error))


def _status_of(error: BaseException, request: object) -> Status:
    building = isinstance(request, messages.IdentifyDevice | messages.Open | messages.Build | messages.CheckAccuracy)
    if building and isinstance(error, NotImplementedError):
        return "unsupported"
    if isinstance(error, RuntimeError) and MISSING_KERNEL.search(str(error)):
        return "unsupported"
    if (
        isinstance(error, MemoryError | torch.OutOfMemoryError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or (isinstance(error, RuntimeError) and OUT_OF_MEMORY.search(str(error)))
    ):
        return "oom"
    return "failed"
