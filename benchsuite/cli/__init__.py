"""The command line. It reads the arguments, runs one command and prints its output."""

import gc
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from benchsuite import __version__
from benchsuite.errors import BenchsuiteError, UsageError, did_you_mean
from benchsuite.masking import masked
from benchsuite.results.units import printable
from benchsuite.sandbox.leftovers import remove_abandoned

COMMANDS = {
    "run": "benchmark and profile models, on this machine or on Slurm",
    "tune": "find the settings that make a model or a script faster, and prove the gain",
    "memory": "predict a run's memory without running it, also for a GPU that is not here",
    "install": "download the models' weights and datasets",
    "show": "print a stored result, or another view of its profile",
    "import": "make a result from a trace that torch.profiler wrote",
    "ab": "measure two settings or versions side by side, and say which is faster",
    "compare": "compare stored results or sweeps",
    "bisect": "find the commit or the version that made a model slower, or broke it",
    "accept": "make a known slowdown the baseline",
    "history": "find when each benchmark changed, and in which layer",
    "report": "write results as an HTML page, Markdown or CSV",
    "doctor": "check whether this machine gives reliable measurements",
    "status": "list the sweeps, or show the progress of one",
    "resume": "run the rest of a sweep that has stopped",
    "cancel": "stop a sweep",
    "prune": "delete the traces, logs and other detail of old sweeps",
}
HELP = """Examples:
  benchsuite install resnet50
  benchsuite run resnet50 -d cuda -t eval
  benchsuite ab resnet50 --b=--compile

usage: benchsuite COMMAND [--help] ...
"""
INTERRUPTED = 130
# Results are millions of objects without cycles. At gc's default of 700, collecting takes as long as reading them.
OBJECTS_BETWEEN_COLLECTIONS = 200_000


def main(arguments: Sequence[str] | None = None) -> int:
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Under cron, write each line at once, in any locale.
            stream.reconfigure(line_buffering=True, errors="replace")
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # Keep ignoring a signal that nohup ignores.
            signal.signal(number, _interrupt)
    try:
        return _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except BenchsuiteError as error:
        return _fail(str(error), error.exit_status)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
    except ModuleNotFoundError as error:
        return _fail(f"{error.name} is not installed. Run `pip install -r requirements.txt`, or `make run`.", 1)
    except RuntimeError as error:
        if "home directory" not in str(error):  # pathlib raises this for ~unknown_user.
            raise
        return _fail("A path starts with ~NAME, but there is no such user.", UsageError.exit_status)
    except KeyboardInterrupt:
        return _fail("interrupted", INTERRUPTED)


def _interrupt(*_: object) -> NoReturn:
    raise KeyboardInterrupt


def _fail(message: str, status: int) -> int:
    print(f"benchsuite: {printable(masked(message))}", file=sys.stderr)
    return status


def _dispatch(arguments: list[str]) -> int:
    command = arguments[0] if arguments else None
    if command == "--version":
        print(f"benchsuite {__version__}")
        return 0
    if command in (None, "-h", "--help", "--help-all"):
        print(HELP)
        print("\n".join(f"  {name:<9}{purpose}" for name, purpose in COMMANDS.items()))
        return 0 if command else UsageError.exit_status
    if command not in COMMANDS:
        raise UsageError(f"There is no command {command!r}.{did_you_mean(arguments[0], COMMANDS)} See --help.")
    remove_abandoned()
    status: int = import_module(f"benchsuite.cli.commands.{command}").main(arguments[1:])
    return status
