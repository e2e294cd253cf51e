"""A fork server: it imports libraries once, and each worker starts as a copy of it.

The first server imports torch. It forks a server for each library, which forks one for each model. So a worker has
imported only what its own model needs, whichever models ran before it.
"""

import ctypes
import gc
import os
import pickle
import platform
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from importlib import import_module, metadata
from importlib.util import find_spec
from multiprocessing.connection import Client, Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NoReturn

from benchsuite.machine.remedies import explained
from benchsuite.runner.messages import (
    CONTROLLER_VARIABLE,
    EXPORTS_VARIABLE,
    GRACE_S,
    STOP,
    Imports,
    RunError,
    ServerCalls,
    Software,
    send_reply,
)
from benchsuite.runner.worker import boot, imports
from benchsuite.sandbox import Sandbox
from benchsuite.sandbox.leftovers import remove_abandoned, temporary_folder
from benchsuite.sandbox.process import enter
from benchsuite.zoo.registry import load_model_by_name

PACKAGES = (
    "torch", "torchvision", "torchaudio", "torchtext", "timm", "transformers", "diffusers", "numpy", "triton",
    "onnxruntime", "openvino", "torchao",
)  # fmt: skip
WORKER = "benchsuite.runner.worker.main"
REQUIRED_IMPORTS = (WORKER, "benchsuite.runner.worker.workloads.model")
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
# A parallel operator that is not done by then waits for threads that no longer exist.
OPERATOR_S = 3
# On a machine with many idle GPUs, the driver can take this long to start.
DRIVER_S = 120
CALL_VARIABLE = "BENCHSUITE_CALL"


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


class ForkServer(ServerCalls):
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        # Each child, with what removes its temporary folder.
        self._children: dict[int, ExitStack] = {}
        self._fork_works = cache(fork_works)

    def answer(self) -> None:
        """Wait for one call, and reply to it."""
        try:
            reply = self._connection.recv().on(self)
        except RunError as error:
            reply = error
        send_reply(self._connection, reply)

    def preload(self, versions: Imports | None, optional: Sequence[str]) -> Software:
        remove_abandoned()
        if versions:
            imports.apply(versions)
        with _importing():
            for module in REQUIRED_IMPORTS:
                import_module(module)
            for module in (module for module in optional if module not in sys.modules):
                self._fork_works.cache_clear()
                with suppress(Exception):
                    import_module(module)
        return _software()

    def import_module(self, name: str, is_model: bool) -> bool:
        with _importing():
            if is_model:
                load_model_by_name(name)
            elif find_spec(name):
                import_module(name)
        return self._fork_works()

    def fork_server(self) -> int | None:
        if not self._fork_works():
            os.close(recv_handle(self._connection))
            return None
        pid = _fork(self._connection, serve)
        self._children[pid] = ExitStack()
        return pid

    def fork_worker(self, log: str, sandbox: Sandbox | None) -> int:
        stack = ExitStack()
        folder = stack.enter_context(temporary_folder()) if sandbox else None
        pid = _fork(self._connection, partial(_become_worker, log, sandbox, folder, self._fork_works()))
        self._children[pid] = stack
        return pid

    def reap(self, pid: int) -> int:
        with self._children.pop(pid):
            exit_code = _reap(pid)
            _reap_orphans(set(self._children))
        return exit_code

    def close(self) -> None:
        for pid in self._children:
            _reap(pid)
        _reap_orphans(set())
        for stack in self._children.values():
            stack.close()


def serve(descriptor: int) -> NoReturn:
    """Answer calls until the controller closes its end or dies, and then leave no worker behind."""
    server = ForkServer(Connection(descriptor))
    os.set_inheritable(descriptor, False)
    _prctl(PR_SET_CHILD_SUBREAPER, 1)  # When a worker dies, its children become this process's children.
    try:
        with suppress(EOFError, ConnectionError):
            while True:
                server.answer()
    except BaseException:
        traceback.print_exc()
    finally:
        server.close()
        os._exit(0)


def serve_as_agent() -> NoReturn:
    """In a task that srun has started on a node. The agent is a fork, so that this process can clean up after it."""
    _prctl(PR_SET_CHILD_SUBREAPER, 1)
    with temporary_folder() as folder:
        if not (pid := os.fork()):
            end_with_parent()
            _be_agent(folder)
        os.waitpid(pid, 0)
        _reap_orphans(set())
    os._exit(0)


def _be_agent(folder: Path) -> NoReturn:
    try:
        address, port, key = os.environ.pop(CONTROLLER_VARIABLE).split()
        connection = Client((address, int(port)), authkey=bytes.fromhex(key))
        _prefer_for_oom_kill()
        send_reply(connection, (int(os.environ["SLURM_PROCID"]), os.environ["SLURMD_NODENAME"]))
        if sandbox := connection.recv():
            enter(sandbox, str(folder))
        ForkServer(connection).answer()  # The call of `preload`, which may choose another torch.
        import_module(WORKER).work(os.dup(connection.fileno()))
    except BaseException:
        traceback.print_exc()
    os._exit(0)


def end_with_parent() -> None:
    _prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def _prefer_for_oom_kill() -> None:
    """When memory runs out, the kernel should kill a worker, not the sweep."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


@contextmanager
def _importing() -> Iterator[None]:
    gc.disable()  # Imports make many objects, and little garbage.
    try:
        yield
    except Exception as error:
        raise RunError("failed", explained(error), traceback.format_exc()) from None
    finally:
        gc.freeze()  # Otherwise a worker's first full collection would copy every page that has an object.
        gc.enable()


@cache
def _software() -> Software:
    import torch

    packages = {}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            packages[name] = metadata.version(name)
    packages["torch"] = str(torch.__version__)
    build = {
        "git_version": torch.version.git_version,
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
    }
    return Software(platform.python_version(), packages, build)


def _fork(connection: Connection, run: Callable[[int], object]) -> int:
    """`run` gets the descriptor of the new process's connection to the controller."""
    descriptor = recv_handle(connection)
    os.set_inheritable(descriptor, False)
    if pid := os.fork():
        with suppress(OSError):
            os.setpgid(pid, pid)
        os.close(descriptor)
        return pid
    try:
        connection.close()
        os.setpgid(0, 0)
        end_with_parent()
        run(descriptor)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _become_worker(log: str, sandbox: Sandbox | None, folder: Path | None, fork_works: bool, descriptor: int) -> None:
    _prefer_for_oom_kill()
    with suppress(OSError), Path(log).open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    if sandbox:
        enter(replace(sandbox, own=[*sandbox.own, os.environ[EXPORTS_VARIABLE]]), str(folder))
    if not fork_works:
        os.set_inheritable(descriptor, True)
        os.execv(sys.executable, command_for(f"{WORKER}:work", descriptor))
    import_module(WORKER).work(descriptor)


def _reap(pid: int) -> int:
    """Only a script handles the signal. Any other child ends at once."""
    ends_s = time.monotonic() + GRACE_S
    with suppress(ProcessLookupError, PermissionError):
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGCONT)
        while time.monotonic() < ends_s and not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            # Python misses a signal that comes just before it waits for a call, or that goes to another thread.
            os.kill(pid, STOP)
            time.sleep(0.002)
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _reap_orphans(workers: set[int]) -> None:
    """Kill processes that left their worker's process group. Their children then become orphans too."""
    while orphans := _children() - workers:
        for pid in orphans:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _children() -> set[int]:
    with suppress(OSError):
        return set(map(int, Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()))
    return set()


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
    """Try it in a fork that is then thrown away. This process must have imported torch.

    Neither a GPU's driver nor OpenMP's threads survive a fork, and any import may start them without telling torch.
    """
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
