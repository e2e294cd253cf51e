"""Finds out whether a fork of this process can still work, and starts a new interpreter if it cannot.

Neither a GPU's driver nor OpenMP's threads survive a fork, and any import may start them without telling torch.
"""

import os
import pickle
import signal
import sys
from pkgutil import resolve_name
from typing import Any, NoReturn

from benchsuite.runner.worker import boot, imports

# A parallel operator that is not done by then waits for threads that no longer exist.
OPERATOR_S = 3
# On a machine with many idle GPUs, the driver can take this long to start.
DRIVER_S = 120
CALL_VARIABLE = "BENCHSUITE_CALL"


def _use_threads_and_device() -> bool:
    import torch

    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(OPERATOR_S)
    torch.set_num_threads(2)
    torch.ones(2**17, device="cpu").neg_()
    signal.alarm(DRIVER_S)
    if (accelerator := torch.accelerator.current_accelerator()) is None:
        return True
    try:
        getattr(torch.get_device_module(accelerator), "init", torch.accelerator.synchronize)()
    except Exception as error:
        # Other errors, such as a missing driver, are the same in a new process.
        return "initializ" not in str(error)
    return True


def fork_works() -> bool:
    """Try it in a fork that is then thrown away. This process must have imported torch."""
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    works = False
    try:
        works = _use_threads_and_device()
    finally:
        os._exit(0 if works else 1)


def command_for(function: str, *arguments: Any) -> list[str]:
    """The command of a new interpreter that calls `module:name`. The call itself is put into the environment."""
    os.environ[CALL_VARIABLE] = pickle.dumps((imports.applied, function, arguments)).hex()
    return [sys.executable, "-P", "-u", boot.__file__, "call"]


def call_in_new_interpreter() -> NoReturn:
    applied, function, arguments = pickle.loads(bytes.fromhex(os.environ.pop(CALL_VARIABLE)))
    for each in applied:
        imports.apply(each)
    resolve_name(function)(*arguments)
    os._exit(0)
