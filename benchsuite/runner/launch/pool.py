"""Starts and controls fork servers and their workers. Closing a server always ends all of its processes."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from pathlib import Path
from threading import Event
from typing import IO, Any, NamedTuple, Protocol, Self, get_type_hints

import msgspec
import psutil

from benchsuite import masking
from benchsuite.errors import one_line
from benchsuite.machine import cgroup
from benchsuite.runner.launch import logs
from benchsuite.runner.messages import (
    EXPORTS_VARIABLE,
    SHOW_STACK,
    Call,
    DeviceIdentity,
    Imports,
    Reply,
    RunError,
    ServerCalls,
    Software,
    WorkerCalls,
    call_of,
)
from benchsuite.runner.worker import boot
from benchsuite.sandbox import Sandbox
from benchsuite.sandbox.leftovers import temporary_folder
from benchsuite.zoo.assets import home
from benchsuite.zoo.registry import metadata_of

POLL_S = 0.2
IMPORT_TIMEOUT_S = 900  # A cold import from a cluster's shared disk can take minutes.
STACK_DUMP_S = 0.2
# The servers of models that each library keeps: one for each side of a pair.
MODELS_KEPT = 2
SERVER_ENV = {
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # A library may check for CUDA on import, and forks can still use it.
}
# A model's run never touches the network. A script keeps the user's own settings.
MODEL_ENV = {"HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false"}


class Stopped(Exception):
    """The controller was told to stop. This is not a failure of the model."""


def read_message(connection: Connection) -> dict[str, Any]:
    """Raises EOFError if the other process has gone."""
    try:
        message: dict[str, Any] = json.loads(connection.recv_bytes())
    except OSError:
        raise EOFError from None
    masking.seen_in_code.update(message.get("secrets", ()))
    return message


def _receive(connection: Connection, call: Call[Reply]) -> Reply:
    return reply_in(read_message(connection), call)


def reply_in(message: Mapping[str, Any], call: Call[Reply]) -> Reply:
    """Raises RunError for a failure."""
    if "failure" in message:
        raise RunError(**message["failure"])
    try:
        reply: Reply = msgspec.convert(message["reply"], get_type_hints(call.method)["return"])
    except (msgspec.ValidationError, ValueError) as error:
        raise RunError("failed", f"the worker's reply is not valid: {one_line(error)}") from None
    return reply


def _wait(connection: Connection, alive: Callable[[], bool], stop: Event, deadline: float) -> None:
    """Raises EOFError if the process died. A child of that process may keep the connection open."""
    while not connection.poll(POLL_S):
        if stop.is_set():
            raise Stopped
        if time.monotonic() > deadline:
            raise TimeoutError
        if not alive() and not connection.poll():
            raise EOFError


def _is_running(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def _kill_tree(pid: int) -> None:
    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                process.kill()


def exit_text(who: str, exit_code: int) -> str:
    if exit_code >= 0:
        return f"{who} exited with status {exit_code} before it was done"
    name = signal.Signals(-exit_code).name if -exit_code in set(signal.Signals) else f"signal {-exit_code}"
    return f"{who} was killed by {name} ({signal.strsignal(-exit_code)})"


class _Import(NamedTuple):
    name: str
    is_model: bool = False


class Server:
    """A fork server. `command`, `env` and `preloaded` let another node start the same program."""

    stop: Event
    command: list[str]
    env: dict[str, str]
    preloaded: Imports | None

    def __init__(self, pid: int, connection: Connection, output: IO[bytes]) -> None:
        self._pid, self._connection, self._output = pid, connection, output
        # The servers that were forked from it, oldest first. None if forks did not work after that import.
        self._forked: dict[_Import, Server | None] = {}

    @property
    def alive(self) -> bool:
        return not self._connection.closed and _is_running(self._pid)

    def for_model(self, model: str, log: Path, *, only_library: bool = False) -> "Server":
        """The server that has imported the most of a zoo model, and whose forks work. Workers import the rest."""
        library, server = metadata_of(model).library, self
        requests = _Import(library), _Import(f"benchsuite.zoo.{library}"), _Import(model, is_model=True)
        try:
            for request in requests[:-1] if only_library else requests:
                if (forked := server._after(request)) is None:
                    break
                server = forked
        except RunError as error:
            logs.append(log, error.traceback)
            raise
        return server

    def _after(self, request: _Import) -> "Server | None":
        if request in self._forked:
            known = self._forked[request] = self._forked.pop(request)
            if known is None or known.alive:
                return known
            known.close()
        models = [each for each in self._forked if each.is_model and each != request]
        for old in models[: 1 - MODELS_KEPT]:
            if unused := self._forked.pop(old):
                unused.close()
        server = self._forked[request] = self._fork_and_import(request)
        return server

    def _fork_and_import(self, request: _Import) -> "Server | None":
        ours, theirs = Pipe()
        with ExitStack() as unless_kept:
            unless_kept.enter_context(ours)
            if (pid := self._fork(call_of(ServerCalls.fork_server), theirs)) is None:
                return None
            unless_kept.callback((server := _ForkedServer(self, pid, ours)).close)
            if not server._ask(call_of(ServerCalls.import_module, request.name, request.is_model)):
                return None
            unless_kept.pop_all()
        return server

    def _fork(self, call: Call[Reply], theirs: Connection) -> Reply:
        with theirs:
            return self._ask(call, lambda: send_handle(self._connection, theirs.fileno(), 0))

    @contextmanager
    def worker(self, log: Path, deadline: float, sandbox: Sandbox | None = None) -> Iterator["WorkerProcess"]:
        ours, theirs = Pipe()
        with ours:
            pid = self._fork(call_of(ServerCalls.fork_worker, str(log), sandbox), theirs)
            worker = WorkerProcess(self, pid, ours, deadline, log)
            try:
                yield worker
            finally:
                worker.end()

    def reap(self, pid: int) -> int | None:
        """End a child and all that it started, and return how it ended; None if this server has died too."""
        with suppress(OSError, EOFError):
            self._connection.send(call := call_of(ServerCalls.reap, pid))
            return _receive(self._connection, call)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
        return None

    def _ask(self, call: Call[Reply], then: Callable[[], object] = lambda: None) -> Reply:
        try:
            self._connection.send(call)
            then()
            _wait(self._connection, lambda: self.alive, self.stop, time.monotonic() + IMPORT_TIMEOUT_S)
            return _receive(self._connection, call)
        except TimeoutError:
            self.close()
            raise RunError("timeout", f"importing the libraries took over {IMPORT_TIMEOUT_S} s") from None
        except (EOFError, ConnectionError):
            self._output.seek(0)
            last_line = self._output.read().decode(errors="replace").strip().splitlines()[-1:]
            ending = exit_text("the fork server", self.close() or 0)
            raise RunError("crashed", ": ".join([ending, *last_line])) from None

    def close(self) -> int | None:
        """Returns how it ended, unless it was closed before."""
        if self._connection.closed:
            return None
        if self.alive:
            _kill_tree(self._pid)
        self._connection.close()
        return self._end()

    def _end(self) -> int | None:
        raise NotImplementedError


class _ForkedServer(Server):
    def __init__(self, parent: Server, pid: int, connection: Connection) -> None:
        super().__init__(pid, connection, parent._output)
        self.stop, self.command, self.env, self.preloaded = parent.stop, parent.command, parent.env, parent.preloaded
        self._parent = parent

    def _end(self) -> int | None:
        return self._parent.reap(self._pid)


class FirstServer(Server):
    """The server in a new interpreter."""

    def __init__(self, env: Mapping[str, str], stop: Event, python: str) -> None:
        ours, theirs = Pipe()
        output = tempfile.TemporaryFile()  # noqa: SIM115
        # Its workers share a model that one of them has exported.
        self._until_end = ExitStack()
        exports = self._until_end.enter_context(temporary_folder())
        self.stop, self.preloaded = stop, None
        self.command, self.env = [python, "-P", "-u", boot.__file__], {**os.environ, **SERVER_ENV, **env}
        with theirs:
            self._process = subprocess.Popen(
                [*self.command, str(theirs.fileno())],
                env=self.env | {EXPORTS_VARIABLE: str(exports)},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Only the controller gets Ctrl-C. It then ends the other processes.
            )
        super().__init__(self._process.pid, ours, output)

    def preload(
        self, log: Path, meanwhile: Callable[[], object], imports: Imports | None = None, optional: Sequence[str] = ()
    ) -> Software:
        """Import torch while `meanwhile` runs here. Returns the versions of the software."""
        self.preloaded = imports or self.preloaded
        try:
            return self._ask(call_of(ServerCalls.preload, imports, optional), meanwhile)
        except RunError as error:
            logs.append(log, error.traceback)
            raise

    def _end(self) -> int:
        self._process.kill()
        self._output.close()
        self._until_end.close()
        return self._process.wait()


class Processes(Protocol):
    """One worker, or the ranks of a job. `hosts` has the host of each rank."""

    deadline: float
    hosts: Sequence[str] = ()

    def send(self, call: Call[Any]) -> None:
        """A process that has died is noticed by `replies_to`."""

    def replies_to(self, call: Call[Reply]) -> list[Reply]:
        """Raises RunError if a process fails or dies, and TimeoutError at the deadline."""

    def pause(self) -> None:
        """Stop using the CPU, also in idle threads that spin."""

    def resume(self) -> None:
        """Undo `pause`."""


class WorkerProcess(Processes):
    def __init__(self, server: Server, pid: int, connection: Connection, deadline: float, log: Path) -> None:
        self._log = log
        self._server, self._pid, self.connection, self.deadline = server, pid, connection, deadline
        self._oom_kills = cgroup.oom_kills()
        self._ended = False

    def _poll(self) -> bool:
        """Keep its log small, and return whether it is alive."""
        logs.limit(self._log)
        return _is_running(self._pid)

    def send(self, call: Call[Any]) -> None:
        logs.limit(self._log)
        with suppress(ConnectionError):
            self.connection.send(call)

    def replies_to(self, call: Call[Reply]) -> list[Reply]:
        try:
            _wait(self.connection, self._poll, self._server.stop, self.deadline)
            return [_receive(self.connection, call)]
        except TimeoutError:
            with suppress(ProcessLookupError):
                os.kill(self._pid, SHOW_STACK)
                time.sleep(STACK_DUMP_S)
            raise
        except (EOFError, ConnectionError):
            exit_code = self.end()
            if exit_code is None:
                raise RunError("crashed", "the worker and its fork server were killed") from None
            if exit_code == -signal.SIGKILL and cgroup.oom_kills() > self._oom_kills:
                raise RunError("oom", "the worker ran out of memory and the kernel killed it") from None
            raise RunError("crashed", exit_text("the worker", exit_code)) from None

    def pause(self) -> None:
        self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal(signal.SIGCONT)

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._pid, number)

    def end(self) -> int | None:
        if self._ended:
            return None
        self._ended = True
        exit_code = self._server.reap(self._pid)
        logs.limit(self._log)
        logs.mask(self._log)
        return exit_code


class Pool:
    """Keeps one server, for the last environment requested. Setting `stop` makes every wait raise `Stopped`."""

    def __init__(self, stop: Event | None = None, assets: Path | None = None) -> None:
        self.stop = stop or Event()
        self.assets = assets or home()
        self._server: FirstServer | None = None
        self._started_with: tuple[Mapping[str, str], str | None, bool] | None = None

    def server(self, env: Mapping[str, str], python: str | None = None, for_script: bool = False) -> FirstServer:
        """Libraries read environment variables on import, so different variables need a new server."""
        if self._server is None or (env, python, for_script) != self._started_with or not self._server.alive:
            self.close()
            whole = {"BENCHSUITE_HOME": str(self.assets), **({} if for_script else MODEL_ENV), **env}
            self._server = FirstServer(whole, self.stop, python or sys.executable)
            self._started_with = env, python, for_script
        return self._server

    def list_gpus(self, env: Mapping[str, str], python: str | None = None) -> list[DeviceIdentity]:
        """The GPUs that a worker sees. If that fails, each run will get the same error and report it."""
        with suppress(RunError, OSError):
            server = self.server(env, python)
            server.preload(Path(os.devnull), lambda: None)
            with server.worker(Path(os.devnull), time.monotonic() + IMPORT_TIMEOUT_S) as worker:
                worker.send(call := call_of(WorkerCalls.list_gpus))
                return worker.replies_to(call)[0]
        return []

    def close(self) -> None:
        if self._server:
            self._server.close()
            self._server = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
