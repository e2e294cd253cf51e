"""Runs a script as `__main__`, and suspends it at the end of each step.

The script runs in a greenlet, which has a stack of its own in the same thread. So it is still in the main thread, as
its signal handlers need, and the profiler's hooks and dispatch modes apply to it.
"""

import atexit
import os
import runpy
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.util import decode_source
from pathlib import Path
from threading import get_ident
from types import FrameType, ModuleType
from typing import NoReturn

from benchsuite.machine.remedies import explained
from benchsuite.profiler.capture.lines import is_users_file
from benchsuite.profiler.capture.torch_private import suspending
from benchsuite.profiler.capture.torch_private.hooks import hidden_from_dynamo
from benchsuite.profiler.capture.torch_private.suspending import ThreadState
from benchsuite.runner.messages import STOP, RunError
from benchsuite.runner.worker import imports, secrets
from benchsuite.runner.worker.errors import log_error, status_of
from benchsuite.sandbox.process import much_data
from benchsuite.zoo import scripts

OWN_FRAMES = 128


def frames_above(frame: FrameType | None) -> Iterator[FrameType]:
    """Innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def _run_as_main(name: str, arguments: list[str], file: Path | None, copy: Path | None) -> None:
    """With `copy`, runs that snapshot and imports from its folder first. `__file__` stays the original path."""
    roots = [str(scripts.import_root(name, source)) for source in (copy, file) if source]
    sys.path[:0] = roots or [str(Path.cwd())]
    imports.forget_shadowed(sys.path[0])
    sys.argv = [name, *arguments]
    if name.startswith(scripts.MODULE):
        runpy.run_module(name.removeprefix(scripts.MODULE), run_name="__main__", alter_sys=True)
        return
    assert file is not None
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__, source = str(file), copy or file
    exec(compile(decode_source(source.read_bytes()), source, "exec", dont_inherit=True), vars(main))


def _last_logged_line() -> str:
    """A worker's standard error is its log."""
    try:
        return Path("/proc/self/fd/2").read_text(errors="replace").strip().rpartition("\n")[2][-300:]
    except OSError:
        return ""


class ScriptProcess:
    """`why_no_step` explains a script that ends before its first step."""

    def __init__(
        self, name: str, arguments: list[str], file: Path | None, copy: Path | None, why_no_step: Callable[[], str]
    ) -> None:
        try:
            from greenlet import getcurrent, greenlet
        except ModuleNotFoundError:
            cause = f"Scripts need greenlet. Run `{sys.executable} -m pip install greenlet`."
            raise RunError("failed", cause) from None
        self.name, self.steps = name, 0
        self.state = ThreadState()
        # How many functions from torch.compile are running.
        self.compiled_calls = 0
        self._start, self._why_no_step = (name, arguments, file, copy), why_no_step
        self._worker, self._script, self._current = getcurrent(), greenlet(self._run_on_own_frames), getcurrent
        self._owner = os.getpid(), get_ident()
        self._end: RunError | None = None
        self._worker_main = sys.modules["__main__"]  # Its functions are still running.
        self._is_stopping = self._end_is_due = False
        self._refusal: str | None = None
        signal.signal(STOP, self._end_cleanly)

    @property
    def is_running_here(self) -> bool:
        """False in other threads, in a DataLoader's workers, and in the worker's own code."""
        return self._current() is self._script and (os.getpid(), get_ident()) == self._owner

    @property
    def frames(self) -> list[FrameType]:
        """Those of the suspended script, innermost first."""
        return list(frames_above(self._script.gr_frame))

    def step(self) -> None:
        if self._end is None:
            self._script.switch()
        if self._end is not None:
            raise self._end

    @hidden_from_dynamo(callees=True)
    def end_step(self) -> None:
        """Called inside the script. It returns when the next step is asked for.

        Inside a transform of torch.func or a compiled function, the step goes on until `end_step_if_due`.
        """
        if self._is_stopping:
            raise SystemExit
        # The worker could not use torch in either. But a compiled function may hold the whole loop.
        self._end_is_due = suspending.in_transform() or (self.compiled_calls > 0 and not self._end_is_due)
        if self._end_is_due:
            return
        self.steps += 1
        self.state.set_aside(self._worker.switch)

    @hidden_from_dynamo(callees=True)
    def end_step_if_due(self) -> None:
        if self._end_is_due and self.is_running_here:
            self.end_step()

    def stop(self, cause: str, main_call: int | None = None) -> None:
        """Called inside the script, which never goes on. An exception could be caught by it."""
        self._end = RunError("failed", cause, main_call=main_call)
        self.state.set_aside(self._worker.switch)

    def end_early(self, why: str) -> None:
        """The run then starts again, and keeps to the steps so far."""
        self._end = RunError("failed", f"{self.name} {why} after {self.steps:,} step(s)", script_steps=self.steps)
        self.state.set_aside(self._worker.switch)

    def start_again(self, main_call: int) -> None:
        self.stop(f"{self.name} went on to another model after {self.steps:,} step(s)", main_call)

    def stop_from_thread(self, cause: str) -> None:
        """Called in another thread of the script. Its main thread is probably waiting for that one."""
        if self._refusal is None and os.getpid() == self._owner[0] and get_ident() != self._owner[1]:
            self._refusal = cause
            signal.pthread_kill(self._owner[1], STOP)

    @hidden_from_dynamo(callees=True)
    def _end_cleanly(self, *_: object) -> None:
        """As if the script had called sys.exit() where it is. Its `finally` blocks and exit handlers run."""
        if self._refusal and self._current() is self._script:
            self.stop(self._refusal)
        if self._is_stopping:
            return
        self._is_stopping = True
        signal.signal(STOP, signal.SIG_IGN)  # The server repeats it, which must not interrupt the script's last writes.
        if not self.steps and (advice := much_data()):  # It may have run out of time while it prepared its data.
            sys.stderr.write(f"{advice}\n")
        if self._current() is self._script:
            raise SystemExit
        if self._script:
            self._script.throw(SystemExit)
        self._exit()

    @staticmethod
    def _exit() -> NoReturn:
        with suppress(BaseException):
            atexit._run_exitfuncs()
        os._exit(0)

    def _run_on_own_frames(self) -> None:
        """Each error in torch's C++ reads 64 frames of the stack, and would crash on those from before the greenlet."""
        calls: Iterator[object] = iter(self._run, None)
        for _ in range(OWN_FRAMES):
            calls = map(bool, calls)  # Each adds a frame of C, and none of Python.
        next(calls, None)

    def _run(self) -> None:
        try:
            _run_as_main(*self._start)
        except SystemExit as error:
            secrets.look_in(frame for frame, _ in traceback.walk_tb(error.__traceback__))
            if error.code:
                said = _last_logged_line() if isinstance(error.code, int) else str(error.code)
                status = error.code if isinstance(error.code, int) else 1
                self._end = RunError(
                    "failed", f"{self.name} exited with status {status} {self._when()}: {said}".rstrip(": ")
                )
        except BaseException as error:
            log_error(error)
            cause = f"{self.name} failed {self._when()}{self._place_of(error)}: {explained(error)}"
            self._end = RunError(status_of(error), cause)
        if os.getpid() != self._owner[0]:  # A process that the script forked.
            os._exit(int(self._end is not None))
        if self._is_stopping:
            self._exit()
        if self._end is None and self.steps:
            self._end = RunError("failed", f"{self.name} ended after {self.steps:,} step(s)", script_steps=self.steps)
        self._end = self._end or RunError("failed", f"{self.name} ended without a step. {self._why_no_step()}")

    def _when(self) -> str:
        return f"after {self.steps:,} step(s)" if self.steps else "before its first step was done"

    @staticmethod
    def _place_of(error: BaseException) -> str:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if is_users_file(each.filename)]
        return f", at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
